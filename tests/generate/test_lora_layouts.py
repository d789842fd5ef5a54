"""A LoRA under its makers' names does what adding it to the makers' weights does.

The oracle is diffusers' converter for whole checkpoints, which seqpar does not use for LoRAs.
"""

import types

import accelerate
import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

from seqpar.weights.files import WeightFiles
from seqpar.weights.loras import layouts, reading
from seqpar.weights.loras.lists import Lora
from seqpar.weights.naming import DIFFUSERS_NAMES

# Each has its real widths, on which the converters rely, and one block of each kind.
MODELS = {
    "flux": ("FluxTransformer2DModel", {"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}),
    "flux2": ("Flux2Transformer2DModel", {"num_layers": 1, "num_single_layers": 1}),
    "hunyuan_video": (
        "HunyuanVideoTransformer3DModel",
        {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1},
    ),
    "z_image": ("ZImageTransformer2DModel", {"n_layers": 1, "n_refiner_layers": 1}),
}
SPELLINGS = {
    "ComfyUI": lambda layer: (f"diffusion_model.{layer}", "lora_A.weight", "lora_B.weight", None),
    "Kohya": lambda layer: (f"lora_unet_{layer.replace('.', '_')}", "lora_down.weight", "lora_up.weight", 0.5),
}


class Lenient(dict):
    """A checkpoint without the norms, which no LoRA changes."""

    def pop(self, key, *default):
        return super().pop(key, *default or [torch.zeros(2)])


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("family", MODELS)
def test_a_lora_on_every_layer(family, spelling, tmp_path, monkeypatch):
    class_name, config = MODELS[family]
    with accelerate.init_empty_weights():
        model = getattr(diffusers, class_name)(**config)
    parameters = {name: x for name, x in model.state_dict().items() if x.ndim > 1 and name.endswith(".weight")}
    with monkeypatch.context() as patch:  # the converter knows only the makers' own name for each layer
        patch.setitem(layouts._TABLES, class_name, layouts._TABLES[class_name][::-1])
        by_rows = {tuple(x.rows): (name, x) for name, x in layouts.makers_layers(class_name, parameters).items()}
    torch.manual_seed(0)
    tensors, first_columns = {}, Lenient()
    for name, layer in by_rows.values():
        stem, down_name, up_name, alpha = SPELLINGS[spelling](name)
        inputs = parameters[f"{next(iter(layer.rows))}.weight"][0].numel()
        down, up = torch.randn(2, inputs), torch.randn(sum(layer.rows.values()), 2)
        tensors |= {f"{stem}.{down_name}": down, f"{stem}.{up_name}": up}
        tensors |= {} if alpha is None else {f"{stem}.alpha": torch.tensor(alpha)}
        first_columns[f"{name}.weight"] = up @ down[:, :1] * (1 if alpha is None else alpha / 2)
        first_columns[f"{name}.bias"] = torch.zeros(len(up))
    save_file(tensors, path := tmp_path / "lora.safetensors")

    checkpoint = types.SimpleNamespace(index={"t": ["diffusers", class_name]}, pipeline_name="FluxPipeline")
    checkpoint.naming = lambda _: DIFFUSERS_NAMES
    lora = Lora(WeightFiles.locate("lora_path", str(path)), 1.0, "")
    edits = reading.read(checkpoint, "t", [lora], parameters).edits
    suffix = "transformer_to_diffusers" if family == "hunyuan_video" else "transformer_checkpoint_to_diffusers"
    if family in ("flux2", "z_image"):  # whose layers have no bias
        first_columns = Lenient({key: x for key, x in first_columns.items() if key.endswith(".weight")})
    expected = getattr(single_file_utils, f"convert_{family}_{suffix}")(first_columns)
    assert edits.keys() == parameters.keys() or (family == "z_image" and len(edits) > 12)  # its others keep their names
    for name, edit in edits.items():
        down, up = edit.low_rank_pair(torch.device("cpu"))
        torch.testing.assert_close(up @ down[:, :1], expected[name], msg=name)
