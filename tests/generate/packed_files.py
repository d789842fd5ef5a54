"""Quantised files, written by the `gguf` package and by comfy-kitchen, with the values that those read from them."""

import json

import gguf
import numpy as np
import torch
from comfy_kitchen.tensor import QuantizedTensor

from tests.generate.weight_files import save

Type = gguf.GGMLQuantizationType
LAYOUTS = {
    "int8_tensorwise": "TensorWiseINT8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
}


def random_blocks(kind, rows, columns, seed=0):
    """Any bytes are valid blocks, provided that their scales are finite. The package cannot write most types."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (4 * rows * columns // block_values, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    return blocks[is_finite][: rows * columns // block_values].reshape(rows, -1)


def save_gguf(path, tensors, architecture="wan", kinds=(Type.Q8_0, Type.Q4_0, Type.Q5_1), vocabulary=0):
    """Matrices take the `kinds` in turn. Returns the values that the file holds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, held = gguf.GGUFWriter(path, architecture), {}
    if vocabulary:
        writer.add_token_list([f"word {n}" for n in range(vocabulary)])
        writer.add_token_scores([0.5] * vocabulary)
    for index, (key, x) in enumerate(tensors.items()):
        is_quantised = x.ndim == 2 and x.shape[1] % 32 == 0
        kind = kinds[index % len(kinds)] if is_quantised else Type.BF16 if x.ndim == 2 else Type.F32
        data = gguf.quantize(x.float().numpy(), kind)
        held[key] = torch.from_numpy(gguf.dequantize(data, kind).copy())
        writer.add_tensor(key, data[0] if x.ndim == 3 and len(x) == 1 else data, raw_dtype=kind)  # as llama.cpp does
    write(writer)
    return held


def write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_comfy(path, tensors, format, in_header=False, **settings):
    """The matrices of the blocks get this format. Returns the values that the file holds."""
    stored, held, layers = {}, dict(tensors), {}
    for key, x in tensors.items():
        if x.ndim != 2 or not any(word in key for word in ("block", "layers")) or "relative" in key:
            stored[key] = x
            continue
        options = {"per_channel": True, **settings} if settings.get("convrot") else {}
        quantised = QuantizedTensor.from_float(x, LAYOUTS[format], **options)
        stored |= quantised.state_dict(key)
        held[key] = quantised.dequantize()
        layers[key.removesuffix(".weight")] = {"format": format, **settings}
    if in_header:
        save(path, stored, _quantization_metadata=json.dumps({"layers": layers}))
    else:
        save(path, stored | {f"{layer}.comfy_quant": marker(x) for layer, x in layers.items()})
    return held


def marker(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
