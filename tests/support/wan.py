"""Small, fully random pipelines of the three Wan2.2 variants, and the command line in a real process."""

import os
import subprocess
import sys
from pathlib import Path

import av
import diffusers
import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from scripts.model_zoo import randomise
from seqpar.families.wan.checkpoints import BUILT_IN
from tests.support.ranks import NO_GPU

ROOT = Path(__file__).parents[2]
VARIANTS = ("T2V", "I2V", "TI2V")
PROMPT = "a blue square moving up"


def vae(variant, channels=4):
    second = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    shared = {"base_dim": 4, "z_dim": channels, "num_res_blocks": 1}
    shared |= {"latents_mean": [0.1] * channels, "latents_std": [1.5] * channels}
    return randomise(diffusers.AutoencoderKLWan(**shared | (second if variant == "TI2V" else {}))).eval()


def pipeline(variant, official=False, **sizes):
    """An `official` one has the channels and the boundary by which Wan's own are known."""
    channels, boundary = {"T2V": (16, 0.875), "I2V": (16, 0.9), "TI2V": (48, None)}[variant] if official else (4, 0.8)

    def expert(seed):
        config = {"num_attention_heads": 3, "attention_head_dim": 16, "text_dim": 32, "ffn_dim": 32, "num_layers": 2}
        model = diffusers.WanTransformer3DModel(
            **config | sizes, in_channels=2 * channels + 4 if variant == "I2V" else channels, out_channels=channels
        )
        randomise(model).proj_out.weight.data *= seed
        return model.eval()

    parts = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(BUILT_IN / "tokenizer"),
        "text_encoder": transformers.UMT5EncoderModel.from_pretrained(BUILT_IN / "text_encoder", dtype=torch.float32),
        "scheduler": diffusers.UniPCMultistepScheduler.from_pretrained(BUILT_IN / "scheduler"),
        "vae": vae(variant, channels),
        "transformer": expert(1),
    }
    if variant == "TI2V":
        parts["expand_timesteps"] = True
    else:
        parts |= {"transformer_2": expert(-1), "boundary_ratio": boundary}
    result = (diffusers.WanImageToVideoPipeline if variant == "I2V" else diffusers.WanPipeline)(**parts)
    result.set_progress_bar_config(disable=True)
    return result


def built_in(**overrides):
    result = diffusers.WanPipeline.from_pretrained(BUILT_IN, **overrides).to(torch.float32)
    result.set_progress_bar_config(disable=True)
    return result


def picture(height=40, width=56):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def arguments(variant, **overrides):
    """45 tokens, which 2 and 4 do not divide."""
    unit = 32 if variant == "TI2V" else 16
    call = {"prompt": PROMPT, "height": 3 * unit, "width": 5 * unit, "num_frames": 9, "num_inference_steps": 4}
    call |= {"guidance_scale": 3.5, "generator": torch.Generator().manual_seed(7), "output_type": "latent"}
    call |= {} if variant == "TI2V" else {"guidance_scale_2": 2.0}
    return with_pictures_cropped(call | ({"image": picture()} if variant == "I2V" else {}) | overrides)


def with_pictures_cropped(call):
    """Stock diffusers would stretch a picture of another shape than the result, where seqpar crops it."""
    names = [name for name in ("image", "last_image") if isinstance(call.get(name), Image.Image)]
    return call | {x: ImageOps.fit(call[x], (call["width"], call["height"]), Image.Resampling.LANCZOS) for x in names}


def flags(call):
    names = ("prompt", "height", "width", "num_frames", "num_inference_steps", "guidance_scale", "guidance_scale_2")
    return ["--seed=7", *(f"--{name.replace('_', '-')}={call[name]}" for name in names if name in call)]


def start(*command, **options):
    environment = {key: x for key, x in os.environ.items() if key != "TRITON_INTERPRET"} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment, **pipes, **options)


def run(*command, **options):
    """The output of `python *command`, which must succeed."""
    process = start(*command, **options)
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def torchrun(ranks, *command, **options):
    """On CPU ranks."""
    return run(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *command,
        env=NO_GPU | options.pop("env", {}),
        **options,
    )


def frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def listing(folder):
    """The files that a user sees in a folder, which leaves out the hidden records."""
    return sorted(path for path in folder.iterdir() if not path.name.endswith((".seqpar.json", ".seqpar.lock")))
