"""The loading and saving that the Wan examples have in common. None of it is particular to seqpar."""

from importlib.resources import files

import torch
from diffusers import AutoencoderKLWan


def load(pipeline_class, arguments, device):
    """The model that `arguments` names, or the built-in one, and a video size to suit it."""
    if arguments:
        model, size = arguments[0], {"height": 704, "width": 1280, "num_frames": 81, "num_inference_steps": 40}
    else:
        model = str(files("seqpar.generate") / "tiny_wan")
        size = {"height": 80, "width": 80, "num_frames": 17, "num_inference_steps": 12}
    vae = AutoencoderKLWan.from_pretrained(model, subfolder="vae")  # stays float32
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return pipeline_class.from_pretrained(model, vae=vae, torch_dtype=dtype).to(device), size


def save(frames, path):
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=60, loop=0)
    print(f"saved {path}")
