"""Bad input gets one line and a non-zero exit, before any weights load."""

import re
import shutil

import pytest

from seqpar.cli.main import main
from seqpar.generate.batches import running
from seqpar.options import sizes

REFUSALS = {
    "--num-gpus 4 --ulysses-degree 3": "world size 4",
    "--num-gpus 4 --ulysses-degree 2 --ring-degree 1": "world size 4",
    "--ring-degree 2": "world size 1",
    "--num-gpus 3 --enable-cfg-parallel": "cfg 2",
    "--num-gpus 0": "--num-gpus",
    "--ulysses-degree 0": "ulysses",
    "--model-path /no/such/model": "--model-path",
    "--model-path {tmp}": "model_index.json",
    "--model-path {saved}/T2V": "--prompt",
    "--model-path {saved}/I2V --prompt x": "--image-path is required",
    "--model-path {saved}/T2V --prompt x --image-path {image}": "text-to-video only",
    "--model-path {saved}/TI2V --prompt x --height 48": "multiple of 32",
    "--model-path {saved}/TI2V --prompt x --guidance-scale-2 3": "second expert",
    "--image-path nowhere.png": "--image-path",
    "--image-path {file}": "not an image",
    "--output-path {file}/videos": "--output-path",
    "--output-file-name clip.gif": ".mp4",
    "--num-frames 80": "77 or 81",
    "--num-frames -3": "--num-frames",
    "--num-frames 4001 --720p": "limit",
    "--width 100": "--width",
    "--height 0": "--height",
    "--height 8192": "--height",
    "--fps 0": "--fps",
    "--guidance-scale nan": "--guidance-scale",
    "--guidance-scale 1 --negative-prompt blur": "--negative-prompt needs guidance",
    "--num-inference-steps 0": "--num-inference-steps",
    "--seed -1": "--seed",
    "--attention-backend fa9": "--attention-backend",
    "--lora-path missing.safetensors": "--lora-path",
    "--lora-path {file}": "safetensors",
    "--model-path {saved}/TI2V --prompt x --image-path {image} --last-image-path {image}": "would ignore it",
    "--model-path {saved}/I2V --prompt x --last-image-path {image}": "--image-path is required",
    "--model-path {saved}/I2V --prompt x --image-path {image} --last-image-path {file}": "--last-image-path",
    "--perf-dump-path {tmp}": "--perf-dump-path",
    "--true-cfg-scale 4": "--true-cfg-scale",
    "--output-file-name still.png": ".mp4",
    "--lora-path=": "--lora-path is empty",
    "--tp-size 2": "--use-fsdp-inference",
    "--num-gpus 4 --sp-degree 2": "--num-gpus 2",
    "--revision main": "hub id",
    "--flow-shift 0": "--flow-shift",
    "--model-path {saved}/TI2V --prompt x --boundary-ratio 0.5": "two experts",
    "--lora-scale 2": "--lora-path",
    "--from-latents {file}": "--from-latents",
    "--prompt x --prompt-path {file}": "--prompt-path",
}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(running, "run_all", lambda *_, **__: pytest.fail("the job was started"))

    def run(*words):
        assert main(["generate", "--device=cpu", *words]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize("flags", REFUSALS)
def test_refused(flags, saved, tmp_path, refusal):
    (tmp_path / "notes.txt").write_text("notes")
    paths = {"tmp": tmp_path, "saved": saved, "file": tmp_path / "notes.txt", "image": saved / "first frame.png"}
    assert REFUSALS[flags] in refusal(*(word.format(**paths) for word in flags.split()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "steps": 3}', "line 3: 'steps' is not an option"),
        ('{"prompt": "a", "model_path": "x"}', "line 3: 'model_path' is not an option"),
        ('{"prompt": "a", "seed": "3"}', "line 3: seed must be a whole number"),
        ('{"prompt": "a", "num_frames": 8}', "line 3: num_frames"),
        ('{"prompt": "\\ud800"}', "line 3: prompt is not valid Unicode"),
        ('{"prompt": "a",', "line 3: it must be one whole JSON object"),
        ('{"prompt": "a", "output_file_name": "x.mp4"}', "both be saved as"),
    ],
)
def test_a_bad_line_of_requests_is_named(line, message, tmp_path, refusal):
    (tmp_path / "requests.jsonl").write_text(f'{{"prompt": "good", "output_file_name": "x"}}\n\n{line}\n')
    assert message in refusal("--prompt-path=requests.jsonl")


def test_num_gpus_must_agree_with_torchrun(refusal, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert "world size is 2" in refusal("--num-gpus=4")


def test_pickled_weights_are_never_loaded(saved, tmp_path, refusal):
    weights = shutil.copytree(saved / "T2V", tmp_path / "model") / "text_encoder"
    for path in weights.glob("model*"):
        path.unlink()
    (weights / "pytorch_model.bin").write_bytes(b"")
    assert "only safetensors" in refusal("--model-path=model", "--prompt=x")


@pytest.mark.parametrize(
    ("height", "width", "image", "multiple", "expected"),
    [
        (None, None, None, 16, (720, 1280)),
        (None, None, None, 32, (704, 1280)),
        (None, None, (1080, 1920), 16, (720, 1280)),
        (None, None, (1920, 1080), 16, (1280, 720)),
        (None, None, (500, 500), 16, (960, 960)),
        (None, None, (1, 9000), 16, (16, 4096)),
        (64, None, (100, 200), 16, (64, 128)),
        (64, 96, (100, 200), 16, (64, 96)),
    ],
)
def test_720p(height, width, image, multiple, expected):
    assert sizes.video_size(height, width, sizes.PRESETS["720p"], image, multiple) == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--ulysses_degree 2", "--ulysses-degree"),
        ("--use_cfg_parallel", "--enable-cfg-parallel"),
        ("--model some/model", "--model-path"),
        ("--size 1280*720 --sample_shift=5", "--width and --height.*--flow-shift"),
        ("--dit_fsdp", "--use-fsdp-inference"),
        ("--use_parallel_vae", "not needed"),
        ("--lora-paths x", "did you mean --lora-path"),
        ("--data_parallel_degree 2 --dit_fsdp", "--dp-size.*; .*--use-fsdp-inference"),
        ("--pp-size 2", r"argument --pp-size \(see"),
        ("stray", "argument stray"),
    ],
)
def test_another_tools_flag_gets_our_name_for_it(theirs, ours, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", *theirs.split()])
    assert re.search(ours, capsys.readouterr().err)
