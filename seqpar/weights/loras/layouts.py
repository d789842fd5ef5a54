"""Find the parameters that a LoRA's layer stands for. diffusers may split a makers' layer, or reorder its rows."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..naming import DIFFUSERS_NAMES, KeyNaming, ParameterIndex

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
    _DOUBLE + r"attn\.norm_q": r"double_blocks.\1.img_attn.norm.query_norm",
    _DOUBLE + r"attn\.norm_k": r"double_blocks.\1.img_attn.norm.key_norm",
    _DOUBLE + r"attn\.norm_added_q": r"double_blocks.\1.txt_attn.norm.query_norm",
    _DOUBLE + r"attn\.norm_added_k": r"double_blocks.\1.txt_attn.norm.key_norm",
    _SINGLE + r"attn\.norm_q": r"single_blocks.\1.norm.query_norm",
    _SINGLE + r"attn\.norm_k": r"single_blocks.\1.norm.key_norm",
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
_HUNYUAN_VIDEO_IN_COMFYUI = {  # for the layers that Flux lacks
    r"context_embedder\.time_text_embed\.timestep_embedder\.linear_1": "txt_in.t_embedder.in_layer",
    r"context_embedder\.time_text_embed\.timestep_embedder\.linear_2": "txt_in.t_embedder.out_layer",
    r"context_embedder\.time_text_embed\.text_embedder\.linear_1": "txt_in.c_embedder.in_layer",
    r"context_embedder\.time_text_embed\.text_embedder\.linear_2": "txt_in.c_embedder.out_layer",
    _REFINER + r"ff\.net\.0\.proj": _THEIR_REFINER + "mlp.0",
    _REFINER + r"ff\.net\.2": _THEIR_REFINER + "mlp.2",
}
_QK_NORMS = {r"(.*)\.norm_([qk])": r"\1.\2_norm"}
_LTX = {
    r"(audio_|)proj_in": r"\1patchify_proj",
    r"(audio_|)time_embed\.(.*)": r"\1adaln_single.\2",
    r"(audio_|)prompt_adaln\.(.*)": r"\1prompt_adaln_single.\2",
    r"av_cross_attn_(video|audio)_scale_shift\.(.*)": r"av_ca_\1_scale_shift_adaln_single.\2",
    r"av_cross_attn_(video|audio)_(\w+_gate)\.(.*)": r"av_ca_\2_adaln_single.\3",
    **_QK_NORMS,
}
_CONNECTOR = r"(\w+)_connector\.transformer_blocks\."
_THEIR_CONNECTOR = r"\1_embeddings_connector.transformer_1d_blocks."
_LTX_CONNECTORS = {
    r"(audio_|video_|)text_proj_in": r"text_embedding_projection.\1aggregate_embed",
    _CONNECTOR + r"(.*)\.norm_([qk])": _THEIR_CONNECTOR + r"\2.\3_norm",
    _CONNECTOR + r"(.*)": _THEIR_CONNECTOR + r"\2",
}
_Z_IMAGE = {
    **_QK_NORMS,
    r"(.*\.attention)\.to_(?P<part>[qkv])": r"\1.qkv",
    r"(.*\.attention)\.to_out\.0": r"\1.out",
    r"all_(x_embedder|final_layer)\.2-1(.*)": r"\1\2",
}
_TABLES = {  # by the model's class. A layer has a name from each table that lists it
    "FluxTransformer2DModel": (_FLUX,),
    "Flux2Transformer2DModel": (_FLUX,),
    "HunyuanVideoTransformer3DModel": (_HUNYUAN_VIDEO, _HUNYUAN_VIDEO_IN_COMFYUI, _FLUX),
    "ChromaTransformer2DModel": (_FLUX,),
    "LTXVideoTransformer3DModel": (_LTX,),
    "LTX2VideoTransformer3DModel": (_LTX,),
    "LTX2TextConnectors": (_LTX_CONNECTORS,),
    "ZImageTransformer2DModel": (_Z_IMAGE,),
}


Target = dict[str, list[range]]
"""The parameters that a layer of a LoRA changes, in order. Each has the rows of that layer which become its own."""


class Layers:
    """A model's layers, by diffusers' names and by its makers'."""

    def __init__(self, class_name: str, parameters: Mapping[str, Tensor], naming: KeyNaming) -> None:
        self.parameters = parameters
        self.naming = naming
        self._own = ParameterIndex(parameters, naming)
        self._makers = makers_layers(class_name, parameters)
        self._makers_names = ParameterIndex(self._makers, DIFFUSERS_NAMES)

    def find(self, layer: str, endings: Sequence[str] = (".weight",)) -> Target | None:
        """`endings` are what may follow the layer's name in that of the parameter."""
        for ending in endings:
            if (name := self._own.find(layer + ending)) is not None:
                return {name: [range(len(self.parameters[name]) if self.parameters[name].ndim else 1)]}
        theirs = self._makers.get(self._makers_names.find(layer) or "", {})
        target = {name + endings[0]: rows for name, rows in theirs.items()}
        return target if target and target.keys() <= self.parameters.keys() else None


def makers_layers(class_name: str, parameters: Mapping[str, Tensor]) -> dict[str, Target]:
    """diffusers' layers by their makers' names. There are none for a model whose layout is not known here."""
    sizes = {name.removesuffix(".weight"): len(x) for name, x in parameters.items() if name.endswith(".weight")}
    found: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for table in _TABLES.get(class_name, ()):
        for layer in sizes:
            for pattern, name in table.items():
                if match := re.fullmatch(pattern, layer):
                    found[match.expand(name)][_PARTS.index(match.groupdict().get("part", "q"))] = layer
    targets = {}
    for name, parts in found.items():
        layers = [parts[n] for n in sorted(parts)]
        bounds = itertools.pairwise(itertools.accumulate((sizes[layer] for layer in layers), initial=0))
        targets[name] = {layer: [range(start, stop)] for layer, (start, stop) in zip(layers, bounds)}
    if (rows := sizes.get("norm_out.linear")) is not None and _LAST_MODULATION in targets:
        targets[_LAST_MODULATION] = {"norm_out.linear": [range(rows // 2, rows), range(rows // 2)]}
    return targets
