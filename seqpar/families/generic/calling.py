"""Call a pipeline for one request, in the same way on the ranks and in a dry run."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...options.declarations import Request
from .. import noise
from .pipeline import PipelineClass, progress_bar_owners

MakeScheduler = Callable[[Any, Request], Any]
"""Given the checkpoint's scheduler, returns a new one with the request's settings."""


class Returned(NamedTuple):
    fields: dict[str, Any]  # of the pipeline's output
    latents: Tensor | None  # after the last step, if the pipeline shows them


def intercept(owner: Any, name: str, wrapper: Callable[..., Any], *arguments: object) -> None:
    """Send calls of a method, if `owner` has it, to `wrapper(*arguments, method, ...)`. Its signature stays."""
    if (method := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, *arguments, method), method))


def shift_key(scheduler_config: Any) -> str | None:
    """The setting that holds a scheduler's flow shift, or None if it has no fixed shift."""
    if scheduler_config.get("use_dynamic_shifting") or scheduler_config.get("use_flow_sigmas") is False:
        return None
    return next((key for key in ("flow_shift", "shift") if key in scheduler_config), None)


def shifted_scheduler(stock: Any, request: Request) -> Any:
    shift = {} if request.flow_shift is None else {str(shift_key(stock.config)): request.flow_shift}
    return type(stock).from_config(stock.config, **shift)


class PipelineCaller:
    """A request's settings in the scheduler, the guider and the config last only for its own call."""

    def __init__(self, kind: PipelineClass, pipeline: Any, device: torch.device, make_scheduler: MakeScheduler) -> None:
        self.pipeline, self._kind, self._device, self._make_scheduler = pipeline, kind, device, make_scheduler
        self._scheduler, self._guider = getattr(pipeline, "scheduler", None), getattr(pipeline, "guider", None)
        self._boundary_ratio = pipeline.config.get("boundary_ratio")

    def __call__(self, request: Request, arguments: dict[str, Any], end_step: Callable[[], object]) -> Returned:
        kind, pipeline, seed, latents = self._kind, self.pipeline, request.seed or 0, None

        def after_step(running: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            nonlocal latents
            latents = tensors.get("latents")
            end_step()
            return {}  # a pipeline takes any tensor that is returned in place of one of its own

        scheduler = self._apply_settings(request)
        ours = {"generator": noise.seeded_generator(scheduler, seed), "callback_on_step_end": after_step}
        ours = {name: x for name, x in (ours | {"seed": seed, "output_type": "np"}).items() if name in kind.defaults}
        for owner in progress_bar_owners(pipeline):
            on_update = (lambda: None) if "callback_on_step_end" in ours else end_step
            vars(owner)["progress_bar"] = functools.partial(_ProgressBar, on_update)
        with noise.seeded_globals(seed, self._device):
            output = pipeline(**arguments, **ours)
        if kind.output_names is not None:
            return Returned(output.get(kind.output_names), None)
        return Returned(dict(vars(output)), latents)

    def _apply_settings(self, request: Request) -> Any:
        """Returns the request's scheduler, or None if the pipeline has none."""
        pipeline = self.pipeline
        if self._guider is not None and "guidance_scale" not in self._kind.defaults:
            scale = request.guidance_scale
            vars(pipeline)["guider"] = self._guider if scale is None else self._guider.new(guidance_scale=scale)
        if self._boundary_ratio is not None:
            ratio = request.boundary_ratio
            pipeline.register_to_config(boundary_ratio=self._boundary_ratio if ratio is None else ratio)
        if self._scheduler is not None:
            vars(pipeline)["scheduler"] = self._make_scheduler(self._scheduler, request)
        return getattr(pipeline, "scheduler", None)


class _ProgressBar(contextlib.nullcontext):  # type: ignore[type-arg]
    """Takes the place of a pipeline's tqdm bar, which is the only sign of a step in a pipeline with no callback."""

    def __init__(self, on_update: Callable[[], object], iterable: Iterable[Any] = (), total: int | None = None) -> None:
        super().__init__(self)
        self._on_update, self._iterable = on_update, iterable

    def __iter__(self) -> Iterator[Any]:
        for item in self._iterable:
            yield item
            self.update()

    def update(self, n: int = 1) -> None:
        self._on_update()

    def __getattr__(self, name: str) -> Callable[..., None]:
        """tqdm's other methods only change what is displayed."""
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None
