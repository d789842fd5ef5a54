"""Other families' pipelines, from small saved folders, against stock diffusers."""

import functools
import json
import shutil

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from scripts.support import oracle
from seqpar.generate import prepare
from seqpar.generate.resolver import Resolver
from seqpar.generate.saving import outputs
from seqpar.media import encoding
from seqpar.media.values import Clip
from seqpar.options.declarations import LoadOptions, Request
from tests.generate import families
from tests.generate.support import generate, latents
from tests.support import wan

CALLS = {
    "flux": {"height": 40, "width": 56},
    "qwen_image": {"height": 48, "width": 80, "negative_prompt": "blur"},
    "hunyuan_video": {"height": 48, "width": 48, "num_frames": 5, "negative_prompt": "blur", "true_cfg_scale": 2.0},
    "ltx_video": {"height": 96, "width": 96, "num_frames": 9},
    "ltx_from_an_image": {"height": 96, "width": 96, "num_frames": 9, "guidance_scale": 2.0},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: families.save(family, tmp_path_factory.mktemp(family)))


def words(folder, out, *flags):
    return [
        "generate",
        "--device=cpu",
        f"--model-path={folder}",
        f"--prompt={wan.PROMPT}",
        f"--output-path={out}",
        *flags,
    ]


@pytest.mark.parametrize("family", CALLS)
def test_two_ranks_equal_stock_diffusers_with_its_defaults(family, folder_of, on_ranks, saved, tmp_path):
    call = CALLS[family] | {"num_inference_steps": 3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in call.items()]
    if family == "ltx_from_an_image":
        call, flags = (
            wan.with_pictures_cropped(call | {"image": wan.picture()}),
            [*flags, f"--image-path={saved / 'first frame.png'}", "--enable-cfg-parallel"],
        )
    on_ranks(2, generate, words(folder_of(family), tmp_path, *flags, "--seed=7", "--save-latents"))

    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of(family))
    final, pixels = (
        pipe(prompt=wan.PROMPT, **call, generator=torch.Generator().manual_seed(7), output_type=kind)[0]
        for kind in ("latent", "np")
    )
    stem, pixels = wan.PROMPT.replace(" ", "_"), (pixels[0] * 255).round().astype(np.uint8)
    assert oracle.max_error(latents(tmp_path, stem), final) < 1e-4 and pixels.std() > 5
    if "num_frames" not in call:
        assert np.abs(np.asarray(Image.open(tmp_path / f"{stem}.png")).astype(int) - pixels).max() <= 1
        return
    encoding.write(tmp_path / "stock.mp4", ".mp4", Clip(pixels), 25 if "ltx" in family else 24)
    found, expected = (wan.frames(tmp_path / f"{name}.mp4").astype(int) for name in (stem, "stock"))
    assert np.abs(found - expected).mean() < 2
    with av.open(str(tmp_path / f"{stem}.mp4")) as video:
        assert video.streams.video[0].average_rate == (25 if "ltx" in family else 24)


@pytest.mark.parametrize(("family", "extent"), [("flux", (512, 512, 1, 28)), ("hunyuan_video", (720, 1280, 129, 50))])
def test_the_defaults_are_the_pipelines_own(family, extent, folder_of):
    resolver = Resolver(prepare.configure(LoadOptions(str(folder_of(family)), device="cpu")), saves_results=False)
    assert resolver.job(Request("a cat"), seed=0).size == extent


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("flux", "--num-frames=5", "--num-frames is not a setting of FluxPipeline"),
        ("flux", "--fps=5", "--fps is not"),
        ("flux", "--image-path={image}", "--image-path is not"),
        ("flux", "--height=36", "multiple of 8"),
        ("flux", "--negative-prompt=blur", "--true-cfg-scale above 1"),
        ("flux", "--enable-cfg-parallel --num-gpus=2", "needs guidance"),
        ("flux", "--output-file-name=x.mp4", ".png"),
        ("flux", "--sparse-attention=0.25", "--sparse-attention does not apply to a FluxPipeline"),
        ("flux", "--mask-path={image}", "--mask-path is not"),
        ("flux", "--pipeline-arg=strength=0.5", "no argument 'strength'"),
        ("flux", "--pipeline-arg=height=32", "height is set by seqpar; use --height"),
        ("flux", "--output-format=ffv1", "is for videos"),
        ("qwen_image", "--true-cfg-scale=3", "needs a --negative-prompt"),
        ("ltx_video", "--guidance-scale-2=2", "--guidance-scale-2 is not"),
        ("ltx_video", "--true-cfg-scale=2", "--true-cfg-scale is not"),
        ("ltx_video", "--num-frames=13", "9 or 17"),
        ("ltx_from_an_image", "", "--image-path is required"),
    ],
)
def test_what_a_pipeline_lacks_or_would_round_is_refused_by_name(family, flags, message, folder_of, saved, tmp_path):
    flags = [word.format(image=saved / "first frame.png") for word in flags.split()]
    with pytest.raises(ValueError, match=message):
        generate(words(folder_of(family), tmp_path, *flags))


def test_a_pipelines_own_check_speaks_before_any_rank_starts(folder_of, tmp_path, monkeypatch):
    def refuse(self, *args, **kwargs):
        raise ValueError("not today")

    monkeypatch.setattr(diffusers.LTXPipeline, "check_inputs", refuse)
    monkeypatch.setattr("seqpar.generate.batches.running.run_all", None)
    with pytest.raises(ValueError, match="LTXPipeline refuses this request: not today"):
        generate(words(folder_of("ltx_video"), tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": ["mine", "Mine"]}, "own code is never run"),
        ({"transformer": ["mine", "Mine"]}, "mine.Mine, which generate does not load"),
        ({"tokenizer": ["mine", "Mine"]}, "mine.Mine, which generate does not load"),
        ({"tokenizer": ["transformers", "AutoModel"]}, "AutoModel, which generate does not load"),
        ({}, "only safetensors"),
    ],
)
def test_no_code_of_a_folder_is_run_and_nothing_is_unpickled(change, message, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("flux"), tmp_path / "model")
    for place in (folder, folder / "transformer", folder / "tokenizer"):
        (place / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "model_index.json").write_text(json.dumps(json.loads((folder / "model_index.json").read_text()) | change))
    (folder / "vae/diffusion_pytorch_model.safetensors").rename(folder / "vae/diffusion_pytorch_model.bin")
    with pytest.raises(ValueError, match=message):
        generate(words(folder, tmp_path))
    assert not (tmp_path / "ran").exists()


def test_an_image_outlives_its_folder(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(outputs.Output, "check_writable", lambda self: self.folder.touch())
    with pytest.raises(RuntimeError, match="the result is at"):
        generate(words(folder_of("flux"), tmp_path / "out", "--height=8", "--width=8", "--num-inference-steps=1"))
    assert Image.open(next(tmp_path.glob("*.png"))).size == (8, 8)


@pytest.mark.parametrize(
    ("family", "limit"), [("flux", 512), ("qwen_image", 512), ("hunyuan_video", 256), ("ltx_video", 128)]
)
def test_a_prompt_may_be_as_long_as_the_text_encoder_that_reads_the_most(family, limit, folder_of):
    """The limits are the pipelines' defaults. The margin allows for their templates."""
    resolver = Resolver(prepare.configure(LoadOptions(str(folder_of(family)), device="cpu")), saves_results=False)
    assert resolver.job(Request("red " * (limit - 40)), seed=0)
    with pytest.raises(ValueError, match=rf"--prompt has {limit + 41} tokens, and this model reads only the first"):
        resolver.job(Request("red " * (limit + 40)), seed=0)
