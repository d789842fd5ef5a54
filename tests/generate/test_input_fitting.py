"""Inputs of another shape, rate or length than the result give what inputs that were fitted by hand give."""

import io

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from scripts.model_zoo import randomise
from seqpar.families.generic import input_fitting, quirks
from seqpar.families.step_cache import _Window
from seqpar.generate import inputs
from seqpar.media import encoding
from seqpar.media.decoding import VideoFile
from seqpar.media.values import Clip, Sound
from tests.generate.support import generate, latents, output
from tests.support import wan

SIZE = "--height=32", "--width=32", "--num-inference-steps=2", "--seed=1", "--prompt=a"


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


@pytest.mark.slow
def test_a_wide_first_frame_is_cropped_at_its_centre(tmp_path, capsys):
    for name, pixels in {"wide": noise(32, 96), "middle": noise(32, 96)[:, 32:64]}.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        generate(["generate", *SIZE, "--num-frames=5", f"--image-path={tmp_path / name}.png", *output(tmp_path / name)])
    assert torch.equal(latents(tmp_path / "wide"), latents(tmp_path / "middle"))
    assert "the image is 96x32, so it loses 32 pixels from each side to cover 32x32" in capsys.readouterr().out


@pytest.fixture(scope="module")
def vace(tmp_path_factory):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "ffn_dim": 16, "num_layers": 1}
    model = diffusers.WanVACETransformer3DModel(
        **sizes, in_channels=4, out_channels=4, vace_layers=[0], vace_in_channels=72
    )
    parts = {name: getattr(wan.pipeline("T2V"), name) for name in ("tokenizer", "text_encoder", "scheduler", "vae")}
    diffusers.WanVACEPipeline(**parts, transformer=randomise(model)).save_pretrained(
        folder := tmp_path_factory.mktemp("vace")
    )
    return folder


@pytest.mark.slow
def test_a_control_video_is_cropped_retimed_and_cut_and_keeps_its_sound(vace, tmp_path):
    def made(name, frames, fps, *flags):
        sound = Sound(np.linspace(0, 0.5, round(8000 * len(frames) / fps), dtype=np.float32)[None], 8000)
        encoding.write(source := tmp_path / f"{name}.mkv", ".mkv", Clip(frames, sound), fps)
        words = f"--model-path={vace}", f"--video-path={source}", *output(tmp_path / name), "--output-file-name=out.mkv"
        generate(["generate", *SIZE, *words, *flags])
        return VideoFile.read((tmp_path / name / "out.mkv").read_bytes(), "video_path"), sound

    footage = noise(14, 32, 64)
    found, sound = made("footage", footage, 40, "--fps=20", "--num-frames=5")
    by_hand, _ = made("by hand", footage[:10:2, :, 16:48].copy(), 20)  # its rate and its length become the result's
    assert torch.equal(latents(tmp_path / "footage"), latents(tmp_path / "by hand"))
    assert (found.fps, found.length) == (by_hand.fps, by_hand.length) == (20, 5)
    assert np.array_equal(found.sound().samples, sound.samples[:, :2000])
    with pytest.raises(ValueError, match="--num-frames is 9, and the input video has only 7 frames at 20 fps"):
        made("short", footage, 40, "--fps=20", "--num-frames=9")


@pytest.mark.parametrize(
    ("pipeline", "lines_up"),
    [
        *((name, True) for name in ("FluxFill", "FluxKontextInpaint", "QwenImageEditInpaint", "LTX2ImageToVideo")),
        *((name, False) for name in ("QwenImageEditPlus", "FluxKontext", "Flux2Klein", "WanAnimate", "Kandinsky6SR")),
    ],
)
def test_a_reference_keeps_its_shape(pipeline, lines_up):
    call = {"image": wan.picture(), "reference_images": [wan.picture()]}
    assert list(input_fitting.lining_up(quirks.of(f"{pipeline}Pipeline"), call)) == ["image"] * lines_up


@pytest.mark.parametrize(
    ("alpha", "is_hole", "expected"),
    [([0, 255], False, [0, 255]), ([0, 255], True, [255, 0]), ([255, 255], True, [255, 0])],
)
def test_a_masks_transparency_means_what_its_maker_meant(alpha, is_hole, expected):
    """Its colours are white and then black, which count only if nothing is transparent."""
    pixels = np.array([[[255, 255, 255, alpha[0]], [0, 0, 0, alpha[1]]]], np.uint8)
    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    mask = inputs.load_input(inputs.Upload("mask.png", data.getvalue(), is_hole), "mask_path")
    assert np.asarray(mask)[0, :, 0].tolist() == expected
    assert np.array_equal(inputs.load_input(mask, "mask_path"), mask)


@pytest.mark.parametrize("levels", [[900, 500, 100, 900, 500], [0.1, 0.5, 0.9, 0.1, 0.5]])
def test_the_step_cache_starts_again_with_each_window(levels):
    window, latents = _Window(), torch.zeros(1, 4)
    assert [window.is_new(torch.tensor([level]), latents) for level in levels] == [True, False, False, True, False]
    assert window.is_new(torch.tensor([levels[2]]), torch.zeros(1, 3))
