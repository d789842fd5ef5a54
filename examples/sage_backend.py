"""Add a backend of your own, here SageAttention 2. It is lossy, so it runs only where it is named.

    python examples/sage_backend.py

This replaces the built-in "sage" backend. Prefer that one on a ring, where its more precise lse merges better.
"""

import inspect

import torch

import seqpar_kernels


def sage(q, k, v, *, scale, causal, key_mask):
    from sageattention import sageattn

    # Version 1, the one on PyPI, swallows return_lse and changes k in place, which would corrupt a ring.
    if "return_lse" not in inspect.signature(sageattn).parameters:
        raise ImportError("this backend needs SageAttention 2 or later, which is built from source")
    # Its lse is already a natural log. It would ignore a mask, so the capabilities below claim none.
    return tuple(sageattn(q, k, v, tensor_layout="NHD", is_causal=causal, sm_scale=scale, return_lse=True))


seqpar_kernels.register_backend(
    "sage",
    sage,
    capabilities=seqpar_kernels.Capabilities(
        devices=("cuda",), dtypes=(torch.float16, torch.bfloat16), max_head_dim=128, causal="top-left", gqa=True
    ),
    lossy=True,
)

q = torch.randn(1, 1024, 8, 128, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
print(seqpar_kernels.explain(q, q, q, backend="sage"))
