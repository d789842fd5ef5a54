"""Compare a parallel result with the one-device result."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from ..comm import generators
from ..torch_private import eager, pytree
from .guidance import PendingPass

# The largest error allowed, as a fraction of the largest value (or of 1). Half precision rounds differently on shards.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class VerifyReport:
    """The result of `Handle.verify`: whether the outputs agree within the tolerance, and their largest difference."""

    ok: bool
    max_abs_error: float


_MISMATCH = VerifyReport(False, float("inf"))


def worst(reports: Iterable[VerifyReport]) -> VerifyReport:
    reports = list(reports)
    return VerifyReport(all(report.ok for report in reports), max(report.max_abs_error for report in reports))


class Replay:
    """Compares each call that a pipeline makes to a model, on the same inputs.

    Denoising steps amplify rounding, so two complete runs drift apart even if every call is right. The run over the
    mesh therefore records each call's output. The one-device run compares its own output with the recorded one, and
    then continues from the recorded one.
    """

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        self._dtypes = dtypes
        self._recorded: collections.deque[list[Tensor]] = collections.deque()
        self._reports: list[VerifyReport] = []
        self.in_call = False

    def reports(self) -> list[VerifyReport]:
        """Return a report for each call. A call that only the run over the mesh made counts as a mismatch."""
        return [*self._reports, _MISMATCH] if self._recorded else self._reports

    @eager(recursive=False)
    def run(self, call: Callable[[], Any], on_mesh: bool) -> Any:
        self.in_call = True
        try:
            output = call()
        finally:
            self.in_call = False
        return self._record(output) if on_mesh else self._replace(output)

    @eager
    def _record(self, output: Any) -> Any:
        copies: list[Tensor] = []
        self._recorded.append(copies)

        def keep(tensors: Any) -> None:
            copies.extend(x.to("cpu", copy=True) for x in pytree.tree_leaves(tensors) if isinstance(x, Tensor))

        if isinstance(output, PendingPass):
            output.on_arrival = keep
        else:
            keep(output)
        return output

    @eager
    def _replace(self, output: Any) -> Any:
        own = [x for x in pytree.tree_leaves(output) if isinstance(x, Tensor)]
        recorded = self._recorded.popleft() if self._recorded else None
        if recorded is None or [x.shape for x in recorded] != [x.shape for x in own]:
            self._reports.append(_MISMATCH)
            return output
        if any(x.numel() for x in own):
            self._reports.append(compare(recorded, own, self._dtypes))
        replacements = iter(recorded)
        return pytree.tree_map_only(Tensor, lambda x: next(replacements).to(x.device), output)


def compare(found: Any, expected: Any, dtypes: set[torch.dtype]) -> VerifyReport:
    """Compare two outputs. The coarsest dtype sets the tolerance.

    `dtypes` are those that the model computes in, since a pipeline's float32 output may come from bfloat16.
    """
    pairs = list(zip(_tensors(found), _tensors(expected), strict=True))
    if not pairs:
        raise UsageError("verify found no tensor, array or image in the output")
    ok, largest = True, 0.0
    for a, b in pairs:
        if a.shape != b.shape:
            return _MISMATCH
        tolerance = max(_TOLERANCE.get(dtype, 0) for dtype in (*dtypes, b.dtype))
        rounding = 1 if b.dtype == torch.uint8 else 0  # a pixel may round either way
        a, b = a.detach().cpu().double(), b.detach().cpu().double()
        error = (a - b).masked_fill(a == b, 0).abs().nan_to_num(torch.inf, torch.inf).max().item()
        ok &= error <= max(rounding, tolerance * max(1.0, b.nan_to_num(0, 0, 0).abs().max().item()))
        largest = max(largest, error)
    return VerifyReport(ok, largest)


def _tensors(output: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(output):
        if hasattr(leaf, "__array_interface__"):  # an array or a PIL image
            import numpy as np

            leaf = torch.from_numpy(np.array(leaf))
        if isinstance(leaf, Tensor) and leaf.numel():
            yield torch.view_as_real(leaf) if leaf.is_complex() else leaf


@contextlib.contextmanager
def same_noise(inputs: Any, device: torch.device) -> Iterator[None]:
    """Draw the same random numbers in every such block and on every rank, and then restore the caller's generators."""
    given: list[Any] = [x for x in pytree.tree_leaves(inputs) if isinstance(x, torch.Generator)]
    defaults = generators.all_of(device)
    before = [(generator, generator.get_state()) for generator in given + defaults]
    for default in defaults:
        default.seed(0)
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """On a GPU, float32 convolutions round their inputs to TF32 by default, which turns a last bit into 1e-3.

    torch has two sets of switches for this, and refuses to read the older set while the two disagree. Setting the older
    ones sets both, so they go first when the settings are put back.
    """
    backends: Any = torch.backends
    newer = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    precisions = [switch.fp32_precision for switch in newer]
    convolutions, products = True, "highest"  # the defaults, which a program that uses the newer set has left alone
    with contextlib.suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    with contextlib.suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for switch in newer:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for switch, precision in zip(newer, precisions):
            switch.fp32_precision = precision
