"""Wan's own settings are the defaults for its three models, and for nothing else."""

import functools

import av
import diffusers
import numpy as np
import pytest
import torch

from scripts.support import oracle
from seqpar.families.wan.recipes import NEGATIVE_PROMPT
from seqpar.families.wan.solvers import Euler
from seqpar.generate import prepare
from seqpar.generate.resolver import Resolver
from seqpar.options.declarations import LoadOptions, Request
from tests.generate.support import command, generate, latents, output
from tests.support import wan


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    for variant in wan.VARIANTS:
        wan.pipeline(variant, official=True, num_layers=1).save_pretrained(folder / variant)
    wan.picture().save(folder / "first frame.png")
    return folder


@pytest.mark.parametrize(
    ("variant", "shift", "guidance", "steps", "fps"),
    [("T2V", 12, (4, 3), (26, 14), 16), ("I2V", 5, (3.5, 3.5), (15, 25), 16), ("TI2V", 5, (5, None), (50,), 24)],
)
def test_each_recipe_equals_stock_diffusers_set_up_alike(
    official, tmp_path, capsys, variant, shift, guidance, steps, fps
):
    call = {"prompt": wan.PROMPT, "height": 32, "width": 32, "num_frames": 5}
    call = wan.with_pictures_cropped(call | ({"image": wan.picture()} if variant == "I2V" else {}))
    generate(command(official, variant, tmp_path, call))

    pipe, passes = diffusers.DiffusionPipeline.from_pretrained(official / variant), []
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=shift)
    experts = [expert for expert in (pipe.transformer, pipe.transformer_2) if expert is not None]
    for expert in experts:
        expert.register_forward_pre_hook(lambda active, _: passes.append(active))
    call |= {"guidance_scale": guidance[0], "guidance_scale_2": guidance[1], "negative_prompt": NEGATIVE_PROMPT}
    expected = pipe(**call, num_inference_steps=sum(steps), generator=torch.manual_seed(7), output_type="latent")
    assert oracle.max_error(latents(tmp_path), expected.frames) < 1e-4
    assert tuple(passes.count(expert) // 2 for expert in experts) == steps
    with av.open(str(tmp_path / "out.mp4")) as video:
        assert video.streams.video[0].average_rate == fps
    log = capsys.readouterr().out
    for words in (f"flow shift {shift}", f"{sum(steps)} steps, {fps} fps", f"guidance: {guidance[0]}", NEGATIVE_PROMPT):
        assert words in log


def resolved(folder, **values):
    located = prepare.configure(LoadOptions(str(folder), device="cpu"))
    return Resolver(located, saves_results=False).job(Request(prompt="x").updated(values), seed=0).request


def test_a_given_guidance_scale_is_for_both_experts_and_1_drops_the_negative_prompt(official):
    request = functools.partial(resolved, official / "T2V")
    assert request(guidance_scale=2).guidance_scale_2 is None
    assert request(guidance_scale=2).negative_prompt == NEGATIVE_PROMPT
    assert (request(guidance_scale_2=2).guidance_scale, request(negative_prompt="").negative_prompt) == (4, "")
    assert request(guidance_scale=1).negative_prompt is None
    assert (request().height, request().width, request().num_frames) == (480, 832, 81)


@pytest.mark.parametrize(("variant", "frames"), [("T2V", 81), ("I2V", 81), ("TI2V", 121)])
def test_a_video_is_as_long_as_its_models_makers_set(official, variant, frames):
    image = {"image_path": wan.picture()} if variant == "I2V" else {}
    assert resolved(official / variant, **image).num_frames == frames
    assert resolved(official / variant, **image, num_frames=9).num_frames == 9


def test_other_checkpoints_keep_diffusers_defaults(saved):
    found = resolved(saved / "T2V")
    assert (found.num_inference_steps, found.guidance_scale, found.negative_prompt, found.fps) == (50, 5, "", 16)
    assert found.flow_shift is None and found.num_frames == 81


@pytest.mark.parametrize(
    "scheduler",
    [diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), diffusers.UniPCMultistepScheduler(flow_shift=8.0)],
    ids=["another class", "another shift"],
)
def test_a_scheduler_of_the_users_stays(tmp_path, scheduler):
    pipe = wan.pipeline("T2V", official=True, num_layers=1)
    pipe.scheduler = scheduler
    pipe.save_pretrained(tmp_path)
    assert (resolved(tmp_path).flow_shift, resolved(tmp_path).num_inference_steps) == (None, 40)


def test_euler_takes_the_distilled_models_timesteps():
    scheduler = Euler(shift=5.0)
    scheduler.set_timesteps(4)
    assert np.allclose(scheduler.timesteps, [1000, 937.5, 833.333, 625]) and scheduler.sigmas[-1] == 0


def test_the_schedules_flags(tmp_path, capsys):
    call = {"prompt": wan.PROMPT, "height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 4}
    generate(["generate", *wan.flags(call), *output(tmp_path), "--flow-shift=12", "--boundary-ratio=0.95"])
    pipe = wan.built_in(boundary_ratio=0.95)
    pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=12)
    expected = pipe(**call, guidance_scale=3, generator=torch.manual_seed(7), output_type="latent").frames
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4
    assert "2 steps at high noise, 2 at low" in capsys.readouterr().out
