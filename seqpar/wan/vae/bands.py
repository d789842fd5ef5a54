"""Encode or decode one rank's rows, at once or, exactly and in less memory, one band of rows after another.

A band starts with as many extra rows as its convolutions reach, and drops them as they are used up, so it needs nothing
from other bands or ranks. It goes through all the frames before the next band starts, because the frames that the
causal convolutions cache are a large part of the memory. The layers at the latents' resolution include an attention
over all rows, so they run on all the rows at once, split over the ranks as `layers.py` does it.

Tensors here are (batch, channels, frames, height, width).
"""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .chunks import ChunkRunner, crop
from .fused import FusedRunner
from .layers import RankRows
from .layout import Block, Layer, Window, layout, windows
from .repeats import SettlingRunner, chunks_of, settled_steps, split_counts

Windows = dict[Layer, Window]


@dataclass(frozen=True)
class RankShare:
    """One rank's part in one run of a stage."""

    config: Any  # the VAE's
    coder: nn.Module
    ranks: RankRows
    bands: Sequence[range] | None  # of this rank's latent rows, or None to run them at once
    is_unmodified: bool  # only then are the encoder's layers skipped, and the decoder's fused

    def encoded(
        self, chunks: Iterable[Tensor], settled: list[int], blocks: Sequence[Block], band_windows: Windows | None = None
    ) -> list[Tensor]:
        if self.is_unmodified:
            return SettlingRunner(self.coder, blocks, band_windows).run_all(chunks, settled)
        return list(map(ChunkRunner(self.coder, blocks, band_windows), chunks))

    def decoder(self, blocks: Sequence[Block], band_windows: Windows | None = None) -> ChunkRunner:
        if self.is_unmodified:
            return FusedRunner(self.coder, blocks, band_windows, self.ranks)
        return ChunkRunner(self.coder, blocks, band_windows)


def encode(share: RankShare, video: Tensor, own: Tensor, repeats: Sequence[bool]) -> Tensor:
    """Return this rank's rows of the encoder's output. A band reaches past the rows `own`, so it reads `video`."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

    whole, banded, patch, pixels_per_latent = layout(share.config, "encode")
    settled = settled_steps(banded + whole, repeats)
    if share.bands is None:
        return torch.cat(
            share.encoded((patchify(chunk, patch) for chunk in chunks_of(own)), settled, banded + whole), 2
        )
    settled_in_bands, settled_after = split_counts(settled, len(banded))
    by_band = []
    with share.ranks.suspended():
        for band in share.bands:
            band_windows = windows(banded, band, video.shape[3] // pixels_per_latent)
            reads = band_windows[banded[0].layers[0]].reads
            rows = video[:, :, :, reads.start * patch : reads.stop * patch]
            chunks = (patchify(chunk, patch) for chunk in chunks_of(rows))
            by_band.append(share.encoded(chunks, settled_in_bands, banded, band_windows))
    return torch.cat(share.encoded((torch.cat(parts, 3) for parts in zip(*by_band)), settled_after, whole), 2)


def decode(share: RankShare, own: Tensor, finish: Callable[[Tensor], Tensor]) -> Generator[Tensor, None, None]:
    """Yield this rank's rows of each chunk of the video, as soon as its last band has been made.

    `finish` is given each band of each chunk, from -1 to 1, and may convert it to something smaller.
    """
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    whole, banded, patch, _ = layout(share.config, "decode")
    if share.bands is None:
        run = share.decoder(whole + banded)
        for chunk in own.split(1, 2):
            yield finish(unpatchify(run(chunk), patch).clamp(-1, 1))
        return

    ranks = share.ranks
    own_rows = range(share.bands[0].start, share.bands[-1].stop)
    latent_rows = len(own_rows) if ranks.lengths is None else sum(ranks.lengths)
    stored = windows(banded, own_rows, latent_rows)[banded[0].layers[0]].reads
    outputs = map(share.decoder(whole), own.split(1, 2))
    features = [crop(ranks.gather(output, 3), range(latent_rows), stored).clone() for output in outputs]
    del outputs

    def pieces_of(band: range) -> Iterator[Tensor]:
        run = share.decoder(banded, windows(banded, band, latent_rows))
        for chunk in features:
            with ranks.suspended():
                piece = finish(unpatchify(run(crop(chunk, stored, run.reads)), patch).clamp(-1, 1))
            yield piece

    above = [collections.deque(pieces_of(band)) for band in share.bands[:-1]]
    for piece in pieces_of(share.bands[-1]):
        yield torch.cat([*(pieces.popleft() for pieces in above), piece], 3)
