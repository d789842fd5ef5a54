"""The bytes that one rank sends in a training step and in a rollout: a followed model beside hand-written Ulysses.

    python scripts/bench_bytes.py [--ranks 2 4 8]

Both run on CPU processes, and their bytes are counted at the transfers. The weights are frozen, so the training step
counts activations only: DDP or FSDP sends the same gradients for both.
"""

import argparse
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import seqpar
from seqpar.comm import Comm
from seqpar.mesh import CountingComm

TOKENS, HEADS, HEAD_DIM, BLOCKS, CHUNKS = 256, 8, 32, 2, 3
WIDTH = HEADS * HEAD_DIM


class AllToAll(torch.autograd.Function):
    """Ulysses' exchange: cut dimension `cut` among the ranks, and join their pieces along `join`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Comm, cut: int, join: int) -> Tensor:
        ctx.reverse = comm, join, cut
        ones = [1] * comm.size
        return torch.cat(comm.all_to_all_rows(torch.stack(x.chunk(comm.size, cut)), ones, ones).unbind(), join)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, *ctx.reverse), None, None, None


class Model(nn.Module):
    """With `mesh`, it runs hand-written Ulysses. Without, it is plain one-device code."""

    def __init__(self, mesh: seqpar.Mesh | None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.mesh, self.embed, self.head = mesh, nn.Linear(4, WIDTH), nn.Linear(WIDTH, 4)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(BLOCKS))
        self.requires_grad_(False)

    def forward(self, x: Tensor, caches: list[Tensor] | None = None, start: int = 0) -> Tensor:
        mesh = self.mesh
        x = self.embed(mesh.shard(x) if mesh else x)
        for index, layer in enumerate(self.qkv):
            qkv = layer(x).unflatten(2, (3, HEADS, -1)).unbind(2)
            q, k, v = (AllToAll.apply(y, mesh.groups.sequence, 2, 1) if mesh else y for y in qkv)
            if caches is not None:
                cache, end = caches[index], start + TOKENS
                cache[0, :, start:end], cache[1, :, start:end] = k, v
                k, v = cache[:, :, :end]
            out = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v))).transpose(1, 2)
            x = x + (AllToAll.apply(out, mesh.groups.sequence, 1, 2) if mesh else out).flatten(2)
        return mesh.gather(self.head(x)) if mesh else self.head(x)


def run(work: str, mesh: seqpar.Mesh, by_hand: bool) -> tuple[Tensor, int]:
    """Return the result, and the bytes that this rank sent."""
    model = Model(mesh if by_hand else None)
    chunks = torch.randn(CHUNKS, 1, TOKENS, 4)
    caches = [torch.zeros(2, 1, CHUNKS * TOKENS, HEADS // (mesh.size if by_hand else 1), HEAD_DIM) for _ in model.qkv]
    if not by_hand:
        seqpar.parallelize(model, mesh)
        caches = [seqpar.shard_cache(cache, mesh, dim=3) for cache in caches] if "split" in work else caches
    before = CountingComm.bytes_sent
    if work == "training step":
        x = chunks[0].requires_grad_()
        (result,) = torch.autograd.grad(model(x).square().sum(), x)
    else:
        result = torch.cat([model(x, caches, index * TOKENS) for index, x in enumerate(chunks)])
    return result, CountingComm.bytes_sent - before


def measure() -> dict[str, tuple[int, int]]:
    """Return seqpar's bytes and hand-written Ulysses' for each kind of work. Every rank must call this."""
    mesh, found = seqpar.init(ring=1, device="cpu"), {}
    for work in ("training step", "rollout, split cache", "rollout, whole cache"):
        (ours, our_bytes), (theirs, their_bytes) = (run(work, mesh, by_hand) for by_hand in (False, True))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
        found[work] = our_bytes, their_bytes
    return found


def rank_main(rank: int, ranks: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    for work, (ours, theirs) in measure().items():
        if rank == 0:
            print(f"| {work} | {ranks} | {ours:,} | {theirs:,} | {ours / theirs:.2f} |", flush=True)
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(2, 4, 8), default=[2, 4, 8])
    sizes = parser.parse_args().ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| work | ranks | seqpar | hand-written Ulysses | ratio |\n|---|---|---|---|---|", flush=True)
    for ranks in sizes:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(rank_main, (ranks, f"{folder}/store"), ranks, start_method="fork")


if __name__ == "__main__":
    main()
