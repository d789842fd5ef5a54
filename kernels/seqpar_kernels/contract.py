"""The types that attention takes and returns, and the validation of a call's arguments.

q, k, v and out are (batch, tokens, heads, head_dim); lse is (batch, heads, q_tokens), a natural log with the scale
included. A query that sees no key has out = 0 and lse = -inf.
"""

import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .errors import UsageError
from .regions import MaskRule

Part = tuple[Tensor, Tensor]
"""A partial result `(out, lse)`: attention over a subset of the keys."""

Grads = tuple[Tensor, Tensor, Tensor]

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32, torch.float64)
NATIVE_TILE = 128  # the only tile size that third-party kernels are given


@dataclass(frozen=True, eq=False)
class Pattern:
    """A description of which keys each query sees. The functions in `patterns` create it, and `numbers` holds their
    arguments.
    """

    kind: str
    numbers: tuple[int, ...]
    keep: Tensor | None = None


class AttentionInputs(NamedTuple):
    """The tensor arguments of an attention call."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None = None
    sinks: Tensor | None = None
    keep: Tensor | None = None  # the tile map of a `tiles` pattern


class Scales(NamedTuple):
    """The scales of a kernel's inputs, where q and k are int8 codes and v is float16."""

    q: Tensor  # (batch, queries, heads, 1)
    k: Tensor  # (batch, keys, kv heads, 1)
    v: Tensor  # (batch, 1, kv heads, 1)


class AttentionOptions(NamedTuple):
    """The validated arguments of an attention call that are not tensors."""

    scale: float  # always positive
    rule: MaskRule = MaskRule()
    backend: str = "auto"
    return_lse: bool = True
    training: bool = False  # whether a backward pass will follow


class BackwardInputs(NamedTuple):
    """The input of a backward pass: the final `(out, lse)`, over all keys and sinks, and the gradients of both."""

    dout: Tensor
    dlse: Tensor | None
    out: Tensor
    lse: Tensor


class Case(NamedTuple):
    """The properties of a call that decide which backends can run it.

    Token counts are not among them, so every rank chooses the same backend.
    """

    device: str
    arch: int | None  # CUDA compute capability, as 90 for sm90
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    causal: bool = False
    masked: bool = False
    backward: bool = False
    pattern: str | None = None  # the kind of pattern, such as "window"
    # Whether the pattern is whole tiles of `NATIVE_TILE` tokens, with no other mask, and no ring cuts through them.
    whole_tiles: bool = False


def case_of(inputs: AttentionInputs, options: AttentionOptions, cuts_tiles: bool = False) -> Case:
    q, dims, masked = inputs.q, (inputs.q.shape[3], inputs.v.shape[3]), inputs.key_mask is not None
    rule = options.rule
    whole_tiles = rule.kind == "tiles" and rule.tile_size == NATIVE_TILE and not (rule.causal or masked or cuts_tiles)
    return Case(
        *device_and_arch(q.device), q.dtype, *dims, rule.causal, masked, options.training, rule.kind, whole_tiles
    )


@functools.cache
def device_and_arch(device: torch.device) -> tuple[str, int | None]:
    """Return the device's type and its CUDA compute capability (90 for sm90), which is None without a GPU."""
    if device.type != "cuda" or not torch.cuda.is_available():  # fake CUDA tensors exist without a GPU
        return device.type, None
    major, minor = torch.cuda.get_device_capability(device)
    return "cuda", 10 * major + minor


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of lse and of every running sum, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


_EQUIVALENTS = {
    "softmax_scale": "pass scale=",
    "sm_scale": "pass scale=",
    "is_causal": "pass causal=, which aligns bottom-right",
    "window_size": "pass pattern=patterns.window(left, right), with None for no limit",
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"), "pass pattern=patterns.packed(cu_seqlens)"),
    **dict.fromkeys(("max_seqlen", "max_seqlen_q", "max_seqlen_k"), "pattern=patterns.packed(...) does not need it"),
    **dict.fromkeys(("block_mask", "block_sparse_tensors"), "pass pattern=patterns.tiles(keep)"),
    **dict.fromkeys(("attn_mask", "key_padding_mask"), "pass key_mask=, with a bool for each key, or pattern="),
    **dict.fromkeys(("return_attn_probs", "return_softmax_lse"), "seqpar.attention takes return_lse="),
    **dict.fromkeys(("learnable_sink", "s_aux"), "pass sinks="),
    **dict.fromkeys(("group", "process_group"), "seqpar.attention takes mesh="),
    "attn_type": "pass backend=",
    "enable_gqa": "no flag is needed, since k and v may always have fewer heads than q",
    "dropout_p": "there is no attention dropout, so it must be 0",
}


def refuse_options(options: Mapping[str, object]) -> None:
    """Raise for keywords that seqpar does not support, and name our equivalent of other libraries' keywords."""
    names = [name for name, x in options.items() if not (name == "dropout_p" and isinstance(x, int | float) and x == 0)]
    if names:
        fallback = "the signature lists the supported arguments"
        reasons = (f"{name}: not offered; {_EQUIVALENTS.get(name, fallback)}" for name in sorted(names))
        raise UsageError(". ".join(reasons))


def validate_call(
    inputs: AttentionInputs,
    scale: float | None = None,
    causal: bool = False,
    backend: str = "auto",
    return_lse: bool = True,
    pattern: Pattern | None = None,
) -> tuple[AttentionInputs, AttentionOptions]:
    """Validate a user's arguments and return them in the form that the kernels take.

    The caller must still call `check_pattern_fits` once it knows the length of the whole sequence.
    """
    check_inputs(inputs)
    if scale is not None and not (isinstance(scale, numbers.Real) and -math.inf < float(scale) < math.inf):
        raise UsageError(f"scale must be a finite number or None, got {describe_value(scale)}")
    if not isinstance(causal, bool):
        raise UsageError(f"causal must be True or False, got {describe_value(causal)}")
    if not (pattern is None or isinstance(pattern, Pattern)):
        raise UsageError(f"pattern must come from seqpar.patterns, or be None; got {describe_value(pattern)}")
    q, scale = _positive_scale(inputs.q, scale)
    rule, keep = (
        (MaskRule(causal), None) if pattern is None else (MaskRule(causal, pattern.kind, pattern.numbers), pattern.keep)
    )
    return AttentionInputs(q, *inputs[1:5], keep), AttentionOptions(
        scale, rule, backend, bool(return_lse), needs_grad(*inputs)
    )


def check_pattern_fits(inputs: AttentionInputs, rule: MaskRule, queries: int, keys: int) -> None:
    """Raise unless the pattern fits a sequence with this many queries and keys."""
    if rule.kind == "packed" and not rule.numbers[-1] == queries == keys:
        raise UsageError(f"cu_seqlens ends at {rule.numbers[-1]}, but there are {queries} queries and {keys} keys")
    if (keep := inputs.keep) is not None:
        (batch, _, heads, _), size = inputs.q.shape, rule.numbers[0]
        counts = -(-queries // size), -(-keys // size)
        if keep.shape[0] not in (1, batch) or keep.shape[1] not in (1, heads) or keep.shape[2:] != counts:
            raise UsageError(
                f"keep must be (batch {batch} or 1, heads {heads} or 1, {counts[0]}, {counts[1]}) for {queries} "
                f"queries and {keys} keys in all, in tiles of {size}; got {tuple(keep.shape)}"
            )


def check_inputs(inputs: AttentionInputs) -> None:
    """Raise unless the tensors have matching shapes, dtypes and devices."""
    q, k, v, key_mask, sinks, _ = inputs
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.ndim != 4:
            raise UsageError(f"{name} must be a tensor of (batch, tokens, heads, head_dim), got {describe_value(x)}")
        if x.dtype not in FLOATS:
            raise UsageError(f"{name} must have dtype float16, bfloat16, float32 or float64, got {x.dtype}")
        if x.dtype != q.dtype:
            raise UsageError(f"{name} has dtype {x.dtype} but q has {q.dtype}; cast them to the same dtype")
        if x.shape[0] != q.shape[0]:
            raise UsageError(f"{name} has batch {x.shape[0]} but q has batch {q.shape[0]}")
        if x.shape[3] == 0:
            raise UsageError(f"{name} has a head_dim of 0")
    batch, _, heads, head_dim = q.shape
    _, keys, kv_heads, key_dim = k.shape
    if key_dim != head_dim:
        raise UsageError(f"k has head_dim {key_dim} but q has {head_dim}")
    if v.shape[1:3] != k.shape[1:3]:
        raise UsageError(f"v has (tokens, heads) = {tuple(v.shape[1:3])} but k has {(keys, kv_heads)}")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise UsageError(f"k has {kv_heads} heads, which does not divide q's {heads}")
    if key_mask is not None and not (
        isinstance(key_mask, Tensor) and key_mask.dtype == torch.bool and key_mask.shape == (batch, keys)
    ):
        raise UsageError(
            f"key_mask must be a bool tensor of (batch, keys) = {(batch, keys)}, got {describe_value(key_mask)}"
        )
    if sinks is not None and not (isinstance(sinks, Tensor) and sinks.is_floating_point() and sinks.shape == (heads,)):
        raise UsageError(f"sinks must be a float tensor of (heads,) = {(heads,)}, got {describe_value(sinks)}")
    for name, other in (("k", k), ("v", v), ("key_mask", key_mask), ("sinks", sinks)):
        if other is not None and other.device != q.device:
            raise UsageError(f"{name} is on device {other.device} but q is on {q.device}")


def _positive_scale(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """Return an equivalent q and a positive scale.

    Kernels multiply their -inf masks by the scale too, so a scale of 0 or less would give NaN.
    """
    if scale is None:
        return q, q.shape[3] ** -0.5
    if scale > 0:
        return q, float(scale)
    return (q * 0, 1.0) if scale == 0 else (-q, -float(scale))


def describe_value(x: object) -> str:
    """Describe a value briefly, for an error message."""
    return f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else repr(x)[:80]
