"""The memory and the work of Wan's VAE, worked out from its config, for a split over ranks and into bands.

tests/wan/test_vae_cost.py holds the model to traces. cuDNN's workspace is not counted.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from . import repeats
from .chunk_cost import BlocksCost, DecoderCost, EncoderCost, Video, Work
from .layout import DEFAULTS, Layer, Stage, VaeLayout, layout, split_rows, windows

CONFIGS: dict[str, dict[str, Any]] = {
    "A14B": DEFAULTS | {"scale_factor_spatial": 8},
    "5B": DEFAULTS
    | {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
}


_CHECKSUM_BYTES = 165  # moved for each value of the input, as traced. Looking for repeats moves 10
_MARGIN = 1.01  # for small tensors that the model leaves out, such as a norm's divisors and the ranks' edge rows


def weight_bytes(config: Mapping[str, Any], decoder_itemsize: int = 4) -> int:
    """Return the bytes of the VAE's weights. The encoder's are always float32."""
    z_dim = (DEFAULTS | dict(config))["z_dim"]

    def parameters(stage: Stage, quant_channels: int) -> int:
        whole, banded, *_ = layout(config, stage)
        layers = (layer for block in whole + banded for layer in block.layers)
        return quant_channels * (quant_channels + 1) + sum(map(_parameters, layers))

    return 4 * parameters("encode", 2 * z_dim) + decoder_itemsize * parameters("decode", z_dim)


def peak_bytes(
    config: Mapping[str, Any],
    stage: Stage,
    frames: int,
    height: int,
    width: int,
    ranks: int = 1,
    bands: int = 1,
    itemsize: int = 4,
) -> int:
    """The most GPU memory that the fullest rank's tensors take beside the weights, with the stage's input and output.

    `frames`, `height` and `width` are the video's. `bands` is how many bands each rank runs one after another, and
    `itemsize` is that of the stage's dtype (always 4 for an encode). An encode's peak allows for frames that repeat.
    """
    return _cost(_key(config), stage, frames, height, width, ranks, bands, itemsize, is_still=True).peak


def work(
    config: Mapping[str, Any],
    stage: Stage,
    frames: int,
    height: int,
    width: int,
    ranks: int = 1,
    bands: int = 1,
    itemsize: int = 4,
    is_still: bool = False,
) -> Work:
    """The work of the busiest rank. `is_still` says that the video to encode is a picture followed by zeros."""
    return _cost(_key(config), stage, frames, height, width, ranks, bands, itemsize, is_still=is_still).work


def band_choices(config: Mapping[str, Any], stage: Stage, height: int, ranks: int = 1) -> list[int]:
    """The band counts worth trying, ascending from 1. Each makes the tallest band shorter than the one before."""
    rows = height // layout(config, stage).pixels_per_latent
    own = -(-rows // ranks) if rows >= ranks else rows
    fewest = {-(-own // bands): bands for bands in (32, 24, 16, 12, 8, 6, 5, 4, 3, 2, 1)}
    return sorted(fewest.values())


def _parameters(layer: Layer) -> int:
    a, b = layer.channels_in, layer.channels_out
    if layer.kind == "norm":
        return a
    if layer.kind == "conv":
        return 27 * a * b + b
    if layer.kind == "residual":
        return 27 * (a + b) * b + a + 3 * b + (a * b + b if a != b else 0)
    if layer.kind == "attention":
        return 4 * a * a + 5 * a
    time_channels = (2 * a if layer.kind == "up" else a) if layer.temporal else 0
    return 9 * a * b + b + time_channels * (3 * a + 1)


class _Cost(NamedTuple):
    peak: int
    work: Work


def _key(config: Mapping[str, Any]) -> str:
    return json.dumps({name: config.get(name, default) for name, default in DEFAULTS.items()})


@lru_cache(maxsize=1024)  # the planner asks the same question for many placements
def _cost(
    key: str, stage: Stage, frames: int, height: int, width: int, ranks: int, bands: int, itemsize: int, is_still: bool
) -> _Cost:
    parts = layout(json.loads(key), stage)
    rows, columns = height // parts.pixels_per_latent, width // parts.pixels_per_latent
    ranks = ranks if rows >= ranks else 1  # with fewer rows than ranks, every rank runs all of them
    video = Video(1 + (frames - 1) // repeats.CHUNK_FRAMES, rows, columns, ranks, itemsize)
    job = _StageCost(parts, video, in_bands=bands > 1)
    shares = split_rows(rows, ranks, bands)
    shares = shares if bands > 1 else shares[:1]  # at once, the first rank has the most rows
    costs = [job.encode(own, frames, is_still) if stage == "encode" else job.decode(own) for own in shares]
    return _Cost(round(_MARGIN * max(cost.peak for cost in costs)), max(cost.work for cost in costs))


@dataclass(frozen=True)
class _StageCost:
    """The cost of `bands.encode` or `bands.decode` on one rank's bands."""

    parts: VaeLayout
    video: Video
    in_bands: bool

    def _pixel_values(self, rows: int, frames: int) -> int:
        return 3 * frames * rows * self.video.columns * self.parts.pixels_per_latent**2

    def _latent_bytes(self, channels: int, rows: int) -> int:
        return channels * self.video.chunks * rows * self.video.columns * self.video.itemsize

    def encode(self, bands: list[range], frames: int, is_still: bool) -> _Cost:
        (whole, banded, patch, unit), video = self.parts, self.video
        own = range(bands[0].start, bands[-1].stop)
        found = repeats.repeats_of_a_still(video.chunks) if is_still else [False] * video.chunks
        settled = repeats.settled_steps(banded + whole, found)
        latents = self._latent_bytes(whole[-1].layers[0].channels_out, video.rows)
        if self.in_bands:
            band_windows = [windows(banded, band, video.rows) for band in bands]
            first, rest = repeats.split_counts(settled, len(banded))
            runs = [EncoderCost(video, banded, *each).run(4, first) for each in zip(bands, band_windows)]
            runs.append(EncoderCost(video, whole, own).run(1, rest))
            rows = max(len(each[banded[0].layers[0]].reads) for each in band_windows) * patch / unit
            features = self._latent_bytes(whole[0].layers[0].channels_in, len(own))
        else:
            runs = [EncoderCost(video, banded + whole, own).run(4, settled)]
            rows, features = len(own), 0
        patchified = self._pixel_values(1, min(frames, 4)) * rows * video.itemsize if patch > 1 else 0
        running = features + max(latents + patchified + max(run.peak for run in runs), 3 * latents)
        values = self._pixel_values(video.rows, frames)
        # Ranks compare a checksum of their input, for which they make two int64 tensors of up to 2**22 values.
        checksum = 16 * min(values, 2**22) if video.ranks > 1 else 0
        checking = Work(moved_bytes=values * (_CHECKSUM_BYTES * (video.ranks > 1) + 10 * (video.chunks > 2)))
        return _Cost(int(values * video.itemsize + max(running, checksum)), _total(runs).plus(checking))

    def decode(self, bands: list[range]) -> _Cost:
        (whole, banded, *_), video = self.parts, self.video
        own, first = range(bands[0].start, bands[-1].stop), banded[0].layers[0]
        never_settled = [0] * video.chunks
        frames = 4 * video.chunks - 3
        held = 2 * self._latent_bytes(whole[0].layers[0].channels_in, video.rows)
        chunk_before = self._pixel_values(video.rows + len(own), min(frames, 4))  # as bytes: this rank's, and gathered
        if self.in_bands:
            runs = [DecoderCost(video, banded, band, windows(banded, band, video.rows)) for band in bands]
            finished = (self._pixel_values(band.stop - own.start, frames) for band in bands)
            peaks = [run.run(1, never_settled).peak + size for run, size in zip(runs, finished)]
            # The last band's frames leave as they are made.
            peaks[-1] += chunk_before - self._pixel_values(len(bands[-1]), frames)
            runs.append(DecoderCost(video, whole, own))
            peaks.append(runs[-1].run(1, never_settled).peak)
            held += self._latent_bytes(first.channels_in, len(windows(banded, own, video.rows)[first].reads))
        else:
            runs = [DecoderCost(video, whole + banded, own)]
            peaks = [runs[0].run(1, never_settled).peak + chunk_before]
        to_bytes = Work(
            moved_bytes=64 * self._pixel_values(len(own), frames), exchanges=video.chunks * (video.ranks > 1)
        )
        return _Cost(held + max(peaks), _total(runs).plus(to_bytes))


def _total(runs: Sequence[BlocksCost]) -> Work:
    return reduce(Work.plus, (run.work for run in runs))
