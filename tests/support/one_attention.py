"""A model of one attention, which is any function, and a way to compare it with one device and count its bytes."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

import seqpar
from scripts.support.metering import Meter
from tests.support import models
from tests.support.ranks import mesh_of

TOKENS, HEADS, WIDTH = 120, 4, 32
ACTIVATION = TOKENS * WIDTH * 4  # in bytes


def sdpa(q, k, v, mask=None, **options):
    """Attention over (batch, tokens, heads, head_dim)."""
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, **options).transpose(1, 2)


class OneAttention(nn.Module):
    """Its output is narrow, so gathering that costs next to nothing."""

    def __init__(self, attend=sdpa, heads=HEADS):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.qkv, self.out = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 1)
        self.attend, self.heads = attend, heads

    def forward(self, x, *more):
        x = self.embed(x)
        return self.out(x + self.attend(*self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2), *more).flatten(2))


def tokens(batch=1, seed=1, device="cpu"):
    return torch.randn(batch, TOKENS, 4, generator=torch.Generator().manual_seed(seed)).to(device)


def spread(model, x=None, train=True, degrees=(2, 1), **options):
    """Check one step against one device. Return the handle, and the activations that were sent, by kind."""
    x, reference, results = tokens() if x is None else x, copy.deepcopy(model), {}
    handle = seqpar.parallelize(model, mesh_of(*degrees), **options)
    for m in (reference, model):
        with Meter() if m is model else contextlib.nullcontext() as meter, torch.set_grad_enabled(train):
            out = m(x)
            if train:
                out.square().mean().backward()
        results[m] = {"out": out.detach(), **models.grads(m)}
    models.assert_same_grads(results[model], results[reference])
    return handle, {kind: meter.sent[kind] / ACTIVATION for kind in ("all-gather", "all-to-all", "point-to-point")}


def assert_gathers_nothing(model, x=None, **options):
    handle, sent = spread(model, x, **options)
    assert sent["all-gather"] < 0.1, handle.explain()
    return sent
