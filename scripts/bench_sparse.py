"""Measure the error of sparse attention on a pretrained model: DINOv2, on a photograph and on a clip.

The photograph has 64 x 64 tokens. The clip's 8 frames of 16 x 32 tokens each go through the model alone, and are then
attended to together. Every layer's q, k and v come from the dense model, so errors do not accumulate across layers.
No frame is kept whole, since that alone would use up the share in so short a clip.

"Strips" is the plain method, for comparison: tiles in the model's own order, of which a tile keeps its neighbours, and
dropped tiles that do not count at all. The script exits non-zero if `Sparse` at 0.125 errs more than strips at 0.25.
"""

import argparse
import itertools
import math
import sys
from unittest import mock

import av
import matplotlib.cbook
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AutoModel

import seqpar
import seqpar_kernels
from seqpar.schedulers.sparse import api as sparse
from seqpar.schedulers.sparse.order import TokenGrid

KEEPS = (0.125, 0.25, 0.5)


def attentions(model: torch.nn.Module, pictures: list[Image.Image], grid: TokenGrid) -> list[list[Tensor]]:
    """q, k and v of each layer but the first, which is dense, for all the pictures' patches as one sequence."""
    size = 14 * grid.columns, 14 * grid.rows
    pixels = torch.tensor(np.stack([x.convert("RGB").resize(size, Image.Resampling.BICUBIC) for x in pictures])) / 255
    pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as calls:
        model(pixels.permute(0, 3, 1, 2))
    return [
        [x[:, :, 1:].transpose(1, 2).flatten(0, 1)[None] for x in call.args[:3]] for call in calls.call_args_list[1:]
    ]


def in_strips(qkv: list[Tensor], keep: float) -> Tensor:
    q_means, k_means = (x.unflatten(1, (-1, 128)).mean(2).transpose(1, 2) for x in qkv[:2])
    tiles = torch.arange(q_means.shape[2])
    scores = (q_means @ k_means.mT).masked_fill((tiles[:, None] - tiles).abs() <= 1, math.inf)
    kept = torch.zeros_like(scores).scatter(3, scores.topk(math.ceil(keep * len(tiles))).indices, 1).bool()
    return seqpar_kernels.attention(*qkv, pattern=seqpar.patterns.tiles(kept))[0]


def measure(layers: list[list[Tensor]], grid: TokenGrid) -> dict[float, list[float]]:
    """For each share, the means over the layers of the table's columns."""
    mesh, rows = seqpar.init(device="cpu"), {keep: [] for keep in KEEPS}
    for qkv in layers:
        exact, exact_lse = seqpar_kernels.attention(*qkv)
        lengths = [exact.shape[1]]
        for keep in KEEPS:
            out, lse = part = sparse.attention(qkv, mesh, lengths, grid, keep, return_lse=True)
            errors = [(x - exact).norm() / exact.norm() for x in (in_strips(qkv, keep), out)]
            rows[keep].append(
                [*errors, (lse - exact_lse).exp().mean(), *sparse.estimate_loss(qkv, part, mesh, lengths, None)]
            )
    return {keep: torch.tensor(found).mean(0).tolist() for keep, found in rows.items()}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="*", help="videos, of which every fourth frame is taken")
    parser.add_argument("--image", default=matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    flags = parser.parse_args()
    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa").eval()
    inputs = {"picture": ([Image.open(flags.image)], TokenGrid(1, 64, 64, kept_frames=0))}
    for path in flags.clips:
        with av.open(path) as file:
            frames = [frame.to_image() for frame in itertools.islice(file.decode(video=0), 0, 32, 4)]
        inputs[path] = frames, TokenGrid(len(frames), 16, 32, kept_frames=0)
    print("| input | keep | error in strips | error | mass kept | sparse_loss(): mass, error |\n" + "|---" * 6 + "|")
    is_missed = False
    for name, (pictures, grid) in inputs.items():
        rows = measure(attentions(model, pictures, grid), grid)
        for keep, (strips, error, mass, *sampled) in rows.items():
            print(
                f"| {name} | {keep} | {strips:.3f} | {error:.3f} | {mass:.3f} | {sampled[0]:.3f}, {sampled[1]:.3f} |",
                flush=True,
            )
        is_missed |= rows[0.125][1] > rows[0.25][0]
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
