"""Sharding rules for the operators that are known to treat tokens independently.

A rule labels the dimensions of an operator's tensors, as `einsum` does. Dimensions with the same label correspond, so
the operator can run on any slice of them. `None` marks a dimension that the operator mixes.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Labels = Sequence[Hashable]
Arguments = dict[str, Any]
"""Every argument by its name in the schema, with meta tensors of the whole shape."""


class ShardingRule(NamedTuple):
    """The labels of the dimensions of an operator's inputs and outputs."""

    of_input: Callable[[str, Tensor], Labels]  # called with an argument's name and a tensor in that argument
    of_output: Callable[[Tensor], Labels]
    broadcasts: bool = False  # whether an input dimension of size 1 broadcasts
    sums: bool = False  # whether an output that lacks the token dimension is a sum over it
    sizes: str | None = None  # the name of an argument that holds the output's shape


def _from_last(x: Tensor, mixed: Iterable[int] = ()) -> list[int | None]:
    """Label the dimensions by their negative indices, which is how broadcasting aligns them."""
    return [None if dim in mixed else dim for dim in range(-x.ndim, 0)]


def _pointwise(a: Arguments) -> ShardingRule:
    return ShardingRule(lambda _, x: _from_last(x), _from_last, broadcasts=True)


def _first(a: Arguments) -> Tensor:
    first = next(iter(a.values()))
    return first if isinstance(first, Tensor) else max(first, key=lambda x: x.ndim)


def _named_dims(a: Arguments) -> list[int]:
    """Return the operator's `dim` or `dims` argument as negative indices. An empty one means all dimensions."""
    ndim, dims = _first(a).ndim, a.get("dim", a.get("dims"))
    return [dim % ndim - ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]


def _along(a: Arguments, sums: bool = False) -> ShardingRule:
    """The rule for an operator that mixes or reduces the dimensions in its `dim` argument."""
    first, dims = _first(a), _named_dims(a)

    def of_input(_: str, x: Tensor) -> Labels:
        return _from_last(x, () if sums else dims) if x.ndim == first.ndim else [None] * x.ndim

    def of_output(x: Tensor) -> Labels:
        labels = _from_last(first, dims)
        return labels if x.ndim == first.ndim else [label for label in labels if label is not None]

    return ShardingRule(of_input, of_output, sums=sums)


def _index_select(a: Arguments) -> ShardingRule:
    return _along(a)._replace(of_input=lambda name, x: _from_last(x, _named_dims(a)) if name == "self" else [None])


def _index(a: Arguments) -> ShardingRule | None:
    """The rule for indexing one dimension with one integer tensor. Any other indexing gathers."""
    given = [(dim, x) for dim, x in enumerate(a["indices"]) if x is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        return None
    (dim, index), labels = given[0], list(range(a["self"].ndim))
    of_index = [("index", d) for d in range(index.ndim)]
    return ShardingRule(
        lambda name, _: [*labels[:dim], None, *labels[dim + 1 :]] if name == "self" else of_index,
        lambda _: [*labels[:dim], *of_index, *labels[dim + 1 :]],
    )


def _index_put(a: Arguments) -> ShardingRule | None:
    """The rule for assigning through one integer vector. The values broadcast to the tensor's shape."""
    given = [(dim, x) for dim, x in enumerate(a["indices"]) if x is not None]
    if len(given) != 1 or given[0][1].ndim != 1 or given[0][1].dtype not in (torch.int32, torch.int64):
        return None
    mixed = [given[0][0] - a["self"].ndim]
    return ShardingRule(
        lambda name, x: [None] if name == "indices" else _from_last(x, mixed),
        lambda x: _from_last(x, mixed),
        broadcasts=True,
    )


def _embedding(a: Arguments) -> ShardingRule:
    labels = list(range(a["indices"].ndim))
    return ShardingRule(lambda name, _: labels if name == "indices" else [None, None], lambda _: [*labels, None])


def _norm(a: Arguments) -> ShardingRule:
    """The rule for layer norm and RMS norm, forward and backward. The weights' gradients are sums over the tokens."""
    dims = range(-len(a["normalized_shape"]), 0)
    return ShardingRule(lambda _, x: _from_last(x, dims), lambda x: _from_last(x, dims), sums=True)


def _pad(a: Arguments) -> ShardingRule:
    dims = [-1 - index // 2 for index, amount in enumerate(a["pad"]) if amount]
    return ShardingRule(lambda _, x: _from_last(x, dims), lambda x: _from_last(x, dims))


def _repeat(a: Arguments) -> ShardingRule:
    dims = [dim for dim in range(-len(a["repeats"]), 0) if a["repeats"][dim] != 1]
    return ShardingRule(lambda _, x: _from_last(x, dims), lambda x: _from_last(x, dims))


def _with_new_dimension(a: Arguments, sizes: str | None = None) -> ShardingRule:
    labels = list(range(_first(a).ndim))
    dim = a["dim"] % (len(labels) + 1)
    return ShardingRule(lambda *_: labels, lambda _: [*labels[:dim], None, *labels[dim:]], sizes=sizes)


def _product(left: str, right: str, batch: str = "") -> Callable[[Arguments], ShardingRule]:
    """The rule for a matrix product of the arguments `left` and `right`. Any other tensor broadcasts to the output."""

    def rule(a: Arguments) -> ShardingRule:
        def of_input(name: str, x: Tensor) -> Labels:
            others = f"{batch}ij"[::-1][: x.ndim][::-1]
            return {left: f"{batch}ik", right: f"{batch}kj"}.get(name, others)

        bare = sum(isinstance(x, Tensor) for x in a.values()) == 2
        return ShardingRule(of_input, lambda _: f"{batch}ij", broadcasts=not bare, sums=bare)

    return rule


def _scaled_product(a: Arguments) -> ShardingRule | None:
    """The rule for fp8 matmul with a scale per tensor or per row. Block scales have special layouts, so they gather."""
    scales = a["scale_a"] if isinstance(a["scale_a"], list) else [a["scale_a"]]
    if any(scale.numel() > 1 and scale.shape != (len(a["self"]), 1) for scale in scales):
        return None
    rows = {"self": ("i", None), "scale_a": ("i", None)}
    return ShardingRule(
        lambda name, x: rows.get(name, (None, None))[2 - x.ndim :], lambda _: ("i", None), broadcasts=True
    )


def _fused(a: Arguments) -> ShardingRule:
    """The rule for seqpar's fused operators, whose tensors of three or more dimensions start with (batch, tokens)."""

    def labels(x: Tensor) -> Labels:
        return [None, "tokens", *[None] * (x.ndim - 2)] if x.ndim > 2 else [None] * x.ndim

    return ShardingRule(lambda _, x: labels(x), labels, broadcasts=True)


def _by_row(a: Arguments) -> ShardingRule:
    """The rule for seqpar's quantised linear layers, which mix only the last dimension of their input."""

    def of_input(name: str, x: Tensor) -> Labels:
        return _from_last(x, [-1]) if name in ("x", "codes", "scales") else [None] * x.ndim

    return ShardingRule(of_input, lambda x: _from_last(x, [-1]))


def _table(
    **groups: tuple[Callable[[Arguments], ShardingRule | None], str],
) -> dict[str, Callable[[Arguments], ShardingRule | None]]:
    return {f"aten::{name}": rule for rule, names in groups.values() for name in names.split()}


_RULES = _table(
    untagged_pointwise=(
        _pointwise,
        "_to_copy clone copy fill zero empty_like zeros_like ones_like full_like masked_fill where complex polar "
        "_conj_physical floor_divide rsub gelu gelu_backward silu silu_backward mish mish_backward elu elu_backward "
        "leaky_relu leaky_relu_backward softplus softplus_backward hardtanh hardtanh_backward hardswish hardsigmoid "
        "hardswish_backward hardsigmoid_backward _prelu_kernel native_dropout_backward __and__ __or__ __iand__ __ior__",
    ),
    along=(
        _along,
        "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod sort "
        "topk flip roll glu glu_backward mean amax amin argmax argmin var std var_mean std_mean linalg_vector_norm "
        "logsumexp prod any all gather cat index_copy index_fill",
    ),
    norms=(_norm, "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"),
) | {
    "aten::sum": lambda a: _along(a, sums=True),
    "aten::max": lambda a: _along(a) if "dim" in a else None,
    "aten::min": lambda a: _along(a) if "dim" in a else None,
    "aten::index_select": _index_select,
    "aten::index": _index,
    "aten::index_put": _index_put,
    "aten::embedding": _embedding,
    "aten::constant_pad_nd": _pad,
    "aten::repeat": _repeat,
    "aten::stack": _with_new_dimension,
    "aten::select_backward": lambda a: _with_new_dimension(a, sizes="input_sizes"),
    "aten::slice_backward": lambda a: _along(a)._replace(sizes="input_sizes"),
    "aten::mm": _product("self", "mat2"),
    "aten::_int_mm": _product("self", "mat2"),
    "aten::addmm": _product("mat1", "mat2"),
    "aten::bmm": _product("self", "mat2", "b"),
    "aten::baddbmm": _product("batch1", "batch2", "b"),
    "aten::_scaled_mm": _scaled_product,
    "aten::_scaled_mm_v2": _scaled_product,
    "seqpar::rms_norm_rope": _fused,
    "seqpar::layer_norm_modulate": _fused,
    "seqpar::gated_residual": _fused,
    "seqpar::residual_norm": _fused,
    "seqpar::linear_gelu": _fused,
    "seqpar::layer_norm_modulate_fp8": _fused,
    "seqpar::residual_norm_fp8": _fused,
    "seqpar::round_to_fp8": _by_row,
    "seqpar::fp8_linear": _by_row,
    "seqpar::int8_linear": _by_row,
    "seqpar::mxfp8_linear": _by_row,
    "seqpar::nvfp4_linear": _by_row,
}


def rule_for(func: Any, arguments: Arguments) -> ShardingRule | None:
    if torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if torch.Tag.pointwise in func.tags:
        return _pointwise(arguments)
    name = func.name().partition(".")[0]
    make = _RULES.get(name) or _RULES.get(name.removesuffix("_"))  # an in-place operator shares the rule
    return make(arguments) if make else None
