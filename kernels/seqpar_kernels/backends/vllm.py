"""FA2 and FA3 from vLLM's fork, which has only the varlen function and no backward pass.

Sinks are not passed as `s_aux`: FA2 refuses it, and FA3 would count it again at every ring step.
"""

import functools
from dataclasses import replace
from types import ModuleType

from ..backend import Backend, Kernels
from ..optional import require
from .flash import FLASH_CAPABILITIES, FORWARD, HOPPER, VARLEN, FlashFunctions, bind


@functools.cache
def _kernels(fork: ModuleType, version: int) -> Kernels:
    if not fork.is_fa_version_supported(version):
        raise ImportError(f"vLLM's build has no FA{version} for this GPU")
    varlen = bind(fork, "flash_attn_varlen_func", (*FORWARD, *VARLEN, "return_softmax_lse", "fa_version"), {})
    return FlashFunctions(None, functools.partial(varlen, return_softmax_lse=True, fa_version=version)).kernels()


def _load(version: int) -> Kernels:
    return _kernels(require("vllm.vllm_flash_attn"), version)


FA2 = Backend("fa2_vllm", replace(FLASH_CAPABILITIES, archs=range(80, 130)), lambda: _load(2), backward=False)
FA3 = Backend("fa3_vllm", replace(HOPPER, archs=range(90, 91)), lambda: _load(3), backward=False)
