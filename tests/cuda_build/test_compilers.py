"""The real Inductor and the real FlashAttention-4, with no GPU. Each runs in a process that imagines one."""

import importlib.metadata
import json
import os

import pytest
import torch

from tests.support import wan

pytestmark = [pytest.mark.exhaustive, pytest.mark.on_each_torch]


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("SEQPAR_REQUIRE_CUDA_BUILD") else pytest.skip)(reason)


def results_of(script, *arguments):
    require(
        torch.version.cuda is not None and not torch.cuda.is_available(), "it needs a CUDA build of torch, and no GPU"
    )
    output = wan.run("-m", f"tests.cuda_build.{script}", *arguments, cwd=wan.ROOT)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def test_flash_attn_4_compiles_through_our_adapter():
    require(any(importlib.metadata.distributions(name="flash-attn-4")), "it needs flash-attn-4")
    (kernels,) = results_of("flash_attn_4_script")
    assert kernels == {"dense": [1, 1], "key mask": [1, 0], "window": [1, 0], "tiles": [1, 0]}


def test_inductors_block_at_the_real_size_is_within_the_plan():
    kinds = [(None, 64), ("fp8", 0), ("fp8", 64), ("int8", 64)]
    jobs = [{"ulysses": 1, "gpu": "rtx4090", "quantization": name, "lora_rank": rank} for name, rank in kinds]
    results = results_of("inductor_script", json.dumps(jobs))
    assert len(results) == len(jobs)
    for result in results:
        assert result["graphs"] == 1 and 0.65 * result["planned"] < result["peak"] <= result["planned"], results
