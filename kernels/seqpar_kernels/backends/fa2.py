"""FlashAttention-2, releases 2.6 to 2.8. We call its private functions, as only their backward accepts a merged lse."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..backend import Backend, Kernels
from ..contract import Case, Part
from ..optional import require
from . import self_test
from .flash import BACKWARD, FLASH_CAPABILITIES, FORWARD, VARLEN, FlashFunctions, bind

_UNUSED_ARGUMENTS = {
    "dropout_p": 0.0,
    "window_size": (-1, -1),
    "window_size_left": -1,
    "window_size_right": -1,
    "softcap": 0.0,
    "alibi_slopes": None,
    "return_softmax": False,
    "deterministic": False,
    "block_table": None,
}


def _out_and_lse(entry: Callable[..., Any]) -> Callable[..., Part]:
    def call(**arguments: Any) -> Part:
        result = entry(**arguments)
        return result[0], result[-3]  # 2.6 returns four more values between them

    return call


@functools.cache
def _kernels(interface: ModuleType) -> Kernels:
    return FlashFunctions(
        _out_and_lse(bind(interface, "_flash_attn_forward", FORWARD, _UNUSED_ARGUMENTS)),
        _out_and_lse(bind(interface, "_flash_attn_varlen_forward", FORWARD + VARLEN, _UNUSED_ARGUMENTS)),
        bind(interface, "_flash_attn_backward", BACKWARD, _UNUSED_ARGUMENTS),
        bind(interface, "_flash_attn_varlen_backward", BACKWARD + VARLEN, _UNUSED_ARGUMENTS),
    ).kernels()


def _release() -> tuple[int, ...]:
    version = getattr(require("flash_attn"), "__version__", "0")
    return tuple(int(n) for n in version.split("+")[0].split(".")[:3] if n.isdigit())


def _load() -> Kernels:
    # FA4 also installs a `flash_attn` package, but without this module
    interface = require("flash_attn.flash_attn_interface")
    if _release() < (2, 6):  # older releases lay out the varlen lse differently
        raise ImportError("flash_attn is older than 2.6")
    return _kernels(interface)


def _limit(case: Case) -> str | None:
    try:
        too_old = case.arch is not None and case.arch > 90 and _release() < (2, 7, 3)
    except ImportError as error:
        return str(error)
    return f"flash_attn runs on sm{case.arch} from release 2.7.3" if too_old else None


BACKEND = Backend(
    "fa2",
    replace(FLASH_CAPABILITIES, archs=range(80, 130)),
    _load,
    limit=_limit,
    self_test=functools.partial(self_test.library_is_correct, "fa2"),
)
