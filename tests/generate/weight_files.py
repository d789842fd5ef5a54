"""Small files in the layouts that people have, for the built-in model, and what stock diffusers makes of them."""

import re

import torch
from safetensors.torch import save_file

from tests.generate.support import output
from tests.support import wan

CALL = {"prompt": wan.PROMPT, "height": 48, "width": 48, "num_frames": 5, "num_inference_steps": 2}
CALL |= {"guidance_scale": 1}
SCHEDULE = ["--boundary-ratio=0.9"]  # a step of each expert

# A few layers of each kind, by diffusers' name and by Wan's.
LAYERS = {
    "blocks.0.attn1.to_q": "blocks.0.self_attn.q",
    "blocks.1.attn1.to_out.0": "blocks.1.self_attn.o",
    "blocks.1.attn2.to_v": "blocks.1.cross_attn.v",
    "blocks.3.ffn.net.0.proj": "blocks.3.ffn.0",
    "blocks.3.ffn.net.2": "blocks.3.ffn.2",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_proj": "time_projection.1",
    "patch_embedding": "patch_embedding",
    "proj_out": "head.head",
}
PARAMETERS = dict(wan.built_in().transformer.state_dict())


def words(folder, *flags):
    return ["generate", *wan.flags(CALL), *SCHEDULE, *output(folder), *map(str, flags)]


def stock(*changes):
    """The latents with the first of `changes` added to the high-noise expert's weights, and the last to the other's."""
    pipe = wan.built_in(boundary_ratio=0.9)
    for expert, deltas in zip((pipe.transformer, pipe.transformer_2), (changes[0], changes[-1])):
        for name, delta in deltas.items():
            expert.get_parameter(name).data = expert.get_parameter(name) + delta
    return pipe(**CALL, generator=torch.manual_seed(7), output_type="latent").frames


def lora(key, down="lora_A.weight", up="lora_B.weight", alpha=None, seed=0):
    """(a file's tensors, what they add to the weights), in ranks from 2 to 4. `key(diffusers' name, Wan's)`."""
    torch.manual_seed(seed)
    tensors, deltas = {}, {}
    for index, (ours, theirs) in enumerate(LAYERS.items()):
        weight, rank, name = PARAMETERS[f"{ours}.weight"], 2 + index % 3, key(ours, theirs)
        a, b = torch.randn(rank, *weight.shape[1:]) / 10, torch.randn(len(weight), rank, *[1] * (weight.ndim - 2)) / 10
        tensors |= {f"{name}.{down}": a, f"{name}.{up}": b} | ({f"{name}.alpha": torch.tensor(alpha)} if alpha else {})
        deltas[f"{ours}.weight"] = (b.flatten(1) @ a.flatten(1)).view_as(weight) * (alpha / rank if alpha else 1)
    return tensors, deltas


def comfy(_, theirs):
    return f"diffusion_model.{theirs}"


def scaled(deltas, factor):
    return {name: delta * factor for name, delta in deltas.items()}


def save(path, tensors, **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: x.contiguous() for key, x in tensors.items()}, path, metadata)
    return path


def wans_name(name):
    """Written apart from the product's table; diffusers' converter confirms it in a test."""
    for ours, theirs in {
        "condition_embedder.time_embedder.linear_1": "time_embedding.0",
        "condition_embedder.time_embedder.linear_2": "time_embedding.2",
        "condition_embedder.text_embedder.linear_1": "text_embedding.0",
        "condition_embedder.text_embedder.linear_2": "text_embedding.2",
        "condition_embedder.time_proj": "time_projection.1",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        "to_out.0": "o",
        "to_": "",
        "net.0.proj": "0",
        "net.2": "2",
        "norm2": "norm3",
        "proj_out": "head.head",
    }.items():
        name = name.replace(ours, theirs)
    return re.sub("^modulation", "head.modulation", name.replace("scale_shift_table", "modulation"))
