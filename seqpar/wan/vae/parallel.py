"""Run Wan's VAE exactly over all ranks of a replica. Each rank takes some rows, and exchanges edge rows with others.

To use less memory, a rank can also run its rows in several bands, one after another (see `bands.py`). A stage
that runs out of memory can be run again in more of them (see `recovery.py`).
"""

import collections
import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from ... import diffusers_private, shards
from ...comm import Comm
from ...comm.agreement import RankReport, all_gather_json, require_agreement
from ...models import fingerprint
from ...models.adapters import diffusers_compat, swap
from ...models.checks import devices
from ...models.modules import ModuleIndex
from ...torch_private import eager
from . import cost, self_test
from .bands import decode_in_bands, encode_in_bands
from .layers import RankRows, attach_layers, detach_layers, unknown_layer
from .layout import Stage, layout, split_rows
from .recovery import ExchangeCounter, StandIn

T = TypeVar("T")
Pieces = Generator[tuple[slice, slice, Tensor], None, None]

log = logging.getLogger("seqpar")

_FRAMES_PER_MESSAGE = 4  # finished pixels pass through the GPUs on their way to rank 0, so few travel at a time
_INEXACT = "this release of diffusers gives another result when its rows are split"


def set_decoder_dtype(vae: Any, dtype: torch.dtype) -> None:
    """Cast only the decoder. The encoder keeps its dtype, because its rounding would affect the whole denoising."""
    vae.post_quant_conv.to(dtype)
    vae.decoder.to(dtype)


class WrappedVae:
    """Wraps the VAE's encoder and decoder, which the VAE calls once for each chunk of frames."""

    def __init__(self, vae: Any, comm: Comm, recovers: bool = False) -> None:
        """With `recovers`, a stage that runs out of memory on any rank is run again in more bands, on all of them.

        That is for a VAE whose layers are all diffusers' own, and which runs without gradients and without tiling.
        """
        self.model = vae
        self._comm = comm
        self._exchanges = ExchangeCounter(comm)
        self._ranks = RankRows(self._exchanges)
        self._recovers = recovers
        self._splits_exactly = True
        self._is_in_stage = False  # whether this rank's rows have been cut for all the chunks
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
        """If this release of diffusers does not split exactly, the VAE runs whole on every rank, and refuses bands."""
        self._splits_exactly = self_test.splits_exactly(self.model, _split_unchecked)
        self._attach()

    def set_bands(self, encode_bands: int, decode_bands: int) -> None:
        """Refuses bands that cannot be used now, and not after the denoising."""
        if max(encode_bands, decode_bands) > 1 and not self._splits_exactly:
            raise UsageError(f"this request fits only with the VAE in bands, which it cannot run in, as {_INEXACT}")
        self.encode_bands, self.decode_bands = encode_bands, decode_bands

    def _attach(self) -> None:
        for coder in self._coders:
            swap.attach(coder, self)
            if self._splits_exactly:
                # The encoder keeps diffusers' layout, and so its rounding, which would steer the whole denoising.
                attach_layers(coder, self._ranks, channels_last=coder is self._coders[1])
        diffusers_private.replace_vae_stages(self.model, self._encode, self._decode)

    def detach(self) -> None:
        for coder in self._coders:
            swap.detach(coder)
            detach_layers(coder)
        diffusers_private.restore_vae_stages(self.model)

    def __call__(
        self, coder: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_in_stage:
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
        obstacle = self._obstacle(coder)
        bands = self.encode_bands if coder is self._coders[0] else self.decode_bands
        # The halo exchange has no backward pass.
        training = torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in coder.parameters()))

        def report() -> RankReport:
            devices.check_own_gpu("the VAE", comm.device, ModuleIndex(coder), x)
            fields = {"a layer of your own": obstacle, "grad mode": training, "running in bands": bands > 1}
            fields |= fingerprint.describe_inputs((x,), {})
            if not diffusers_compat.hooks_of(list(coder.modules())):  # offloading to disk leaves weights uninitialised
                fields["the weights' checksum"] = fingerprint.weights_checksum(coder)
            return fields, ()

        require_agreement(
            comm, "the call of the VAE", report, "Every rank must hold the same weights and pass the same input"
        )
        if obstacle is not None and not self._warned and comm.rank == 0:
            log.warning("seqpar: the VAE runs whole on every rank, as %s", obstacle)
            self._warned = True
        if obstacle is not None or training or odd or rows < comm.size:
            return None
        self._ranks.lengths = shards.shard_lengths(rows, comm.size)
        return shards.own_slice(x, 3, [n * unit for n in self._ranks.lengths], comm.rank)

    def _coder(self, stage: Stage) -> nn.Module:
        return self._coders[0] if stage == "encode" else self._coders[1]

    def _obstacle(self, coder: nn.Module) -> str | None:
        """Say why this encoder or decoder cannot run on some of the rows, or return None if it can."""
        if not self._splits_exactly:
            return _INEXACT
        return None if (path := unknown_layer(coder)) is None else f"its layer {path} may mix rows"

    def _own_bands(self, stage: Stage, latent_rows: int, bands: int) -> list[range]:
        """Return this rank's bands of latent rows. Call it after `_shard_rows`."""
        if obstacle := self._obstacle(self._coder(stage)):
            raise UsageError(f"the VAE cannot {stage} in {bands} bands, as {obstacle}")
        if self.model.use_tiling:
            raise UsageError(f"the VAE cannot {stage} in {bands} bands with tiling on. Call vae.disable_tiling()")
        if self._ranks.lengths is None:
            return split_rows(latent_rows, 1, bands)[0]
        return split_rows(latent_rows, self._comm.size, bands)[self._comm.rank]

    def _encode(self, video: Tensor) -> Tensor:
        """Takes the place of the VAE's `_encode`: the mean and log-variance of the latents, whole on every rank."""
        vae = self.model
        if self.encode_bands == 1 and not self._recovers:
            try:
                return diffusers_private.stock_encode(vae, video)
            finally:
                vae.clear_cache()  # diffusers leaves it full after an error, such as running out of memory

        def rehearse(twin: WrappedVae, bands: int) -> None:
            twin._encode_own_rows(video.to("meta"), own.to("meta"), bands)

        *_, patch, unit = layout(vae.config, "encode")
        with self._stage("encode", video, patch) as own:
            work = functools.partial(self._encode_own_rows, video, own)
            return self._ranks.gather(self._run("encode", video.shape[3] // unit, work, rehearse), 3)

    def _encode_own_rows(self, video: Tensor, own: Tensor, bands: int) -> Tensor:
        """A band reaches past this rank's rows, `own`, so it reads from the whole `video`."""
        vae = self.model
        if bands == 1:
            return diffusers_private.stock_encode(vae, own)
        unit = layout(vae.config, "encode").pixels_per_latent
        rows, odd = divmod(video.shape[3], unit)
        if odd:
            raise UsageError(f"to encode in bands, the height must be a multiple of {unit}, not {video.shape[3]}")
        own_bands = self._own_bands("encode", rows, bands)
        return vae.quant_conv(encode_in_bands(vae, self._coders[0], video, own_bands, self._ranks))

    def _decode(self, latents: Tensor, return_dict: bool = True) -> Any:
        """Takes the place of the VAE's `_decode`: the video from -1 to 1, whole on every rank."""
        vae = self.model
        if vae.post_quant_conv.weight.dtype != vae.quant_conv.weight.dtype:  # by `set_decoder_dtype`
            latents = latents.to(vae.post_quant_conv.weight.dtype)
        if self.decode_bands == 1 and not self._recovers:
            return diffusers_private.stock_decode(vae, latents, return_dict)
        from diffusers.models.autoencoders.vae import DecoderOutput

        def assemble(own: Tensor, pieces: Pieces) -> Tensor:
            video = None
            for frames, rows, piece in pieces:
                if frames == slice(None):
                    return piece
                video = own.new_empty(len(own), 3, *self._decoded_size(own)) if video is None else video
                video[:, :, frames, rows] = piece
            assert video is not None
            return video

        with self._stage("decode", latents) as own:
            video = self._ranks.gather(self._decode_own_rows(own, latents.shape[3], assemble), 3)
        return DecoderOutput(video) if return_dict else (video,)

    def _decode_own_rows(self, own: Tensor, latent_rows: int, consume: Callable[[Tensor, Pieces], T]) -> T:
        def work(bands: int) -> T:
            with contextlib.closing(self._decoded_pieces(own, latent_rows, bands)) as pieces:
                return consume(own, pieces)

        def rehearse(twin: WrappedVae, bands: int) -> None:
            collections.deque(twin._decoded_pieces(own.to("meta"), latent_rows, bands), maxlen=0)

        return self._run("decode", latent_rows, work, rehearse)

    def _decoded_pieces(self, own: Tensor, latent_rows: int, bands: int) -> Pieces:
        """Yield this rank's rows of the video, each piece with its frames and rows. In one band it is one piece."""
        vae = self.model
        if bands == 1:
            yield slice(None), slice(None), diffusers_private.stock_decode(vae, own).sample
        else:
            own_bands = self._own_bands("decode", latent_rows, bands)
            yield from decode_in_bands(vae, self._coders[1], own, own_bands, self._ranks)

    @contextlib.contextmanager
    def _stage(self, stage: Stage, x: Tensor, patch: int = 1) -> Generator[Tensor, None, None]:
        """Cut this rank's rows of `x` once for all the chunks, and yield them."""
        own = self._shard_rows(self._coder(stage), x, patch)
        self._is_in_stage = True
        try:
            yield x if own is None else own
        finally:
            self._is_in_stage = False
            self._ranks.lengths = None
            self.model.clear_cache()  # diffusers leaves it full after an error, such as running out of memory

    def _run(
        self, stage: Stage, latent_rows: int, work: Callable[[int], T], rehearse: Callable[["WrappedVae", int], None]
    ) -> T:
        """Return `work(bands)`. `rehearse` makes the same exchanges on a VAE without data."""
        bands = self.encode_bands if stage == "encode" else self.decode_bands
        if not self._recovers or self._obstacle(self._coder(stage)) is not None:
            return work(bands)
        height = latent_rows * layout(self.model.config, stage).pixels_per_latent
        choices = cost.band_choices(self.model.config, stage, height, self._comm.size)
        _release_large_cache(self._comm.device)
        while True:
            results, reason = [], None
            self._exchanges.posted = 0
            try:
                results.append(work(bands))
            except torch.OutOfMemoryError as error:
                reason = str(error)
            if reason is not None:
                self._free_memory()
                if self._ranks.lengths is not None:
                    rehearse(self._stand_in(), bands)
            reasons = all_gather_json(self._comm, reason)
            if reasons == [None] * len(reasons):
                return results[0]
            results.clear()
            self._free_memory()
            if bands >= choices[-1]:
                first = next(each for each in reasons if each is not None)
                raise torch.OutOfMemoryError(f"the VAE cannot {stage} even in {bands} bands: {first}")
            bands = next((more for more in choices if more >= 2 * bands), choices[-1])
            if self._comm.rank == 0:
                log.warning("seqpar: the VAE ran out of memory, so it %ss again in %d bands", stage, bands)

    def _free_memory(self) -> None:
        self.model.clear_cache()
        gc.collect()  # the error's traceback holds the layers' tensors, in cycles
        torch.cuda.empty_cache()

    def _stand_in(self) -> "WrappedVae":
        """This VAE without data. It posts the exchanges that this rank has not reached."""
        vae = self.model
        with torch.device("meta"):
            empty = self_test.stock_class(vae).from_config(vae.config).eval()
        for name, module in empty.named_children():
            module.to(next(vae.get_submodule(name).parameters()).dtype)
        twin = WrappedVae(empty, StandIn(self._comm, skipped=self._exchanges.posted))
        twin._attach()
        twin._is_in_stage = True
        twin._ranks.lengths = self._ranks.lengths
        return twin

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
        with self._stage("decode", z) as own:
            lengths = self._ranks.lengths
            pixels, finite = self._decode_own_rows(own, z.shape[3], self._collect_pixels)
        if not all(all_gather_json(comm, bool(finite))):
            raise RuntimeError("the decoded video holds NaN or infinity")
        if lengths is None:
            return pixels if comm.rank == 0 else None
        return self._join_on_rank_0(pixels, lengths)

    def _collect_pixels(self, own: Tensor, pieces: Pieces) -> tuple[Tensor, Tensor]:
        """Return what `_to_pixels` would return for this rank's rows of the video."""
        pixels = torch.empty(*self._decoded_size(own), 3, dtype=torch.uint8, device="cpu")
        all_finite = own.new_ones((), dtype=torch.bool)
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


def _split_unchecked(vae: Any, comm: Comm, bands: int) -> None:
    wrapped = WrappedVae(vae, comm, recovers=True)
    wrapped._attach()
    wrapped.set_bands(bands, bands)


def _release_large_cache(device: torch.device) -> None:
    """If most of the spare memory is in torch's cache, return it, or the VAE's small tensors would pin its segments."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if cached > torch.cuda.mem_get_info(device)[0]:
            torch.cuda.empty_cache()


def _to_pixels(video: Tensor) -> tuple[Tensor, Tensor]:
    """Convert one video in [-1, 1] to uint8 (frames, height, width, 3) on the host, and say whether it was finite."""
    finite = video.isfinite().all()
    pixels = video[0].float().div_(2).add_(0.5).mul_(255).round_().byte()
    return pixels.permute(1, 2, 3, 0).contiguous().cpu(), finite
