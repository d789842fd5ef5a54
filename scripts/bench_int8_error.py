"""Measure the error of the int8 wire and of `triton_int8` on pretrained attention: DINOv2-small's 12 layers.

The inputs are bfloat16, the shards are uneven, and the error is the relative L2 distance from float32 attention. Ranks
are threads of this process. With no GPU the kernel runs in Triton's interpreter, which is slow, so `--rows` can limit
the queries to a sample; the keys are always all there. Exits non-zero if a mean error is over its target.
"""

import argparse
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

sys.path.insert(0, str(Path(__file__).parents[1]))
from scripts.support import oracle
from scripts.support.threads import run_in_threads

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATCHES = 37  # on each side of the picture, which makes 1,370 tokens
# The options of each recipe, and the most that its mean error may be.
RECIPES = {
    "exact": ({}, 0.005),
    "int8": ({"wire": "int8"}, 0.012),
    "int8+triton_int8": ({"wire": "int8", "backend": "triton_int8"}, 0.015),
}


@torch.no_grad()
def attention_inputs() -> list[Tensor]:
    """Return q, k and v for a synthetic picture that has detail at several scales. Each layer is a row of the batch."""
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa").eval()
    torch.manual_seed(0)
    size = (14 * PATCHES,) * 2
    picture = sum(F.interpolate(torch.randn(1, 3, n, n), size, mode="bicubic") / n**0.3 for n in (3, 9, 27, 81))
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        model(picture)
    by_layer = zip(*(call.args[:3] for call in sdpa.call_args_list))
    return [torch.cat(layers).transpose(1, 2).to(DEVICE, torch.bfloat16) for layers in by_layer]


def uneven_lengths(tokens: int, ranks: int) -> list[int]:
    """Return lengths that grow from rank to rank, so that the last is about twice the first."""
    ends = (torch.arange(ranks, 2 * ranks).cumsum(0) * tokens // sum(range(ranks, 2 * ranks))).tolist()
    return [stop - start for start, stop in zip([0, *ends], ends)]


@torch.no_grad()
def layer_errors(qkv: list[Tensor], expected: Tensor, degrees: tuple[int, int], options: dict[str, str]) -> list[float]:
    lengths = [uneven_lengths(x.shape[1], degrees[0] * degrees[1]) for x in qkv[:2]]
    outs = run_in_threads(lambda mesh: oracle.over_mesh(mesh, *lengths, **options)(*qkv)[0], *degrees, device=DEVICE)
    return list(map(oracle.relative_l2, outs[0].cpu(), expected))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--meshes", nargs="+", default=["8x1", "4x2", "2x4", "1x8"], help="each as ULYSSESxRING")
    parser.add_argument("--rows", type=int, help="how many evenly spaced queries to keep (default: all)")
    flags = parser.parse_args()
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    q, k, v = attention_inputs()
    qkv = [q[:, :: -(-q.shape[1] // (flags.rows or q.shape[1]))], k, v]
    layers = zip(*(x.cpu().split(1) for x in qkv))
    expected = torch.cat([oracle.exact(*layer, dtype=torch.float32)[0] for layer in layers])
    missed = False
    for recipe in flags.recipes:
        options, target = RECIPES[recipe]
        for mesh in flags.meshes:
            ulysses, ring = map(int, mesh.split("x"))
            errors = layer_errors(qkv, expected, (ulysses, ring), options)
            mean = sum(errors) / len(errors)
            missed |= not mean <= target
            print(f"{recipe:<18}{mesh:<5} mean {mean:.4f} (target {target}), worst layer {max(errors):.4f}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
