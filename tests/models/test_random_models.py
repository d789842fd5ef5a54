"""Small models drawn from random operations equal one device, forward and backward."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqpar
from tests.support import models
from tests.support.ranks import mesh_of

C = 8


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v), **options).transpose(1, 2).flatten(2)


def written(write):
    """`write(y, layer)` changes a fresh tensor in place."""

    def run(x, m):
        y = x * 1
        write(y, m)
        return y

    return run


def rotated(x, m):
    pairs = torch.view_as_complex(x.unflatten(2, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(m.table[:, ::2].abs(), m.table[:, 1::2])).flatten(2)


def joint(x, m):
    both = torch.cat([m.linear(m.text), x], 1)
    _, image = attend(both, both.sin(), both).split([m.text.shape[1], x.shape[1]], 1)
    return image + x


def stale_view(x, m):
    y = x * 1
    every_other = y[:, ::2]
    y.add_(1)
    return y * every_other.mean()


def into_whole(x, m):
    buffer = torch.zeros(x.shape[0], x.shape[1] + 2, C, dtype=x.dtype)
    buffer[:, 1:-1] = x
    return buffer[:, :-2] + buffer[:, 2:]


def into_new(x, m):
    y = x.new_zeros(x.shape)
    y[..., ::2] = x[..., 1::2]
    return y + torch.zeros_like(x).copy_(m.table)


def frames(x):
    return x.unflatten(1, (3, -1))


def by_pixel(x, m):
    y = frames(x).transpose(1, 2).flatten(0, 1)
    return attend(y, y.cos(), y).unflatten(0, (len(x), -1)).transpose(1, 2).flatten(1, 2)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert type(x) is torch.Tensor
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 3)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(3 * ctx.saved_tensors[0].detach().numpy() ** 2 * grad.numpy())


@seqpar.register_tokenwise
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, table, vector):
        assert type(x) is torch.Tensor
        ctx.save_for_backward(x, table, vector)
        return x * table + vector

    @staticmethod
    def backward(ctx, grad):
        x, table, vector = ctx.saved_tensors
        return grad * table, (grad * x).sum_to_size(table.shape), grad.sum_to_size(vector.shape)


def unpadded(x, m):
    index = (m.table[:, 0].repeat(len(x)) > m.table[:, 0].min()).nonzero()[:, 0]
    rows = m.linear(x.flatten(0, 1)[index])
    return x + rows.new_zeros(x.shape[0] * x.shape[1], C).index_copy(0, index, rows).view(x.shape)


def float_key_mask(x, m):
    hidden = (m.table[:, 0] < m.table[:, 0].median()).view(1, 1, 1, -1)
    return attend(x, x, m.linear(x), attn_mask=torch.zeros_like(hidden, dtype=x.dtype).masked_fill(hidden, -torch.inf))


def cached(x, m, split):
    cache = torch.ones(len(x), 2 * x.shape[1], 4, C // 4, dtype=x.dtype)
    if split and m.mesh is not None:
        cache = seqpar.shard_cache(cache, m.mesh, dim=2)
    q = x.unflatten(2, (4, -1))
    cache[:, x.shape[1] :] = m.linear(x).unflatten(2, (4, -1))
    cache[:, :2] = cache[:, -2:].clone()
    return F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, cache, cache))).transpose(1, 2).flatten(2)


TOKENWISE = {
    "linear": lambda x, m: m.linear(x),
    "matmul": lambda x, m: x @ m.linear.weight,
    "einsum": lambda x, m: torch.einsum("bnc,dc->bnd", x, m.linear.weight),
    "layer norm": lambda x, m: F.layer_norm(x, (C,), m.vector, m.linear.bias),
    "RMS norm": lambda x, m: F.rms_norm(x, (C,), m.vector),
    "normalize": lambda x, m: F.normalize(x, dim=-1) + x.var(2, keepdim=True) + x.amax(2, keepdim=True),
    "activations": lambda x, m: F.gelu(x) + F.silu(x) * x.sigmoid() - F.leaky_relu(x) + F.softplus(x),
    "softmax": lambda x, m: x.softmax(2) + x.log_softmax(-1) + x.cumsum(2),
    "table": lambda x, m: m.table * x,
    "where": lambda x, m: torch.where(m.table > 0, x, -x).masked_fill(x > 1, 0.5),
    "swap halves": lambda x, m: torch.cat(x.chunk(2, 2)[::-1], 2),
    "stack": lambda x, m: torch.stack(x.unflatten(2, (-1, 2)).unbind(3)[::-1], 3).flatten(2),
    "channels": lambda x, m: x.flip(2).roll(1, 2) + F.pad(x[..., 1:], (1, 0)) + x[..., :4].repeat(1, 1, 2),
    "by sample": lambda x, m: torch.stack([row * (i + 1) for i, row in enumerate(x)]) + x.mean(0),
    "flattened": lambda x, m: m.linear(x.reshape(-1, C)).view(x.shape),
    "tokens first": lambda x, m: m.linear(x.transpose(0, 1).contiguous()).transpose(0, 1),
    "by frame": lambda x, m: (frames(x) * m.table[:3, None]).flatten(1, 2),
    "slices": lambda x, m: torch.cat([x[:, :2] * 2, m.linear(x[:, 2:])], 1),
    "padded": lambda x, m: F.pad(x, (0, 0, 1, 2)).cos()[:, 1:-2],
    "complex": rotated,
    "dropout": lambda x, m: F.dropout(x, 0.3) + torch.randn_like(x) + torch.native_dropout(x, 0.5, True)[0],
    "in place": written(lambda y, m: y.mul_(2).add_(m.table).relu_()),
    "write channels": written(lambda y, m: y[..., :3].mul_(m.vector[:3].detach())),
    "write tokens": written(lambda y, m: y[:, 1:4].zero_()),
    "write a sample": written(lambda y, m: y[0].copy_(m.table)),
    "reshape in place": lambda x, m: (x * 1).unsqueeze_(0).transpose_(1, 2).squeeze_(0).transpose(0, 1),
    "new tensors": into_new,
    "attention": lambda x, m: x + attend(m.linear(x), x, x.cos()),
    "key mask": lambda x, m: attend(x, x, m.linear(x), attn_mask=(m.table[:, 0] > -0.5).view(1, 1, 1, -1)),
    "cross-attention": lambda x, m: x + attend(x, m.text, m.text.sin()),
    "joint attention": joint,
    "empty tail": lambda x, m: torch.cat([x[:, : x.shape[1]].sin(), x[:, x.shape[1] :]], 1),
}
MIXING = {
    "causal": lambda x, m: attend(x, m.linear(x), x, is_causal=True),
    "bias": lambda x, m: attend(x, x, x, attn_mask=m.table @ m.table.T),
    "mask from data": lambda x, m: attend(
        x, x, x, attn_mask=(x @ x.mT)[:, None].abs() >= 0.3 * torch.eye(x.shape[1]).logical_not()
    ),
    "fewer keys": lambda x, m: attend(x, x[:, 1:], m.linear(x[:, 1:])),
    "by pixel": by_pixel,
    "by hand": lambda x, m: (x @ m.linear(x).mT).softmax(2) @ x,
    "linear attention": lambda x, m: x @ (x.mT @ m.linear(x)) / 10,
    "mean": lambda x, m: x - x.mean(1, keepdim=True) + x.sum() / 50,
    "frame mean": lambda x, m: (frames(x) - frames(x).mean(2, keepdim=True)).flatten(1, 2),
    "std": lambda x, m: x / (1 + x.std(1, keepdim=True)) + x.max() + x.amin((1, 2), keepdim=True),
    "softmax over tokens": lambda x, m: x.softmax(1) + x.cumsum(1) / 5,
    "convolution": lambda x, m: m.conv(x.mT).mT,
    "1x1 convolution": lambda x, m: F.conv1d(x.mT, m.linear.weight[..., None]).mT,
    "patches": lambda x, m: F.conv1d(x.mT, m.conv.weight, stride=3).mT.repeat_interleave(3, 1),
    "pooling": lambda x, m: F.interpolate(F.avg_pool1d(x.mT, 3), scale_factor=3).mT,
    "group norm": lambda x, m: F.group_norm(x.mT, 2).mT,
    "norm over tokens": lambda x, m: F.layer_norm(x, x.shape[1:]),
    "shifted": lambda x, m: x * torch.cat([m.text, x], 1)[:, :-3] + torch.cat([x[:, 4:], x[:, :4]], 1),
    "causal after text": lambda x, m: attend(*[torch.cat([m.text, x], 1)] * 3, is_causal=True)[:, 3:],
    "roll": lambda x, m: x.roll(2, 1) + x.flip(1),
    "sort": lambda x, m: x.gather(1, (x + m.table).argsort(1)),
    "index": lambda x, m: x[:, m.table[:, 0].argsort()],
    "first token": lambda x, m: x * x[:, 0, None] + x[:, -1:],
    "mixer": lambda x, m: F.linear(x.mT, m.table @ m.table.T / 5).mT,
    "scramble": lambda x, m: x.mT.reshape(x.shape),
    "fft": lambda x, m: torch.fft.fft(x, dim=1).real / 3,
    "windows": lambda x, m: F.pad(x, (0, 0, 1, 1)).unfold(1, 3, 1).sum(3),
    "branch": lambda x, m: x.cos() if x.abs().mean() > 0.5 else x.sin(),
    "write a token": written(lambda y, m: y[:, 1].copy_(m.vector)),
    "write with a stride": written(lambda y, m: y[:, ::2].mul_(3)),
    "write a column": written(lambda y, m: frames(y)[:, :, 0].add_(m.vector)),
    "shift": written(lambda y, m: y[:, 1:].copy_(y[:, :-1].clone())),
    "write by mask": written(lambda y, m: y.__setitem__(y > 0.5, 0.0)),
    "write by index": written(lambda y, m: y.index_add_(1, torch.tensor([0, 2]), m.text[:, :2])),
    "stale view": stale_view,
    "write into a whole": into_whole,
    "function": lambda x, m: Cube.apply(x.tanh()),
    "token-wise function": lambda x, m: Scale.apply(x, m.table, m.vector),
    "unpadded": unpadded,
    "float key mask": float_key_mask,
    "whole cache": lambda x, m: cached(x, m, split=False),
    "split cache": lambda x, m: cached(x, m, split=True),
}
OPERATIONS = TOKENWISE | MIXING


class Layer(nn.Module):
    def __init__(self, name, batch, tokens, checkpointed):
        super().__init__()
        self.name, self.checkpointed, self.mesh = name, checkpointed, None
        self.linear, self.conv = nn.Linear(C, C), nn.Conv1d(C, C, 3, padding=1)
        self.vector, self.table = nn.Parameter(torch.randn(C)), nn.Parameter(torch.randn(tokens, C))
        self.text = nn.Parameter(torch.randn(batch, 3, C))

    def forward(self, x):
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(OPERATIONS[self.name], x, self, use_reentrant=False)
        return OPERATIONS[self.name](x, self)


def check(mesh, seed, names=None):
    rng = random.Random(seed)
    names = names or rng.choices(list(OPERATIONS if seed % 3 else TOKENWISE), k=rng.randint(2, 6))
    batch, tokens = rng.randint(1, 3), 3 * rng.randint(3, 7)
    torch.manual_seed(seed)
    layers = [Layer(name, batch, tokens, checkpointed=rng.random() < 0.2) for name in names]
    reference = nn.Sequential(nn.Linear(C, C), *layers).double()
    model, x = copy.deepcopy(reference), torch.randn(batch, tokens, C).double()
    for layer in model[1:]:
        layer.mesh = mesh
    handle, results = seqpar.parallelize(model, mesh), []
    for m in (model, reference):
        torch.manual_seed(seed)
        with torch.inference_mode(seed % 2 == 0), torch.no_grad():
            inferred = m(x)
        out = m(leaf := x.clone().requires_grad_())
        out.sin().sum().backward()
        grads = {name: p.grad for name, p in m.named_parameters() if p.grad is not None}
        results.append({"inferred": inferred, "out": out, "x": leaf.grad, "next draw": torch.rand(1), **grads})
    assert {type(x) for x in results[0].values()} == {torch.Tensor}, (seed, names)
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9, msg=lambda text: f"{seed} {names}: {text}")
    if set(names) <= set(TOKENWISE):
        assert [place.split(",")[0] for place in models.gathers(handle)] == ["the model: its output"], (seed, names)


def _each_operation(degrees):
    for seed, name in enumerate(OPERATIONS):
        check(mesh_of(*degrees), seed, [name])


def test_each_operation_alone(on_ranks):
    on_ranks(2, _each_operation, (2, 1))


def _drawn(degrees, seeds):
    for seed in seeds:
        check(mesh_of(*degrees), seed)


@pytest.mark.parametrize(("degrees", "seeds"), [((2, 1), range(60)), ((2, 2), range(60, 80))], ids=str)
def test_drawn_models(on_ranks, degrees, seeds):
    on_ranks(degrees[0] * degrees[1], _drawn, degrees, seeds)
