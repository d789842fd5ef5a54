"""Wrap a hand-written model: first with no plan, which follows its tokens; then with one, for less host time.

torchrun --nproc-per-node 4 examples/own_module.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import seqpar


class Attention(nn.Module):
    def __init__(self, width=96, heads=6):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


mesh = seqpar.init()
torch.manual_seed(0)  # the same weights and input on every rank
model = nn.Sequential(nn.Linear(8, 96), nn.Sequential(Attention(), Attention()), nn.Linear(96, 8)).to(mesh.device)
x = torch.randn(2, 1001, 8).to(mesh.device)

plan = seqpar.Plan(
    cuts=[seqpar.Cut("0", "tokens")],  # keep this rank's tokens of module 0's output
    keys=[seqpar.Keys("1.*", "tokens")],  # these modules attend over all ranks' tokens
    joins=[seqpar.Join("2", "tokens")],  # gather module 2's output
)
for choice in (None, plan):
    handle = seqpar.parallelize(model, mesh, choice)
    report = handle.verify(x)
    if mesh.rank == 0:
        print(report)
        handle.explain()
    handle.remove()
