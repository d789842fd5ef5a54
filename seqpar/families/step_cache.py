"""Turn on diffusers' first-block cache for each denoiser, and record the steps that it skips."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import diffusers
from diffusers.hooks import HookRegistry

from .. import diffusers_private
from ..comm import Comm
from ..comm.agreement import all_gather_json
from ..options.spelling import OptionError
from ..weights.placement import repeated_blocks
from ..weights.streaming import ActionHook

# The pipelines' names for their guidance passes, with the log's.
_PASSES = {"cond": "", "cond_uncond": "", "uncond": " with the negative prompt"}
# Blocks that diffusers has not described to its caches, each with the argument that it returns second, if any.
_SECOND_STREAMS = {"LTX2VideoTransformerBlock": "audio_hidden_states", "MiniMaxH3TransformerBlock": None}


def enable(model: Any, threshold: float) -> Any:
    """Returns the cache's hook on the first block. It works on a model with no weights too, which checks the option."""
    for cls in {type(block) for block in repeated_blocks(model).values() if type(block).__name__ in _SECOND_STREAMS}:
        diffusers_private.describe_block_to_caches(cls, _SECOND_STREAMS[cls.__name__])
    try:
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold))
    except (AttributeError, IndexError, ValueError):
        raise OptionError(
            "step_cache", f": diffusers' cache cannot skip the blocks of {type(model).__name__}"
        ) from None
    registries = (diffusers_private.hook_registry(module) for module in model.modules())
    hooks = (hook for registry in registries if isinstance(registry, HookRegistry) for hook in registry.hooks.values())
    return next(hook for hook in hooks if hasattr(hook, "threshold"))


class StepCache:
    """Each guidance pass has a cache of its own. A pipeline that does not name its passes has them counted instead."""

    def __init__(self, denoisers: Iterable[Any], threshold: float) -> None:
        self._states: list[Any] = []
        self._skipped: dict[str, list[int]] = {}
        self._named: str | None = None  # the pass that the pipeline says is running
        self._running = ""
        self._context = contextlib.ExitStack()
        self._step = self._calls = 0
        for model in denoisers:
            self._states.append(states := enable(model, threshold).state_manager)
            model.cache_context = self._naming_pass
            model.register_forward_pre_hook(ActionHook(self._start_pass, model))
            model.register_forward_hook(ActionHook(self._record_pass, states))
            model.register_forward_hook(ActionHook(self._context.close), always_call=True)

    def reset(self) -> None:
        """Call it before each request. A pipeline resets the cache only at its end, which cancelling skips."""
        self._skipped = {}
        self._step = 0
        self._calls = 0
        for states in self._states:
            states.reset()

    def end_step(self) -> None:
        self._step = self._step + 1
        self._calls = 0

    def report(self, world: Comm) -> list[str]:
        """Lines for the log. It gathers from all the ranks, since under CFG parallel each has seen only one pass."""
        ranks = all_gather_json(world, self._skipped)
        lines = []
        for name in dict.fromkeys(name for theirs in ranks for name in theirs):
            skipped = sorted({step for theirs in ranks for step in theirs.get(name, ())})
            which = _PASSES.get(name, f" in the pass {name!r}")
            lines.append(f"step cache: skipped {len(skipped)} of {self._step} steps{which}: {skipped}")
        return lines

    @contextlib.contextmanager
    def _naming_pass(self, name: str, **_: object) -> Iterator[None]:
        self._named = name
        try:
            yield
        finally:
            self._named = None

    def _start_pass(self, model: Any) -> None:
        self._calls += 1
        self._running = self._named or ("cond" if self._calls == 1 else str(self._calls))
        self._context.enter_context(type(model).cache_context(model, self._running))

    def _record_pass(self, states: Any) -> None:
        self._skipped.setdefault(self._running, []).extend(
            [] if states.get_state().should_compute else [self._step + 1]
        )
