"""A result's formats, the settings inside it, and --config."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import seqpar
from seqpar.cli.main import parse
from seqpar.media import encoding
from seqpar.media.values import Clip
from tests.generate.support import generate
from tests.generate.weight_files import comfy, lora, save
from tests.support import wan

SMALL = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2}


def words(folder, *flags):
    return ["generate", "--device=cpu", f"--output-path={folder}", *map(str, flags)]


def _in_each_format(folder):
    with seqpar.Generator(device="cpu", output_path=folder, seed=3, save_settings=True, **SMALL) as model:
        asked = [{"output_format": name} for name in ("ffv1", "png", "prores")] + [{"crf": 0}, {"crf": 40}]
        return [model.generate(wan.PROMPT, return_frames=True, **each) for each in asked]


def test_each_format_is_as_close_to_the_returned_frames_as_it_claims(on_ranks, tmp_path):
    (ffv1, png, *lossy), _ = on_ranks(2, _in_each_format, tmp_path)
    frames = ffv1.frames.astype(int)
    assert frames.shape == (5, 32, 48, 3) and np.array_equal(wan.frames(ffv1.path), frames)
    assert np.array_equal([np.asarray(Image.open(path)) for path in sorted(png.path.iterdir())], frames)
    prores, best, worst = (np.abs(wan.frames(result.path) - frames).mean() for result in lossy)
    assert prores < 1 and prores < best < worst
    for result in (ffv1, png, *lossy):
        assert json.loads(encoding.read_text(result.path))["settings"]["seed"] == 3


@pytest.mark.slow
def test_a_shot_is_made_again_from_its_own_file_once_its_files_are_given(tmp_path):
    (private := tmp_path / "a private folder").mkdir()
    wan.picture().save(private / "first.png")
    files = "--image-path", private / "first.png", "--lora-path", save(private / "style.safetensors", lora(comfy)[0])
    settings = *wan.flags(SMALL)[1:], "--prompt=café 猫", "--flow-shift=7", "--lora-scale=0.5"
    generate(words(private, *files, *settings, "--output-file-name=shot.mp4"))
    original = (shot := private / "shot.mp4").read_bytes()
    (record,) = private.glob(".shot.*")
    assert encoding.read_text(shot) is None and "private" not in record.read_text()
    shot = shot.rename(private / "renamed.mp4")

    with pytest.raises(ValueError, match=r"--image-path \('first.png'\), --lora-path \('style.safetensors'\)"):
        generate(words(tmp_path, "--config", shot))
    generate(words(tmp_path, "--config", shot, *files, "--output-file-name=again.mp4"))
    assert (tmp_path / "again.mp4").read_bytes() == original
    generate(words(tmp_path, "--config", shot, *files, "--output-file-name=full.mp4", "--save-settings"))
    sent = (tmp_path / "full.mp4").rename(private / "sent.mp4")  # away from its record
    assert parse(words(tmp_path, "--config", sent, *files)).prompt == "café 猫"
    with pytest.raises(ValueError, match="no record of it, and it holds no settings"):
        parse(words(tmp_path, "--config", shot.rename(tmp_path.parent / f"{tmp_path.name}.mp4")))


def result_with(stored, path):
    text = json.dumps({"version": 1, "settings": {}, "files": {}} | stored)
    encoding.write(path, ".png", Clip(np.zeros((1, 2, 2, 3), np.uint8)), 1, text=text)
    return path


def test_a_result_that_was_made_with_the_fp8_wire_takes_int8_and_says_so(tmp_path, capsys):
    result = result_with({"settings": {"wire": "fp8"}}, tmp_path / "a.png")
    assert parse(words(tmp_path, "--config", result)).wire == "int8"
    assert "was made with the fp8 wire" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"settings": {"output_path": "elsewhere"}}, "sets 'output_path'"),
        ({"settings": {"model_path": "some/model"}}, "sets 'model_path'"),
        ({"settings": {"pipeline_args": {"control_image": "a.png"}}}, "sets 'control_image'"),
        ({"settings": {"seed": "x"}}, "seed must be"),
        ({"settings": 5}, "damaged"),
        ({"version": 2}, "later release"),
    ],
)
def test_a_result_from_anyone_can_set_no_path(stored, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        parse(words(tmp_path, "--config", result_with(stored, tmp_path / "a.png")))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '\ufeff{"num_frames": 9, "seed": 1, "lora_scale": [1, 2]}'),
        ("a.yml", "num-frames: 9\r\nseed: 1\r\nlora_scale: [1, 2]\r\n"),
    ],
)
def test_a_config_gives_flags_and_the_command_line_wins(name, text, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    found = parse(["generate", "--seed=2", f"--config={tmp_path / name}"])
    assert vars(found) | {"config": None} == vars(
        parse(["generate", "--seed=2", "--num-frames=9", "--lora-scale=1", "--lora-scale=2"])
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 4", "'steps' is not a flag"),
        ("- a", "must map"),
        ("[", "YAML"),
        ("seed: 0123", "seed must be a whole number, got '0123'"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("num-frames: 1\nnum_frames: 5", "'num_frames' is given twice"),
        ("pipeline_args: {a: 1, a: 2}", "'a' is given twice"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_is_refused_by_its_cause(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        parse(["generate", f"--config={tmp_path / 'a.yaml'}"])


def test_text_in_a_config_stays_as_it_is_written(tmp_path):
    text = "api_key: 0123456\nnegative_prompt: no\nrevision: 1.10\nallow_unauthenticated: yes\nflow_shift: .5"
    (tmp_path / "a.yaml").write_text(text)
    found = parse(["serve", f"--config={tmp_path / 'a.yaml'}"])
    assert (found.api_key, found.negative_prompt, found.revision) == ("0123456", "no", "1.10")
    assert found.allow_unauthenticated is True and found.flow_shift == 0.5


@pytest.mark.parametrize(
    ("fps", "rate"),
    [(23.976, "24000/1001"), (23.98, "24000/1001"), (29.97, "30000/1001"), (24, "24"), (12.5, "25/2"), (0.1, "1/10")],
)
def test_a_frame_rate_is_the_one_that_an_editor_means_by_it(fps, rate, tmp_path):
    encoding.write(tmp_path / "a.mp4", ".mp4", Clip(np.zeros((3, 16, 16, 3), np.uint8)), fps)
    with av.open(tmp_path / "a.mp4") as file:
        assert file.streams.video[0].average_rate == Fraction(rate)
