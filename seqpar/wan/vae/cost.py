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

from .layout import DEFAULTS, Block, Layer, Stage, VaeLayout, Window, layout, output_rows, split_rows, windows

CONFIGS: dict[str, dict[str, Any]] = {
    "A14B": DEFAULTS | {"scale_factor_spatial": 8},
    "5B": DEFAULTS
    | {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
    | {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16},
}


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
    `itemsize` is that of the stage's dtype (always 4 for an encode).
    """
    return _cost(_key(config), stage, frames, height, width, ranks, bands, itemsize).peak


def flop(
    config: Mapping[str, Any], stage: Stage, frames: int, height: int, width: int, ranks: int = 1, bands: int = 1
) -> float:
    """Return the floating-point operations of the convolutions and the attention, on the busiest rank."""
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
    frames = 1 + (frames - 1) // 4 * 4 if stage == "decode" else frames
    rows, columns = height // parts.pixels_per_latent, width // parts.pixels_per_latent
    ranks = ranks if rows >= ranks else 1  # with fewer rows than ranks, every rank runs all of them
    job = _StageCost(stage, parts, config["is_residual"], frames, rows, columns, ranks, itemsize)
    shares = split_rows(rows, ranks, bands)
    if bands > 1:
        costs = list(map(job.encode_in_bands if stage == "encode" else job.decode_in_bands, shares))
    else:  # the first rank has the most rows
        costs = [(job.encode_at_once if stage == "encode" else job.decode_at_once)(shares[0][0])]
    return _Cost(round(_MARGIN * max(cost.peak for cost in costs)), max(cost.flop for cost in costs))


@dataclass(frozen=True)
class _StageCost:
    """The cost model of one encode or decode. `rows` and `columns` are those of the latents."""

    stage: Stage
    parts: VaeLayout
    is_residual: bool
    frames: int
    rows: int
    columns: int
    ranks: int
    itemsize: int

    @property
    def chunks(self) -> int:
        return 1 + (self.frames - 1) // 4

    def _video_values(self, rows: int, frames: int) -> int:
        return 3 * frames * rows * self.columns * self.parts.pixels_per_latent**2

    def _latent_bytes(self, channels: int, rows: int) -> int:
        return channels * self.chunks * rows * self.columns * self.itemsize

    def _checksum_bytes(self, values: int) -> int:
        """Ranks compare a checksum of their input, for which they make two int64 tensors of up to 2**22 values."""
        return 16 * min(values, 2**22) if self.ranks > 1 else 0

    def encode_at_once(self, own: range) -> _Cost:
        """Model diffusers' own encoding loop on a rank's rows."""
        whole, banded, patch, _ = self.parts
        run = _ChunkSimulator(self, banded + whole, own, stock=True).over_chunks(4)
        video = self._video_values(self.rows, self.frames) * self.itemsize
        if patch > 1:  # patchifying copies the video
            video *= 2
        chunk = self._video_values(self.rows, min(self.frames, 4))
        checking = self._checksum_bytes(chunk)
        if self.ranks > 1 and self.chunks > 1:
            checking += run.cached + chunk * self.itemsize
        latents = self._latent_bytes(whole[-1].layers[0].channels_out, self.rows)
        return _Cost(video + latents + max(run.peak, run.cached + latents, checking), run.flop)

    def decode_at_once(self, own: range) -> _Cost:
        """Model diffusers' own decoding loop on a rank's rows."""
        whole, banded, *_ = self.parts
        run = _ChunkSimulator(self, whole + banded, own, stock=True).over_chunks(1)
        latents = self._latent_bytes(whole[0].layers[0].channels_in, self.rows + len(own))
        frame = self._video_values(len(own), 1)
        video, last_chunk = frame * self.frames, frame * min(self.frames - 1, 4)
        # While a chunk runs, the video so far is held, and from the third chunk on, the chunk before it too.
        running = run.peak + {1: 0, 2: frame}.get(self.chunks, video) * self.itemsize
        joining = run.cached + (2 * video + last_chunk) * self.itemsize
        to_uint8 = video * (11 if self.itemsize == 4 else 7)  # bytes a value, with the check for NaN or a float32 copy
        return _Cost(latents + max(running, joining, to_uint8), run.flop)

    def encode_in_bands(self, bands: list[range]) -> _Cost:
        """Model `bands.encode_in_bands` on a rank's bands."""
        whole, banded, *_ = self.parts
        own = range(bands[0].start, bands[-1].stop)
        runs = [_ChunkSimulator(self, banded, band, windows(banded, band, self.rows)).over_chunks(4) for band in bands]
        rest = _ChunkSimulator(self, whole, own).over_chunks(1)
        video = self._video_values(self.rows, self.frames)
        features = self._latent_bytes(whole[0].layers[0].channels_in, len(own))
        latents = self._latent_bytes(whole[-1].layers[0].channels_out, self.rows)
        running = features + max(rest.peak + latents, 3 * latents, *(run.peak for run in runs))
        peak = video * self.itemsize + max(running, self._checksum_bytes(video))
        return _Cost(peak, rest.flop + sum(run.flop for run in runs))

    def decode_in_bands(self, bands: list[range]) -> _Cost:
        """Model `bands.decode_in_bands` on a rank's bands."""
        whole, banded, *_ = self.parts
        own, first = range(bands[0].start, bands[-1].stop), banded[0].layers[0]
        start = _ChunkSimulator(self, whole, own).over_chunks(1)
        runs = [_ChunkSimulator(self, banded, band, windows(banded, band, self.rows)).over_chunks(1) for band in bands]
        latents = self._latent_bytes(whole[0].layers[0].channels_in, self.rows)
        features = self._latent_bytes(first.channels_in, len(windows(banded, own, self.rows)[first].reads))
        last_piece = self._video_values(len(bands[0]), min(self.frames, 4)) * self.itemsize
        peak = latents + features + max(start.peak, last_piece + max(run.peak for run in runs))
        return _Cost(peak, start.flop + sum(run.flop for run in runs))


@dataclass
class _ChunkSimulator:
    """Follows the chunks of a video through some blocks, and counts their peak memory and their arithmetic."""

    job: _StageCost
    blocks: Sequence[Block]
    band: range  # of latent rows
    windows: Mapping[Layer, Window] | None = None  # None where the ranks exchange their edges, and need no extra rows
    stock: bool = False  # diffusers' blocks keep their input, and the residual ones a copy of it too
    peak: int = 0
    flop: float = 0.0
    caches: dict[tuple[Layer, int], tuple[int, int]] = field(default_factory=dict)  # frames, and the bytes of one
    cached: int = 0

    def over_chunks(self, frames: int) -> "_ChunkSimulator":
        """Simulate the video.

        Each chunk after the first has `frames` input frames, and all from the third cost the same.
        """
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
        job, layer = self.job, self.blocks[0].layers[0]
        chunk = 0  # the input is a view of what the caller holds, unless a band of it has been patchified
        if job.stage == "encode" and self.windows is not None and job.parts.patch > 1:
            chunk = self._bytes(layer, layer.channels_in, frames, len(self._window(layer).reads))
        x = 0  # the bytes of the tensor that passes from layer to layer
        for block in self.blocks:
            block_input, held = x, chunk
            if self.stock or block.shortcut:  # the block's input is kept until the block ends
                held, x = held + block_input, 0
            if self.stock and job.is_residual and block.layers[0].path.startswith(("up_blocks", "down_blocks")):
                held += block_input
            for layer in block.layers:
                rows = self._window(layer).reads
                frames = self._layer(layer, held + x, frames, len(rows), first)
                x = self._bytes(layer, layer.channels_out, frames, len(output_rows(layer, rows)))
                x = {"up": 2 * x, "down": x // 2}.get(layer.kind, x)  # the columns change as the rows do
            if block.shortcut:
                # A shortcut makes two tensors at the higher resolution, where a first chunk is padded to two frames.
                larger = x if job.stage == "decode" else block_input
                self._note(held + x + larger * (4 if first and layer.temporal else 2))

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
            upsampled = 4 * a * channel
            if itemsize == 2:  # it is upsampled in float32, and then rounded
                self._note(held + 3 * upsampled)
            # The convolution copies its input (padded, or channels-last) and its weight.
            self._note(held + 2 * upsampled + 4 * b * channel + 9 * a * b * itemsize)
            self.flop += 2 * 9 * a * b * 4 * positions
        else:
            made = self._bytes(layer, b, frames, rows // 2) // 2
            self._note(held + a * channel + made)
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
        weight_copy = weight * itemsize if self.job.stage == "decode" else 0  # in channels-last layout
        self._note(held + a * next_frames * plane + padded + max(joined, b * frames * plane + weight_copy))
        self._cache(key, next_frames, a * plane)
        self.flop += 2 * weight * frames * plane / itemsize
