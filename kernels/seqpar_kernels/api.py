"""`attention` on one device."""

from torch import Tensor

from . import contract
from .autograd import attention_op
from .contract import Part
from .merging import add_sinks, sinks_grad
from .selection import choose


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
    contract.check_inputs(q, k, v, scale, causal, key_mask, sinks)
    q, scale = contract.positive_scale(q, scale)
    return local_attention(q, k, v, key_mask, sinks, True, scale, causal, backend)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    training: bool,
    scale: float,
    causal: bool,
    backend: str,
) -> Part:
    kernel = choose(backend, contract.describe(q, v, causal, key_mask is not None, training), scale)
    part = kernel.forward(q, k, v, causal, key_mask)
    out, lse = part if sinks is None else add_sinks(part, sinks)
    return out.to(q.dtype).contiguous(), lse.contiguous()


def _backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    backend: str,
) -> list[Tensor]:
    kernel = choose(backend, contract.describe(q, v, causal, key_mask is not None, True), scale)
    grads = [x.to(q.dtype).contiguous() for x in kernel.backward(dout, dlse, q, k, v, out, lse, causal, key_mask)]
    return grads if sinks is None else [*grads, sinks_grad(dout, dlse, out, lse, sinks).to(sinks.dtype)]


local_attention = attention_op("seqpar::local_attention", "float scale, bool causal, str backend", _forward, _backward)
