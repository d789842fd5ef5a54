"""Find a checkpoint's own pipeline class, ordinary or modular, and build it without running the folder's code."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch

from ... import diffusers_private
from ...logs import suppress_warnings
from ...options.spelling import OptionError
from ...weights import components
from ...weights.checkpoint import Checkpoint
from . import quirks

REQUIRED = inspect.Parameter.empty
PICTURE_FIELDS, VIDEO_FIELDS = ("images", "image"), ("frames", "videos", "video")  # of a pipeline's output


class PipelineClass:
    """`defaults` has each argument of the pipeline's call, with its default or `REQUIRED`."""

    def __init__(self, checkpoint: Checkpoint, name: str | None = None) -> None:
        """`name` is a class to take in place of the one that the checkpoint names."""
        self.checkpoint = checkpoint
        self.name = name or str(checkpoint.pipeline_name)
        self.quirks = quirks.of(self.name)
        if self.quirks.refusal is not None:
            raise OptionError("model_path", f"holds a {self.name}, which {self.quirks.refusal}")
        self.output_names: list[str] | None = None  # of a modular pipeline, which must be asked for them
        with suppress_warnings():
            self._class = self._diffusers_class(self.name, checkpoint.is_modular)
            self.defaults = self._modular_defaults() if checkpoint.is_modular else self._call_defaults()

    def build(self, load: Callable[[str], Any], device: torch.device) -> Any:
        """Construct the pipeline with `load(name)` for each component, and the index's other entries as they are."""
        checkpoint = self.checkpoint
        cls = diffusers_private.running_on(self._class, device)
        for name in checkpoint.components:
            components.class_of(checkpoint, name)  # refuses a class that we do not load
        if checkpoint.is_modular:
            with suppress_warnings():
                pipeline = cls(self._blocks())
                settings = {name: checkpoint.index[name] for name in pipeline.config if name in self._settings()}
                parts = {name: load(name) for name in checkpoint.components if name in pipeline.components}
                pipeline.update_components(**parts, **settings)
            return pipeline
        arguments = {}
        for name, parameter in inspect.signature(self._class).parameters.items():
            entry = checkpoint.index.get(name)
            if name in checkpoint.components:
                arguments[name] = load(name)
            elif name in checkpoint.index or parameter.default is parameter.empty:
                arguments[name] = None if entry == [None, None] else entry
        return cls(**arguments)

    def _diffusers_class(self, name: Any, is_modular: bool, base: str | None = None) -> Any:
        cls = getattr(diffusers, name, None) if isinstance(name, str) else None
        base = base or ("ModularPipeline" if is_modular else "DiffusionPipeline")
        if not (isinstance(cls, type) and issubclass(cls, getattr(diffusers, base))):
            raise OptionError(
                "model_path", f"holds a {name}, which diffusers does not have; a folder's own code is never run"
            )
        return cls

    def _blocks(self) -> Any:
        """An index names a base class, which holds no blocks, if the pipeline was saved with a choice of its blocks."""
        default = self._class.default_blocks_name
        cls = self._diffusers_class(
            self.checkpoint.index.get("_blocks_class_name", default), True, "ModularPipelineBlocks"
        )
        return (cls if cls.block_classes else self._diffusers_class(default, True, "ModularPipelineBlocks"))()

    def _settings(self) -> set[str]:
        return {spec.name for spec in self._blocks().expected_configs} & self.checkpoint.index.keys()

    def _call_defaults(self) -> dict[str, Any]:
        _, *parameters = inspect.signature(self._class.__call__).parameters.values()
        defaults = {x.name: x.default for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        self._require_pictures("output_type" in defaults and bool(defaults.keys() & {"height", "image", "video"}))
        return defaults

    def _modular_defaults(self) -> dict[str, Any]:
        blocks = self._blocks()
        self.output_names = [output.name for output in blocks.outputs]
        self._require_pictures(bool({*self.output_names} & {*PICTURE_FIELDS, *VIDEO_FIELDS}))
        return {x.name: x.default for x in blocks.inputs if x.name is not None}

    def _require_pictures(self, makes_them: bool) -> None:
        if not makes_them:
            raise OptionError("model_path", f"holds a {self.name}, which makes no image or video")


def progress_bar_owners(pipeline: Any) -> Iterator[Any]:
    """The objects whose `progress_bar` method a denoising loop calls: the pipeline, or a modular pipeline's loops."""
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        yield from (
            block for block in _all_blocks(diffusers_private.own_blocks(pipeline)) if hasattr(block, "progress_bar")
        )
    else:
        yield pipeline


def _all_blocks(block: Any) -> Iterator[Any]:
    yield block
    for inner in block.sub_blocks.values():
        yield from _all_blocks(inner)
