"""`--attention-backend`, in our spelling or SGLang's."""

import torch

from seqpar_kernels import contract, selection
from seqpar_kernels.errors import UsageError


def resolve(name: str, device: str, dtype: torch.dtype, head_dim: int) -> str:
    """Our name for a backend that can serve. `fa` is whichever flash-attn can, or else `auto`."""
    try:
        if name != "fa" and selection.requested(name := "sdpa" if name == "torch_sdpa" else name) == "auto":
            return name  # it always serves, and asking could start CUDA here
        case = contract.Case(*contract.placement(torch.device(device)), dtype, head_dim, head_dim)
        if name == "fa":
            return next((x for x in ("fa3", "fa4", "fa2") if selection.explain_case(x, case).backend), "auto")
        return selection.choose(name, case, 1.0).name
    except UsageError as error:
        raise UsageError(f"--attention-backend: {error}") from None
