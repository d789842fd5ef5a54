"""Statistics of one call of a model: how much of its work ran on shards, and where it gathered."""

import collections
import math
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LINEAR, ATTENTION = "linear", "attention"
WARNING_THRESHOLD = 0.8  # we warn if a smaller fraction of the work than this ran on shards

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm, torch.baddbmm, torch.einsum)

Work = collections.Counter[tuple[str, bool]]
"""Counts of multiplications, keyed by the kind of work and by whether it ran on shards."""


class CallStats:
    """The figures behind `Handle.explain` and the warning that too little work was spread."""

    def __init__(self, modules: dict[str, nn.Module], traced: Work | None = None) -> None:
        """`modules` maps paths to modules. `traced` is the work that earlier calls counted in compiled code."""
        self._names = dict(zip(map(id, modules.values()), modules))
        self._run: Work = collections.Counter()
        self._traced_before, self._traced = traced or Work(), Work()
        self._gather_sites: dict[tuple[str, str], list[int]] = {}
        self.collectives_checksum = 0  # covers every collective so far, in order

    @property
    def traced(self) -> Work:
        """The work in compiled code, which is counted only while it is traced, and so perhaps in an earlier call."""
        return self._traced or self._traced_before

    def count(self, kind: str, multiplications: int, spread: bool, traced: bool = False) -> None:
        (self._traced if traced else self._run)[kind, spread] += multiplications

    def gathered(self, operation: str, size: int) -> None:
        """Record that `operation` gathered `size` bytes in the module that is running."""
        place = self._gather_sites.setdefault((self._module(), operation), [0, 0])
        place[0] += 1
        place[1] += size

    def sent(self, note: str) -> None:
        """Add a collective's label to the checksum that the ranks compare at the end of the call."""
        self.collectives_checksum = zlib.crc32(note.encode(), self.collectives_checksum)

    def _module(self) -> str:
        """Return the path of the innermost running module, which is found from the Python stack."""
        frame: Any = sys._getframe()
        while frame is not None:
            if frame.f_code.co_varnames[:1] == ("self",):
                module = frame.f_locals.get("self")
                if issubclass(type(module), nn.Module) and id(module) in self._names:
                    return self._names[id(module)] or "the model"
            frame = frame.f_back
        return "the model"

    def share(self, kind: str) -> float | None:
        """Return the fraction of this kind of work that ran on shards, or None if there was no such work."""
        work = self._run + self.traced
        total = work[kind, True] + work[kind, False]
        return work[kind, True] / total if total else None

    def is_below_threshold(self) -> bool:
        return any(share is not None and share < WARNING_THRESHOLD for share in map(self.share, (LINEAR, ATTENTION)))

    def shares(self) -> str:
        shares = {kind: self.share(kind) for kind in (LINEAR, ATTENTION)}
        return ", ".join(
            f"{kind} work: " + ("none seen" if share is None else f"{share:.0%} on shards")
            for kind, share in shares.items()
        )

    def gather_sites(self) -> list[str]:
        return [
            f"{module}: {operation}, {size} bytes" + (f" in {times} calls" if times > 1 else "")
            for (module, operation), (times, size) in self._gather_sites.items()
        ]


def work_of(func: Any, args: Sequence[Any], result: Any) -> tuple[str, int] | None:
    """Return the kind and number of multiplications in a call of a torch function, or None if it is not a product.

    A product of two activations counts as attention that was written out by hand.
    """
    if not isinstance(result, Tensor) or len(args) < 2:
        return None
    if func is F.linear or func in CONVOLUTIONS:
        return LINEAR, math.prod(result.shape) * math.prod(args[1].shape[1:])
    if func not in PRODUCTS or not (isinstance(args[-2], Tensor) and isinstance(args[-1], Tensor)):
        return None
    left, right = args[-2:]
    depth = left.shape[-1]
    if func is torch.einsum and isinstance(args[0], str) and "->" in args[0]:
        labels, kept = args[0].replace(" ", "").split(",")[0].split("...")[-1], args[0].partition("->")[2]
        depth = math.prod(n for label, n in zip(labels[::-1], left.shape[::-1]) if label not in kept)
    return (ATTENTION if min(left.ndim, right.ndim) > 2 else LINEAR), math.prod(result.shape) * depth


def attention_work(q: Sequence[int], keys: int) -> int:
    """Return the multiplications in attention's two products. `q` is the shape of the queries."""
    return 2 * math.prod(q) * keys


def opaque_attention_work(tensors: Sequence[Tensor]) -> int:
    """Estimate the work in code that we cannot see into. It is 0 unless the inputs look like q, k and v."""
    if len(tensors) < 3 or not all(x.ndim in (3, 4) and x.is_floating_point() for x in tensors[:3]):
        return 0
    q, k, v = (x.shape for x in tensors[:3])
    return attention_work(q, max(k[-3:-1])) if k[:-1] == v[:-1] and q[-1] == k[-1] else 0
