"""Measure the error of sparse attention on a pretrained model: DINOv2, on a photograph of over 4,096 patches.

Every layer's q, k and v come from the dense model, so errors do not accumulate across layers. All rows are measured. A
picture has no first frame, so only the neighbouring tiles and the class token's tile are always kept.
"""

import argparse
from unittest import mock

import matplotlib.cbook
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel

import seqpar
import seqpar_kernels
from seqpar.schedulers import sparse


def attentions(name: str, image: str, side: int) -> list[list[torch.Tensor]]:
    model = AutoModel.from_pretrained(name, attn_implementation="sdpa").eval()
    picture = Image.open(image).convert("RGB").resize((side * model.config.patch_size,) * 2, Image.Resampling.BICUBIC)
    pixels = (torch.tensor(np.array(picture)) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as calls:
        model(pixels.permute(2, 0, 1)[None])
    return [[x.transpose(1, 2) for x in call.args[:3]] for call in calls.call_args_list]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--image", default=matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parser.add_argument("--side", type=int, default=72, help="patches along each side")
    flags = parser.parse_args()
    layers, mesh = attentions(flags.model, flags.image, flags.side)[1:], seqpar.init(device="cpu")  # the first is dense
    tokens, dense = layers[0][0].shape[1], [seqpar_kernels.attention(*qkv) for qkv in layers]
    print(f"{flags.model}, {tokens} tokens; means over {len(layers)} layers\n")
    print(
        "| keep | tiles kept | mass kept | relative error | worst layer's error | sparse_loss(): mass, error |\n"
        + "|---" * 6
        + "|"
    )
    for keep in (0.1, 0.25, 0.5, 0.75):
        rows = []
        for qkv, (exact, exact_lse) in zip(layers, dense):
            pattern = sparse.select_tiles(*qkv[:2], mesh, [tokens], keep, always=1)
            out, lse = part = seqpar_kernels.attention(*qkv, pattern=pattern)
            whole = pattern.keep.float().mean(), (lse - exact_lse).exp().mean(), (out - exact).norm() / exact.norm()
            rows.append([*whole, *sparse.estimate_loss(qkv, part, mesh, [tokens], None)])
        (share, mass, error, *sampled), worst = torch.tensor(rows).mean(0), torch.tensor(rows)[:, 2].max()
        print(f"| {keep} | {share:.2f} | {mass:.3f} | {error:.3f} | {worst:.3f} | {sampled[0]:.3f}, {sampled[1]:.3f} |")


if __name__ == "__main__":
    main()
