"""The self-test that compares a backend with plain torch on the user's GPU, before its first use."""

import math

import torch
from torch import Tensor

from .. import quantized
from ..backend import Kernels
from ..contract import Case, Scales
from ..fused import int8, operators
from ..kernel_calls import edge_mask
from ..merging import empty_part
from ..regions import MaskRect, TileMap
from . import reference

_TOKENS, _TILE, _HEADS = 150, 128, 2
_PROGRAMS_PER_SM = 3


def attention_is_correct(name: str, kernels: Kernels, case: Case) -> bool:
    """Return whether the backend computes this case correctly. The check runs once for each case."""
    if not torch.cuda.is_available():  # the GPU is simulated, so only Triton's interpreter can run a kernel
        return not (kernels.fused and operators.interpreted()) or _passes_on(name, kernels, case, torch.device("cpu"))
    return _passes_on(name, kernels, case, torch.device("cuda", torch.cuda.current_device()))


def library_is_correct(name: str, kernels: Kernels, case: Case) -> bool:
    """Return whether a flash-attn library runs on this GPU. One that imports may still fail to compile or to launch.

    That shows in any call, so the check uses one head size, and no pattern but tiles, which have kernels of their own.
    """
    dim = min(case.head_dim, case.value_dim)
    case = case._replace(head_dim=dim, value_dim=dim)
    if case.whole_tiles:
        return attention_is_correct(f"{name} tiled", kernels, case)
    return attention_is_correct(name, kernels, case._replace(pattern=None))


def _passes_on(name: str, kernels: Kernels, case: Case, device: torch.device) -> bool:
    return operators.passes_self_test(f"{name} attention", case, lambda: _check(kernels, case, device))


def _batch_size(device: torch.device) -> int:
    """Enough rows to give every SM several programs, because some miscompiles are races that need a full GPU."""
    if device.type != "cuda":
        return 1
    programs = _PROGRAMS_PER_SM * torch.cuda.get_device_properties(device).multi_processor_count
    return math.ceil(programs / (_HEADS * math.ceil(_TOKENS / _TILE)))


@torch.no_grad()
def _check(kernels: Kernels, case: Case, device: torch.device) -> None:
    """Raise unless the kernels match `reference`. q, k and v are views of one buffer, as the schedulers pass them."""
    like, multiple = torch.empty(0, dtype=case.dtype, device=device), 16 if kernels.takes_codes else 8
    dims = [n + -n % multiple for n in (case.head_dim, case.value_dim)]
    widths = [_HEADS * dim for dim in (dims[0], dims[0], dims[1])]
    rows = operators.seeded_randn(like, _batch_size(device), _TOKENS, sum(widths))
    q, k, v = (x.unflatten(2, (_HEADS, -1)) for x in rows.split(widths, 2))
    key_mask = (torch.arange(_TOKENS, device=device) % 3 != 1).repeat(len(rows), 1) if case.masked else None
    keywords = {"scale": dims[0] ** -0.5, "causal": case.causal, "key_mask": key_mask}
    pattern, pairs = _pattern(case, device, kernels.fused)
    plain = keywords | {"key_mask": pairs if key_mask is None else pairs & key_mask[:, None]}

    # The reference runs in float64, so that the user's TF32 settings cannot affect it.
    exact, precision = [x.double() for x in (q, k, v)], case.dtype
    if kernels.takes_codes:  # the reference gets the rounded values, so the tolerance need not cover the rounding
        rounded = [int8.quantize(x) for x in (q, k, v)]
        exact = [x.codes * x.scales.double() for x in rounded]
        (q, q_scales), (k, k_scales), (v, v_scales) = *rounded[:2], quantized.widen_values(rounded[2])
        keywords |= {"scales": Scales(q_scales, k_scales, v_scales), "dtype": case.dtype}
        precision = torch.float16 if case.dtype == torch.float32 else case.dtype  # the weights are float16

    found = out, lse = kernels.forward(q, k, v, **keywords, **pattern)
    expected = reference.forward(*exact, **plain)  # type: ignore[arg-type]
    operators.assert_close(found, expected, precision)
    if kernels.fused:  # also test merging into a running result, as a ring does
        resumed = kernels.forward(q, k, v, **keywords, **pattern, running=empty_part(q, dims[1]))
        operators.assert_close(resumed, expected, precision)
    if case.backward and kernels.backward is not None:
        saved = operators.seeded_randn(out, seed=1), q, k, v, out, lse.contiguous()
        grads = kernels.backward(*saved, **keywords, **pattern, **({"dlse": None} if kernels.fused else {}))
        operators.assert_close(grads, reference.backward(*(x.double() for x in saved), **plain), case.dtype)  # type: ignore[arg-type]


def _pattern(case: Case, device: torch.device, is_ours: bool) -> tuple[dict[str, object], Tensor]:
    """Return the kernel's keywords for a pattern like the case's, and the equivalent mask. Every row keeps a key."""
    tokens, banded = range(_TOKENS), case.pattern not in (None, "tiles")
    rect = MaskRect(tokens, tokens, -40 if banded else -_TOKENS, 0 if case.causal else _TOKENS)
    pairs = edge_mask(rect, device)
    if case.pattern == "tiles":
        pairs[:, :_TILE, _TILE:] = False
        keep = torch.ones(1, 1, 2, 2, dtype=torch.bool, device=device).tril()
        return {"tiles": TileMap(keep, _TILE)} if is_ours else {"keep": keep}, pairs
    return {"band": (rect,)} if banded else {}, pairs
