"""Saving a set-up as users get a model, and running the saved folder with stock diffusers."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from ..model_zoo import randomise
from .catalogue import SETUPS

_PIXEL_FIELDS = ("videos", "frames", "video", "images", "image")


@dataclass
class Made:
    """The pixels, from 0 to 1 and with their batch axis, and the sound of a pipeline that makes any."""

    pixels: np.ndarray
    audio: np.ndarray | None


def save(name: str, folder: str | Path) -> Path:
    """Save the named pipeline, with weights that are the same on every call, and return its folder."""
    folder = Path(folder).resolve()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipe = SETUPS[name].build()
    for key, part in pipe.components.items():
        if isinstance(part, torch.nn.Module) and ("transformer" in key or key in ("controlnet", "vocoder")):
            randomise(part)
    pipe.save_pretrained(str(folder))
    return folder


def run_stock(
    name: str, folder: str | Path, seed: int, device: Any = "cpu", dtype: Any = torch.float32, **changes: Any
) -> Made:
    """Load a saved folder with stock diffusers, and make the set-up's call with these changes."""
    modular = (Path(folder) / "modular_model_index.json").exists()
    if modular:
        pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipe.load_components(torch_dtype=dtype)
        taken = pipe.blocks.input_names
    else:
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype)
        taken = list(inspect.signature(pipe.__call__).parameters)
    pipe.to(device)
    pipe.set_progress_bar_config(disable=True)
    if name == "AllegroPipeline":  # Its VAE decodes only in tiles.
        pipe.vae.enable_tiling()
    call = {name: value for name, value in {"output_type": "np", "seed": seed}.items() if name in taken}
    call["generator"] = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    result = pipe(**call | SETUPS[name].call | changes)
    fields = result.values if modular else vars(result)
    field = next(key for key in _PIXEL_FIELDS if fields.get(key) is not None)
    pixels = np.asarray(fields[field])
    pixels = pixels[None] if pixels.ndim == 4 and "image" not in field else pixels  # a video with no batch axis
    audio = fields.get("audio")
    return Made(pixels, None if audio is None else torch.as_tensor(audio).float().cpu().numpy())
