"""Compile the real FlashAttention-4 for an H100 through our adapter, and print each case's count of new kernels."""

import json
import os

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from seqpar_kernels import api, contract, patterns
from tests.cuda_build import imaginary_gpu

TOKENS, HEADS, DIM = 18900, 10, 128


def compile_case(backward=False, key_mask=None, pattern=None):
    """q, k and v are views of one buffer, as the schedulers pass them. Autograd's engine would need a real GPU."""
    packed = torch.empty(TOKENS, 1, 3 * HEADS, DIM, dtype=torch.bfloat16, device="cuda", requires_grad=backward)
    inputs = contract.AttentionInputs(*packed.transpose(0, 1).chunk(3, 2), key_mask, None)
    call = contract.validate_call(inputs, None, False, "fa4", pattern=pattern)
    with torch.no_grad():
        out, lse = api._forward(*call)
        assert out.shape == inputs.q.shape and lse.shape == (1, HEADS, TOKENS) and lse.dtype == torch.float32
        if backward:
            gradients = api._backward(contract.BackwardInputs(torch.empty_like(out), None, out, lse), *call)
            assert [x.shape for x in gradients] == [out.shape] * 3


def main():
    os.environ.update(FLASH_ATTENTION_ARCH="sm_90", CUTE_DSL_ARCH="sm_90a", FLASH_ATTENTION_NUM_SMS="132")
    imaginary_gpu.install(90)
    from flash_attn.cute import interface

    def kernels():
        return [len(entry.compile_cache.cache) for entry in (interface._flash_attn_fwd, interface._flash_attn_bwd)]

    with FakeTensorMode(allow_non_fake_inputs=True):
        tiles = -(-TOKENS // 128)
        cases = {
            "dense": {"backward": True},
            "key mask": {"key_mask": torch.ones(1, TOKENS, dtype=torch.bool, device="cuda")},
            "window": {"pattern": patterns.window(500, 100)},
            "tiles": {
                "pattern": patterns.tiles(torch.ones(1, HEADS, tiles, tiles, dtype=torch.bool, device="cuda"), 128)
            },
        }
        counts = {}
        for name, case in cases.items():
            before = kernels()
            compile_case(**case)
            counts[name] = [now - then for now, then in zip(kernels(), before)]
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
