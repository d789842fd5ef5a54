"""The cases that every backend must serve exactly, or refuse by name."""

import pytest
import torch

import seqpar_kernels
from scripts.support import oracle
from seqpar_kernels import patterns

KEEP = torch.tensor([[[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 1]]]]).bool()
CASES = {
    "plain": {},
    "several tiles": {"tokens": 150, "keys": 170, "batch": 1, "heads": 1, "dim": 64},
    "causal": {"causal": True},
    "causal, several tiles": {"tokens": 150, "keys": 200, "batch": 1, "heads": 1, "causal": True},
    "causal, more keys": {"tokens": 9, "keys": 37, "causal": True},
    "causal, surplus queries": {"tokens": 37, "keys": 9, "causal": True},
    "causal, one query": {"tokens": 1, "keys": 37, "causal": True},
    "mask": {"mask": "random"},
    "mask hiding a row": {"mask": "row"},
    "mask and causal": {"tokens": 30, "keys": 37, "mask": "prefix", "causal": True},
    "sinks": {"sinks": True},
    "sinks and a hidden row": {"sinks": True, "mask": "row"},
    "GQA": {"kv_heads": 2},
    "MQA, masked": {"kv_heads": 1, "mask": "random"},
    "MLA 192/128": {"heads": 2, "dim": 192, "value_dim": 128},
    "MLA 576/512": {"heads": 2, "kv_heads": 1, "dim": 576, "value_dim": 512},
    "odd head sizes": {"dim": 13, "value_dim": 21},
    "one key": {"keys": 1, "kv_heads": 2},
    "no keys": {"keys": 0},
    "no keys but sinks": {"keys": 0, "sinks": True},
    "no queries": {"tokens": 0, "keys": 5},
    "no batch": {"batch": 0},
    "no heads": {"heads": 0},
    "scale": {"scale": 0.4},
    "negative scale": {"scale": -0.3, "causal": True},
    "zero scale": {"scale": 0.0, "causal": True},
    "window": {"tokens": 150, "keys": 200, "batch": 1, "heads": 1, "pattern": patterns.window(130, 9)},
    "window, surplus queries": {"keys": 9, "heads": 1, "pattern": patterns.window(2, 20)},
    "window and mask": {"mask": "prefix", "heads": 1, "pattern": patterns.window(3, None)},
    "packed": {"heads": 2, "kv_heads": 1, "pattern": patterns.packed([0, 5, 5, 6, 20, 37])},
    "packed and causal": {"heads": 1, "causal": True, "pattern": patterns.packed([0, 5, 11, 12, 37])},
    "block-causal": {"tokens": 30, "keys": 37, "heads": 1, "sinks": True, "pattern": patterns.block_causal(5, 2, 1)},
    "tiles": {"tokens": 130, "keys": 260, "batch": 1, "heads": 2, "kv_heads": 1, "pattern": patterns.tiles(KEEP)},
    "small tiles and mask": {"keys": 50, "heads": 2, "mask": "random", "pattern": patterns.tiles(KEEP, 20)},
    "tiles and causal": {"keys": 50, "batch": 1, "heads": 2, "causal": True, "pattern": patterns.tiles(KEEP, 20)},
}


def check(backend, case, dtype, device="cpu"):
    """Test one case on a backend, and return what it supports: "refused", "forward" or "both" passes."""
    qkv, options = oracle.inputs(**CASES[case], dtype=dtype, device=device)

    def attend(*qkv, **options):
        return seqpar_kernels.attention(*qkv, **options, backend=backend)

    if seqpar_kernels.explain(*qkv, **options, backend=backend).backend is None:
        with pytest.raises(ValueError, match=f"backend '{backend}' cannot serve"):
            attend(*qkv, **options)
        return "refused"
    out, lse = attend(*qkv, **options)
    assert (out.dtype, lse.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    oracle.assert_matches((out, lse), oracle.exact(*qkv, **options), dtype)
    if seqpar_kernels.explain(qkv[0].detach().requires_grad_(), *qkv[1:], **options, backend=backend).backend is None:
        with pytest.raises(ValueError, match="no backward"):
            oracle.with_grads(attend, qkv, options)
        return "forward"
    for use_lse in (False, True):
        expected = oracle.exact_with_grads(qkv, options, use_lse)
        oracle.assert_matches(oracle.with_grads(attend, qkv, options, use_lse), expected, dtype)
    return "both"
