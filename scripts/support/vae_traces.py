"""Trace Wan's VAE at its real size on meta tensors, which take the path that a GPU's do."""

import json
from typing import NamedTuple
from unittest import mock

import diffusers
import torch
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.flop_counter import flop_registry

from scripts.support.metering import Meter
from scripts.support.traffic import Traffic
from seqpar.comm import Comm, Transfer
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.models import fingerprint
from seqpar.wan.vae import cost as vae_cost
from seqpar.wan.vae import parallel as vae_module
from seqpar.wan.vae import repeats

aten = torch.ops.aten
CONFIGS = vae_cost.CONFIGS | {"tiny": json.loads((BUILT_IN / "vae/config.json").read_text())}


class Trace(NamedTuple):
    peak: int
    flop: int
    traffic: Traffic
    exchanges: int  # with other ranks
    chunks_delivered: int  # to rank 0's sink


class Silent(Comm):
    """A rank whose transfers move nothing, as meta tensors have nothing to move."""

    def all_to_all(self, send, send_sizes, receive, receive_sizes):
        return Transfer(lambda: None)

    def send_recv(self, sends, receives):
        return Transfer(lambda: None)

    def all_gather(self, x, whole):
        return Transfer(lambda: None)


class DeviceMeter(Meter):
    """Counts the meta device's bytes and arithmetic, and stands in for the values that the host reads from it."""

    flop = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (aten._local_scalar_dense.default, aten.is_nonzero.default):  # whether the video is finite
            return True
        if kwargs.get("device", getattr(args[0], "device", None)) == torch.device("cpu"):
            return torch.empty_like(args[0], device="cpu") if func is aten._to_copy.default else func(*args, **kwargs)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.convolution.default and any(x.stride(1) == 1 < x.shape[-1] for x in args[:2]):
            # cuDNN's result is then channels-last too, and the meta device's never is.
            result = result.view(len(result), *result.shape[2:], -1).movedim(-1, 1)
        if func.overloadpacket in flop_registry:
            self.flop += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        return result


class CountingSink:
    chunks = 0

    def start(self, shape):
        pass

    def add(self, frames):
        self.chunks += 1


def _fused_attention(q, k, v):
    """The kernel that a GPU picks, which never holds the scores."""
    if has_torch_function((q, k, v)):  # as for torch's own function, so that the ranks can gather their keys
        return handle_torch_function(_fused_attention, (q, k, v), q, k, v)
    return aten._scaled_dot_product_efficient_attention(q, k, v, None, False)[0]


def build(name, dtype=torch.float32):
    z_dim = CONFIGS[name]["z_dim"]
    with torch.device("meta"):
        config = CONFIGS[name] | {"latents_mean": [0.0] * z_dim, "latents_std": [1.0] * z_dim}
        vae = diffusers.AutoencoderKLWan.from_config(config).eval()
    vae_module.set_decoder_dtype(vae, dtype)
    return vae


@torch.no_grad()
def trace(name, stage, frames, height, width, ranks=1, bands=1, dtype=torch.float32, rank=0, is_still=True):
    """With `is_still`, the video to encode is taken for a picture that is followed by zeros."""
    vae = build(name, dtype)
    wrapped = vae_module.WrappedVae(vae, Silent(rank, ranks, torch.device("meta")))
    wrapped.attach()
    wrapped.encode_bands = wrapped.decode_bands = bands
    unit = vae.config.scale_factor_spatial
    found = [is_repeat and is_still for is_repeat in repeats.repeats_of_a_still(1 + frames // 4)]
    sink = CountingSink()
    with (
        mock.patch.object(vae_module, "require_agreement", lambda comm, call, report, *_: [report()[1]]),
        mock.patch.object(repeats, "find_repeats", lambda _: found),
        # The input's checksum takes memory too. The weights' is left out, as it is small and slow to trace.
        mock.patch.object(fingerprint, "_has_values", lambda x: not isinstance(x, torch.nn.Parameter)),
        mock.patch.object(vae_module, "all_gather_json", lambda _, value: [value]),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention),
        DeviceMeter() as meter,
        Traffic() as traffic,
    ):
        if stage == "encode":
            video = torch.empty(1, 3, frames, height, width, device="meta")
            vae.encode(video)
        else:
            shape = 1, vae.config.z_dim, 1 + frames // 4, height // unit, width // unit
            wrapped.decode_frames(torch.zeros(shape, device="cpu"), sink)
    return Trace(meter.peak, meter.flop, traffic, wrapped._exchanges.posted, sink.chunks)
