"""Whole pipelines: both experts, CFG parallel, and the VAE."""

from unittest import mock

import diffusers
import pytest
import torch

import seqpar
from scripts import model_matrix, model_zoo
from scripts.support import oracle
from tests.support import models, wan
from tests.support.ranks import mesh_of


def _wan(variant, degrees):
    pipe = wan.pipeline(variant)
    expected = pipe(**wan.arguments(variant)).frames
    unguided = pipe(**wan.arguments(variant, guidance_scale=1.0)).frames
    calls = []
    for expert in filter(None, (pipe.transformer, pipe.transformer_2)):
        expert.blocks[0].register_forward_pre_hook(models.tokenwise(lambda _, args: calls.append(args[0].shape[1])))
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
    pipe.transformer.proj_out.register_forward_hook(
        models.tokenwise(lambda *_: met.append(mesh.groups.cfg.sum(torch.ones(())).item()))
    )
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
    transformer.pos_embed.register_forward_pre_hook(models.tokenwise(lambda _, args: batches.append(len(args[0]))))
    assert handle.verify([1, 2, 3], num_inference_steps=2, output_type="np").ok
    assert batches == [3, 3, 6, 6]


def test_a_doubled_batch_is_split(on_ranks):
    on_ranks(4, _doubled_batch)


def _doubling_pipeline(name):
    """A pipeline that doubles its batch, and its call."""
    embeds = {
        key: torch.randn(1, model_zoo.WORDS, model_zoo.TEXT) for key in ("prompt_embeds", "negative_prompt_embeds")
    }
    call = embeds | {
        "height": 10,
        "width": 14,
        "num_inference_steps": 2,
        "guidance_scale": 3.0,
        "output_type": "latent",
    }
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    if name == "CogVideoX":
        model, scheduler = model_zoo.build("CogVideoXTransformer3DModel"), diffusers.CogVideoXDDIMScheduler()
        pipe = diffusers.CogVideoXPipeline(None, None, None, model, scheduler)
        call |= {"height": 80, "width": 112, "num_frames": 9}
    elif name == "SD3":
        model, scheduler = model_zoo.build("SD3Transformer2DModel"), diffusers.FlowMatchEulerDiscreteScheduler()
        pipe = diffusers.StableDiffusion3Pipeline(model, scheduler, vae, *[None] * 6)
        call |= {f"{key}pooled_prompt_embeds": torch.randn(1, model_zoo.TEXT) for key in ("", "negative_")}
    else:  # perturbed attention: the halves are equal, and the processors need both
        model = model_zoo.build("PixArtTransformer2DModel")
        pipe = diffusers.PixArtSigmaPAGPipeline(None, None, vae, model, diffusers.DDIMScheduler(), "blocks.1")
        call |= {"negative_prompt": None, "negative_prompt_embeds": None, "use_resolution_binning": False}
        call |= {"prompt_attention_mask": torch.ones(1, model_zoo.WORDS), "guidance_scale": 1.0}
        call |= {"num_images_per_prompt": 2, "height": 8, "width": 8}
    pipe.set_progress_bar_config(disable=True)
    return pipe, call


def _counting_hook(pipe):
    calls = []
    pipe.transformer.blocks[0].register_forward_hook(lambda _, args, out: out + (calls.append(0) or len(calls) % 3))
    return calls.clear


def _broadcast_cache(pipe):
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=3,
        spatial_attention_timestep_skip_range=(0, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    )
    pipe.transformer.enable_cache(config)


WAN_CHANGES = {
    "Wan": lambda pipe: None,
    "first-block cache": lambda pipe: pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(0.5)),
    "broadcast cache": _broadcast_cache,
    "counting hook": _counting_hook,
}


def _cfg(name):
    if name in WAN_CHANGES:
        pipe, call = wan.pipeline("T2V"), wan.arguments("T2V", max_sequence_length=8)
        reset = WAN_CHANGES[name](pipe) or (lambda: None)
    else:
        (pipe, call), reset = _doubling_pipeline(name), lambda: None

    def run():
        reset()
        with model_matrix.CountWork() as work:
            return pipe(**call | {"generator": torch.Generator().manual_seed(0)})[0], work

    expected, alone = run()
    seqpar.parallelize(pipe, mesh_of(1, 1, 2))
    with mock.patch("seqpar.models.guidance.log") as log:
        found, work = run()
    assert oracle.max_error(found, expected) < 1e-4
    return work.shares_of(alone)[1], [call.args[0] % call.args[1:] for call in log.warning.call_args_list]


@pytest.mark.parametrize("name", ["Wan", "first-block cache", "CogVideoX", "SD3"])
def test_cfg_halves_the_work_where_that_is_known_to_be_right(on_ranks, name):
    assert all(work < 0.6 and not said for work, said in on_ranks(2, _cfg, name))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("broadcast cache", "PyramidAttention"), ("counting hook", "has a hook"), ("PAG", "PAGIdentity")],
)
def test_otherwise_cfg_splits_nothing_and_says_so(on_ranks, name, reason):
    (_, (said,)), (_, others) = on_ranks(2, _cfg, name)
    assert "cfg=2 splits nothing" in said and reason in said and not others


def _cfg_disagreement():
    pipe, rank = wan.pipeline("T2V"), torch.distributed.get_rank()
    seqpar.parallelize(pipe, mesh_of(2, 1, 2))
    call = wan.arguments("T2V", num_inference_steps=1)
    for odd in ([0], [3], [2, 3]):
        with pytest.raises(ValueError, match="encoder_hidden_states"):
            pipe(**call | {"negative_prompt": "a blue" if rank in odd else "", "generator": torch.manual_seed(0)})
    pipe(**call)


def test_a_disagreement_in_the_second_pass_raises_on_every_rank(on_ranks):
    on_ranks(4, _cfg_disagreement)
