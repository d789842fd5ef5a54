"""Which of torch's operators run on a CPU. tests/gpu/inside/backends.py asks the same of a GPU."""

import torch

import seqpar_kernels


def test_auto_on_cpu_is_the_fused_kernel():
    q = torch.randn(1, 9, 2, 16, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seqpar_kernels.attention(q, q, q, causal=True, key_mask=torch.ones(1, 9) > 0)[0].sum().backward()
    operator = "aten::_scaled_dot_product_flash_attention_for_cpu"
    assert {event.name for event in profile.events() if "scaled_dot_product" in event.name} == {
        operator,
        f"{operator}_backward",
    }
