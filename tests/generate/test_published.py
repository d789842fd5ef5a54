"""Wan2.2 as its makers publish it."""

import hashlib
import logging

import diffusers
import pytest
import torch

from scripts.support import oracle
from seqpar.families import registry
from seqpar.families.wan import names
from seqpar.weights import components
from tests.generate import published
from tests.generate.support import generate, latents, output
from tests.support import wan

# DiffSynth-Studio records these for the makers' own files: an MD5 of the sorted keys, each alone and with its shape.
FINGERPRINTS = {
    "T2V-A14B": "aafcfd9672c3a2456dc46e1cb6e52c70",
    "I2V-A14B": "5b013604280dd715f8457c6ed6d6a626",
    "TI2V-5B": "1f5ab7703c6fc803fdded85ff040c316",
    "A14B's VAE": "ccc42284ea13e1ad04693284c7a09be6",
    "5B's VAE": "e1de6c02cdac79f8b739f4d3698cd216",
}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_the_configs_and_our_names_give_the_real_files_keys_and_shapes(name):
    if "VAE" in name:
        config = published.VAE_5B if "5B" in name else published.VAE
        cls, naming = diffusers.AutoencoderKLWan, names.vae_naming(config)
    else:
        cls, config, naming = diffusers.WanTransformer3DModel, published.TRANSFORMERS[name], names.KEY_NAMING
    with torch.device("meta"):
        shapes = {naming.original_name(key): x.shape for key, x in cls.from_config(config).state_dict().items()}
    entries = [*shapes, *(key + ":" + "_".join(map(str, shape)) for key, shape in shapes.items())]
    assert hashlib.md5(",".join(sorted(entries)).encode()).hexdigest() == FINGERPRINTS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", published.INDEXES)
def test_each_repository_makes_the_stock_clip_without_a_warning(name, hub, tmp_path, caplog, monkeypatch):
    published.save_narrow(name, folder := tmp_path / "model")
    hub.repositories[f"Wan-AI/Wan2.2-{name}-Diffusers"] = folder
    call = {"prompt": wan.PROMPT, "negative_prompt": "blur", "guidance_scale": 3, "num_inference_steps": 3}
    call |= {"height": 32, "width": 32, "num_frames": 5}
    words = ["generate", f"--model-path={name}", *wan.flags(call), *output(tmp_path)]
    words += ["--negative-prompt=blur", f"--flow-shift={5 if name == 'TI2V-5B' else 3}"]  # the files' own shifts
    if name == "I2V-A14B":
        call["image"] = wan.picture().resize((32, 32))
        call["image"].save(tmp_path / "first.png")
        words.append(f"--image-path={tmp_path / 'first.png'}")
    for library in ("diffusers", "transformers"):
        monkeypatch.setattr(logging.getLogger(library), "propagate", True)
    caplog.clear()
    generate(words)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert wan.frames(tmp_path / "out.mp4").shape == (5, 32, 32, 3)

    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    expected = pipe(**call, generator=torch.manual_seed(7), output_type="latent").frames
    assert oracle.max_error(latents(tmp_path), expected) < 1e-4


def test_a_character_outside_the_vocabulary_is_umt5s_unknown_token(tmp_path):
    published.save_narrow("TI2V-5B", tmp_path)
    tokenizer = components.load(registry.locate(str(tmp_path))[0], "tokenizer")
    tokens = [published.TOKENS[index] for index in tokenizer("a\N{MELTING FACE}b").input_ids]
    assert tokens[1:] == ["a", "<unk>", "b", "</s>"]
