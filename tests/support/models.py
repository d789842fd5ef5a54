"""Helpers for comparing a wrapped model with its unwrapped twin."""

import torch
from torch import nn
from torch.nn import functional as F

import seqpar
from scripts import model_zoo
from scripts.support import oracle
from tests.support.ranks import mesh_of

WAN, FLUX = "WanTransformer3DModel", "FluxTransformer2DModel"


def twins(name=WAN, **config):
    return model_zoo.build(name, **config), model_zoo.build(name, **config)


def wrap(model, mesh=None, **options):
    return seqpar.parallelize(model, mesh or mesh_of(2, 2), **options)


def mode(handle):
    return handle._components[0].last_mode.name


def tokenwise(hook):
    """Mark a hook as token-wise, so that it sees the module's own tensors and the model still counts as stock."""
    hook.tokenwise = True
    return hook


def gathers(handle):
    return handle._components[0].last_stats.gather_sites()


@torch.no_grad()
def assert_same(model, reference, inputs):
    error = oracle.max_error(model(**inputs)[0], reference(**inputs)[0])
    assert error < 1e-4, error


def backward(model, inputs, weight=1.0):
    """Returns the gradients of the floating-point inputs that are token streams or prompts."""
    leaves = {
        key: x.clone().requires_grad_() for key, x in inputs.items() if key.endswith("hidden_states") or key == "x"
    }
    (model(**inputs | leaves)[0].square().mean() * weight).backward()
    return {key: x.grad for key, x in leaves.items()}


def grads(model):
    def whole(grad):
        return grad.full_tensor() if hasattr(grad, "full_tensor") else grad

    named = (
        (name.replace("._checkpoint_wrapped_module", "").replace("._orig_mod", ""), p)
        for name, p in model.named_parameters()
    )
    return {name: whole(p.grad) for name, p in named if p.grad is not None}


def assert_same_grads(found, expected):
    assert found.keys() == expected.keys() and expected
    noise = 1e-4 * max(grad.norm() for grad in expected.values())
    for name, grad in expected.items():
        if grad.norm() > noise:
            assert oracle.relative_l2(found[name], grad) < 1e-4, name
        else:
            assert found[name].norm() < 2 * noise, name


class Attention(nn.Module):
    def __init__(self, heads=3, kv_heads=3):
        super().__init__()
        self.sizes = [heads * 8, kv_heads * 8, kv_heads * 8]
        self.qkv, self.out = nn.Linear(24, sum(self.sizes)), nn.Linear(heads * 8, 24)

    def forward(self, x, **options):
        q, k, v = (y.unflatten(2, (-1, 8)).transpose(1, 2) for y in self.qkv(x).split(self.sizes, 2))
        return x + self.out(F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(2))


class HandWritten(nn.Module):
    def __init__(self, **heads):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 24), nn.Linear(24, 4)
        self.layers = nn.ModuleList(Attention(**heads) for _ in range(2))
        model_zoo.randomise(self)

    def forward(self, x, checkpointed=False, **options):
        x = self.embed(x)
        for layer in self.layers:
            x = (
                torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False, **options)
                if checkpointed
                else layer(x, **options)
            )
        return (self.head(x),)


PLAN = seqpar.Plan(
    cuts=[seqpar.Cut("embed", "tokens")],
    keys=[seqpar.Keys("layers.*", "tokens")],
    joins=[seqpar.Join("head", "tokens")],
)
