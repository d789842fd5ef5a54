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
from PIL import Image

from scripts.model_zoo import randomise
from seqpar.generate.checkpoint import BUILT_IN

ROOT = Path(__file__).parents[2]
VARIANTS = ("T2V", "I2V", "TI2V")
PROMPT = "a blue square moving up"


def vae(variant):
    second = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    shared = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, "latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}
    return randomise(diffusers.AutoencoderKLWan(**shared | (second if variant == "TI2V" else {}))).eval()


def pipeline(variant, **sizes):
    def expert(seed):
        config = {"num_attention_heads": 3, "attention_head_dim": 16, "text_dim": 32, "ffn_dim": 32, "num_layers": 2}
        model = diffusers.WanTransformer3DModel(
            **config | sizes, in_channels=12 if variant == "I2V" else 4, out_channels=4
        )
        randomise(model).proj_out.weight.data *= seed
        return model.eval()

    parts = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(BUILT_IN / "tokenizer"),
        "text_encoder": transformers.UMT5EncoderModel.from_pretrained(BUILT_IN / "text_encoder", dtype=torch.float32),
        "scheduler": diffusers.UniPCMultistepScheduler.from_pretrained(BUILT_IN / "scheduler"),
        "vae": vae(variant),
        "transformer": expert(1),
    }
    parts |= {"expand_timesteps": True} if variant == "TI2V" else {"transformer_2": expert(-1), "boundary_ratio": 0.8}
    result = (diffusers.WanImageToVideoPipeline if variant == "I2V" else diffusers.WanPipeline)(**parts)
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
    return call | ({"image": picture()} if variant == "I2V" else {}) | overrides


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
    return run(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *command,
        **options,
    )


def frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
