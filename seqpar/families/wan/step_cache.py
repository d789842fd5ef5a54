"""`--step-cache`: diffusers' first-block cache on each expert, and a count of the steps that it skips."""

from collections.abc import Iterable
from typing import Any

import diffusers
from diffusers.hooks import HookRegistry

from ...comm import Comm
from ...comm.agreement import share

_PASSES = {"cond": "", "uncond": " with the negative prompt"}  # by Wan's pipelines' names, each with its own state


class StepCache:
    def __init__(self, experts: Iterable[Any], threshold: float) -> None:
        self._skipped: dict[str, list[int]] = {}
        self._states: dict[Any, Any] = {}
        for expert in experts:
            expert.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
            (hook,) = HookRegistry.check_if_exists_or_initialize(expert.blocks[0]).hooks.values()
            self._states[expert] = hook.state_manager

    def reset(self) -> None:
        """Before each video. The pipeline's own reset comes at its end, which one that is cancelled never reaches."""
        self._skipped = {name: [] for name in _PASSES}
        for states in self._states.values():
            states.reset()

    def note(self, expert: Any, step: int) -> None:
        for name, skipped in self._skipped.items():
            with expert.cache_context(name):
                if not self._states[expert].get_state().should_compute:
                    skipped.append(step)

    def report(self, world: Comm, steps: int, guided: bool) -> list[str]:
        """Under CFG parallel a rank has seen only one of the passes."""
        ranks, lines = share(world, self._skipped), []
        for name in _PASSES if guided else ["cond"]:
            skipped = sorted({step for theirs in ranks for step in theirs[name]})
            lines.append(f"step cache: skipped {len(skipped)} of {steps} steps{_PASSES[name]}: {skipped}")
        return lines
