"""The loading and saving that the Wan examples have in common."""

from importlib.resources import files

import torch
from diffusers import AutoencoderKLWan

from seqpar.families.wan.recipes import recipe_for


def load(pipeline_class, arguments, device):
    """The model that `arguments` names, or the built-in one, and the settings to call it with."""
    model = arguments[0] if arguments else str(files("seqpar.generate") / "tiny_wan")
    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae")  # stays float32
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    pipe = pipeline_class.from_pretrained(model, vae=vae, torch_dtype=dtype).to(device)
    if not arguments:
        return pipe, {"height": 80, "width": 80, "num_frames": 17, "num_inference_steps": 12, "guidance_scale": 3.0}

    # The checkpoints' own flow shift and diffusers' defaults are not what Wan's makers use.
    recipe = recipe_for(pipe.config, pipe.transformer.config)
    if shift := recipe.shift_for(pipe.scheduler.config):
        pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, flow_shift=shift)
    return pipe, {
        "height": 704,
        "width": 1280,
        "num_frames": 81,
        "num_inference_steps": recipe.steps,
        "guidance_scale": recipe.guidance,
        "guidance_scale_2": recipe.guidance_2,
        "negative_prompt": recipe.negative_prompt,
    }


def save(pipe, frames, path):
    fps = recipe_for(pipe.config, pipe.transformer.config).fps
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=1000 / fps, loop=0)
    print(f"saved {path}")
