"""Make a sequence a block at a time, as autoregressive video models do, with the KV cache sharded over the ranks.

    torchrun --nproc-per-node 4 examples/rollout.py

Each block attends to itself, to the blocks just before it, and to the first. No rank ever holds the whole cache.
The first part runs a model that knows nothing of seqpar. The second does the same with `seqpar.attention` by hand.
"""

import torch
import torch.nn.functional as F
from torch import nn

import seqpar

BLOCKS, SIZE, WINDOW, SINK = 6, 50, 3, 1


class Streaming(nn.Module):
    """One attention layer over a rolling cache of (2, batch, tokens, heads, head_dim)."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 3 * 8 * 16), nn.Linear(8 * 16, 64)

    def forward(self, x, cache, block):
        q, k, v = self.qkv(x).unflatten(2, (3, 8, 16)).unbind(2)
        end = min(block + 1, SINK + WINDOW) * SIZE
        if block >= SINK + WINDOW:  # evict the oldest block after the sink
            cache[:, :, SINK * SIZE : -SIZE] = cache[:, :, (SINK + 1) * SIZE :].clone()
        cache[0, :, end - SIZE : end], cache[1, :, end - SIZE : end] = k, v
        out = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, *cache[:, :, :end])))
        return self.out(out.transpose(1, 2).flatten(2))


@torch.no_grad()
def roll_out(model, cache):
    blocks = torch.randn(BLOCKS, 1, SIZE, 64, generator=torch.Generator().manual_seed(0)).to(mesh.device)
    return torch.cat([model(x, cache, block) for block, x in enumerate(blocks)], 1)


mesh = seqpar.init()
torch.manual_seed(0)
model, zeros = Streaming().to(mesh.device), torch.zeros(2, 1, (SINK + WINDOW) * SIZE, 8, 16, device=mesh.device)
expected = roll_out(model, zeros.clone())

handle = seqpar.parallelize(model, mesh)
found = roll_out(model, seqpar.shard_cache(zeros, mesh, dim=3))  # each rank keeps its share of the heads
assert (found - expected).abs().max() < 1e-4
if mesh.rank == 0:
    handle.explain()

# By hand, each rank can keep the tokens that it made instead, which works for any number of heads.
noise = torch.Generator().manual_seed(0)
q, k, v = torch.randn(3, 1, BLOCKS * SIZE, 4, 32, generator=noise).to(mesh.device)  # a model would make these

cache, outputs = [], []
for block in zip(*(x.split(SIZE, 1) for x in (q, k, v))):
    queries, keys, values = map(mesh.shard, block)
    cache.append((keys, values))
    if len(cache) > SINK + WINDOW:
        del cache[SINK]
    # A block sees all that is in the cache, so the keys' order does not matter, and each rank keeps the ones it made.
    cached_keys, cached_values = (torch.cat(parts, 1) for parts in zip(*cache))
    outputs.append(mesh.gather(seqpar.attention(queries, cached_keys, cached_values, mesh=mesh)))

# Training takes all the blocks in one call.
pattern = seqpar.patterns.block_causal(SIZE, window=WINDOW, sink=SINK)
at_once = mesh.gather(seqpar.attention(*map(mesh.shard, (q, k, v)), mesh=mesh, pattern=pattern))
error = (torch.cat(outputs, 1) - at_once).abs().max().item()
assert error < 1e-5, error
if mesh.rank == 0:
    print(f"the rollout equals one block-causal call to {error:.1e}; this rank caches {cached_keys.shape[1]} keys")
