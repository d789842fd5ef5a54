"""Wan's VAE in bands of rows."""

from unittest import mock

import diffusers
import pytest
import torch
from torch import nn

import seqpar
from scripts import model_zoo
from scripts.support import oracle
from seqpar.wan.vae import bands
from seqpar.wan.vae.parallel import WrappedVae, set_decoder_dtype
from tests.support import wan
from tests.support.ranks import mesh_of


@torch.no_grad()
def _vae(variant, rows):
    vae, unit = wan.vae(variant), 16 if variant == "TI2V" else 8
    video = torch.randn(2, 3, 9, rows * unit, 2 * unit, generator=torch.Generator().manual_seed(0))
    latents = vae.encode(video).latent_dist.parameters
    decoded = vae.decode(latents[:, :4]).sample
    mesh = mesh_of()
    seqpar.parallelize(vae, mesh)
    assert oracle.max_error(vae.encode(video).latent_dist.parameters, latents) < 1e-4
    assert oracle.max_error(vae.decode(latents[:, :4]).sample, decoded) < 1e-4
    with mock.patch.object(vae.decoder.conv_in, "forward", wraps=vae.decoder.conv_in.forward) as spy:
        assert oracle.max_error(vae.decode(latents[:, :4]).sample, decoded) < 1e-4
    return spy.call_args.args[0].shape[3]


@pytest.mark.parametrize(("ranks", "shares"), [(4, [2, 1, 1, 1]), (3, [3, 2, 2]), (3, [2, 2, 2])])
@pytest.mark.parametrize("variant", ["T2V", "TI2V"])
def test_both_vaes_equal_one_rank(on_ranks, variant, ranks, shares):
    rows = 2 if shares == [2, 2, 2] else sum(shares)  # fewer rows than ranks: each does all
    assert on_ranks(ranks, _vae, variant, rows) == shares


def small():
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=0, temperal_downsample=[False]
    )
    return model_zoo.randomise(vae).eval(), torch.randn(1, 4, 1, 6, 2, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def _compiled(steps):
    torch._dynamo.reset()
    vae, z = small()
    expected, decode = vae.decode(z).sample, vae.decode
    for step in steps.split():
        if step == "wrap":
            handle = seqpar.parallelize(vae, mesh_of())
        elif step == "in-place":
            vae.decoder.compile(backend="aot_eager")
        elif step == "wrapper":
            vae.decoder = torch.compile(vae.decoder, backend="eager")
        elif step == "method":
            decode = torch.compile(vae.decode, backend="eager")
        else:
            handle.remove() if step == "remove" else None
            assert oracle.max_error(decode(z).sample, expected) < 1e-4, step


@pytest.mark.parametrize(
    "steps", ["wrap in-place run", "wrapper run wrap run remove", "wrap wrapper run", "wrap method run"]
)
def test_compiled_before_or_after_wrapping(on_ranks, steps):
    on_ranks(2, _compiled, steps)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(3, keepdim=True)


@torch.no_grad()
def _modified():
    (vae, z), mesh = small(), mesh_of()
    seqpar.parallelize(vae, mesh)
    for layer in (Centre(), model_zoo.randomise(nn.Conv3d(4, 4, 3, padding=1))):
        reference = small()[0]
        vae.decoder.nonlinearity = reference.decoder.nonlinearity = layer
        assert oracle.max_error(vae.decode(z).sample, reference.decode(z).sample) < 1e-4
    vae.decoder.conv_out.bias += mesh.rank
    with pytest.raises(ValueError, match="the weights' checksum"):
        vae.decode(z)


def test_a_users_layers_get_whole_rows_and_differing_weights_raise(on_ranks):
    on_ranks(2, _modified)


@torch.no_grad()
def _frames(variant, rows, dtype):
    vae, mesh = wan.vae(variant), mesh_of()
    latents = torch.randn(1, 4, 2, rows, 2, generator=torch.Generator().manual_seed(0))
    expected = (vae.decode(latents * 1.5 + 0.1).sample[0].permute(1, 2, 3, 0) / 2 + 0.5) * 255
    set_decoder_dtype(vae, dtype)
    wrapped = WrappedVae(vae, mesh.groups.replica)
    wrapped.attach()
    with mock.patch.object(bands, "decode", wraps=bands.decode) as decode:
        frames = wrapped.decode_frames(latents)
    assert vae.encoder.conv_in.weight.dtype == torch.float32 and (frames is None) == (mesh.rank > 0)
    if frames is not None and dtype == torch.float32:
        assert frames.dtype == torch.uint8 and oracle.max_error(frames, expected) < 0.51
    elif frames is not None:
        assert 0.003 < oracle.relative_l2(frames, expected) < 0.1
    with pytest.raises(RuntimeError, match="NaN"):
        wrapped.decode_frames(latents * torch.nan)
    return decode.call_args.args[1].shape[3]


@pytest.mark.parametrize(
    ("variant", "rows", "dtype", "shares"),
    [("T2V", 4, torch.float32, [2, 1, 1]), ("TI2V", 5, torch.bfloat16, [2, 2, 1]), ("TI2V", 2, torch.float32, [2] * 3)],
    ids=str,
)
def test_frames_reach_rank_0_and_each_rank_decodes_only_its_band(on_ranks, variant, rows, dtype, shares):
    assert on_ranks(3, _frames, variant, rows, dtype) == shares
