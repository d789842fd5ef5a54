"""Make an attention function and its hand-written backward differentiable, and opaque to torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .contract import Part, needs_grad, wide

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? sinks"


def attention_op(
    name: str, options: str, forward: Callable[..., Part], backward: Callable[..., list[Tensor]]
) -> Callable[..., Part]:
    """Returns `op(q, k, v, key_mask, sinks, return_lse, *options)`, where `options` is their schema.

    forward(q, k, v, key_mask, sinks, return_lse, training, *options) -> (out, lse), both contiguous
    backward(dout, dlse, out, lse, q, k, v, key_mask, sinks, *options) -> [dq, dk, dv], and dsinks if there are sinks

    Only the inputs and the result are saved. Eager calls skip the custom op, which would add host time and hide
    the kernels and transfers from profilers and from fake-tensor traces.
    """
    forward_op = torch.library.custom_op(
        name,
        forward,
        mutates_args=(),
        schema=f"({_INPUTS}, bool return_lse, bool training, {options}) -> (Tensor, Tensor)",
    )
    backward_op = torch.library.custom_op(
        f"{name}_backward",
        backward,
        mutates_args=(),
        schema=f"(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_INPUTS}, {options}) -> Tensor[]",
    )
    forward_op.register_fake(_fake_forward)
    backward_op.register_fake(_fake_backward)
    forward_op.register_autograd(functools.partial(_backward, backward_op), setup_context=_save)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Part:
            output = forward(*inputs)
            _save(ctx, inputs, output)
            ctx.set_materialize_grads(False)  # an unused lse then costs nothing
            return output

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            return _backward(backward, ctx, *grads)

    def op(
        q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, sinks: Tensor | None, lse: bool, *rest: Any
    ) -> Part:
        training = needs_grad(q, k, v, sinks)
        run = forward_op if torch.compiler.is_compiling() else Eager.apply if training else forward
        return run(q, k, v, key_mask, sinks, lse, training, *rest)

    return op


def _save(ctx: Any, inputs: tuple[Any, ...], output: Part) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.return_lse, _, *ctx.options = inputs[5:]


def _backward(
    run: Callable[..., list[Tensor]], ctx: Any, dout: Tensor | None, dlse: Tensor | None
) -> tuple[Tensor | None, ...]:
    out, *saved = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dk, dv, *dsinks = run(dout, dlse if ctx.return_lse else None, out, *saved, *ctx.options)
    return dq, dk, dv, None, dsinks[0] if dsinks else None, None, None, *(None for _ in ctx.options)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Part:
    batch, tokens, heads, _ = q.shape
    return q.new_empty(batch, tokens, heads, v.shape[3]), q.new_empty(batch, heads, tokens, dtype=wide(q.dtype))


def _fake_backward(*inputs: Any) -> list[Tensor]:
    q, k, v, _, sinks = inputs[4:9]
    return [x.new_empty(x.shape) for x in (q, k, v, sinks) if x is not None]
