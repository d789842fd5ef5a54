"""The VAE when a rank runs out of memory, and when diffusers no longer does what the split restates."""

import itertools
from unittest import mock

import pytest
import torch
from diffusers.models.autoencoders import autoencoder_kl_wan

from scripts.support import oracle
from seqpar.wan.vae.parallel import WrappedVae
from seqpar_kernels.fused import conv_input, operators
from tests.support.ranks import mesh_of
from tests.wan.test_vae_bands import ALONE, narrow_vae, randn

ROWS = 12


def run(vae, wrapped, what):
    unit = vae.config.scale_factor_spatial
    if what == "encode":
        return vae.encode(randn(1, 3, 9, ROWS * unit, unit)).latent_dist.parameters
    return (
        vae.decode(randn(1, 4, 3, ROWS, 1)).sample
        if what == "decode"
        else wrapped.decode_frames(randn(1, 4, 3, ROWS, 1))
    )


@torch.no_grad()
def _running_out(name, what, layer, failures):
    """`failures` gives, for some ranks, the calls of `layer` in which each runs out of memory.

    A hook on a layer keeps the decoder from being fused, so "fused" stands for the fused decoder's own kernel.
    """
    comm = mesh_of().groups.replica if torch.distributed.is_initialized() else ALONE
    vae = narrow_vae(name).float()
    wrapped = WrappedVae(vae, comm, recovers=True)
    wrapped.attach()
    expected, calls = run(vae, wrapped, what), itertools.count()

    def allocate(*_):
        if next(calls) in failures.get(comm.rank, ()):
            raise torch.OutOfMemoryError("CUDA out of memory")

    def prepare(x, *rest, stock=conv_input.prepare):
        if not x.is_meta:
            allocate()
        stock(x, *rest)

    if layer != "fused":
        vae.get_submodule(layer).register_forward_pre_hook(allocate)
    with mock.patch.object(conv_input, "prepare", prepare):
        found = run(vae, wrapped, what)
    assert (found is None) == (expected is None)
    if found is not None:
        assert oracle.max_error(found, expected) <= (1 if what == "frames" else 1e-4)
    return next(calls)


@pytest.mark.parametrize("what", ["encode", "decode", "frames"])
def test_one_rank_runs_a_stage_again_in_more_bands(what, caplog):
    layer = "encoder.conv_in" if what == "encode" else "decoder.conv_out"
    assert _running_out("A14B", what, layer, {0: (1, 3)}) == 2 + 2 + 3 * 4  # of three chunks, in 1, 2 and 4 bands
    assert "again in 2 bands" in caplog.text and "again in 4 bands" in caplog.text


@pytest.mark.parametrize(
    ("name", "what", "layer", "failures"),
    [
        ("A14B", "frames", "decoder.conv_in", {0: (0,)}),  # before any exchange
        ("A14B", "frames", "decoder.conv_out", {1: (1, 3)}),  # and again in bands, after their exchanges
        ("5B", "decode", "decoder.mid_block.attentions.0", {0: (2,), 2: (0, 1)}),  # at different places
        ("A14B", "frames", "fused", {1: (40,), 0: (70,)}),  # after rank 0 has been given the first chunk
        ("5B", "encode", "encoder.conv_out", {2: (1, 3)}),
    ],
    ids=str,
)
def test_when_some_ranks_run_out_all_run_the_stage_again(on_ranks, name, what, layer, failures):
    assert min(on_ranks(3, _running_out, name, what, layer, failures)) > 3


def _never_fitting():
    with pytest.raises(torch.OutOfMemoryError, match="cannot decode even in 4 bands: CUDA out of memory"):
        _running_out("A14B", "frames", "decoder.conv_in", {1: range(100)})


def test_a_stage_that_never_fits_fails_on_every_rank(on_ranks):
    on_ranks(3, _never_fitting)


@pytest.mark.parametrize("change", ["a residual block mixes rows", "the decoder ends differently"])
@torch.no_grad()
def test_a_release_of_diffusers_that_changes_the_vae_gets_the_plain_path(change, monkeypatch):
    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())
    cls = autoencoder_kl_wan.WanResidualBlock if "block" in change else autoencoder_kl_wan.WanDecoder3d
    edit, forward = (lambda x: x + x.roll(1, 3) / 10) if "block" in change else torch.tanh, cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: edit(forward(*args, **kwargs)))
    vae = narrow_vae("A14B").float()
    expected, wrapped = run(vae, None, "decode"), WrappedVae(vae, ALONE, recovers=True)
    wrapped.attach()
    assert torch.equal(run(vae, wrapped, "decode"), expected)
    with pytest.raises(ValueError, match=r"in bands.* this release of diffusers"):
        wrapped.set_bands(1, 2)
