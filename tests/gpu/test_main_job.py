"""`seqpar generate` on GPUs."""

import re
import shlex

import pytest
from safetensors.torch import load_file

from seqpar.generate.saving import records
from tests.generate.test_demo import seen_in
from tests.gpu import references
from tests.support import wan


def readme_command():
    first_block = re.search(r"^```sh\n(.*?)^```", (wan.ROOT / "README.md").read_text(), re.DOTALL | re.M)[1]
    words = shlex.split(first_block)
    return words[words.index("seqpar") :]


def assert_made_the_stock_video(folder, prompt, steps):
    (video,), (latents,) = folder.glob("outputs/*.mp4"), folder.glob("outputs/*.safetensors")
    assert wan.frames(video).shape == (17, 80, 80, 3)
    request = {"prompt": prompt, "height": 80, "width": 80, "num_frames": 17, "num_inference_steps": steps}
    references.closeness_to_stock(request | {"guidance_scale": 3.0}, seed=7)(load_file(latents)["latents"])


@pytest.mark.core
def test_the_readmes_first_command_on_four_rtx_4090s_prints_no_warning(on_gpus, tmp_path):
    command = readme_command()
    flags = "--seed=7", "--save-latents", "--num-inference-steps=3"  # more steps would run no other code
    finished = on_gpus("-m", *command, *flags, gpus=4, arch=89, gigabytes=24, cwd=tmp_path)
    assert "ulysses 2 x ring 2 x cfg 1, on cuda" in finished.stdout
    assert re.sub(r"denoising: +\d+%.*?\]", "", finished.stderr).strip() == ""  # nothing but the progress bar
    assert "warn" not in finished.stdout.lower()
    assert_made_the_stock_video(tmp_path, command[command.index("--prompt") + 1], steps=3)


@pytest.mark.parametrize(
    ("arch", "gigabytes", "chosen"),
    [
        (89, 24, "--quantization int8, --attention-backend triton_int8, --wire int8, --vae-precision bf16"),
        (90, 80, "--quantization fp8, --wire int8, --vae-precision bf16"),  # the simulated cards have no NVLink
    ],
    ids=["RTX 4090", "H100"],
)
def test_the_readmes_first_command_with_fast_follows_its_prompt(
    on_gpus, simulated_only, arch, gigabytes, chosen, tmp_path
):
    finished = on_gpus(
        "-m",
        *readme_command(),
        "--fast",
        "--seed=7",
        "--num-inference-steps=3",
        "--guidance-scale=1",  # as in the four-step recipes, and it halves the time
        gpus=4,
        arch=arch,
        gigabytes=gigabytes,
        cwd=tmp_path,
    )
    assert f"--fast chose {chosen}\n" in finished.stdout and "failed its check" not in finished.stderr
    if "int8" in chosen:
        assert 0.001 < float(re.search(r"8-bit attention had a relative error of ([\d.]+),", finished.stdout)[1]) < 0.02
    (video,) = tmp_path.glob("outputs/*.mp4")
    assert seen_in(wan.frames(video) / 255) == ("red", "right")
    stored = records.find(video).origin.stored["settings"]  # so that another card makes the same clip from them
    assert "fast" not in stored and stored["quantization"] == chosen.split()[1].rstrip(",")


@pytest.mark.parametrize("arch", [80, 90])
def test_one_gpu(on_gpus, arch, tmp_path):
    flags = f"--prompt={wan.PROMPT}", "--num-inference-steps=3", "--seed=7", "--save-latents"
    finished = on_gpus("-m", "seqpar", "generate", *flags, arch=arch, cwd=tmp_path)
    assert "on cuda" in finished.stdout and "failed its check" not in finished.stderr
    assert_made_the_stock_video(tmp_path, wan.PROMPT, steps=3)


def test_the_built_in_model_runs_on_the_cpu_if_there_are_too_few_gpus(on_gpus, tmp_path):
    finished = on_gpus("-m", "seqpar", "generate", "--num-gpus=2", "--num-inference-steps=1", gpus=1, cwd=tmp_path)
    assert "this machine has 1, so they run on CPU" in finished.stdout + finished.stderr
    (video,) = tmp_path.glob("outputs/*.mp4")
    assert wan.frames(video).shape == (17, 80, 80, 3)


GENERATOR = """
import seqpar

if __name__ == "__main__":
    with seqpar.Generator(num_inference_steps=3, seed=7, save_latents=True) as model:
        model.generate({prompt!r})
    import torch

    assert not torch.cuda.max_memory_allocated(), "the process that only starts the ranks took memory on a GPU"
"""


def test_a_generator_that_starts_its_own_rank(on_gpus, tmp_path):
    finished = on_gpus("-c", GENERATOR.format(prompt=wan.PROMPT), arch=89, cwd=tmp_path)
    assert "failed its check" not in finished.stderr
    assert_made_the_stock_video(tmp_path, wan.PROMPT, steps=3)
