"""Read what a pipeline has returned: its videos or pictures, its sound, and anything else."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...media.values import Clip, Media, Sound
from ..base import RequestFailed
from .pipeline import PICTURE_FIELDS, VIDEO_FIELDS

_SOUND_FIELDS = ("audio", "sound")
# Where pipelines keep the sample rate of their sound, as paths of attributes. The first that exists is used.
_SAMPLE_RATES = ("vocoder.config.output_sampling_rate", "audio_sample_rate", "sound_tokenizer.config.sampling_rate")


def pixel_arrays(fields: dict[str, Any]) -> tuple[list[Any], bool]:
    """Each video or picture as (frames, height, width, channels), still as floats, and whether they are videos."""
    name = next((name for name in (*VIDEO_FIELDS, *PICTURE_FIELDS) if fields.get(name) is not None), None)
    if name is None:
        raise RequestFailed(f"the pipeline returned no image or video, only {', '.join(fields)}")
    arrays = _arrays(fields[name])
    is_video = name in VIDEO_FIELDS
    if not is_video:
        return [picture[None] for array in arrays for picture in array.reshape(-1, *array.shape[-3:])], False
    if arrays[0].ndim == 3:  # a list of frames
        arrays = [np.stack(arrays)]
    return [clip for array in arrays for clip in (array if array.ndim == 5 else [array])], True


def to_media(fields: dict[str, Any], pipeline: Any) -> tuple[Media, list[str]]:
    """Returns the result, and lines for the log about the fields that are neither pixels nor tensors."""
    arrays, is_video = pixel_arrays(fields)
    sound_field = next((x for x in _SOUND_FIELDS if fields.get(x) is not None), None)
    sounds: list[Sound | None] = [None] * len(arrays)
    if sound_field is not None:
        samples = torch.as_tensor(fields[sound_field]).float().cpu().numpy()
        rate = fields.get("sampling_rate") or _sample_rate(pipeline)
        sounds = [Sound(each, int(rate)) for each in _finite(samples).reshape(len(arrays), -1, samples.shape[-1])]
    clips = [Clip(np.stack([_to_uint8(frame) for frame in array]), sound) for array, sound in zip(arrays, sounds)]
    known = {*VIDEO_FIELDS, *PICTURE_FIELDS, *_SOUND_FIELDS, "sampling_rate"}
    extras = dict[str, Tensor]()
    notes = []
    for name, value in ((name, value) for name, value in fields.items() if name not in known and value is not None):
        parts = {f"{name}.{n}": x for n, x in enumerate(value)} if isinstance(value, list) else {name: value}
        if parts and all(isinstance(x, Tensor | np.ndarray) for x in parts.values()):
            extras |= {key: torch.as_tensor(x).cpu() for key, x in parts.items()}
        else:
            notes.append(f"the pipeline also returned {name}: {value!r:.2000}")
    return Media(clips, is_video, extras), notes


def _arrays(value: Any) -> list[Any]:
    """The arrays in nested lists, with their channels last."""
    if isinstance(value, list | tuple):
        return [array for part in value for array in _arrays(part)]
    if isinstance(value, Image.Image):
        return [np.asarray(value) / np.float32(255)]
    if isinstance(value, Tensor):
        value = value.float().cpu().numpy()
        return [value if value.shape[-1] <= 4 else np.moveaxis(value, -3, -1)]
    return [value]


def _finite(array: Any) -> Any:
    if not np.isfinite(array).all():
        raise RequestFailed("the result holds NaN or infinity")
    return array


def _to_uint8(frame: Any) -> Any:
    pixels = frame if frame.dtype == np.uint8 else (_finite(frame).clip(0, 1) * 255).round().astype(np.uint8)
    return pixels.repeat(3, -1) if pixels.shape[-1] == 1 else pixels


def _sample_rate(pipeline: Any) -> Any:
    for path in _SAMPLE_RATES:
        found = pipeline
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found
    raise RequestFailed(f"{type(pipeline).__name__} returned sound, and does not say at which sample rate")
