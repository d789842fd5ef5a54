"""The encoder skips the layers whose output has settled, and a modified VAE keeps every call."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import seqpar
from scripts.support import oracle
from tests.support.ranks import mesh_of
from tests.wan.test_vae_bands import ALONE, narrow_vae, randn, wrap


def still(vae, frames, rows=1):
    unit = vae.config.scale_factor_spatial
    video = randn(1, 3, frames, rows * unit, 2 * unit)
    video[:, :, 1:] = 0
    return video


@torch.no_grad()
def encoded(vae, video):
    """The latents, and the arithmetic of the causal convolutions."""
    products, conv3d = [], F.conv3d

    def counting(x, weight, *rest, **options):
        out = conv3d(x, weight, *rest, **options)
        products.append(out.numel() * weight[0].numel())
        return out

    with mock.patch.object(F, "conv3d", counting):
        latents = vae.encode(video).latent_dist.parameters
    return latents, sum(products)


@pytest.mark.parametrize(
    ("name", "has_last_frame", "share"), [("A14B", False, 0.33), ("A14B", True, 0.38), ("5B", True, 0.45)]
)
def test_a_still_has_the_same_latents_bit_for_bit_for_a_part_of_the_arithmetic(name, has_last_frame, share):
    vae = narrow_vae(name).float()
    video = still(vae, 81)
    video[:, :, -1] = float(has_last_frame)
    expected, stock_flop = encoded(vae, video)
    seqpar.parallelize(vae, seqpar.init(device="cpu"))
    found, flop = encoded(vae, video)
    assert torch.equal(found, expected) and flop < share * stock_flop


def test_torchs_counter_of_arithmetic_sees_what_runs_without_it():
    vae, counts = narrow_vae("tiny").float(), []
    seqpar.parallelize(vae, seqpar.init(device="cpu"))
    for video in (still(vae, 17), randn(1, 3, 17, 8, 16)):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            vae.encode(video)
        counts.append(counter.get_total_flops())
    assert counts[0] < counts[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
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
