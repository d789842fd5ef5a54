"""Wan's VAE in less memory, exactly: the high-resolution layers run one band of rows after another.

A band starts with as many extra rows as its convolutions reach, and drops them as they are used up, so it needs nothing
from other bands or ranks. It goes through all the frames before the next band starts, because the frames that the
causal convolutions cache are a large part of the memory. The layers at the latents' resolution include an attention
over all rows, so they run on all the rows at once, split over the ranks as `layers.py` does it.

Tensors here are (batch, channels, frames, height, width).
"""

from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .layers import RankRows
from .layout import Block, Layer, Window, layout, output_rows, windows

_CACHED_FRAMES = 2


def encode_in_bands(vae: Any, encoder: nn.Module, video: Tensor, bands: Sequence[range], ranks: RankRows) -> Tensor:
    """Encode `video`, and return this rank's rows of the encoder's output. `bands` cover those latent rows."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

    whole, banded, patch, pixels_per_latent = layout(vae.config, "encode")
    chunks = [video[:, :, :1], *(video[:, :, i : i + 4] for i in range(1, video.shape[2] - 3, 4))]
    features: list[list[Tensor]] = [[] for _ in chunks]
    with ranks.suspended():
        for band in bands:
            run = _ChunkRunner(encoder, banded, windows(banded, band, video.shape[3] // pixels_per_latent))
            for chunk, parts in zip(chunks, features):
                parts.append(run(patchify(chunk[:, :, :, run.reads.start * patch : run.reads.stop * patch], patch)))
    run = _ChunkRunner(encoder, whole)
    return torch.cat([run(torch.cat(parts, 3)) for parts in features], 2)


def decode_in_bands(
    vae: Any, decoder: nn.Module, latents: Tensor, bands: Sequence[range], ranks: RankRows
) -> Generator[tuple[slice, slice, Tensor], None, None]:
    """Decode this rank's rows of `latents`, which `bands` cover, and yield the video a piece at a time.

    Each piece comes with the slice of frames, and the slice of this rank's pixel rows, that it fills.
    """
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    whole, banded, patch, pixels_per_latent = layout(vae.config, "decode")
    own = range(bands[0].start, bands[-1].stop)
    latent_rows = len(own) if ranks.lengths is None else sum(ranks.lengths)
    stored = windows(banded, own, latent_rows)[banded[0].layers[0]].reads
    run = _ChunkRunner(decoder, whole)
    features = [
        _crop(ranks.gather(run(chunk), 3), range(latent_rows), stored).clone()
        for chunk in vae.post_quant_conv(latents).split(1, 2)
    ]
    with ranks.suspended():
        for band in bands:
            run, frame = _ChunkRunner(decoder, banded, windows(banded, band, latent_rows)), 0
            rows = slice((band.start - own.start) * pixels_per_latent, (band.stop - own.start) * pixels_per_latent)
            for chunk in features:
                piece = unpatchify(run(_crop(chunk, stored, run.reads)), patch).clamp(-1, 1)
                yield slice(frame, frame + piece.shape[2]), rows, piece
                frame += piece.shape[2]


class _ChunkRunner:
    """Runs some blocks of an encoder or decoder on the consecutive chunks of a video, and holds their frame caches.

    With `windows`, a chunk is the rows `reads` of the whole, and each layer's output is cropped to its exact rows.
    """

    def __init__(self, coder: nn.Module, blocks: Sequence[Block], windows: dict[Layer, Window] | None = None) -> None:
        self._coder, self._blocks, self._windows = coder, blocks, windows
        self._caches: dict[Layer, list[Any]] = {layer: [None, None] for block in blocks for layer in block.layers}
        self._first_chunk = True

    @property
    def reads(self) -> range:
        assert self._windows is not None
        return self._windows[self._blocks[0].layers[0]].reads

    def __call__(self, x: Tensor) -> Tensor:
        for block in self._blocks:
            block_input = x if block.shortcut else None
            for layer in block.layers:
                x = self._layer(layer, x)
                if self._windows is not None:
                    reads, keeps = self._windows[layer]
                    x = _crop(x, output_rows(layer, reads), keeps)
            if block_input is not None:
                x = x + self._shortcut(block, block_input)
        self._first_chunk = False
        return x

    def _layer(self, layer: Layer, x: Tensor) -> Tensor:
        module, cache = self._coder.get_submodule(layer.path), self._caches[layer]
        if layer.kind == "attention":
            return module(x)
        if layer.kind == "norm":
            return self._coder.get_submodule("nonlinearity")(module(x))
        if layer.kind != "conv":
            return module(x, feat_cache=cache, feat_idx=[0])
        # A convolution outside diffusers' blocks leaves its cache to the caller.
        before, cache[0] = cache[0], x[:, :, -_CACHED_FRAMES:].clone()
        if before is not None and x.shape[2] < _CACHED_FRAMES:
            cache[0] = torch.cat([before[:, :, -1:], cache[0]], 2)
        return module(x, before)

    def _shortcut(self, block: Block, x: Tensor) -> Tensor:
        assert block.shortcut is not None
        module, last = self._coder.get_submodule(block.shortcut), block.layers[-1]
        if self._windows is None:
            return module(x)
        rows, keeps = self._windows[block.layers[0]].reads, self._windows[last].keeps
        if last.kind == "down":
            return module(_crop(x, rows, range(2 * keeps.start, 2 * keeps.stop)))
        reads = range(keeps.start // 2, (keeps.stop + 1) // 2)
        return _crop(module(_crop(x, rows, reads), first_chunk=self._first_chunk), output_rows(last, reads), keeps)


def _crop(x: Tensor, has: range, wanted: range) -> Tensor:
    """Return the rows `wanted` of a tensor that holds the rows `has`."""
    return x.narrow(3, wanted.start - has.start, len(wanted))
