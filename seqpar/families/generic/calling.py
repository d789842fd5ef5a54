"""Call a pipeline for one request, in the same way on the ranks and in a dry run."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...options.declarations import Request
from .. import noise
from ..base import Family
from ..flow_shift import shifted_scheduler
from .pipeline import PipelineClass, progress_bar_owners


class Returned(NamedTuple):
    fields: dict[str, Any]  # of the pipeline's output
    latents: Tensor | None  # after the last step, if the pipeline shows them


def intercept(owner: Any, name: str, wrapper: Callable[..., Any], *arguments: object) -> None:
    """Send calls of a method, if `owner` has it, to `wrapper(*arguments, method, ...)`. Its signature stays."""
    if (method := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.update_wrapper(functools.partial(wrapper, *arguments, method), method))


class PipelineCaller:
    """A request's settings in the scheduler, the guider and the config last only for its own call."""

    def __init__(self, kind: PipelineClass, pipeline: Any, device: torch.device, family: Family) -> None:
        self.pipeline = pipeline
        self.kind = kind
        self._device = device
        self._make_scheduler = family.make_scheduler or shifted_scheduler
        self._output_type = "latent" if family.decodes_latents else "np"
        self._scheduler = getattr(pipeline, "scheduler", None)
        self._guider = getattr(pipeline, "guider", None)
        self._boundary_ratio = pipeline.config.get("boundary_ratio")

    def __call__(self, request: Request, arguments: dict[str, Any], end_step: Callable[[], object]) -> Returned:
        kind = self.kind
        pipeline = self.pipeline
        seed = request.seed or 0
        latents = None

        def after_step(running: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            nonlocal latents
            latents = tensors.get("latents")
            end_step()
            return {}  # a pipeline takes any tensor that is returned in place of one of its own

        scheduler = self._apply_settings(request)
        ours = {"generator": noise.seeded_generator(scheduler, seed), "callback_on_step_end": after_step}
        ours |= {"seed": seed, "output_type": self._output_type}
        ours = {name: value for name, value in ours.items() if name in kind.defaults}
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
        if self._guider is not None and "guidance_scale" not in self.kind.defaults:
            scale = request.guidance_scale
            vars(pipeline)["guider"] = self._guider if scale is None else self._guider.new(guidance_scale=scale)
        if "boundary_ratio" in pipeline.config:
            ratio = request.boundary_ratio
            pipeline.register_to_config(boundary_ratio=self._boundary_ratio if ratio is None else ratio)
        if self._scheduler is not None:
            vars(pipeline)["scheduler"] = self._make_scheduler(self._scheduler, request)
        return getattr(pipeline, "scheduler", None)


class _ProgressBar(contextlib.nullcontext):  # type: ignore[type-arg]
    """Takes the place of a pipeline's tqdm bar, which is the only sign of a step in a pipeline with no callback."""

    def __init__(self, on_update: Callable[[], object], iterable: Iterable[Any] = (), total: int | None = None) -> None:
        super().__init__(self)
        self._on_update = on_update
        self._iterable = iterable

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
