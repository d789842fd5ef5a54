"""Measure the 8-bit linear layers on pretrained weights and their real inputs: the 72 in DINOv2-small's blocks.

The error is the relative L2 distance from float32, without the bias. A change of 0.1% of each weight, of rank 16, is
merged as the loader does it, and the share that survives is the projection of the rounded change on the true one.
The script exits non-zero if int8 errs by more than 1.0% on average, or if less than 98% of the change survives.
"""

import argparse
import copy
import statistics
import sys
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel

from seqpar.weights import edits, quantization
from seqpar.weights.quantization import RoundedLinear

CPU, SIDE = torch.device("cpu"), 224


class Errors(NamedTuple):
    layer: float  # the mean over the layers, each on its exact input
    features: float  # of the model's output, with every layer rounded
    surviving: float


def picture(path: str | None) -> Tensor:
    """A file's pixels, or a synthetic picture that has detail at several scales."""
    if path is None:
        torch.manual_seed(0)
        return sum(F.interpolate(torch.randn(1, 3, n, n), SIDE, mode="bicubic") / n**0.3 for n in (3, 9, 27, 81))
    pixels = torch.tensor(bytearray(Image.open(path).convert("RGB").resize((SIDE, SIDE)).tobytes())) / 255
    return (pixels.view(1, SIDE, SIDE, 3).permute(0, 3, 1, 2) - 0.45) / 0.226


def relative_error(found: Tensor, exact: Tensor) -> float:
    return ((found - exact).norm() / exact.norm()).item()


def surviving_share(layers: list[nn.Linear], quantized: type[RoundedLinear]) -> float:
    torch.manual_seed(0)
    kept = total = 0.0
    for layer in layers:
        weight = layer.weight.bfloat16()  # as in a 16-bit file, where a merge that rounds twice loses the most
        down, up = torch.randn(16, layer.in_features), torch.randn(layer.out_features, 16)
        factor = 1e-3 * weight.float().norm() / (up @ down).norm()
        merged = edits.edited(weight, edits.ParameterEdit(low_rank=[edits.LowRankDelta(down, up, factor)]), CPU)
        before, after = (quantized(x, None, torch.float32, False).expanded_weight() for x in (weight, merged))
        change = factor * up @ down
        kept += ((after - before) * change).sum().item()
        total += change.square().sum().item()
    return kept / total


@torch.no_grad()
def measure(name: str, pixels: Tensor) -> Errors:
    model, quantized = AutoModel.from_pretrained("facebook/dinov2-small").eval(), quantization.QUANTIZATIONS[name]
    rounded_model, layers, errors = copy.deepcopy(model), quantization.eligible_layers(model.encoder), []

    def compare(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        rounded = quantized(layer.weight, None, torch.float32, uses_matmul=True)
        errors.append(relative_error(rounded(inputs[0]), F.linear(inputs[0], layer.weight)))

    for path, layer in layers.items():
        layer.register_forward_pre_hook(compare)
        rounded_model.encoder.set_submodule(path, quantized(layer.weight, layer.bias, torch.float32, uses_matmul=True))
    features = relative_error(rounded_model(pixels).last_hidden_state, model(pixels).last_hidden_state)
    return Errors(statistics.mean(errors), features, surviving_share(list(layers.values()), quantized))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="default: a synthetic one")
    pixels = picture(parser.parse_args().picture)
    results = {name: measure(name, pixels) for name in quantization.QUANTIZATIONS}
    print("| | one layer | the final features | what survives of a change of 0.1% |\n|---|---|---|---|")
    for name, errors in results.items():
        print(f"| {name} | {errors.layer:.2%} | {errors.features:.1%} | {errors.surviving:.1%} |")
    return 0 if results["int8"].layer <= 0.01 and min(x.surviving for x in results.values()) >= 0.98 else 1


if __name__ == "__main__":
    sys.exit(main())
