"""Run Wan's VAE exactly over all ranks of a replica. Each rank takes some rows, and exchanges edge rows with others.

To use less memory, a rank can also run its rows in several bands, one after another (see `bands.py`).
"""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from .... import shards
from ....comm import Comm
from ....comm.agreement import RankReport, all_gather_json, require_agreement
from ....models import fingerprint
from ....models.adapters import diffusers_compat, swap
from ....models.checks import devices
from ....models.modules import ModuleIndex
from ....torch_private import eager
from .bands import decode_in_bands, encode_in_bands
from .layers import RankRows, attach_layers, detach_layers, unknown_layer
from .layout import Stage, layout, split_rows

log = logging.getLogger("seqpar")

_FRAMES_PER_MESSAGE = 4  # finished pixels pass through the GPUs on their way to rank 0, so few travel at a time


def set_decoder_dtype(vae: Any, dtype: torch.dtype) -> None:
    """Cast only the decoder. The encoder keeps its dtype, because its rounding would affect the whole denoising."""
    vae.post_quant_conv.to(dtype)
    vae.decoder.to(dtype)


class WrappedVae:
    """Wraps the VAE's encoder and decoder, which the VAE calls once for each chunk of frames."""

    def __init__(self, vae: Any, comm: Comm) -> None:
        self.model, self._comm, self._ranks = vae, comm, RankRows(comm)
        # Take the modules inside any torch.compile wrapper, which the user may remove later.
        self._coders = [getattr(coder, "_orig_mod", coder) for coder in (vae.encoder, vae.decoder)]
        self._warned = False
        self.enabled = True
        # How many bands of its rows each rank runs one after another, when it encodes and when it decodes.
        self.encode_bands: int = 1
        self.decode_bands: int = 1

    def explain(self) -> str:
        return "a VAE runs on bands of rows, and gathers its result"

    def attach(self) -> None:
        for coder in self._coders:
            swap.attach(coder, self)
            # The encoder keeps diffusers' layout, and so its rounding, which would steer the whole denoising.
            attach_layers(coder, self._ranks, channels_last=coder is self._coders[1])
        # Offloading hooks into `encode` and `decode`, so patch the methods beneath them.
        vars(self.model).update(_encode=self._encode, _decode=self._decode)

    def detach(self) -> None:
        for coder in self._coders:
            swap.detach(coder)
            detach_layers(coder)
        vars(self.model).pop("_encode", None)
        vars(self.model).pop("_decode", None)

    def __call__(
        self, coder: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._ranks.lengths is not None:  # `decode_frames` has cut this rank's rows already
            return forward(*args, **kwargs)
        x, *rest = args
        if (own := self._shard_rows(coder, x)) is None:
            return forward(*args, **kwargs)
        try:
            return self._ranks.gather(forward(own, *rest, **kwargs), 3)
        finally:
            self._ranks.lengths = None

    @eager
    def _shard_rows(self, coder: nn.Module, x: Tensor, patch: int = 1) -> Tensor | None:
        """Return this rank's rows of (batch, channels, frames, height, width), or None if no split is possible."""
        comm = self._comm
        # Ranks take whole latent rows, so that every stride-2 layer meets an even height.
        unit = patch * 2 ** (len(self.model.config.dim_mult) - 1) if coder is self._coders[0] else 1
        rows, odd = divmod(x.shape[3], unit)
        if not self.enabled or comm.size == 1:
            return None
        unknown = unknown_layer(coder)
        bands = self.encode_bands if coder is self._coders[0] else self.decode_bands
        # The halo exchange has no backward pass.
        training = torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in coder.parameters()))

        def report() -> RankReport:
            devices.check_own_gpu("the VAE", comm.device, ModuleIndex(coder), x)
            fields = {"a layer of your own": unknown, "grad mode": training, "running in bands": bands > 1}
            fields |= fingerprint.describe_inputs((x,), {})
            if not diffusers_compat.hooks_of(list(coder.modules())):  # offloading to disk leaves weights uninitialised
                fields["the weights' checksum"] = fingerprint.weights_checksum(coder)
            return fields, ()

        require_agreement(
            comm, "the call of the VAE", report, "Every rank must hold the same weights and pass the same input"
        )
        if unknown is not None and not self._warned and comm.rank == 0:
            log.warning("seqpar: the VAE runs whole on every rank, as its layer %s may mix rows", unknown)
            self._warned = True
        if unknown is not None or training or odd or rows < comm.size:
            return None
        self._ranks.lengths = shards.shard_lengths(rows, comm.size)
        return shards.own_slice(x, 3, [n * unit for n in self._ranks.lengths], comm.rank)

    def _own_bands(self, stage: Stage, latent_rows: int, bands: int) -> list[range]:
        """Return this rank's bands of latent rows. Call it after `_shard_rows`."""
        if unknown := unknown_layer(self._coders[stage == "decode"]):
            raise UsageError(f"the VAE cannot {stage} in {bands} bands, as its layer {unknown} may mix rows")
        if self.model.use_tiling:
            raise UsageError(f"the VAE cannot {stage} in {bands} bands with tiling on. Call vae.disable_tiling()")
        if self._ranks.lengths is None:
            return split_rows(latent_rows, 1, bands)[0]
        return split_rows(latent_rows, self._comm.size, bands)[self._comm.rank]

    def _encode(self, video: Tensor) -> Tensor:
        """Takes the place of the VAE's `_encode`: the mean and log-variance of the latents, whole on every rank."""
        vae, encoder = self.model, self._coders[0]
        if self.encode_bands == 1:
            try:
                return type(vae)._encode(vae, video)
            finally:
                vae.clear_cache()  # diffusers leaves it full after an error, such as running out of memory
        *_, patch, unit = layout(vae.config, "encode")
        try:
            self._shard_rows(encoder, video, patch)
            rows, odd = divmod(video.shape[3], unit)
            if odd:
                raise UsageError(f"to encode in bands, the height must be a multiple of {unit}, not {video.shape[3]}")
            bands = self._own_bands("encode", rows, self.encode_bands)
            return vae.quant_conv(self._ranks.gather(encode_in_bands(vae, encoder, video, bands, self._ranks), 3))
        finally:
            self._ranks.lengths = None

    def _decode(self, latents: Tensor, return_dict: bool = True) -> Any:
        """Takes the place of the VAE's `_decode`: the video from -1 to 1, whole on every rank."""
        vae, decoder = self.model, self._coders[1]
        if vae.post_quant_conv.weight.dtype != vae.quant_conv.weight.dtype:  # by `set_decoder_dtype`
            latents = latents.to(vae.post_quant_conv.weight.dtype)
        if self.decode_bands == 1:
            return type(vae)._decode(vae, latents, return_dict)
        from diffusers.models.autoencoders.vae import DecoderOutput

        try:
            own = self._shard_rows(decoder, latents)
            own, bands = latents if own is None else own, self._own_bands("decode", latents.shape[3], self.decode_bands)
            video = own.new_empty(len(own), 3, *self._decoded_size(own))
            for frames, rows, piece in decode_in_bands(vae, decoder, own, bands, self._ranks):
                video[:, :, frames, rows] = piece
            video = self._ranks.gather(video, 3)
        finally:
            self._ranks.lengths = None
        return DecoderOutput(video) if return_dict else (video,)

    def _decoded_size(self, latents: Tensor) -> tuple[int, int, int]:
        """The frames, height and width that these latents decode to."""
        (*_, chunks, rows, columns), (_, banded, _, unit) = latents.shape, layout(self.model.config, "decode")
        frames = 1 + (chunks - 1) * 2 ** sum(layer.temporal for block in banded for layer in block.layers)
        return frames, rows * unit, columns * unit

    @torch.no_grad()
    def decode_frames(self, latents: Tensor) -> Tensor | None:
        """Decode a pipeline's latents to uint8 (frames, height, width, 3) on rank 0's host. Other ranks return None.

        Each GPU holds only its own rows of the video, or with `decode_bands` over 1, only the piece that it has just
        made. The VAE must be attached, and its tiling must be off.
        """
        vae, comm = self.model, self._comm
        mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
        z = (latents.cpu().float() * std + mean).to(comm.device, vae.post_quant_conv.weight.dtype)
        own = self._shard_rows(self._coders[1], z)
        own, lengths = z if own is None else own, self._ranks.lengths
        try:
            if self.decode_bands == 1:
                pixels, finite = _to_pixels(vae.decode(own).sample)
            else:
                pixels, finite = self._decode_in_bands(own, self._own_bands("decode", z.shape[3], self.decode_bands))
        finally:
            self._ranks.lengths = None
            vae.clear_cache()  # diffusers leaves it full after an error, such as running out of memory
        if not all(all_gather_json(comm, bool(finite))):
            raise RuntimeError("the decoded video holds NaN or infinity")
        if lengths is None:
            return pixels if comm.rank == 0 else None
        return self._join_on_rank_0(pixels, lengths)

    def _decode_in_bands(self, latents: Tensor, bands: list[range]) -> tuple[Tensor, Tensor]:
        """Decode band by band, and return what `_to_pixels` would return for this rank's rows of the video."""
        vae, pixels = self.model, torch.empty(*self._decoded_size(latents), 3, dtype=torch.uint8, device="cpu")
        all_finite = latents.new_ones((), dtype=torch.bool)
        with contextlib.closing(decode_in_bands(vae, self._coders[1], latents, bands, self._ranks)) as pieces:
            for which_frames, which_rows, piece in pieces:
                pixels[which_frames, which_rows], finite = _to_pixels(piece)
                all_finite &= finite
        return pixels, all_finite

    def _join_on_rank_0(self, pixels: Tensor, lengths: list[int]) -> Tensor | None:
        """Collect every rank's rows of `pixels` on rank 0's host. `lengths` are the ranks' counts of latent rows."""
        comm, (frames, height, width, _) = self._comm, pixels.shape
        if comm.rank > 0:
            for piece in pixels.split(_FRAMES_PER_MESSAGE):
                comm.send_recv({0: piece.to(comm.device)}, {}).wait()
            return None
        heights = [height // lengths[0] * rows for rows in lengths]
        video = pixels.new_empty(frames, sum(heights), width, 3)
        video[:, :height] = pixels
        for peer, part in enumerate(video.split(heights, 1)[1:], 1):
            for piece in part.split(_FRAMES_PER_MESSAGE):
                received = torch.empty(piece.shape, dtype=piece.dtype, device=comm.device)
                comm.send_recv({}, {peer: received}).wait()
                piece.copy_(received)
        return video


def _to_pixels(video: Tensor) -> tuple[Tensor, Tensor]:
    """Convert one video in [-1, 1] to uint8 (frames, height, width, 3) on the host, and say whether it was finite."""
    finite = video.isfinite().all()
    pixels = video[0].float().div_(2).add_(0.5).mul_(255).round_().byte()
    return pixels.permute(1, 2, 3, 0).contiguous().cpu(), finite
