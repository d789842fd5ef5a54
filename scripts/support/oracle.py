"""Attention written the obvious way, in float64, and seeded inputs to compare with it."""

import math

import torch

from seqpar_kernels import patterns


def allowed(pattern, queries, keys):
    """Build the pattern's mask directly from its definition."""
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    at = i + keys - queries
    if pattern.kind == "window":
        return (at - pattern.numbers[0] <= j) & (j <= at + pattern.numbers[1])
    if pattern.kind == "packed":
        return sum(i >= end for end in pattern.numbers) == sum(j >= end for end in pattern.numbers)
    if pattern.kind == "block_causal":
        size, window, sink = pattern.numbers
        return (j // size <= at // size) & ((j // size > at // size - window) | (j // size < sink))
    return pattern.keep.cpu()[:, :, i // pattern.numbers[0], j // pattern.numbers[0]]


def random_pattern(rng, batch, heads, queries, keys):
    kinds = ["window", "block_causal", "tiles"]
    if queries == keys:
        kinds.append("packed")
    kind, reach = rng.choice(kinds), max(keys, 2)
    if kind == "window":
        return patterns.window(*(rng.choice([None, 0, rng.randint(0, 5), rng.randint(0, reach)]) for _ in range(2)))
    if kind == "packed":
        return patterns.packed([0, *sorted(rng.randint(0, keys) for _ in range(rng.randint(0, 8))), keys])
    if kind == "block_causal":
        return patterns.block_causal(rng.randint(1, reach // 2), rng.choice([None, 1, 2, 3]), rng.choice([0, 0, 1, 2]))
    size, generator = rng.randint(max(1, reach // 8), reach), torch.Generator().manual_seed(rng.randrange(2**31))
    shape = rng.choice([1, batch]), rng.choice([1, heads]), -(-queries // size), -(-keys // size)
    return patterns.tiles(torch.rand(shape, generator=generator) < rng.choice([0.1, 0.5, 0.9]), size)


def exact(q, k, v, *, scale=None, causal=False, key_mask=None, sinks=None, pattern=None, dtype=torch.float64):
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    seen = torch.ones_like(scores, dtype=torch.bool)
    if causal:
        seen = seen.tril(k.shape[2] - q.shape[2])
    if pattern is not None:
        seen = seen & allowed(pattern, q.shape[2], k.shape[2]).to(q.device)
    if key_mask is not None:
        seen = seen & key_mask[:, None, None]
    extra = scores.new_full((q.shape[1],), -math.inf) if sinks is None else sinks.to(dtype)
    scores = torch.cat([scores.masked_fill(~seen, -math.inf), extra[:, None, None].expand(*q.shape[:3], 1)], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = scores.softmax(3)[..., :-1].masked_fill(empty, 0) @ v
    return out.transpose(1, 2), scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)


def inputs(
    tokens=37, keys=None, batch=2, heads=4, kv_heads=None, dim=16, value_dim=None, mask=None, sinks=False,
    dtype=torch.float32, device="cpu", seed=0, gain=1.0, **options,
):  # fmt: skip
    """Return (q, k, v) and the options. `mask` is "random", "prefix" (early keys hidden) or "row" (row 0 hidden)."""
    generator = torch.Generator().manual_seed(seed)
    keys, kv_heads = tokens if keys is None else keys, kv_heads or heads
    shapes = (tokens, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    q, k, v = (torch.randn(batch, *shape, generator=generator) for shape in shapes)
    if mask:
        key_mask = torch.rand(batch, keys, generator=generator) < 0.7
        if mask == "prefix":
            key_mask[:, : keys * 2 // 3] = False
        if mask == "row":
            key_mask[0] = False
        options["key_mask"] = key_mask.to(device)
    if sinks:
        options["sinks"] = torch.randn(heads, generator=generator).to(device)
    return tuple(x.to(device, dtype) for x in (q * gain, k, v)), options


def with_grads(attend, qkv, options, use_lse=True):
    """Return out, lse, and the gradients of q, k, v and sinks under a fixed random loss."""
    leaves = [x.detach().clone().requires_grad_() for x in (*qkv, options.get("sinks")) if x is not None]
    out, lse = attend(*leaves[:3], **options | ({"sinks": leaves[3]} if "sinks" in options else {}))
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x.device, x.dtype) for x in (out, lse)]
    loss = (out * weights[0]).sum()
    if use_lse:
        loss = loss + (lse.masked_fill(lse == -math.inf, 0) * weights[1]).sum()
    loss.backward()
    return [out.detach(), lse.detach(), *(x.grad for x in leaves)]


def exact_with_grads(qkv, options, use_lse=True):
    return with_grads(exact, [x.double() for x in qkv], options, use_lse)


NAMES = ("out", "lse", "dq", "dk", "dv", "dsinks")
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def max_error(found, expected):
    assert found.shape == expected.shape
    assert torch.equal(found == -math.inf, expected == -math.inf)
    difference = (found.double() - expected.double())[expected != -math.inf].abs()
    return difference.max().item() if difference.numel() else 0.0


def assert_matches(found, expected, dtype=torch.float32):
    """Check out and lse to the dtype's tolerance, and each gradient to that tolerance times its largest entry."""
    for name, a, b in zip(NAMES, found, expected):
        size = max(1.0, b.abs().max().item()) if name.startswith("d") and b.numel() else 1.0
        tolerance = max(TOLERANCE[dtype], 1e-6 if name == "dsinks" else 0)  # sinks are always float32 here
        assert max_error(a, b) <= tolerance * size, name


def relative_l2(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def over_mesh(mesh, q_lengths=None, k_lengths=None, **fixed):
    """Wrap `seqpar.attention` as a function of whole tensors, which it shards evenly or by the given lengths."""
    import seqpar
    from seqpar import shards

    def cut(x, lengths):
        return mesh.shard(x) if lengths is None else shards.shard(x, 1, lengths, mesh.groups.sequence)

    def attend(q, k, v, key_mask=None, **options):
        mask = None if key_mask is None else cut(key_mask, k_lengths)
        local = cut(q, q_lengths), cut(k, k_lengths), cut(v, k_lengths)
        out, lse = seqpar.attention(*local, mesh=mesh, key_mask=mask, return_lse=True, **options, **fixed)
        return mesh.gather(out), mesh.gather(lse, dim=2)

    return attend
