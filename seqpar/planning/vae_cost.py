"""The memory and the arithmetic of Wan's VAE, worked out from its config, for a split over ranks and into bands.

The VAE runs a video in chunks: the first frame, and then four frames at a time. Each causal convolution keeps the last
two frames of its input for the next chunk. The model below follows the tensors that diffusers' layers make for a chunk,
and tests/wan/test_vae_cost.py holds it to traces. cuDNN's workspace is not counted.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from ..models.wan.vae_layout import (
    DEFAULTS,
    Block,
    Layer,
    Layout,
    Stage,
    Window,
    layout,
    output_rows,
    split_rows,
    windows,
)

CONFIGS: dict[str, dict[str, Any]] = {
    "A14B": DEFAULTS | {"scale_factor_spatial": 8},
    "5B": DEFAULTS
    | {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
}


def weight_bytes(config: Mapping[str, Any], decoder_itemsize: int = 4) -> int:
    """The encoder's weights, which are always float32, and the decoder's."""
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

    `frames`, `height` and `width` are the video's. `bands` is how many bands each rank runs one after another.
    """
    return _cost(_key(config), stage, frames, height, width, ranks, bands, itemsize).peak


def flop(
    config: Mapping[str, Any], stage: Stage, frames: int, height: int, width: int, ranks: int = 1, bands: int = 1
) -> float:
    """The arithmetic of the convolutions and the attention, on the rank that has the most."""
    return _cost(_key(config), stage, frames, height, width, ranks, bands, 4).flop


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
    flop: float


def _key(config: Mapping[str, Any]) -> str:
    return json.dumps({name: config.get(name, default) for name, default in DEFAULTS.items()})


@lru_cache(maxsize=1024)  # the planner asks the same question for many placements
def _cost(key: str, stage: Stage, frames: int, height: int, width: int, ranks: int, bands: int, itemsize: int) -> _Cost:
    config = json.loads(key)
    parts = layout(config, stage)
    rows, columns = height // parts.pixels_per_latent, width // parts.pixels_per_latent
    ranks = ranks if rows >= ranks else 1  # with fewer rows than ranks, every rank runs all of them
    job = _Job(stage, parts, config["is_residual"], frames, rows, columns, ranks, itemsize)
    shares = split_rows(rows, ranks, bands)
    costs = [job.in_bands(own) for own in shares] if bands > 1 else [job.at_once(shares[0][0])]
    return _Cost(max(cost.peak for cost in costs), max(cost.flop for cost in costs))


@dataclass(frozen=True)
class _Job:
    """One encode or decode. `rows` and `columns` are those of the latents."""

    stage: Stage
    parts: Layout
    is_residual: bool
    frames: int
    rows: int
    columns: int
    ranks: int
    itemsize: int

    @property
    def chunks(self) -> int:
        return 1 + (self.frames - 1) // 4

    def _video_bytes(self, rows: int, frames: int) -> int:
        return 3 * frames * rows * self.columns * self.parts.pixels_per_latent**2 * self.itemsize

    def _latent_bytes(self, channels: int, rows: int) -> int:
        return channels * self.chunks * rows * self.columns * self.itemsize

    def at_once(self, own: range) -> _Cost:
        """diffusers' own loop, on a rank's rows."""
        whole, banded, patch, _ = self.parts
        if self.stage == "encode":
            run = _Run(self, banded + whole, own, stock=True).over_chunks(4)
            video = self._video_bytes(self.rows, self.frames) * (2 if patch > 1 else 1)  # patchifying copies it
            latents = self._latent_bytes(whole[-1].layers[0].channels_out, self.rows)
            return _Cost(video + max(run.peak + latents, run.cached + 2 * latents), run.flop)
        run = _Run(self, whole + banded, own, stock=True).over_chunks(1)
        latents = self._latent_bytes(whole[0].layers[0].channels_in, self.rows + len(own))
        video, chunk = (
            self._video_bytes(len(own), self.frames),
            self._video_bytes(len(own), 4 if self.chunks > 1 else 0),
        )
        # The video so far and its last chunk are held while a chunk runs. Joining them makes a second copy.
        so_far = video if self.chunks > 2 else video - chunk if self.chunks == 2 else 0
        to_uint8 = video + video // self.itemsize * 7
        return _Cost(latents + max(run.peak + so_far, run.cached + 2 * video + chunk, to_uint8), run.flop)

    def in_bands(self, bands: list[range]) -> _Cost:
        """The loops of models/wan/vae_bands.py, on a rank's bands."""
        whole, banded, *_ = self.parts
        own = range(bands[0].start, bands[-1].stop)
        shared = _Run(self, whole, own).over_chunks(1)
        frames = 4 if self.stage == "encode" else 1
        runs = [_Run(self, banded, band, windows(banded, band, self.rows)).over_chunks(frames) for band in bands]
        band_peak, total = max(run.peak for run in runs), shared.flop + sum(run.flop for run in runs)
        if self.stage == "encode":
            features = self._latent_bytes(whole[0].layers[0].channels_in, len(own))
            latents = self._latent_bytes(whole[-1].layers[0].channels_out, self.rows)
            peak = features + max(band_peak, shared.peak + latents, 3 * latents)
            return _Cost(self._video_bytes(self.rows, self.frames) + peak, total)
        first = banded[0].layers[0]
        features = self._latent_bytes(first.channels_in, len(windows(banded, own, self.rows)[first].reads))
        latents = self._latent_bytes(whole[0].layers[0].channels_in, self.rows)
        return _Cost(latents + features + max(band_peak, shared.peak), total)


@dataclass
class _Run:
    """Follows the chunks of a video through some blocks, and counts their peak memory and their arithmetic."""

    job: _Job
    blocks: Sequence[Block]
    band: range  # of latent rows
    windows: Mapping[Layer, Window] | None = None  # None where the ranks exchange their edges, and need no extra rows
    stock: bool = False  # diffusers' blocks keep their input, and the residual ones a copy of it too
    peak: int = 0
    flop: float = 0.0
    caches: dict[tuple[Layer, int], tuple[int, int]] = field(default_factory=dict)  # frames, and the bytes of one
    cached: int = 0

    def over_chunks(self, frames: int) -> "_Run":
        """`frames` is the length of a chunk's input, after the first. From the third on, all chunks cost the same."""
        for chunk in range(min(self.job.chunks, 3)):
            before = self.flop
            self._chunk(frames if chunk else 1, first=chunk == 0)
        self.flop += (self.flop - before) * max(self.job.chunks - 3, 0)
        return self

    def _window(self, layer: Layer) -> Window:
        if self.windows is not None:
            return self.windows[layer]
        rows = range(self.band.start * layer.scale, self.band.stop * layer.scale)
        return Window(rows, output_rows(layer, rows))

    def _chunk(self, frames: int, first: bool) -> None:
        job, x = self.job, 0  # the bytes of the current tensor. The first one is a view of what the caller holds
        if job.stage == "encode" and self.windows is not None and job.parts.patch > 1:
            layer = self.blocks[0].layers[0]
            x = self._bytes(layer, layer.channels_in, frames, len(self._window(layer).reads))
        for block in self.blocks:
            copied = self.stock and job.is_residual and "_blocks" in block.layers[0].path
            held = 2 * x if copied else x if self.stock or block.shortcut else 0
            x = 0 if held else x
            for layer in block.layers:
                rows = self._window(layer).reads
                frames = self._layer(layer, held + x, frames, len(rows), first)
                x = self._bytes(layer, layer.channels_out, frames, len(output_rows(layer, rows)))
                x = 2 * x if layer.kind == "up" else x // 2 if layer.kind == "down" else x
            if block.shortcut:  # an average makes two copies of the block's input, and a repeat two of its output
                source = held // 2 if copied else held
                self._note(
                    held + x + 2 * (x if job.stage == "decode" else source * (2 if first and layer.temporal else 1))
                )

    def _bytes(self, layer: Layer, channels: int, frames: int, rows: int) -> int:
        return channels * frames * rows * self.job.columns * layer.scale * self.job.itemsize

    def _note(self, alive: int) -> None:
        self.peak = max(self.peak, self.cached + alive)

    def _cache(self, key: tuple[Layer, int], frames: int, frame_bytes: int) -> None:
        self.cached += (frames - self.caches.get(key, (0, 0))[0]) * frame_bytes
        self.caches[key] = frames, frame_bytes

    def _layer(self, layer: Layer, held: int, frames: int, rows: int, first: bool) -> int:
        """Count one layer, whose input is among the `held` bytes. Returns the frames of its output."""
        a, b, itemsize = layer.channels_in, layer.channels_out, self.job.itemsize
        channel = self._bytes(layer, 1, frames, rows)  # one channel of the input
        positions = channel // itemsize
        norm = 3 if itemsize == 4 else 4  # copies of its input. A 16-bit norm works in float32
        if layer.kind == "norm":
            self._note(held + norm * a * channel)
        elif layer.kind == "conv":
            self._causal_conv((layer, 0), held, a, b, frames, rows)
        elif layer.kind == "residual":
            if a != b:
                held += b * channel
                self.flop += 2 * a * b * positions
            self._note(held + norm * a * channel)
            self._causal_conv((layer, 0), held + a * channel, a, b, frames, rows)
            self._note(held + (1 + norm) * b * channel)
            self._causal_conv((layer, 1), held + b * channel, b, b, frames, rows)
        elif layer.kind == "attention":
            keys = self.job.rows * self.job.columns
            gathered = 4 * a * keys * itemsize if self.job.ranks > 1 else 0
            self._note(held + 7 * a * channel + gathered)
            self.flop += (8 * a * a + 4 * a * keys) * positions
        elif layer.kind == "up":
            if layer.temporal and not first:
                self._causal_conv((layer, 0), held, a, 2 * a, frames, rows, side=1)
                frames, channel, positions = 2 * frames, 2 * channel, 2 * positions
                held += a * channel
            # The upsampled input and a copy of it (padded, or channels-last), the weight's copy and the output.
            self._note(
                held + max((8 * a + 4 * b) * channel + 9 * a * b * itemsize, 12 * a * channel * (4 // itemsize - 1))
            )
            self.flop += 2 * 9 * a * b * 4 * positions
        else:
            made = self._bytes(layer, b, frames, rows // 2) // 2
            self._note(held + a * channel + made + 9 * a * b * itemsize)
            self.flop += 2 * 9 * a * made / itemsize
            if layer.temporal:
                self._cache((layer, 0), 1, made // frames)
            if layer.temporal and not first:
                self.flop += 3 * a * made / itemsize
                frames //= 2
        return frames

    def _causal_conv(
        self, key: tuple[Layer, int], held: int, a: int, b: int, frames: int, rows: int, side: int = 3
    ) -> None:
        """A convolution of 3 x `side` x `side`, from `a` channels to `b`, with the frame cache named `key`."""
        layer, itemsize = key[0], self.job.itemsize
        plane = self._bytes(layer, 1, 1, rows)
        cached_frames = self.caches.get(key, (0, 0))[0]
        next_frames = min(2, frames + cached_frames)
        joined = a * (frames + cached_frames) * plane if cached_frames else 0
        padded = a * (frames + 2) * (rows + side - 1) * (self.job.columns * layer.scale + side - 1) * itemsize
        weight = 3 * side * side * a * b
        self._note(held + a * next_frames * plane + padded + max(joined, b * frames * plane + weight * itemsize))
        self._cache(key, next_frames, a * plane)
        self.flop += 2 * weight * frames * plane / itemsize
