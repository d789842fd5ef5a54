"""Ask `seqpar plan` how LTX-2 and Qwen-Image run on one card at their published sizes, with no download.

Each model is saved as its configs and as weights files that have a header and no data. `plan` then traces a request of
the pipeline's default size. The script fails if one does not fit. Run it as `python -m scripts.trace_other_pipelines`.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import accelerate
import diffusers
import transformers
from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

from seqpar.cli.main import main as seqpar_command

from .pipeline_zoo.parts import flow, tokenizer
from .pipeline_zoo.setups import Parts


def qwen_image() -> Parts:
    """The encoder is Qwen2.5-VL-7B. The other classes' defaults are the published sizes."""
    words = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    words |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    sight = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=words | {"rope_parameters": rope}, vision_config=sight)
    return {
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "transformer": diffusers.QwenImageTransformer2DModel(),
        "vae": diffusers.AutoencoderKLQwenImage(),
    }


def ltx2() -> Parts:
    """The encoder is Gemma 3 12B. The other classes' defaults are the sizes of LTX-2.0."""
    words = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "vocab_size": 262208}
    words |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
    sight = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    sight |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=words, vision_config=sight)
    return {
        "text_encoder": transformers.Gemma3ForConditionalGeneration(config),
        "connectors": LTX2TextConnectors(rope_type="split"),
        "transformer": diffusers.LTX2VideoTransformer3DModel(rope_type="split"),
        "vae": diffusers.AutoencoderKLLTX2Video(spatial_compression_ratio=32, temporal_compression_ratio=8),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(),
        "vocoder": LTX2Vocoder(),
    }


MODELS = {
    "Qwen-Image": (diffusers.QwenImagePipeline, qwen_image, ["--negative-prompt= "]),
    "LTX-2": (diffusers.LTX2Pipeline, ltx2, []),
}


def save_without_data(model: Any, folder: Path, **_: Any) -> None:
    """The file has the length that bfloat16 weights need, and takes no room on the disk."""
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + 2 * tensor.numel()]}
    is_diffusers = isinstance(model, diffusers.ModelMixin)
    (model.save_config if is_diffusers else model.config.save_pretrained)(folder)
    text = json.dumps(header).encode()
    with Path(folder, "diffusion_pytorch_model.safetensors" if is_diffusers else "model.safetensors").open(
        "wb"
    ) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def plan(name: str, gpu: str) -> dict[str, Any]:
    cls, build, flags = MODELS[name]
    with accelerate.init_empty_weights():
        parts = build()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
            stack.enter_context(mock.patch.object(base, "save_pretrained", save_without_data))
        cls(**parts, tokenizer=tokenizer(1024), scheduler=flow(use_dynamic_shifting=True)).save_pretrained(folder)
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if seqpar_command(["plan", f"--model-path={folder}", f"--gpu={gpu}", "--num-gpus=1", "--json", *flags]):
            raise SystemExit(1)
    counts = {key: round(sum(x.numel() for x in part.parameters()) / 1e9, 2) for key, part in parts.items()}
    print(f"{name}, in billions of parameters: {counts}", file=sys.stderr)
    return json.loads(printed.getvalue())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="rtx4090")
    gpu, rows = parser.parse_args().gpu, []
    print("| model | size | transformer | text encoder | GB by stage | host GB |\n|---|---|---|---|---|---|")
    for name in MODELS:
        found = plan(name, gpu)
        rows.append(row := found["meshes"][0])
        stages = ", ".join(f"{stage} {size / 1e9:.1f}" for stage, size in row["stages"].items())
        cells = name, f"{found['width']}x{found['height']}x{found['frames']}", row["weights"]
        cells += "streamed" if row["offload_text_encoder"] else "resident", stages, f"{row['host_memory'] / 1e9:.0f}"
        print(f"| {' | '.join(cells)} |")
    return int(not all(row["fits"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
