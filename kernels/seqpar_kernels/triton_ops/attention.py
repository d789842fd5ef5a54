"""The entry points of `triton` and `triton_int8`. They are torch operators, so they also accept fake tensors."""

from typing import Any

import torch
from torch import Tensor

from ..autograd import BACKWARD_SCHEMA
from ..contract import BackwardInputs, Grads, Part, Scales, accumulation_dtype
from ..fused.operators import define_op, launch_lock
from ..regions import Band, MaskRect, TileMap
from .backward import run_backward
from .forward import attend
from .int8_forward import attend as attend_int8
from .traversal import Traversal, band_bounds, unmasked_first

_BLOCK = (
    "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? keep, int[] tiling, int[] band, bool causal, float scale"
)


def forward(q: Tensor, k: Tensor, v: Tensor, *, running: Part | None = None, **keywords: Any) -> Part:
    out, lse = running or _new_result(q, v, q.dtype)
    _forward(out, lse, running is not None, q, k, v, *_flatten(**keywords))
    return out, lse


def int8_forward(
    q: Tensor, k: Tensor, v: Tensor, *, scales: Scales, dtype: torch.dtype, running: Part | None = None, **keywords: Any
) -> Part:
    out, lse = running or _new_result(q, v, dtype)
    _int8_forward(out, lse, running is not None, list(scales), q, k, v, *_flatten(**keywords))
    return out, lse


def _new_result(q: Tensor, v: Tensor, dtype: torch.dtype) -> Part:
    batch, tokens, heads, _ = q.shape
    return (
        q.new_empty(batch, tokens, heads, v.shape[3], dtype=dtype),
        q.new_empty(batch, heads, tokens, dtype=accumulation_dtype(dtype)),
    )


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *, dlse: Tensor | None, **keywords: Any
) -> Grads:
    return _backward(dout, dlse, out, lse, q, k, v, *_flatten(**keywords))


def _flatten(
    scale: float, causal: bool, key_mask: Tensor | None, band: Band = (), tiles: TileMap | None = None
) -> tuple[Any, ...]:
    keep, *tiling = tiles or (None, 0, 0, 0)
    numbers = [n for rows, keys, *diagonals in band for n in (rows.start, rows.stop, keys.start, keys.stop, *diagonals)]
    return key_mask, keep, tiling, numbers, causal, scale


def _prepare(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[tuple[Any, ...], tuple[Tensor, Tensor] | None]:
    """Return the launchers' arguments, and the index that moved the unmasked keys to the front, if they were moved."""
    (key_mask, keep, (size, *offsets), numbers, causal, scale), rows, keys = flat, q.shape[1], k.shape[1]
    sixes = zip(*[iter(numbers)] * 6)
    band = tuple(MaskRect(range(a, b), range(c, d), low, high) for a, b, c, d, low, high in sixes)
    bounds = band_bounds(band, rows, keys, q.device) if band else None
    traversal = Traversal(rows, keys, keys - rows if causal else keys, bounds, keep, size, (offsets[0], offsets[1]))
    # A tile map refers to the keys' original positions, so they cannot be moved.
    if key_mask is None or keep is not None:
        return (q, k, v, key_mask, traversal, scale), None
    index = unmasked_first(key_mask)
    return (q, k[index], v[index], None, traversal.for_unmasked_keys(key_mask), scale), index


def _run_forward(out: Tensor, lse: Tensor, resume: bool, *block: Any) -> None:
    with launch_lock:
        attend(*_prepare(*block)[0], (out, lse), resume)  # type: ignore[call-arg]


def _run_int8_forward(out: Tensor, lse: Tensor, resume: bool, scales: list[Tensor], *block: Any) -> None:
    with launch_lock:
        (arguments, index), (q_scales, k_scales, v_scales) = _prepare(*block), scales
        moved = q_scales, k_scales if index is None else k_scales[index], v_scales
        attend_int8(*arguments, moved, (out, lse), resume)  # type: ignore[call-arg]


def _run_backward(*values: Any) -> Grads:
    with launch_lock:
        arguments, index = _prepare(*values[4:])
        dq, dk, dv = run_backward(*arguments, BackwardInputs(*values[:4]))  # type: ignore[call-arg]
    if index is None:
        return dq, dk, dv
    return dq, dk.new_empty(dk.shape).index_put_(index, dk), dv.new_empty(dv.shape).index_put_(index, dv)


_forward = define_op(
    f"triton_attention(Tensor(a!) out, Tensor(b!) lse, bool resume, {_BLOCK}) -> ()", _run_forward, lambda *_: None
)
_int8_forward = define_op(
    f"triton_int8_attention(Tensor(a!) out, Tensor(b!) lse, bool resume, Tensor[] scales, {_BLOCK}) -> ()",
    _run_int8_forward,
    lambda *_: None,
)
_backward = define_op(
    f"triton_attention_backward({BACKWARD_SCHEMA}, {_BLOCK}) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    lambda *values: tuple(x.new_empty(x.shape) for x in values[4:7]),
)
