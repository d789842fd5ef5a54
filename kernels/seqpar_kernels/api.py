"""The public `attention` function for one device, with its forward and backward passes."""

from torch import Tensor

from . import contract, quantized
from .autograd import attention_op
from .contract import AttentionInputs, AttentionOptions, BackwardInputs, Part, Pattern, Scales
from .local import KernelInput
from .merging import Merger, finish, sinks_grad
from .regions import Region, TileMap, bands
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
    pattern: Pattern | None = None,
    **not_offered: object,
) -> Part:
    """Compute softmax attention and return `(out, lse)`. Gradients flow through both.

    q, k, v: (batch, tokens, heads, head_dim). k and v may have fewer heads, and v another head size.
    scale: defaults to head_dim ** -0.5.
    causal: aligned bottom-right, so the last query sees every key.
    key_mask: bool (batch, key_tokens), True = attend.
    sinks: (heads,) logits that join the softmax denominator.
    pattern: from `patterns`. A score counts only if the pattern, `causal` and `key_mask` all allow it.

    lse is (batch, heads, q_tokens), float32 (float64 for float64). A query that sees no key gets 0 and -inf.
    """
    contract.refuse_options(not_offered)
    inputs = AttentionInputs(q, k, v, key_mask, sinks)
    return local_attention(*contract.validate_call(inputs, scale, causal, backend, pattern=pattern))


def _block(inputs: AttentionInputs, options: AttentionOptions) -> KernelInput:
    """Describe the whole call as one block of queries and keys."""
    (q, k, v, key_mask, _, keep), rule = inputs, options.rule
    if not rule.depends_on_position:
        return KernelInput(q, k, v, key_mask)
    totals = q.shape[1], k.shape[1]
    contract.check_pattern_fits(inputs, rule, *totals)
    tiles = None if keep is None else TileMap(keep.to(q.device), rule.numbers[0])
    return KernelInput(q, k, v, key_mask, Region(bands(rule, totals, *map(range, totals)), tiles))


def _forward(inputs: AttentionInputs, options: AttentionOptions) -> Part:
    kernel, block, merger = kernel_for(inputs, options), _block(inputs, options), Merger(inputs.q, inputs.v)
    if kernel.kernels.takes_codes:
        mean = quantized.key_mean(inputs.k, inputs.key_mask)
        kernel.forward(_as_codes(block, inputs, mean), merger)
        out, lse = quantized.undo_centring(merger.result(inputs.q.dtype), inputs, mean, options.scale)
    else:
        kernel.forward(block, merger)
        out, lse = finish(merger, inputs.q.dtype, inputs.sinks)
    return out.contiguous(), lse.contiguous()


def _as_codes(block: KernelInput, inputs: AttentionInputs, mean: Tensor) -> KernelInput:
    q, k, v = quantized.quantize_inputs(inputs, mean)
    values, value_scales = quantized.widen_values(v)
    return block._replace(q=q.codes, k=k.codes, v=values, scales=Scales(q.scales, k.scales, value_scales))


def _backward(upstream: BackwardInputs, inputs: AttentionInputs, options: AttentionOptions) -> list[Tensor]:
    found, sinks = kernel_for(inputs, options).backward(_block(inputs, options), upstream), inputs.sinks
    grads = [x.to(inputs.q.dtype).contiguous() for x in found]
    return grads if sinks is None else [*grads, sinks_grad(upstream, sinks).to(sinks.dtype)]


local_attention = attention_op("seqpar::local_attention", _forward, _backward)
