"""Make a sequence a block at a time, as autoregressive video models do, with the KV cache sharded over the ranks.

    torchrun --nproc-per-node 4 examples/rollout.py

Each block attends to itself, to the blocks just before it, and to the first. No rank ever holds the whole cache.
"""

import torch

import seqpar

BLOCKS, SIZE, WINDOW, SINK = 6, 50, 3, 1

mesh = seqpar.init()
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
