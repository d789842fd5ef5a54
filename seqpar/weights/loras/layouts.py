"""Move a LoRA from its model's makers' layers to diffusers', which may split such a layer or reorder its rows.

A LoRA changes a layer's rows through its `up` matrix alone, so the rows of that are moved as the layer's own are.
"""

import collections
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# Each table turns the name of one of diffusers' layers into the makers' name. Where the makers have one layer in place
# of several, the pattern's group `part` says which rows this one has, in the order of `_PARTS`.
_PARTS = ("q", "k", "v", "mlp")
_DOUBLE, _SINGLE = r"transformer_blocks\.(\d+)\.", r"single_transformer_blocks\.(\d+)\."
_LAST_MODULATION = "final_layer.adaLN_modulation.1"  # the makers' has shift before scale, and diffusers' after it
_FLUX = {
    r"x_embedder": "img_in",
    r"context_embedder": "txt_in",
    r"time_\w+_embed\.timestep_embedder\.linear_1": "time_in.in_layer",
    r"time_\w+_embed\.timestep_embedder\.linear_2": "time_in.out_layer",
    r"time_\w+_embed\.guidance_embedder\.linear_1": "guidance_in.in_layer",
    r"time_\w+_embed\.guidance_embedder\.linear_2": "guidance_in.out_layer",
    r"time_text_embed\.text_embedder\.linear_1": "vector_in.in_layer",
    r"time_text_embed\.text_embedder\.linear_2": "vector_in.out_layer",
    r"(\w+_stream_modulation\w*)\.linear": r"\1.lin",
    _DOUBLE + r"norm1\.linear": r"double_blocks.\1.img_mod.lin",
    _DOUBLE + r"norm1_context\.linear": r"double_blocks.\1.txt_mod.lin",
    _DOUBLE + r"attn\.to_(?P<part>[qkv])": r"double_blocks.\1.img_attn.qkv",
    _DOUBLE + r"attn\.add_(?P<part>[qkv])_proj": r"double_blocks.\1.txt_attn.qkv",
    _DOUBLE + r"attn\.to_out\.0": r"double_blocks.\1.img_attn.proj",
    _DOUBLE + r"attn\.to_add_out": r"double_blocks.\1.txt_attn.proj",
    _DOUBLE + r"ff\.(net\.0\.proj|linear_in)": r"double_blocks.\1.img_mlp.0",
    _DOUBLE + r"ff\.(net\.2|linear_out)": r"double_blocks.\1.img_mlp.2",
    _DOUBLE + r"ff_context\.(net\.0\.proj|linear_in)": r"double_blocks.\1.txt_mlp.0",
    _DOUBLE + r"ff_context\.(net\.2|linear_out)": r"double_blocks.\1.txt_mlp.2",
    _SINGLE + r"norm\.linear": r"single_blocks.\1.modulation.lin",
    _SINGLE + r"(attn\.to|proj)_(?P<part>[qkv]|mlp)": r"single_blocks.\1.linear1",
    _SINGLE + r"attn\.to_qkv_mlp_proj": r"single_blocks.\1.linear1",
    _SINGLE + r"(proj_out|attn\.to_out)": r"single_blocks.\1.linear2",
    r"norm_out\.linear": _LAST_MODULATION,
    r"proj_out": "final_layer.linear",
}
_REFINER = r"context_embedder\.token_refiner\.refiner_blocks\.(\d+)\."
_THEIR_REFINER = r"txt_in.individual_token_refiner.blocks.\1."
_HUNYUAN_VIDEO = {  # where Tencent's names are not Flux's, which ComfyUI uses for this model too
    r"x_embedder\.proj": "img_in.proj",
    r"time_text_embed\.timestep_embedder\.linear_1": "time_in.mlp.0",
    r"time_text_embed\.timestep_embedder\.linear_2": "time_in.mlp.2",
    r"time_text_embed\.guidance_embedder\.linear_1": "guidance_in.mlp.0",
    r"time_text_embed\.guidance_embedder\.linear_2": "guidance_in.mlp.2",
    r"context_embedder\.proj_in": "txt_in.input_embedder",
    r"context_embedder\.time_text_embed\.timestep_embedder\.linear_1": "txt_in.t_embedder.mlp.0",
    r"context_embedder\.time_text_embed\.timestep_embedder\.linear_2": "txt_in.t_embedder.mlp.2",
    r"context_embedder\.time_text_embed\.text_embedder\.(linear_\d)": r"txt_in.c_embedder.\1",
    _REFINER + r"attn\.to_(?P<part>[qkv])": _THEIR_REFINER + "self_attn_qkv",
    _REFINER + r"attn\.to_out\.0": _THEIR_REFINER + "self_attn_proj",
    _REFINER + r"ff\.net\.0\.proj": _THEIR_REFINER + "mlp.fc1",
    _REFINER + r"ff\.net\.2": _THEIR_REFINER + "mlp.fc2",
    _REFINER + r"norm_out\.linear": _THEIR_REFINER + "adaLN_modulation.1",
    _DOUBLE + r"norm1\.linear": r"double_blocks.\1.img_mod.linear",
    _DOUBLE + r"norm1_context\.linear": r"double_blocks.\1.txt_mod.linear",
    _DOUBLE + r"attn\.to_(?P<part>[qkv])": r"double_blocks.\1.img_attn_qkv",
    _DOUBLE + r"attn\.add_(?P<part>[qkv])_proj": r"double_blocks.\1.txt_attn_qkv",
    _DOUBLE + r"attn\.to_out\.0": r"double_blocks.\1.img_attn_proj",
    _DOUBLE + r"attn\.to_add_out": r"double_blocks.\1.txt_attn_proj",
    _DOUBLE + r"ff\.net\.0\.proj": r"double_blocks.\1.img_mlp.fc1",
    _DOUBLE + r"ff\.net\.2": r"double_blocks.\1.img_mlp.fc2",
    _DOUBLE + r"ff_context\.net\.0\.proj": r"double_blocks.\1.txt_mlp.fc1",
    _DOUBLE + r"ff_context\.net\.2": r"double_blocks.\1.txt_mlp.fc2",
    _SINGLE + r"norm\.linear": r"single_blocks.\1.modulation.linear",
}
_Z_IMAGE = {
    r"(.*\.attention)\.to_(?P<part>[qkv])": r"\1.qkv",
    r"(.*\.attention)\.to_out\.0": r"\1.out",
    r"all_(x_embedder|final_layer)\.2-1(.*)": r"\1\2",
}
_TABLES = {  # by the denoiser's class. A layer has a name from each table that lists it
    "FluxTransformer2DModel": (_FLUX,),
    "Flux2Transformer2DModel": (_FLUX,),
    "HunyuanVideoTransformer3DModel": (_HUNYUAN_VIDEO, _FLUX),
    "ZImageTransformer2DModel": (_Z_IMAGE,),
}


class MakersLayer(NamedTuple):
    """One of the makers' layers."""

    rows: dict[str, int]  # diffusers' layers that it holds, in order, each with its number of rows
    swaps_halves: bool

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """The parts of a tensor that has one row for each of the layer's outputs, by diffusers' layers."""
        if self.swaps_halves:
            tensor = torch.cat(tensor.chunk(2)[::-1])
        return dict(zip(self.rows, tensor.split(list(self.rows.values()))))


def makers_layers(class_name: str, parameters: Mapping[str, Tensor]) -> dict[str, MakersLayer]:
    """The layers by their makers' names. There are none for a model whose layout is not known here."""
    layers = {name.removesuffix(".weight"): len(x) for name, x in parameters.items() if name.endswith(".weight")}
    found: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for table in _TABLES.get(class_name, ()):
        for layer in layers:
            for pattern, name in table.items():
                if match := re.fullmatch(pattern, layer):
                    found[match.expand(name)][_PARTS.index(match.groupdict().get("part", "q"))] = layer
    return {
        name: MakersLayer(
            {parts[n]: layers[parts[n]] for n in sorted(parts)}, name == _LAST_MODULATION and "norm_out" in parts[0]
        )
        for name, parts in found.items()
    }
