"""`attention` on one device."""

from torch import Tensor

from . import contract
from .autograd import attention_op
from .contract import Inputs, Options, Part, Upstream
from .merging import add_sinks, sinks_grad
from .selection import kernel_for


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    key_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
    **not_offered: object,
) -> Part:
    """Softmax attention as `(out, lse)`, differentiable through both.

    q, k, v: (batch, tokens, heads, head_dim). k and v may have fewer heads, and v another head size.
    scale: defaults to head_dim ** -0.5.
    causal: aligned bottom-right, so the last query sees every key.
    key_mask: bool (batch, key_tokens), True = attend.
    sinks: (heads,) logits that join the softmax denominator.

    lse is (batch, heads, q_tokens), float32 (float64 for float64). A query that sees no key gets 0 and -inf.
    """
    contract.refuse_options(not_offered)
    return local_attention(*contract.checked(Inputs(q, k, v, key_mask, sinks), scale, causal, backend))


def _forward(inputs: Inputs, options: Options) -> Part:
    q, k, v, key_mask, sinks = inputs
    part = kernel_for(inputs, options).forward(q, k, v, options.causal, key_mask)
    out, lse = part if sinks is None else add_sinks(part, sinks)
    return out.to(q.dtype).contiguous(), lse.contiguous()


def _backward(upstream: Upstream, inputs: Inputs, options: Options) -> list[Tensor]:
    q, k, v, key_mask, sinks = inputs
    found = kernel_for(inputs, options).backward(upstream, q, k, v, options.causal, key_mask)
    grads = [x.to(q.dtype).contiguous() for x in found]
    return grads if sinks is None else [*grads, sinks_grad(upstream, sinks).to(sinks.dtype)]


local_attention = attention_op("seqpar::local_attention", _forward, _backward)
