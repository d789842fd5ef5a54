"""One run of a sampler, in which only the innermost call of the denoiser is spread.

Samplers, guidance, step caches and the progress bar all lie outside that call, so they run once, on whole tensors.
"""

import contextlib
import functools
import logging
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..torch_private import eager
from . import arguments, hooks, twins
from .comparison import Comparison
from .spreading import Arguments, Method, SpreadModel

log = logging.getLogger("seqpar")

KEY = "seqpar"  # of our wrappers, among ComfyUI's
_OUTSIDE_THE_DENOISER = ("wrappers", "callbacks", "easycache")  # options that only the code around its call reads
_ATTENTION_OVERRIDE = "optimized_attention_override"
_SUMMARY_LINES = 6


class Settings(NamedTuple):
    """What one node was given."""

    devices: tuple[torch.device, ...]
    backend: str
    show: Callable[[str], None]


def sample(settings: Settings, executor: Any, noise: Any, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI's OUTER_SAMPLE wrapper. The guider has the final patcher, and options that are its own for this run."""
    guider = executor.class_obj
    patcher = guider.model_patcher
    twins.check_mirrorable(patcher)
    own = patcher.load_device
    if (own.type, own.index or 0) != (settings.devices[0].type, settings.devices[0].index or 0):
        raise hooks.refusal(f"a later node has moved it to {own}, from {settings.devices[0]}")
    clones = twins.clones_for(patcher, settings.devices)
    needed, least = hooks.find("estimate_memory")(patcher, noise.shape, guider.conds)
    hooks.find("load_models_gpu")(clones, memory_required=needed, minimum_memory_required=least)
    with contextlib.ExitStack() as stack:
        for clone in clones:
            stack.callback(clone.cleanup)
            clone.pre_run()
        run = stack.enter_context(contextlib.closing(_Run(settings, [patcher, *clones])))
        for kind, wrapper in {"APPLY_MODEL": run.apply_model, "DIFFUSION_MODEL": run.call_denoiser}.items():
            hooks.find("add_wrapper")(hooks.find(kind), KEY, wrapper, guider.model_options, is_model_options=True)
        result = executor(noise, *args, **kwargs)
        run.show_summary()
        return result


class _Run:
    def __init__(self, settings: Settings, patchers: list[Any]) -> None:
        self._settings = settings
        self._patchers = patchers
        self._comparisons = twins.cache_for(patchers[0]).comparisons
        self._comparison = ""  # the outcome that holds for the latest call
        self._differing_attributes: frozenset[object] = frozenset()
        self._spread: SpreadModel | None = None  # made at the first call, once ComfyUI has loaded the first copy

    @property
    def _denoisers(self) -> list[nn.Module]:
        return [patcher.model.diffusion_model for patcher in self._patchers]

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's APPLY_MODEL wrapper. No cache skips a run's first call, so that must have reached the denoiser."""
        result = executor(*args, **kwargs)
        if self._spread is None:
            name = type(self._denoisers[0]).__name__
            raise hooks.refusal(f"{name} has no DIFFUSION_MODEL hook, or another node has passed it by")
        return result

    @eager
    def call_denoiser(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's DIFFUSION_MODEL wrapper."""
        denoisers = self._denoisers
        if executor.class_obj is not denoisers[0]:  # a ControlNet's own model, say
            return executor(*args, **kwargs)
        if later := executor.wrappers[executor.idx + 1 :]:  # a wrapper that was added since goes around ours too
            wrappers = [*later, self.call_denoiser]
            reordered = hooks.find("WrapperExecutor").new_class_executor(executor.original, denoisers[0], wrappers)
            return reordered.execute(*args, **kwargs)
        method = _method_of(executor.original, denoisers[0])
        twins.check_alike(denoisers)
        if self._spread is None:
            self._spread = SpreadModel(denoisers, self._settings.devices, self._settings.backend)
            self._differing_attributes = twins.differing_attributes(denoisers)
        given: Arguments = {
            "args": [_for_the_denoiser(x) for x in args],
            "kwargs": {name: _for_the_denoiser(x) for name, x in kwargs.items()},
        }
        return self._call_and_compare(self._spread, method, given)

    def _call_and_compare(self, spread: SpreadModel, method: Method, given: Arguments) -> Any:
        """A model's first call is compared with one card's, and so is its first with a new patch or setting."""
        devices, backend, _ = self._settings
        kind = devices, backend, self._differing_attributes, arguments.patches_in(given)
        if kind in self._comparisons:
            result = spread.call(method, given)
        else:
            comparison = Comparison(functools.partial(method, self._denoisers[0]), given, devices[0])
            result = spread.call(method, given)
            self._comparisons[kind] = comparison.check(result, has_8_bit_attention=backend != "auto")
            log.info("seqpar: %s: %s", type(self._denoisers[0]).__name__, self._comparisons[kind])
        self._comparison = self._comparisons[kind]
        return result

    def show_summary(self) -> None:
        if self._spread is not None:
            lines = [line.strip() for line in self._spread.explain().splitlines()]
            more = ["the console has the rest"] if len(lines) > _SUMMARY_LINES else []
            self._settings.show("\n".join([*lines[:2], self._comparison, *lines[2:_SUMMARY_LINES], *more]))

    def close(self) -> None:
        if self._spread is not None:
            self._spread.close()


def _method_of(bound: Any, denoiser: nn.Module) -> Callable[..., Any]:
    """The function to call on each copy. One that was put on the first copy alone may refer to its layers."""
    is_method = isinstance(bound, types.MethodType) and bound.__self__ is denoiser
    if not (is_method and any(bound.__func__ in vars(cls).values() for cls in type(denoiser).__mro__)):
        raise hooks.refusal(f"its forward pass has been replaced by {getattr(bound, '__qualname__', bound)}")
    return bound.__func__


def _for_the_denoiser(argument: Any) -> Any:
    """Of `transformer_options`, keep what the denoiser reads, and have its attention call torch's, which is spread."""
    if not (isinstance(argument, dict) and "wrappers" in argument):
        return argument
    options = {name: value for name, value in argument.items() if name not in _OUTSIDE_THE_DENOISER}
    return options | {_ATTENTION_OVERRIDE: functools.partial(_attend, options.get(_ATTENTION_OVERRIDE))}


def _attend(users_override: Callable[..., Any] | None, _default: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    attention = hooks.find("attention_pytorch")
    return attention(*args, **kwargs) if users_override is None else users_override(attention, *args, **kwargs)
