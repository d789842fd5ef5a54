"""LoRAs that change from request to request, on a model that stays loaded."""

import json

import pytest
import torch

from scripts.support import oracle
from tests.generate.support import generate, latents
from tests.generate.weight_files import comfy, lora, save, scaled, stock, words
from tests.support.wan import PROMPT

pytestmark = pytest.mark.slow
NORM = "blocks.1.attn1.norm_q.weight"


@pytest.fixture
def batch(tmp_path):
    """(the flags of a batch that is loaded with one LoRA, what each of its lines adds to the weights)."""
    (first, loaded), (second, other) = lora(comfy), lora(comfy, seed=1)
    second["diffusion_model.blocks.1.self_attn.norm_q.diff"] = other[NORM] = torch.randn(64) / 4
    paths = [str(save(tmp_path / f"{name}.safetensors", x)) for name, x in {"a": first, "b": second}.items()]
    lines = [{}, {"lora_path": paths[1]}, {"lora_scale": 0.5}, {"lora_path": []}, {}]
    text = (json.dumps(line | {"prompt": PROMPT, "output_file_name": f"{n}.mp4"}) for n, line in enumerate(lines))
    (tmp_path / "lines.jsonl").write_text("\n".join(text))
    flags = [word for word in words(tmp_path / "out") if not word.startswith(("--prompt=", "--output-file-name"))]
    flags += [f"--prompt-path={tmp_path / 'lines.jsonl'}", f"--lora-path={paths[0]}"]
    return flags, [loaded, other, scaled(loaded, 0.5), {}, loaded]


def test_each_line_has_its_own_loras_on_sharded_weights(batch, on_ranks, tmp_path):
    flags, changes = batch
    on_ranks(2, generate, [*flags, "--use-fsdp-inference"])
    for number, change in enumerate(changes):
        assert oracle.max_error(latents(tmp_path / "out", number), stock(change)) < 1e-4


def test_on_fp8_weights_a_request_after_another_equals_that_request_alone(batch, tmp_path):
    generate([*batch[0], "--quantization=fp8"])
    generate(words(tmp_path, "--quantization=fp8", f"--lora-path={tmp_path / 'b.safetensors'}"))
    first, second, *_, last = (latents(tmp_path / "out", number) for number in range(5))
    assert torch.equal(first, last) and torch.equal(second, latents(tmp_path)) and not torch.equal(first, second)


def test_they_are_refused_over_merged_loras(batch):
    with pytest.raises(ValueError, match=r"line 2: lora_path cannot be set by a request.*merge"):
        generate([*batch[0], "--lora-merge-mode=merge"])
