"""Whole 720p requests at the real models' sizes, on a GPU whose allocator is capped as a smaller card's would be.

The weights are zeros in sparse files, which take no disk. That measures memory; the times mean little.
"""

import json
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.families.wan.sizing import OFFICIAL_SIZES
from seqpar.wan.vae import cost as vae_cost

from . import GPU

RUNS = [("I2V-A14B", 16), ("TI2V-5B", 16), ("TI2V-5B", 24)]  # each with the card's GB
_CONTEXT_GB = 0.7  # of a card, which CUDA's own context takes


def write_model(name: str, folder: Path) -> None:
    import diffusers
    import transformers
    from PIL import Image

    from scripts.trace_real_size import build

    model = OFFICIAL_SIZES[name]
    z_dim = model.out_channels
    statistics = {"latents_mean": [0.0] * z_dim, "latents_std": [1.0] * z_dim}
    text = transformers.UMT5Config(**vars(model.text_encoder), feed_forward_proj="gated-gelu")
    with torch.device("meta"):
        parts = {"transformer": build(model), "text_encoder": transformers.UMT5EncoderModel(text)}
    for part, stem in (("transformer", "diffusion_pytorch_model"), ("text_encoder", "model")):
        (parts[part].save_config if part == "transformer" else text.save_pretrained)(folder / part)
        _write_zeros(dict(parts[part].named_parameters()), folder / part / f"{stem}.safetensors")
    config = vae_cost.CONFIGS["5B" if model.experts == 1 else "A14B"] | statistics
    diffusers.AutoencoderKLWan.from_config(config).save_pretrained(folder / "vae")
    for part in ("tokenizer", "scheduler"):
        shutil.copytree(BUILT_IN / part, folder / part)
    index = json.loads((BUILT_IN / "model_index.json").read_text())
    if model.experts == 1:
        index |= {"transformer_2": [None, None], "boundary_ratio": None}
    else:
        index |= {"_class_name": "WanImageToVideoPipeline", "expand_timesteps": False, "boundary_ratio": 0.9}
        (folder / "transformer_2").symlink_to("transformer")
    (folder / "model_index.json").write_text(json.dumps(index))
    Image.effect_noise((1280, 720 if model.experts == 2 else 704), 50).save(folder / "first.png")


def _write_zeros(tensors: dict[str, torch.Tensor], path: Path) -> None:
    header, end = {}, 0
    for key, x in tensors.items():
        header[key] = {"dtype": "BF16", "shape": list(x.shape), "data_offsets": [end, end := end + 2 * x.numel()]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def _run(folder: Path, card: int) -> dict[str, Any]:
    words = [f"--model-path={folder}", f"--image-path={folder / 'first.png'}", f"--output-path={folder / str(card)}"]
    words += ["--prompt=a red circle", "--720p", "--num-inference-steps=2", "--guidance-scale=1", "--scheduler=euler"]
    command = [sys.executable, "-m", __name__, str(card), "generate", *words, f"--max-gpu-memory={card - 2}"]
    done = subprocess.run(command, capture_output=True, text=True)
    log = re.findall(r"seqpar: ((?:memory|peak|reserved|loading|\w+ encoding|de\w+ing).*)", done.stdout)
    return {"ok": not done.returncode, "log": log, **({"error": done.stderr[-1500:]} if done.returncode else {})}


def requests() -> dict[str, Any]:
    if not GPU:
        return {"skipped": "it needs a GPU"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        for name in dict(RUNS):
            write_model(name, Path(folder, name))
        runs = list(pool.map(lambda run: _run(Path(folder, run[0]), run[1]), RUNS))
    return {"ok": all(run["ok"] for run in runs)} | {f"{name}, {gb} GB": run for (name, gb), run in zip(RUNS, runs)}


if __name__ == "__main__":
    import resource

    from seqpar.cli.main import main

    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((float(sys.argv[1]) - _CONTEXT_GB) * 1e9 / total)
    status = main(sys.argv[2:])
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"seqpar: reserved: {torch.cuda.max_memory_reserved() / 1e9:.2f} GB; host: {host / 1e9:.1f} GB")
    sys.exit(status)
