"""Turn on diffusers' first-block cache for each denoiser, and record the steps that it skips."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import diffusers
from diffusers.hooks import HookRegistry
from torch import Tensor

from .. import diffusers_private
from ..comm import Comm
from ..comm.agreement import all_gather_json
from ..options.spelling import OptionError
from ..torch_private import eager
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


class _InputsHook(ActionHook):
    """It also gives the action the call's arguments."""

    @eager
    def __call__(self, *given: Any) -> None:
        self._action(*given[1:])


class _Window:
    """A long video is denoised in windows or chunks, and what is cached for one must not serve the next."""

    def __init__(self) -> None:
        self._level: float | None = None
        self._shape: object = None
        self._rises: bool | None = None  # whether this model's timesteps count up or down

    def is_new(self, timestep: object, latents: object) -> bool:
        """Call it at each step. A window ends where the latents change their shape, or the timesteps start again."""
        level = float(timestep.float().mean()) if isinstance(timestep, Tensor) else None
        shape = getattr(latents, "shape", None)
        is_new = shape != self._shape
        if level is not None and self._level is not None and not is_new:
            if self._rises is None and level != self._level:
                self._rises = level > self._level
            is_new = level == self._level or (level > self._level) != self._rises
        self._level, self._shape = level, shape
        return is_new


class StepCache:
    """Each guidance pass has a cache of its own. A pipeline that does not name its passes has them counted instead."""

    def __init__(self, denoisers: Iterable[Any], threshold: float) -> None:
        self._states: list[Any] = []
        self._skipped: dict[str, list[int]] = {}
        self._named: str | None = None  # the pass that the pipeline says is running
        self._running = ""
        self._context = contextlib.ExitStack()
        self._step = self._calls = 0
        self._window = _Window()
        for model in denoisers:
            self._states.append(states := enable(model, threshold).state_manager)
            model.cache_context = self._naming_pass
            model.register_forward_pre_hook(_InputsHook(self._start_pass, model), with_kwargs=True)
            model.register_forward_hook(ActionHook(self._record_pass, states))
            model.register_forward_hook(ActionHook(self._context.close), always_call=True)

    def reset(self) -> None:
        """Call it before each request. A pipeline resets the cache only at its end, which cancelling skips."""
        self._skipped = {}
        self._step = 0
        self._calls = 0
        self._window = _Window()
        self._forget()

    def _forget(self) -> None:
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

    def _start_pass(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._calls == 1:
            given = dict(zip(inspect.signature(model.forward).parameters, args)) | kwargs
            if self._window.is_new(given.get("timestep", given.get("t")), given.get("hidden_states")):
                self._forget()
        self._running = self._named or ("cond" if self._calls == 1 else str(self._calls))
        self._context.enter_context(type(model).cache_context(model, self._running))

    def _record_pass(self, states: Any) -> None:
        self._skipped.setdefault(self._running, []).extend(
            [] if states.get_state().should_compute else [self._step + 1]
        )
