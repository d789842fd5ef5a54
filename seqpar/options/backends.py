"""Resolve the `attention_backend` option, which takes our names for the backends and SGLang's."""

import torch

from seqpar_kernels import contract, selection
from seqpar_kernels.errors import UsageError

from .spelling import OptionError

_SGLANG_NAMES = {"torch_sdpa": "sdpa", "sage_attn": "sage"}


def our_name(name: str | None) -> str:
    """Translate and validate a backend's name, without asking whether it can run here."""
    name = "auto" if name is None else name
    try:
        return name if name == "fa" else selection.resolve_backend(_SGLANG_NAMES.get(name, name))
    except UsageError as error:
        raise OptionError("attention_backend", f": {error}") from None


def takes(name: str, arch: int, head_dim: int) -> bool:
    """Whether this backend, if it is installed, runs bfloat16 attention of this head size on such a GPU."""
    return selection.backends()[name].refusal(contract.Case("cuda", arch, torch.bfloat16, head_dim, head_dim)) is None


def resolve(name: str | None, device: str, dtype: torch.dtype, head_dim: int) -> str:
    """Our name for a backend that can run this case. `fa` means whichever flash-attn can, or else `auto`."""
    if (name := our_name(name)) == "auto":
        return name  # it runs every case, and checking could start CUDA in this process
    try:
        case = contract.Case(*contract.device_and_arch(torch.device(device)), dtype, head_dim, head_dim)
        if name == "fa":
            return next((x for x in ("fa3", "fa4", "fa2") if selection.explain_case(x, case).backend), "auto")
        selection.check_can_serve(name, case)
        return name
    except UsageError as error:
        raise OptionError("attention_backend", f": {error}") from None
