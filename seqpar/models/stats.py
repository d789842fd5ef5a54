"""Statistics of one call of a model: how much of its work ran on shards, and where it gathered."""

import collections
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import torch_private
from ..mesh import CountingComm

LINEAR, ATTENTION = "linear", "attention"
WARNING_THRESHOLD = 0.8  # we warn if a smaller fraction of the work than this ran on shards

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
PRODUCTS = (
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.bmm,
    Tensor.bmm,
    torch.baddbmm,
    torch.einsum,
    torch.mm,
    Tensor.mm,
    torch.addmm,
)

Work = collections.Counter[tuple[str, bool]]
"""Counts of multiplications, keyed by the kind of work and by whether it ran on shards."""


class PassStats:
    """What this rank sent in one forward or backward pass."""

    def __init__(self, count_bytes_sent: Callable[[], int] = CountingComm.total) -> None:
        self._count_bytes_sent = count_bytes_sent
        self.bytes_sent = 0
        self.ulysses_bytes = 0  # what plain Ulysses would send for the same attention
        self.is_open = True
        self._bytes_before = count_bytes_sent()
        self._gathers: dict[tuple[str, str], list[int]] = {}

    def close(self) -> None:
        self.bytes_sent, self.is_open = self._count_bytes_sent() - self._bytes_before, False

    def gathered(self, place: str, operation: str, size: int) -> None:
        totals = self._gathers.setdefault((place, operation), [0, 0])
        totals[0] += 1
        totals[1] += size

    def gather_sites(self) -> list[str]:
        return [
            f"{place}: {operation}, {size} bytes" + (f" in {times} calls" if times > 1 else "")
            for (place, operation), (times, size) in self._gathers.items()
        ]


class BackwardStats(PassStats):
    """One backward pass, which all the calls that it runs through share."""

    latest: ClassVar["BackwardStats | None"] = None

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self._pass_id = torch_private.backward_pass_id()
        torch_private.after_backward(self.close)

    @staticmethod
    def of_this_pass() -> "BackwardStats":
        if BackwardStats.latest is None or BackwardStats.latest._pass_id != torch_private.backward_pass_id():
            BackwardStats.latest = BackwardStats()
        return BackwardStats.latest

    @staticmethod
    def running() -> "BackwardStats | None":
        latest = BackwardStats.latest
        return latest if latest is not None and latest.is_open and torch_private.in_backward() else None


class CallStats:
    """The figures behind `Handle.explain` and the warning that too little work was spread."""

    def __init__(self, modules: dict[str, nn.Module], traced: Work | None, count_bytes_sent: Callable[[], int]) -> None:
        """`modules` maps paths to modules. `traced` is the work that earlier calls counted in compiled code."""
        self._names = dict(zip(map(id, modules.values()), modules))
        self._run: Work = collections.Counter()
        self._traced_before, self._traced = traced or Work(), Work()
        self.forward = PassStats(count_bytes_sent)
        self.backward: BackwardStats | None = None
        # For each `autograd.Function`, how often it ran both linear layers and attention on full tensors.
        self.whole_blocks: collections.Counter[str] = collections.Counter()
        self.collectives_checksum = 0  # covers every collective so far, in order

    @property
    def traced(self) -> Work:
        """The work in compiled code, which is counted only while it is traced, and so perhaps in an earlier call."""
        return self._traced or self._traced_before

    def count(self, kind: str, multiplications: int, spread: bool, traced: bool = False) -> None:
        if self.forward.is_open:  # afterwards, a checkpoint is repeating work that has been counted
            (self._traced if traced else self._run)[kind, spread] += multiplications

    def attention_so_far(self, spread: bool = True) -> int:
        """Return the attention work that has been counted. Without `spread`, leave out what ran on shards."""
        return self._run[ATTENTION, False] + (self._run[ATTENTION, True] if spread else 0)

    def count_ulysses(self, queries: int, keys: int, bytes_per_token: int, ranks: int) -> None:
        """Add what plain Ulysses would send for one attention. `bytes_per_token` covers q, k, v and the output.

        It sends nothing for fewer keys than queries, which is cross-attention. More keys than queries are a KV cache,
        of which it sends only the new tokens.
        """
        if keys >= queries and (current := self._current_pass()) is not None:
            current.ulysses_bytes += queries * bytes_per_token * (ranks - 1) // ranks**2

    def begin_backward(self) -> None:
        """Called when a backward pass reaches one of this call's outputs."""
        if (current := BackwardStats.of_this_pass()) is not self.backward:
            self.backward = current
            current.calls += 1
            current.ulysses_bytes += self.forward.ulysses_bytes  # each exchange has one in reverse

    def _current_pass(self) -> PassStats | None:
        return self.forward if self.forward.is_open else BackwardStats.running()

    def gathered(self, operation: str, size: int) -> None:
        """Record that `operation` gathered `size` bytes in the module that is running."""
        if (current := self._current_pass()) is not None:
            current.gathered(self._module(), operation, size)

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

    def describe_whole_blocks(self) -> str | None:
        if not (count := self.whole_blocks.total()):
            return None
        return (
            f"ran {count} {'blocks' if count > 1 else 'block'} whole on every rank, inside the autograd.Function "
            f"{' and '.join(self.whole_blocks)}. If that is a checkpoint, use torch.utils.checkpoint in its place"
        )

    def gather_sites(self) -> list[str]:
        return self.forward.gather_sites()

    def describe_passes(self, with_ulysses: bool) -> list[str]:
        """Return lines that give the bytes of each pass, each followed by the places where that pass gathered."""
        passes: dict[str, PassStats] = {"forward": self.forward}
        if self.backward is not None and not self.backward.is_open:
            shared = f", over {self.backward.calls} calls" if self.backward.calls > 1 else ""
            passes[f"backward{shared}"] = self.backward
        lines = []
        for name, found in passes.items():
            beside = f", where plain Ulysses' attention sends {found.ulysses_bytes}" if with_ulysses else ""
            lines.append(f"{name}: this rank sent {found.bytes_sent} bytes{beside}")
            lines += [f"gathered at {site}" for site in found.gather_sites()]
        return lines


def work_of(func: Any, args: Sequence[Any], result: Any) -> tuple[str, int] | None:
    """Return the kind and number of multiplications in a call of a torch function, or None if it is not a product.

    A product of two activations counts as attention that was written out by hand.
    """
    if not isinstance(result, Tensor) or len(args) < 2:
        return None
    if func is torch_private.linear or func in CONVOLUTIONS:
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


def unspread_fraction(lengths: Sequence[int]) -> float:
    """Return the fraction of some work that in effect runs on one rank, if the ranks' shares of it are `lengths`.

    It is 0 for equal shares, and 1 if one rank does everything.
    """
    ranks, total = len(lengths), sum(lengths)
    return (max(lengths) * ranks - total) / (total * (ranks - 1)) if ranks > 1 and total else 0.0


def opaque_attention_work(tensors: Sequence[Tensor]) -> int:
    """Estimate the work in code that we cannot see into. It is 0 unless the inputs look like q, k and v."""
    if len(tensors) < 3 or not all(x.ndim in (3, 4) and x.is_floating_point() for x in tensors[:3]):
        return 0
    q, k, v = (x.shape for x in tensors[:3])
    return attention_work(q, max(k[-3:-1])) if k[:-1] == v[:-1] and q[-1] == k[-1] else 0
