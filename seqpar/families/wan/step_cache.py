"""Turn on diffusers' first-block cache for each expert, and record the steps that it skips."""

from collections.abc import Iterable
from typing import Any

import diffusers
from diffusers.hooks import HookRegistry

from ...comm import Comm
from ...comm.agreement import all_gather_json

_PASSES = {"cond": "", "uncond": " with the negative prompt"}  # the pipelines' name for each pass, and the log's


class StepCache:
    def __init__(self, experts: Iterable[Any], threshold: float) -> None:
        self._skipped: dict[str, list[int]] = {}
        self._states: dict[Any, Any] = {}
        for expert in experts:
            expert.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
            (hook,) = HookRegistry.check_if_exists_or_initialize(expert.blocks[0]).hooks.values()
            self._states[expert] = hook.state_manager

    def reset(self) -> None:
        """Call it before each video. The pipeline resets the cache only at its end, which cancelling skips."""
        self._skipped = {name: [] for name in _PASSES}
        for states in self._states.values():
            states.reset()

    def record_step(self, expert: Any, step: int) -> None:
        for name, skipped in self._skipped.items():
            with expert.cache_context(name):
                if not self._states[expert].get_state().should_compute:
                    skipped.append(step)

    def report(self, world: Comm, steps: int, guided: bool) -> list[str]:
        """Lines for the log. It gathers from all the ranks, since under CFG parallel each has seen only one pass."""
        ranks, lines = all_gather_json(world, self._skipped), []
        for name in _PASSES if guided else ["cond"]:
            skipped = sorted({step for theirs in ranks for step in theirs[name]})
            lines.append(f"step cache: skipped {len(skipped)} of {steps} steps{_PASSES[name]}: {skipped}")
        return lines
