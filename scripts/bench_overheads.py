"""Measure a call's overheads on a fake process group: host time and live bytes."""

import argparse
import functools
import timeit
from unittest import mock

import torch
from trace_real_size import fake_group

import seqpar
import seqpar_kernels
from scripts.support.metering import Meter


def stub(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_zeros(q.shape), q.new_zeros(q.shape[0], q.shape[2], q.shape[1])


def call(ulysses: int, ring: int, x: torch.Tensor, **options: bool) -> functools.partial:
    mesh = seqpar.init(ulysses, ring, **options)
    return functools.partial(seqpar.attention, x, x, x, mesh=mesh, lengths=[x.shape[1]] * mesh.size, backend="stub")


def host_time() -> None:
    print("host time of a call on 8 ranks, 40 heads, with a stub kernel and tensors too small to take time")
    x = torch.ones(1, 2, 40, 8)
    for ulysses, pipelined in ((8, False), (4, False), (2, False), (1, False), (8, True)):
        with fake_group(8), mock.patch("seqpar.schedulers.rounds.CPU_FLOPS", 1):
            seconds = min(timeit.repeat(call(ulysses, 8 // ulysses, x, overlap=pipelined), number=20, repeat=200)) / 20
        print(f"  {ulysses} x {8 // ulysses}{', pipelined over 5 rounds' if pipelined else ''}: {seconds * 1e3:.2f} ms")


def live_bytes() -> None:
    print("live bytes beside the inputs and the output, in shards of q (8 heads of 128, float32)")
    for ulysses, ring, tokens in ((1, 3, 2048), (1, 8, 2048), (1, 8, 20480), (2, 1, 2048), (2, 1, 20480)):
        x = torch.ones(1, tokens, 8, 128)
        with fake_group(ulysses * ring):
            attend = call(ulysses, ring, x)
            with Meter() as meter:
                attend()
        print(f"  {ulysses} x {ring}, {tokens} tokens a rank: {meter.peak / x.nbytes - 1:.2f}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    seqpar_kernels.register_backend("stub", stub)
    host_time()
    live_bytes()
