"""Sharding propagation: work out how an operator runs on local shards, from shapes that all ranks share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .rules import Labels, ShardingRule
from .spec import ShardSpec, TensorMeta, TokenSplit, make_spec, tokens_are_flattenable


class Operand(NamedTuple):
    """One tensor argument of an operator."""

    name: str  # the argument's name in the operator's schema
    meta: Tensor
    spec: ShardSpec | None  # None for a plain tensor, which every rank holds in full
    written: bool


class Reshard(NamedTuple):
    """Tells the dispatcher to give an operand this split. It has `ndim` dimensions once broadcasting has added any."""

    split: TokenSplit
    tokens: tuple[int, ...]
    ndim: int


USE_LOCAL, USE_FULL = "own", "whole"
"""The other ways to prepare an operand: use its local shard as it is, or use the full tensor."""


@dataclass(frozen=True)
class LocalCall:
    """How to prepare each input of an operator that runs on local shards, and the spec of each output."""

    split: TokenSplit
    inputs: list[Reshard | str]
    outputs: list[ShardSpec | None]  # None for a partial sum, or for an output that is not a tensor
    sizes: str | None


def propagate_sharding(rule: ShardingRule, operands: list[Operand], results: Sequence[Any]) -> LocalCall | None:
    """Return how to run on local shards, or None if the operator must gather.

    The split is that of an operand that is written to, or else that of the largest operand whose split can be kept.
    """
    written = [x for x in operands if x.written]
    candidates = written[:1] or sorted(operands, key=lambda x: -x.meta.numel())
    for lead in candidates:
        if lead.spec is not None and lead.spec.deferred is None:
            found = _with_split_of(rule, lead, operands, results)
            if found and all(how == USE_LOCAL for how, x in zip(found.inputs, operands) if x.written):
                return found
    return None


def _with_split_of(
    rule: ShardingRule, lead: Operand, operands: list[Operand], results: Sequence[Any]
) -> LocalCall | None:
    """Try to run the operator with the split of `lead`."""
    assert lead.spec is not None
    split = lead.spec.split
    labels = list(rule.of_input(lead.name, lead.meta)[split.start : split.stop])
    tokens = tuple(lead.meta.shape[split.start : split.stop])
    if None in labels or math.prod(tokens) < 2:
        return None

    inputs: list[Reshard | str] = []
    for x in operands:
        own, shape = list(rule.of_input(x.name, x.meta)), list(x.meta.shape)
        dims = [dim for dim, label in enumerate(own) if label in labels]
        if not dims or (rule.broadcasts and all(shape[dim] == 1 for dim in dims)):
            inputs.append(USE_FULL)
            continue
        if rule.broadcasts and dims[0] == 0 and own[: len(dims)] == labels[-len(dims) :]:
            own, shape = labels[: -len(dims)] + own, [1] * (len(labels) - len(dims)) + shape
        start = _find(labels, own)
        if start is None or any(n != m and not (rule.broadcasts and n == 1) for n, m in zip(shape[start:], tokens)):
            return None
        fits = tuple(shape[start : start + len(tokens)]) == tokens and len(shape) == x.meta.ndim
        mine = x.spec is not None and x.spec.deferred is None and x.spec.split == split.with_start_dim(start) and fits
        inputs.append(USE_LOCAL if mine else Reshard(split.with_start_dim(start), tokens, len(shape)))

    outputs: list[ShardSpec | None] = []
    for result in results:
        own = [] if result is None else list(rule.of_output(result))
        if result is None or (rule.sums and not set(own) & set(labels)):
            outputs.append(None)
            continue
        start = _find(labels, own)
        if start is None or tuple(result.shape[start : start + len(tokens)]) != tokens or not result.numel():
            return None
        if not tokens_are_flattenable(result.shape, result.stride(), split.with_start_dim(start)):
            return None
        outputs.append(make_spec(TensorMeta.of(result), split.with_start_dim(start)))
    return LocalCall(split, inputs, outputs, rule.sizes)


def _find(labels: list[Any], among: Labels) -> int | None:
    """Return the index at which `labels` appear consecutively and in order, or None."""
    return next((at for at in range(len(among)) if list(among[at : at + len(labels)]) == labels), None)
