"""Ulysses, the ring and their mixture over NCCL, forward and backward, against float64."""

import os

import pytest
import torch

import seqpar
from scripts.support import oracle
from seqpar_kernels import patterns

RANKS = int(os.environ["WORLD_SIZE"])
DEGREES = {1: (1, 1), 2: (1, 2), 3: (3, 1), 4: (2, 2)}[RANKS]  # (Ulysses, ring)
KEEP = torch.rand(1, 4, 3, 3, generator=torch.Generator().manual_seed(0)) < 0.6
CASES = {
    "dense": {},
    "causal, grouped heads": {"causal": True, "heads": 6, "kv_heads": 3},
    "mask and sinks": {"mask": "prefix", "sinks": True, "dtype": torch.float16},
    "float32": {"dtype": torch.float32, "keys": 50},
    "an empty shard": {"tokens": max(RANKS - 1, 1)},
    "block-causal": {"pattern": patterns.block_causal(8, window=2, sink=1)},
    "tiles": {"pattern": patterns.tiles(KEEP, 16)},
}


def inputs(mesh, **case):
    return oracle.inputs(**{"tokens": 37, "batch": 1, "dim": 64, "dtype": torch.bfloat16, "device": mesh.device} | case)


@pytest.fixture(scope="module")
def mesh():
    return seqpar.init(*DEGREES, overlap=True)


@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward(mesh, case):
    qkv, options = inputs(mesh, **CASES[case])
    found = oracle.with_grads(oracle.over_mesh(mesh), qkv, options)
    oracle.assert_matches(found, oracle.exact_with_grads(qkv, options), qkv[0].dtype)


@torch.no_grad()
def test_inference_without_overlap_and_over_the_int8_wire(mesh):
    qkv, _ = inputs(mesh)
    plain = seqpar.init(*DEGREES, overlap=False)
    oracle.assert_matches(oracle.over_mesh(plain)(*qkv), oracle.exact(*qkv), torch.bfloat16)
    # Each of q, k, v and the output is rounded to e4m3, whose steps are up to 1/16 of a value.
    assert oracle.relative_l2(oracle.over_mesh(mesh, wire="int8")(*qkv)[0], oracle.exact(*qkv)[0]) < 1 / 50


def test_a_rank_uses_its_own_gpu_and_no_other(mesh):
    used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(gpu)]
    assert used == [int(os.environ["LOCAL_RANK"])]
