"""Run Wan's VAE exactly over all ranks of a replica. Each rank takes some rows, and exchanges edge rows with others.

To use less memory, a rank can also run its rows in several bands, one after another (see `bands.py`). A stage
that runs out of memory can be run again in more of them (see `recovery.py`).
"""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Callable, Generator
from typing import Any, Literal, TypeVar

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
from . import bands, cost, frames, repeats, self_test, stock
from .bands import RankShare
from .layers import RankRows, attach_layers, detach_layers, unknown_layer
from .layout import Stage, layout, split_rows
from .recovery import ExchangeCounter, StandIn

T = TypeVar("T")
Path = Literal["fast", "layers", "stock"]
"""How a stage runs: skipping and fusing layers, calling each of the layers, or in diffusers' own loop."""

log = logging.getLogger("seqpar")

_CALL = "the call of the VAE"
_INEXACT = "this release of diffusers gives another result when its rows are split"


def set_decoder_dtype(vae: Any, dtype: torch.dtype) -> None:
    """Cast only the decoder. The encoder keeps its dtype, because its rounding would affect the whole denoising."""
    vae.post_quant_conv.to(dtype)
    vae.decoder.to(dtype)


class WrappedVae:
    """Runs the VAE's layers itself, a whole stage at a time (see `bands.py`).

    If the user has changed the encoder or the decoder, the VAE's own loop calls it for each chunk of frames, and this
    splits each such call.
    """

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
        # Take the modules inside any torch.compile wrapper, which the user may remove later.
        self._coders = [getattr(coder, "_orig_mod", coder) for coder in (vae.encoder, vae.decoder)]
        empty = stock.without_data(vae)
        self._stock_outlines = {"encode": stock.outline(empty.encoder), "decode": stock.outline(empty.decoder)}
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
        in_bands = self._band_count("encode" if coder is self._coders[0] else "decode") > 1
        training = _needs_gradients(coder, x)  # the halo exchange has no backward pass

        def report() -> RankReport:
            devices.check_own_gpu("the VAE", comm.device, ModuleIndex(coder), x)
            fields = {"a layer of your own": obstacle, "grad mode": training, "running in bands": in_bands}
            fields |= fingerprint.describe_inputs((x,), {})
            if not diffusers_compat.hooks_of(list(coder.modules())):  # offloading to disk leaves weights uninitialised
                fields["the weights' checksum"] = fingerprint.weights_checksum(coder)
            return fields, ()

        require_agreement(comm, _CALL, report, "Every rank must hold the same weights and pass the same input")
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

    def _band_count(self, stage: Stage) -> int:
        return self.encode_bands if stage == "encode" else self.decode_bands

    @eager
    def _choose_path(self, stage: Stage, x: Tensor) -> Path:
        """Every rank makes the same choice, even if only one of them has a hook."""
        vae, coder, in_bands = self.model, self._coder(stage), self._band_count(stage) > 1
        if not in_bands and not (self.enabled and self._splits_exactly and not vae.use_tiling):
            return "stock"
        is_plain = (
            coder is (vae.encoder if stage == "encode" else vae.decoder)
            and stock.is_unmodified(vae, coder, self._stock_outlines[stage])
            and not _needs_gradients(coder, x)
            and not (x.device.type != "meta" and torch.is_autocast_enabled(x.device.type))
        )
        if all(vote for (vote,) in require_agreement(self._comm, _CALL, lambda: ({}, [int(is_plain)]))):
            return "fast"
        return "layers" if in_bands or (self._recovers and self._obstacle(coder) is None) else "stock"

    def _encode(self, video: Tensor) -> Tensor:
        """Takes the place of the VAE's `_encode`: the mean and log-variance of the latents, whole on every rank."""
        path = "stock" if torch.compiler.is_compiling() else self._choose_path("encode", video)
        if path != "stock":
            return self.model.quant_conv(self._encode_by_layer(video, path))
        return self._in_stock_loop(diffusers_private.stock_encode, video)

    def _in_stock_loop(self, stage: Callable[..., T], *args: Any) -> T:
        try:
            return stage(self.model, *args)
        finally:
            self.model.clear_cache()  # diffusers leaves it full after an error, such as running out of memory

    @eager
    def _encode_by_layer(self, video: Tensor, path: Path) -> Tensor:
        *_, patch, unit = layout(self.model.config, "encode")
        rows, odd = divmod(video.shape[3], unit)
        if odd and self.encode_bands > 1:
            raise UsageError(f"to encode in bands, the height must be a multiple of {unit}, not {video.shape[3]}")
        with self._stage("encode", video, patch) as own:
            # They come from the whole video, because every rank must skip the same exchanges.
            found = repeats.find_repeats(video)

            def work(share: RankShare, device: torch.device) -> Tensor:
                return bands.encode(share, video.to(device), own.to(device), found)

            return self._ranks.gather(self._run("encode", path, own.device, rows, work), 3)

    def _decode(self, latents: Tensor, return_dict: bool = True) -> Any:
        """Takes the place of the VAE's `_decode`: the video from -1 to 1, whole on every rank."""
        vae = self.model
        if vae.post_quant_conv.weight.dtype != vae.quant_conv.weight.dtype:  # by `set_decoder_dtype`
            latents = latents.to(vae.post_quant_conv.weight.dtype)
        path = "stock" if torch.compiler.is_compiling() else self._choose_path("decode", latents)
        if path == "stock":
            return self._in_stock_loop(diffusers_private.stock_decode, latents, return_dict)
        from diffusers.models.autoencoders.vae import DecoderOutput

        video = self._decode_by_layer(vae.post_quant_conv(latents), path)
        return DecoderOutput(video) if return_dict else (video,)

    @eager
    def _decode_by_layer(self, x: Tensor, path: Path) -> Tensor:
        with self._stage("decode", x) as own:

            def work(share: RankShare, device: torch.device) -> Tensor:
                return torch.cat(list(bands.decode(share, own.to(device), finish=Tensor.contiguous)), 2)

            return self._ranks.gather(self._run("decode", path, own.device, x.shape[3], work), 3)

    @torch.no_grad()
    def decode_frames(self, latents: Tensor, sink: frames.FrameSink | None = None) -> Tensor | None:
        """Decode a pipeline's latents, and give rank 0's `sink` each chunk of 8-bit frames as soon as it is made.

        With no `sink`, rank 0 returns the video on the host. The VAE must be attached, and its tiling must be off.
        """
        if sink is None:
            self.decode_frames(latents, collected := frames.CollectedFrames())
            return collected.video
        vae, comm = self.model, self._comm
        mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
        z = (latents.cpu().float() * std + mean).to(comm.device, vae.post_quant_conv.weight.dtype)
        if (path := self._choose_path("decode", z)) != "stock":
            is_finite = self._stream_frames(vae.post_quant_conv(z), path, sink)
        else:
            video = self._in_stock_loop(diffusers_private.stock_decode, z).sample
            is_finite = video.isfinite().all()
            if (whole := frames.gather_on_rank_0(frames.to_bytes(video), None, comm)) is not None:
                sink.start(self._decoded_shape(z))
                sink.add(whole)
        if not all(all_gather_json(comm, bool(is_finite))):
            raise RuntimeError("the decoded video holds NaN or infinity")
        return None

    def _stream_frames(self, x: Tensor, path: Path, sink: frames.FrameSink) -> Tensor:
        """Returns whether this rank's rows were finite."""
        with self._stage("decode", x) as own:

            def work(share: RankShare, device: torch.device) -> Tensor:
                is_finite = torch.ones((), dtype=torch.bool, device=device)
                delivers = self._comm.rank == 0 and share.ranks is self._ranks  # a stand-in has no frames

                def finish(piece: Tensor) -> Tensor:
                    is_finite.logical_and_(piece.isfinite().all())
                    return frames.to_bytes(piece)

                if delivers:
                    sink.start(self._decoded_shape(x))
                for chunk in bands.decode(share, own.to(device), finish):
                    whole = frames.gather_on_rank_0(chunk, share.ranks.lengths, share.ranks.comm)
                    if delivers and whole is not None:
                        sink.add(whole)
                return is_finite

            return self._run("decode", path, own.device, x.shape[3], work)

    def _decoded_shape(self, latents: Tensor) -> tuple[int, int, int, int]:
        """The frames, height, width and channels that these latents decode to."""
        (*_, chunks, rows, columns), (_, banded, patch, unit) = latents.shape, layout(self.model.config, "decode")
        count = 1 + (chunks - 1) * 2 ** sum(layer.temporal for block in banded for layer in block.layers)
        return count, rows * unit, columns * unit, banded[-1].layers[-1].channels_out // patch**2

    @contextlib.contextmanager
    def _stage(self, stage: Stage, x: Tensor, patch: int = 1) -> Generator[Tensor, None, None]:
        """Cut this rank's rows of `x` once for all the chunks, and yield them."""
        own = self._shard_rows(self._coder(stage), x, patch)
        try:
            yield x if own is None else own
        finally:
            self._ranks.lengths = None

    def _share(self, stage: Stage, path: Path, latent_rows: int, count: int) -> RankShare:
        """This rank's part in a run with `count` bands. Call it inside `_stage`."""
        own_bands = None
        if count > 1:
            if obstacle := self._obstacle(self._coder(stage)):
                raise UsageError(f"the VAE cannot {stage} in {count} bands, as {obstacle}")
            if self.model.use_tiling:
                raise UsageError(f"the VAE cannot {stage} in {count} bands with tiling on. Call vae.disable_tiling()")
            rank, size = (0, 1) if self._ranks.lengths is None else (self._comm.rank, self._comm.size)
            own_bands = split_rows(latent_rows, size, count)[rank]
        return RankShare(self.model.config, self._coder(stage), self._ranks, own_bands, is_unmodified=path == "fast")

    def _run(
        self,
        stage: Stage,
        path: Path,
        device: torch.device,
        latent_rows: int,
        work: Callable[[RankShare, torch.device], T],
    ) -> T:
        """Return the result of `work`, which is run again in more bands if it may be and must be."""
        count = self._band_count(stage)
        if not self._recovers:
            return work(self._share(stage, path, latent_rows, count), device)
        height = latent_rows * layout(self.model.config, stage).pixels_per_latent
        choices = cost.band_choices(self.model.config, stage, height, self._comm.size)
        _release_large_cache(self._comm.device)
        while True:
            share = self._share(stage, path, latent_rows, count)
            results, reason = [], None
            self._exchanges.posted = 0
            try:
                results.append(work(share, device))
            except torch.OutOfMemoryError as error:
                reason = str(error)
            if reason is not None:
                _free_memory()
                if self._ranks.lengths is not None:
                    work(self._stand_in(stage, share), torch.device("meta"))
            reasons = all_gather_json(self._comm, reason)
            if reasons == [None] * len(reasons):
                return results[0]
            results.clear()
            _free_memory()
            if count >= choices[-1]:
                first = next(each for each in reasons if each is not None)
                raise torch.OutOfMemoryError(f"the VAE cannot {stage} even in {count} bands: {first}")
            count = next((more for more in choices if more >= 2 * count), choices[-1])
            if self._comm.rank == 0:
                log.warning("seqpar: the VAE ran out of memory, so it %ss again in %d bands", stage, count)

    def _stand_in(self, stage: Stage, share: RankShare) -> RankShare:
        """The same share of a VAE without data. It posts the exchanges that this rank has not reached."""
        empty = stock.without_data(self.model)
        coder = empty.encoder if stage == "encode" else empty.decoder
        ranks = RankRows(StandIn(self._comm, skipped=self._exchanges.posted), self._ranks.lengths)
        attach_layers(coder, ranks, channels_last=stage == "decode")
        return dataclasses.replace(share, coder=coder, ranks=ranks)


def _needs_gradients(coder: nn.Module, x: Tensor) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in coder.parameters()))


def _free_memory() -> None:
    gc.collect()  # the error's traceback holds the layers' tensors, in cycles
    torch.cuda.empty_cache()


def _split_unchecked(vae: Any, comm: Comm, count: int) -> None:
    wrapped = WrappedVae(vae, comm, recovers=True)
    wrapped._attach()
    wrapped.set_bands(count, count)


def _release_large_cache(device: torch.device) -> None:
    """If most of the spare memory is in torch's cache, return it, or the VAE's small tensors would pin its segments."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if cached > torch.cuda.mem_get_info(device)[0]:
            torch.cuda.empty_cache()
