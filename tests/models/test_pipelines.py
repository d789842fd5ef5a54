"""Whole pipelines: both experts, CFG parallel, and the VAE."""

import diffusers
import pytest
import torch

import seqpar
from scripts import model_zoo
from tests.support import models, oracle, wan
from tests.support.ranks import mesh_of


def _wan(variant, degrees):
    pipe = wan.pipeline(variant)
    expected = pipe(**wan.arguments(variant)).frames
    unguided = pipe(**wan.arguments(variant, guidance_scale=1.0)).frames
    calls = []
    for expert in filter(None, (pipe.transformer, pipe.transformer_2)):
        expert.blocks[0].register_forward_pre_hook(lambda _, args: calls.append(args[0].shape[1]))
    mesh = mesh_of(*degrees)
    handle = seqpar.parallelize(pipe, mesh)
    assert oracle.max_error(pipe(**wan.arguments(variant)).frames, expected) < 1e-4
    assert calls == [len(mesh.shard(torch.ones(45), 0))] * (8 // mesh.cfg)  # the whole stack runs on shards
    assert oracle.max_error(pipe(**wan.arguments(variant, guidance_scale=1.0)).frames, unguided) < 1e-4
    assert handle.verify(**wan.arguments(variant, generator=None, output_type="np", num_inference_steps=2)).ok
    with pytest.raises(ValueError, match="seed the model and the noise"):
        pipe(**wan.arguments(variant, generator=torch.Generator().manual_seed(torch.distributed.get_rank() // 2)))
    handle.remove()
    assert type(pipe) in (diffusers.WanPipeline, diffusers.WanImageToVideoPipeline)
    assert torch.equal(pipe(**wan.arguments(variant)).frames, expected)


@pytest.mark.parametrize(
    ("variant", "degrees"), [*((v, (2, 2, 1)) for v in wan.VARIANTS), ("T2V", (1, 2, 2)), ("I2V", (2, 1, 2))], ids=str
)
def test_wan_equals_stock_diffusers(on_ranks, variant, degrees):
    on_ranks(4, _wan, variant, degrees)


def _guidance_passes_overlap():
    """Each half waits inside its pass for the other half to be inside its own."""
    pipe, mesh = wan.pipeline("T2V"), mesh_of(1, 1, 2)
    seqpar.parallelize(pipe, mesh)
    met = []
    pipe.transformer.proj_out.register_forward_hook(lambda *_: met.append(mesh.groups.cfg.sum(torch.ones(())).item()))
    pipe(**wan.arguments("T2V", num_inference_steps=1))
    with pytest.raises(ValueError, match="cfg=2 needs a pipeline"):
        seqpar.parallelize(models.HandWritten(), mesh)
    return met


def test_the_guidance_passes_run_at_once(on_ranks):
    assert on_ranks(2, _guidance_passes_overlap) == [[2], [2]]


def _doubled_batch():
    transformer = model_zoo.build("DiTTransformer2DModel", sample_size=14)
    vae = model_zoo.randomise(diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2))
    pipe = diffusers.DiTPipeline(transformer, vae, diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    handle, batches = seqpar.parallelize(pipe, mesh_of(2, 1, 2)), []
    transformer.pos_embed.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    assert handle.verify([1, 2, 3], num_inference_steps=2, output_type="np").ok
    assert batches == [3, 3, 6, 6]


def test_a_doubled_batch_is_split(on_ranks):
    on_ranks(4, _doubled_batch)
