"""Wan's VAE over all the ranks of a replica, exactly: each takes a band of rows, and borrows its neighbours' edges."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import shards
from ...comm import Comm
from ...comm.agreement import Report, agree, share
from ...torch_private import eager
from .. import diffusers_glue, fingerprint, swap
from . import vae_layers

log = logging.getLogger("seqpar")


def is_wan_vae(module: object) -> bool:
    return any(cls.__name__ == "AutoencoderKLWan" for cls in type(module).__mro__)


def set_decoder_dtype(vae: Any, dtype: torch.dtype) -> None:
    """The encoder stays as it is, since its rounding would steer the whole denoising."""
    vae.post_quant_conv.to(dtype)
    vae.decoder.to(dtype)


class WrappedVae:
    """Around the encoder and the decoder, which the VAE calls once for each chunk of frames."""

    def __init__(self, vae: Any, comm: Comm) -> None:
        self.model, self._comm, self._bands = vae, comm, vae_layers.Bands(comm)
        # Inside a torch.compile wrapper, which the user may yet take off.
        self._coders = [getattr(coder, "_orig_mod", coder) for coder in (vae.encoder, vae.decoder)]
        self._said = False
        self.enabled = True
        # How many bands of its rows each rank runs one after another, in `vae.encode` and in `decode_frames`.
        self.encode_bands: int = 1
        self.decode_bands: int = 1

    def attach(self) -> None:
        for coder in self._coders:
            swap.attach(coder, self)
            vae_layers.attach(coder, self._bands)

    def detach(self) -> None:
        for coder in self._coders:
            swap.detach(coder)
            vae_layers.detach(coder)

    def __call__(
        self, coder: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._bands.lengths is not None:  # `decode_frames` has cut the band already
            return forward(*args, **kwargs)
        x, *rest = args
        if (band := self._cut(coder, x)) is None:
            return forward(*args, **kwargs)
        try:
            return self._bands.gather(forward(band, *rest, **kwargs), 3)
        finally:
            self._bands.lengths = None

    @eager
    def _cut(self, coder: nn.Module, x: Tensor) -> Tensor | None:
        """This rank's band of (batch, channels, frames, height, width), or None if every rank must take all of it."""
        comm = self._comm
        # Bands are whole latent rows, so that every stride-2 layer meets an even height.
        unit = 2 ** (len(self.model.config.dim_mult) - 1) if coder is self._coders[0] else 1
        rows, odd = divmod(x.shape[3], unit)
        if not self.enabled or comm.size == 1:
            return None
        foreign = vae_layers.foreign_layer(coder)
        # The halo exchange has no backward pass.
        training = torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in coder.parameters()))

        def report() -> Report:
            fields = {"a layer of your own": foreign, "grad mode": training} | fingerprint.of_inputs((x,), {})
            if not diffusers_glue.hooks_of(list(coder.modules())):  # offloading to disk leaves weights uninitialised
                fields["the weights' checksum"] = fingerprint.of_weights(coder)
            return fields, ()

        agree(comm, "the call of the VAE", report, "Every rank must hold the same weights and pass the same input")
        if foreign is not None and not self._said and comm.rank == 0:
            log.warning("seqpar: the VAE runs whole on every rank, as its layer %s may mix rows", foreign)
            self._said = True
        if foreign is not None or training or odd or rows < comm.size:
            return None
        self._bands.lengths = shards.shard_lengths(rows, comm.size)
        return shards.own_slice(x, 3, [n * unit for n in self._bands.lengths], comm.rank)

    @torch.no_grad()
    def decode_frames(self, latents: Tensor) -> Tensor | None:
        """A pipeline's latents as uint8 (frames, height, width, 3) on rank 0's host; None on the other ranks.

        Each GPU holds only its band of the video. Needs `attach`, and a VAE whose tiling is off.
        """
        vae, comm = self.model, self._comm
        mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
        z = (latents.cpu().float() * std + mean).to(comm.device, vae.post_quant_conv.weight.dtype)
        band = self._cut(self._coders[1], z)
        try:
            video, lengths = vae.decode(z if band is None else band).sample[0], self._bands.lengths or []
        finally:
            self._bands.lengths = None
        if not all(share(comm, bool(video.isfinite().all()))):
            raise RuntimeError("the decoded video holds NaN or infinity")
        pixels = video.float().div_(2).add_(0.5).mul_(255).round_().byte().permute(1, 2, 3, 0).contiguous()
        if comm.rank > 0:
            comm.exchange({0: pixels} if lengths else {}, {}).wait()
            return None
        parts, (frames, height, width, _) = [pixels.cpu()], pixels.shape
        for peer, rows in enumerate(lengths[1:], 1):
            theirs = pixels.new_empty(frames, height // lengths[0] * rows, width, 3)
            comm.exchange({}, {peer: theirs}).wait()
            parts.append(theirs.cpu())
        return torch.cat(parts, 1)
