"""The encoder skips the layers whose output has settled, and a modified VAE keeps every call."""

import random

import pytest
import torch
from torch import nn

import seqpar
from scripts.support import oracle
from seqpar.torch_private import TorchDispatchMode
from seqpar.wan.vae import cost
from tests.support.ranks import mesh_of
from tests.wan.test_vae_bands import ALONE, narrow_vae, randn, wrap


def still(vae, frames, rows=1):
    unit = vae.config.scale_factor_spatial
    video = randn(1, 3, frames, rows * unit, 2 * unit)
    video[:, :, 1:] = 0
    return video


class Arithmetic(TorchDispatchMode):
    """torch's own counter adds a hook to every module, and a VAE with hooks skips nothing."""

    flop = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.convolution.default:
            self.flop += 2 * result.numel() * args[1][0].numel()
        return result


def encoded(vae, video):
    with torch.no_grad(), Arithmetic() as counter:
        return vae.encode(video).latent_dist.parameters, counter.flop


@pytest.mark.parametrize("name", ["A14B", "5B"])
@pytest.mark.parametrize("has_last_frame", [False, True])
def test_a_still_has_the_same_latents_bit_for_bit_for_a_part_of_the_arithmetic(name, has_last_frame):
    vae = narrow_vae(name).float()
    video = still(vae, 81)
    video[:, :, -1] = float(has_last_frame)
    expected, stock_flop = encoded(vae, video)
    seqpar.parallelize(vae, seqpar.init(device="cpu"))
    found, flop = encoded(vae, video)
    moving, settling = (cost.work(vae.config, "encode", *video.shape[2:], is_still=x).flop for x in (False, True))
    assert torch.equal(found, expected) and settling < 0.4 * moving
    assert flop / stock_flop == pytest.approx(settling / moving + has_last_frame * 4 / 81, abs=0.015)


@pytest.mark.parametrize("seed", range(4))
def test_any_runs_of_repeated_frames_give_the_same_latents(seed):
    """Runs of any length and at any place, of one frame or of a loop of two or four, in one of two videos or both."""
    rng, vae = random.Random(seed), narrow_vae("tiny" if seed else "A14B").float()
    video, start = randn(2, 3, 121, 24, 8), 0
    while start < 121:
        length, period = rng.choice([3, 9, 14, 23, 37, 85]), rng.choice([1, 1, 2, 4])
        which = rng.choice([slice(2), slice(2), slice(1)])
        for frame in range(start + period, min(start + length, 121)):
            video[which, :, frame] = video[which, :, frame - period]
        start += length
    expected, stock_flop = encoded(vae, video)
    wrapped = wrap(vae, ALONE, 1)
    found, flop = encoded(vae, video)
    assert torch.equal(found, expected) and flop < stock_flop
    wrapped.encode_bands = 2
    assert oracle.max_error(encoded(vae, video)[0], expected) < 1e-4


def _one_rank_sees_motion(bands):
    vae = narrow_vae("A14B")
    video = still(vae, 45, rows=5).double()
    video[:, :, 38, -1, -1] = 1
    expected, _ = encoded(vae, video)
    wrap(vae, mesh_of().groups.replica, bands)
    assert oracle.max_error(encoded(vae, video)[0], expected) < 1e-11


@pytest.mark.parametrize("bands", [1, 2])
def test_the_ranks_skip_the_same_layers(on_ranks, bands):
    on_ranks(2, _one_rank_sees_motion, bands)


def _shift(module, args, result):
    return result + 1


CHANGES = {
    "a hook on a block": lambda coder: coder.mid_block.register_forward_hook(_shift),
    "a hook on a norm": lambda coder: coder.norm_out.register_forward_hook(_shift),
    "another activation": lambda coder: setattr(coder.mid_block.resnets[0], "nonlinearity", nn.Identity()),
    "a block fewer": lambda coder: setattr(coder.mid_block, "attentions", nn.ModuleList()),
    "a forward": lambda coder: vars(coder.norm_out).update(forward=torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_the_vae_is_honoured(change):
    def results(vae):
        return vae.encode(still(vae, 17)).latent_dist.parameters, vae.decode(randn(1, 4, 2, 1, 2)).sample

    ours, theirs = narrow_vae("A14B").float(), narrow_vae("A14B").float()
    seqpar.parallelize(ours, seqpar.init(device="cpu"))
    before = results(theirs)
    for coder in (ours.encoder, ours.decoder, theirs.encoder, theirs.decoder):
        CHANGES[change](coder)
    for found, expected, unchanged in zip(results(ours), results(theirs), before):
        assert torch.equal(found, expected) and not torch.equal(found, unchanged)


@torch.no_grad()
def _hook_on_one_rank():
    vae, mesh, calls = narrow_vae("A14B").float(), mesh_of(), []
    video = still(vae, 25, rows=2)
    expected = vae.encode(video).latent_dist.parameters
    seqpar.parallelize(vae, mesh)
    if mesh.rank == 0:
        vae.encoder.conv_in.register_forward_hook(lambda *_: calls.append(None))
    assert oracle.max_error(vae.encode(video).latent_dist.parameters, expected) < 1e-4
    return len(calls)


def test_a_hook_on_one_rank_sees_every_chunk(on_ranks):
    assert on_ranks(2, _hook_on_one_rank) == [7, 0]
