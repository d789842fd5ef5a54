"""Resolve the `attention_backend` option, which takes our names for the backends and SGLang's."""

import torch

from seqpar_kernels import contract, selection
from seqpar_kernels.errors import UsageError

from .spelling import OptionError

_SGLANG_NAMES = {"torch_sdpa": "sdpa", "sage_attn": "sage"}


def resolve(name: str, device: str, dtype: torch.dtype, head_dim: int) -> str:
    """Our name for a backend that can run this case. `fa` means whichever flash-attn can, or else `auto`."""
    try:
        if name != "fa" and (name := selection.resolve_backend(_SGLANG_NAMES.get(name, name))) == "auto":
            return name  # it runs every case, and checking could start CUDA in this process
        case = contract.Case(*contract.device_and_arch(torch.device(device)), dtype, head_dim, head_dim)
        if name == "fa":
            return next((x for x in ("fa3", "fa4", "fa2") if selection.explain_case(x, case).backend), "auto")
        selection.check_can_serve(name, case)
        return name
    except UsageError as error:
        raise OptionError("attention_backend", f": {error}") from None
