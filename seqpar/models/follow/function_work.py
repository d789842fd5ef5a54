"""Count the work inside an `autograd.Function`, where tensors are plain and nothing is followed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import stats
from ..call import ModelCall
from ..sdpa_call import SDPA, SdpaCall
from ..stats import ATTENTION


@dataclass
class FunctionWork:
    """One call of a Function, which has been given either this rank's shards or full tensors."""

    call: ModelCall
    on_shards: bool = False
    has_linear: bool = False

    def count(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Count one torch function that the Function has called."""
        if func is SDPA:
            q, k, v = (*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs))[:3]
            sdpa = SdpaCall(q, k, v, None, False, None)
            self.call.record_ulysses(sdpa, self.on_shards)
            self._add(ATTENTION, sdpa.work())
        elif (work := stats.work_of(func, args, result)) is not None:
            self._add(*work)

    def _add(self, kind: str, work: int) -> None:
        ranks = self.call.mesh.size
        self.has_linear |= kind != ATTENTION
        self.call.stats.count(kind, work * (ranks if self.on_shards else 1), self.on_shards or ranks == 1)
