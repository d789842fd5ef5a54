"""Wrap an attention function and its hand-written backward pass for autograd and for torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .contract import AttentionInputs, AttentionOptions, BackwardInputs, Part, accumulation_dtype
from .fused.operators import OUTSIDE_CUDA_GRAPHS
from .regions import MaskRule

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? sinks, Tensor? keep"
BACKWARD_SCHEMA = "Tensor dout, Tensor? dlse, Tensor out, Tensor lse"
_OPTIONS = "float scale, bool causal, str? kind, SymInt[] numbers, str backend, bool return_lse, bool training"

OPERATOR_CONDITIONS: list[Callable[[], bool]] = []
"""While any of these returns True, an eager call goes through the custom op too, and so is seen as one operator."""


def _flatten(inputs: AttentionInputs, options: AttentionOptions) -> tuple[Any, ...]:
    """Convert a call's arguments to the tensors and plain values that a torch operator accepts."""
    scale, (causal, kind, numbers), *rest = options
    return *inputs, scale, causal, kind, list(numbers), *rest


def _unflatten(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rebuild `(inputs, options, *further arguments)` from the result of `_flatten`."""
    scale, causal, kind, numbers, *rest = values[6:]
    return (
        AttentionInputs(*values[:6]),
        AttentionOptions(scale, MaskRule(causal, kind, tuple(numbers)), *rest[:3]),
        *rest[3:],
    )


def attention_op(
    name: str, forward: Callable[..., Part], backward: Callable[..., list[Tensor]], more: str = ""
) -> Callable[..., Part]:
    """Register the custom op `name` and return a differentiable function `op(inputs, options, *more)`.

    The string `more` is the schema of any further arguments. The two given functions are called as follows:

    forward(inputs, options, *more) -> (out, lse), both contiguous
    backward(upstream, inputs, options, *more) -> [dq, dk, dv], and dsinks if there are sinks

    Only the inputs and the result are saved. Eager calls usually skip the custom op, which would add host time and
    hide the kernels and transfers from profilers and from fake-tensor traces.
    """

    def flat_forward(*values: Any) -> Part:
        return forward(*_unflatten(values))

    def flat_backward(*values: Any) -> list[Tensor]:
        return backward(BackwardInputs(*values[:4]), *_unflatten(values[4:]))

    schema = ", ".join(filter(None, (_INPUTS, _OPTIONS, more)))
    custom_op: Callable[..., Any] = functools.partial(
        torch.library.custom_op, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS
    )
    forward_op = custom_op(name, flat_forward, schema=f"({schema}) -> (Tensor, Tensor)")
    backward_op = custom_op(f"{name}_backward", flat_backward, schema=f"({BACKWARD_SCHEMA}, {schema}) -> Tensor[]")
    forward_op.register_fake(_fake_forward)
    backward_op.register_fake(_fake_backward)
    forward_op.register_autograd(functools.partial(_backward, backward_op), setup_context=_save)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Any) -> Part:
            output = flat_forward(*values)
            _save(ctx, values, output)
            ctx.set_materialize_grads(False)  # an unused lse then gets None, not a tensor of zeros
            return output

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            return _backward(flat_backward, ctx, *grads)

    def op(inputs: AttentionInputs, options: AttentionOptions, *more: Any) -> Part:
        if torch.compiler.is_compiling() or any(holds() for holds in OPERATOR_CONDITIONS):
            return forward_op(*_flatten(inputs, options), *more)
        if options.training:
            return Eager.apply(*_flatten(inputs, options), *more)
        return forward(inputs, options, *more)

    return op


def _save(ctx: Any, inputs: tuple[Any, ...], output: Part) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.return_lse, ctx.rest = _unflatten(inputs)[1].return_lse, inputs[6:]


def _backward(
    run: Callable[..., list[Tensor]], ctx: Any, dout: Tensor | None, dlse: Tensor | None
) -> tuple[Tensor | None, ...]:
    out, *saved = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, *dsinks = run(dout, dlse if ctx.return_lse else None, out, *saved, *ctx.rest)
    return dq, dk, dv, None, dsinks[0] if dsinks else None, None, *(None for _ in ctx.rest)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Part:
    batch, tokens, heads, _ = q.shape
    return q.new_empty(batch, tokens, heads, v.shape[3]), q.new_empty(
        batch, heads, tokens, dtype=accumulation_dtype(q.dtype)
    )


def _fake_backward(*values: Any) -> list[Tensor]:
    q, k, v, _, sinks = values[4:9]
    return [x.new_empty(x.shape) for x in (q, k, v, sinks) if x is not None]
