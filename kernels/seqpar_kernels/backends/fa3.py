"""FlashAttention-3, built from source or fetched from the Hugging Face kernel hub.

Its public `flash_attn_func` has returned `(out, lse)`, then `out` alone, then either by a flag, all under one
version number. `_flash_attn_forward` has returned `(out, lse, ...)` throughout, so that is what we call.
"""

import functools
from dataclasses import replace
from types import ModuleType

from ..backend import Backend, Kernels
from ..optional import require
from . import self_test
from .flash import BACKWARD, FORWARD, HOPPER, VARLEN, FlashFunctions, bind

# Releases before November 2025 require these arguments, which are None when unused. "sequed" is FA3's own spelling.
_UNUSED_ARGUMENTS = dict.fromkeys(
    (
        *VARLEN,
        *("k_new", "v_new", "qv", "out", "cu_seqlens_k_new", "seqused_q", "seqused_k", "sequed_q", "sequed_k"),
        *("page_table", "kv_batch_idx", "leftpad_k", "rotary_cos", "rotary_sin", "seqlens_rotary"),
        *("q_descale", "k_descale", "v_descale"),
    )
)


# The number of SMs to leave free during a transfer, where NCCL takes one SM for each channel. FA3 runs one thread block
# on every SM, each with a fixed share of the work, so a block that NCCL displaces would delay the whole kernel.
SM_MARGIN = 8


@functools.cache
def _kernels(interface: ModuleType) -> Kernels:
    def entries(**fixed: int) -> FlashFunctions:
        forward, backward = ("_flash_attn_forward", FORWARD), ("_flash_attn_backward", BACKWARD)
        calls = ((name, given + more) for name, given in (forward, backward) for more in ((), VARLEN))
        return FlashFunctions(
            *(
                functools.partial(bind(interface, name, (*given, *fixed), _UNUSED_ARGUMENTS), **fixed)
                for name, given in calls
            )
        )

    return replace(entries().kernels(), beside_transfers=entries(sm_margin=SM_MARGIN).kernels())


def _load() -> Kernels:
    try:
        return _kernels(require("flash_attn_interface"))
    except ImportError as error:
        try:
            return _kernels(require("flash_attn_3.flash_attn_interface"))
        except ImportError:
            raise error from None


@functools.cache
def _fetch(hub: ModuleType) -> Kernels:
    try:
        interface = hub.get_kernel("kernels-community/flash-attn3", version=1).flash_attn_interface
    except Exception as error:  # no network, or no build for this torch
        raise ImportError(f"the `kernels` package could not fetch kernels-community/flash-attn3: {error}") from error
    return _kernels(interface)


BACKEND = Backend(
    "fa3",
    HOPPER,
    _load,
    auto=lambda case: case.arch in (90, None),
    self_test=functools.partial(self_test.library_is_correct, "fa3"),
)
# `auto` never picks this backend, because it downloads and runs code.
HUB = Backend("fa3_hub", HOPPER, lambda: _fetch(require("kernels")), auto=lambda case: False)
