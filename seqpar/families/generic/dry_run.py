"""Run a whole request through a pipeline that has no weights.

That shows, before anything large is downloaded, whether the pipeline takes the request, what size its result has, and
how much memory each stage needs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...logs import suppress_warnings
from ...media.decoding import VideoFile
from ...options.declarations import Request
from ...planning.deployment import RequestTrace, StageTrace
from ...torch_private import FakeTensor, pytree
from ...weights import components, libraries, placement
from ..base import Family
from . import arguments, results
from .calling import PipelineCaller, intercept
from .fake_tensors import FakeRun
from .pipeline import PipelineClass

_CPU = torch.device("cpu")


class Outcome(NamedTuple):
    shape: tuple[int, int, int]  # of the result: its frames, height and width
    is_video: bool
    steps: int
    is_guided: bool | None  # if the pipeline says
    denoisers_used: frozenset[str]
    trace: RequestTrace


class Refusal(NamedTuple):
    """The pipeline raised an error that it would raise with its weights too."""

    message: str


class Untraceable(NamedTuple):
    """The pipeline raised an error that may be due to the missing weights."""

    message: str


class _Call(NamedTuple):
    """What one call of a module took and returned, so that a call with the same shapes need not run."""

    output: Any  # with a `_Shape` in place of each tensor
    peak_bytes: int
    flop: float
    attention_flop: float
    moved_bytes: float


@dataclasses.dataclass(frozen=True)
class _Shape:
    shape: torch.Size
    dtype: torch.dtype


class DryRun:
    """One thread at a time may use it. `pipeline` can be asked about its settings."""

    def __init__(self, kind: PipelineClass, family: Family, compute_dtype: torch.dtype, tiled: bool) -> None:
        self._kind = kind
        self._dtypes = functools.partial(family.dtype_of, compute_dtype=compute_dtype)
        self._run = FakeRun()
        self._calls: dict[Any, _Call] = {}
        self._stages: dict[str, StageTrace] = {}
        self._denoiser_calls: list[str] = []
        self._attention_flop = 0.0
        self._attention_shape = (0, 0, 0)
        self._leftover_bytes = 0
        with suppress_warnings():
            self.pipeline = kind.build(self._component, _CPU)
        if tiled:
            self.pipeline.vae.enable_tiling()
        intercept(getattr(self.pipeline, "video_processor", None), "postprocess_video", _postprocess_video)
        self._caller = PipelineCaller(kind, self.pipeline, _CPU, family)

    def __call__(self, request: Request, call: dict[str, Any]) -> Outcome | Refusal | Untraceable:
        """`call` is the result of `arguments.assign`."""
        run = self._run
        steps = list[None]()
        self._calls = {}
        self._stages = {}
        self._denoiser_calls = []
        self._attention_flop = 0.0
        self._attention_shape = (0, 0, 0)
        try:
            with libraries.silenced(), run.active():
                self._leftover_bytes = run.live_bytes  # an earlier run may have left tensors in a cache
                given = arguments.decoded(self._kind, call, _blank_frames)
                fields = self._caller(request, given, lambda: steps.append(None)).fields
                arrays, is_video = results.pixel_arrays(fields)
                self._end_pipeline_code("decode")
        except Exception as error:
            kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
            message = kind + " ".join(str(error).split())
            return (Untraceable if run.may_have_caused(error) else Refusal)(f"{message:.500}")
        text, *stages = (self._stages.get(name, StageTrace()) for name in ("text", "encode", "denoise", "decode"))
        attention = self._attention_flop, self._attention_shape if all(self._attention_shape) else (64, 8, 8)
        trace = RequestTrace(
            text.peak_bytes, stages[0], stages[1], stages[2], len(self._denoiser_calls) or 1, *attention
        )
        guided = getattr(self.pipeline, "do_classifier_free_guidance", None)
        return Outcome(arrays[0].shape[:3], is_video, len(steps), guided, frozenset(self._denoiser_calls), trace)

    def _component(self, name: str) -> Any:
        checkpoint = self._kind.checkpoint
        if not checkpoint.has_weights(name):
            return components.load(checkpoint, name)
        model = components.empty_model(checkpoint, name)
        dtype = self._dtypes(name)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        dtype_of = functools.partial(placement.parameter_dtype, model, dtype=dtype)
        if components.is_from_transformers(checkpoint, name):  # it keeps layers in float32 only for float16
            dtype_of = lambda _: dtype  # type: ignore[assignment] # noqa: E731
            model.generate = self._generate
        self._run.make_fake(
            model, {key: dtype_of(key) if x.is_floating_point() else x.dtype for key, x in parameters.items()}
        )
        placement.cast_buffers(model, dtype)
        if name == "vae":
            for method in ("encode", "decode"):
                intercept(model, method, self._call_stage, method, name)
            return model
        for block in placement.repeated_blocks(model).values():
            weights = type(block), tuple(x.shape for x in block.parameters())
            intercept(block, "forward", self._call_once, weights)
        if name in checkpoint.denoisers:
            intercept(model, "forward", self._call_stage, "denoise", name)
        return model

    def _generate(self, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the place of a prompt rewriter's `generate`. It repeats the prompt and samples nothing."""
        self._run.read_fake_values = True
        return (args[0] if args else kwargs["input_ids"]).repeat(1, 2)

    def _call_stage(self, stage: str, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a denoiser or the VAE, and add what it takes to its stage."""
        run = self._run
        self._end_pipeline_code("denoise" if self._denoiser_calls else "text")
        held = run.live_bytes
        flop, attention_flop, moved_bytes = run.flop, run.attention_flop, run.moved_bytes
        run.largest_attention = (0, 0, 0)
        if stage == "denoise":
            self._denoiser_calls.append(name)
            result = self._call_once(name, function, *args, **kwargs)
            self._attention_flop += run.attention_flop - attention_flop
            self._attention_shape = max(self._attention_shape, run.largest_attention)
        else:
            result = function(*args, **kwargs)
        before = self._stages.get(stage, StageTrace())
        sizes = max(before.held_bytes, held - self._leftover_bytes), max(before.peak_bytes, run.peak_bytes - held)
        self._stages[stage] = StageTrace(
            *sizes, before.flop + run.flop - flop, before.moved_bytes + run.moved_bytes - moved_bytes
        )
        run.peak_bytes = run.live_bytes
        return result

    def _end_pipeline_code(self, stage: str) -> None:
        """Add to a stage the peak of what ran since the last call of a denoiser or the VAE. Every rank holds that."""
        peak = self._run.peak_bytes - self._leftover_bytes
        before = self._stages.get(stage, StageTrace())
        if stage == "denoise":
            self._stages[stage] = before._replace(held_bytes=max(before.held_bytes, peak))
        else:
            self._stages[stage] = before._replace(peak_bytes=max(before.peak_bytes, peak - before.held_bytes))
        self._run.peak_bytes = self._run.live_bytes

    def _call_once(self, identity: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function` only the first time that it gets these shapes. Later calls cost the same, and are not run."""
        run = self._run
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if not all(isinstance(x, Tensor | int | float | str | None) for x in leaves):
            return function(*args, **kwargs)  # the object may be a cache that it fills
        shapes = tuple(
            (x.shape, x.dtype) if isinstance(x, Tensor) else type(x) if isinstance(x, float) else x for x in leaves
        )
        key = (identity, str(structure), shapes)
        held = run.live_bytes
        if (known := self._calls.get(key)) is not None:
            run.peak_bytes = max(run.peak_bytes, held + known.peak_bytes)
            run.flop, run.attention_flop = run.flop + known.flop, run.attention_flop + known.attention_flop
            run.moved_bytes += known.moved_bytes
            return pytree.tree_map_only(_Shape, lambda x: run.like(x.shape, x.dtype), known.output)
        peak = run.peak_bytes
        flop, attention_flop, moved_bytes = run.flop, run.attention_flop, run.moved_bytes
        run.peak_bytes = held
        result = function(*args, **kwargs)
        output = pytree.tree_map_only(FakeTensor, lambda x: _Shape(x.shape, x.dtype), result)
        work = run.flop - flop, run.attention_flop - attention_flop, run.moved_bytes - moved_bytes
        self._calls[key] = _Call(output, run.peak_bytes - held, *work)
        run.peak_bytes = max(peak, run.peak_bytes)
        return result


def _blank_frames(video: VideoFile) -> list[Image.Image]:
    return [Image.new("RGB", (video.width, video.height))] * video.length


def _postprocess_video(stock: Callable[..., Any], video: Tensor, output_type: str = "np", **options: Any) -> Any:
    """diffusers' own would fill the host's memory with the whole video."""
    if output_type != "np":
        return stock(video, output_type=output_type, **options)
    batch, channels, *sizes = (video * 0.5 + 0.5).clamp(0, 1).shape
    return np.broadcast_to(np.float32(0), (batch, *sizes, channels))
