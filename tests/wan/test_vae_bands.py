"""Wan's VAE, run one band of rows after another, gives the same result as in one piece, on one rank and on several."""

import functools
from unittest import mock

import diffusers
import pytest
import torch
from torch import nn

from scripts.model_zoo import randomise
from scripts.support import oracle
from seqpar.comm.base import SingleRankComm
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.wan.vae import frames as vae_frames
from seqpar.wan.vae.cost import CONFIGS
from seqpar.wan.vae.parallel import WrappedVae, set_decoder_dtype
from tests.support.ranks import mesh_of

ALONE = SingleRankComm(torch.device("cpu"))


def narrow_vae(name):
    """An official VAE's layers with few channels, or the built-in one. In float64, a missing row cannot hide."""
    if name == "tiny":
        return diffusers.AutoencoderKLWan.from_pretrained(BUILT_IN, subfolder="vae").double()
    narrow = {"base_dim": 4, "decoder_base_dim": 4, "z_dim": 4, "latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}
    return randomise(diffusers.AutoencoderKLWan(**CONFIGS[name] | narrow)).double().eval()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def wrap(vae, comm, bands):
    wrapped = WrappedVae(vae, comm)
    wrapped.attach()
    wrapped.encode_bands = wrapped.decode_bands = bands
    return wrapped


@torch.no_grad()
def check_encode(name, rows, bands, frames=9):
    vae = narrow_vae(name)
    unit = vae.config.scale_factor_spatial
    video = randn(2, 3, frames, rows * unit, unit).double()
    video[1, :, 1:-1] = 0  # as the pipeline gives a first and a last frame
    expected = vae.encode(video).latent_dist.parameters
    wrap(vae, mesh_of().groups.replica if torch.distributed.is_initialized() else ALONE, bands)
    assert oracle.max_error(vae.encode(video).latent_dist.parameters, expected) < 1e-11


@torch.no_grad()
def check_decode(name, rows, bands, chunks=4, is_fused=True):
    vae, latents = narrow_vae(name), randn(1, 4, chunks, rows, 1)
    comm = mesh_of().groups.replica if torch.distributed.is_initialized() else ALONE
    mean, std = (torch.tensor(x).view(1, -1, 1, 1, 1) for x in (vae.config.latents_mean, vae.config.latents_std))
    upsamplers = [module for module in vae.modules() if isinstance(module, nn.Upsample)]
    for module in upsamplers:  # diffusers' own forward rounds to float32
        module.forward = functools.partial(nn.Upsample.forward, module)
    expected = vae.decode((latents * std + mean).double()).sample
    for module in upsamplers if is_fused else ():  # a decoder that has been modified is not fused
        del module.forward
    assert (expected.abs() < 1).double().mean() > 0.3  # clamping must not hide the differences
    with mock.patch.object(vae_frames, "to_bytes", wraps=vae_frames.to_bytes) as to_pixels:
        frames = wrap(vae, comm, bands).decode_frames(latents)
    assert (frames is None) == (comm.rank > 0)
    if frames is not None:
        assert frames.dtype == torch.uint8
        assert oracle.max_error(frames, (expected[0].permute(1, 2, 3, 0) / 2 + 0.5) * 255) < 0.501
    # Before it is rounded to 8 bits, the video comes a chunk of a band at a time.
    pieces = [call.args[0] for call in to_pixels.call_args_list]
    own = torch.cat([torch.cat(pieces[i : i + chunks], 2) for i in range(0, len(pieces), chunks)], 3)
    parts = expected.unflatten(3, (rows, -1)).tensor_split(comm.size if rows >= comm.size else 1, 3)
    assert oracle.max_error(own, parts[comm.rank % len(parts)].flatten(3, 4)) < 1e-11
    return len(pieces) // chunks


@pytest.mark.parametrize(("rows", "bands", "frames"), [(13, 3, 13), (5, 9, 1)])
@pytest.mark.parametrize("name", ["A14B", "5B", "tiny"])
def test_an_encode_in_bands_equals_the_whole(name, rows, bands, frames):
    check_encode(name, rows, bands, frames)


# With 44 rows, the middle band's extra rows reach neither edge of the picture.
@pytest.mark.parametrize(
    ("rows", "bands", "chunks", "is_fused"), [(44, 3, 4, True), (5, 9, 1, True), (3, 1, 4, True), (44, 3, 2, False)]
)
@pytest.mark.parametrize("name", ["A14B", "5B", "tiny"])
def test_a_decode_in_bands_equals_the_whole(name, rows, bands, chunks, is_fused):
    assert check_decode(name, rows, bands, chunks, is_fused) == min(rows, bands)


def _on_each_rank(name, rows, bands):
    check_encode(name, rows, bands)
    return check_decode(name, rows, bands, chunks=3)


@pytest.mark.parametrize(
    ("name", "rows", "bands", "ran"),
    [
        ("5B", 23, 2, [2, 2, 2]),
        ("A14B", 7, 3, [3, 2, 2]),
        ("5B", 4, 1, [1, 1, 1]),
        ("tiny", 2, 2, [2, 2, 2]),
    ],  # the last: fewer rows than ranks
    ids=str,
)
def test_bands_compose_with_uneven_rows_over_ranks(on_ranks, name, rows, bands, ran):
    assert on_ranks(3, _on_each_rank, name, rows, bands) == ran


@pytest.mark.parametrize("name", ["A14B", "5B"])
def test_a_bfloat16_decoder_is_as_accurate_in_bands(name):
    vae, latents = narrow_vae(name).float(), randn(1, 4, 2, 12, 2)
    wrapped = wrap(vae, ALONE, 1)
    expected = wrapped.decode_frames(latents)
    set_decoder_dtype(vae, torch.bfloat16)
    whole = oracle.relative_l2(wrapped.decode_frames(latents), expected)
    wrapped.decode_bands = 3
    assert 0 < oracle.relative_l2(wrapped.decode_frames(latents), expected) < 1.5 * whole


@pytest.mark.parametrize("bands", [1, 2])
def test_a_failure_leaves_no_frame_cache(bands):
    vae = narrow_vae("tiny").float()
    vae.clear_cache()
    wrapped = wrap(vae, ALONE, bands)
    with pytest.raises(RuntimeError, match="NaN"):
        wrapped.decode_frames(randn(1, 4, 2, 4, 2) * torch.nan)
    for coder in (vae.encoder, vae.decoder):
        coder.conv_out.register_forward_hook(mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        wrapped.decode_frames(randn(1, 4, 2, 4, 2))
    assert all(x is None for x in vae._feat_map)
    with pytest.raises(torch.OutOfMemoryError):
        vae.encode(randn(1, 3, 5, 32, 16))
    assert all(x is None for x in vae._enc_feat_map)


def test_what_bands_cannot_do_exactly_is_refused():
    vae = narrow_vae("tiny").float()
    wrapped = wrap(vae, ALONE, 2)
    with pytest.raises(ValueError, match="a multiple of 8, not 20"):
        vae.encode(randn(1, 3, 1, 20, 16))
    vae.enable_tiling()
    with pytest.raises(ValueError, match="tiling"):
        vae.encode(randn(1, 3, 1, 32, 16))
    vae.decoder.nonlinearity = nn.Softmax(3)
    with pytest.raises(ValueError, match="nonlinearity may mix rows"):
        wrapped.decode_frames(randn(1, 4, 1, 4, 2))
    wrapped.detach()
    assert "_encode" not in vars(vae)


def _only_one_rank_in_bands():
    mesh = mesh_of()
    with pytest.raises(ValueError, match="running in bands"):
        wrap(narrow_vae("tiny"), mesh.groups.replica, 1 + mesh.rank).decode_frames(randn(1, 4, 1, 6, 2))


def test_ranks_that_disagree_about_bands_all_raise(on_ranks):
    on_ranks(3, _only_one_rank_in_bands)
