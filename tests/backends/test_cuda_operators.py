"""torch's CUDA operators, on tensors without data: the calls fit their schemas and the shapes fit the contract."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from seqpar_kernels import api, contract
from seqpar_kernels.backends import sdpa
from seqpar_kernels.regions import Rule


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in func.__name__:
            self.calls[func.__name__.removeprefix("_scaled_dot_product_").removesuffix(".default")] = args
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize(
    ("backend", "operator", "dtype", "masked", "causal"),
    [
        ("cudnn", "cudnn_attention", torch.bfloat16, False, True),
        ("sdpa", "flash_attention", torch.float16, False, True),
        ("sdpa", "efficient_attention", torch.float32, False, False),
        ("sdpa", "efficient_attention", torch.bfloat16, True, True),
    ],
)
def test_forward_and_backward(backend, operator, dtype, masked, causal, kv_heads, monkeypatch):
    monkeypatch.setattr(sdpa, "_flash_serves", lambda *_: operator == "flash_attention")
    monkeypatch.setattr(contract, "placement", lambda device: ("cuda", None))
    # A torch built without CUDA cannot index a fake CUDA tensor; meta tensors take the same paths of ours.
    device = "cuda" if torch.cuda.is_available() else "meta"
    with FakeTensorMode(), Operators() as seen:
        q, k = (torch.empty(2, 45, heads, 64, dtype=dtype, device=device) for heads in (4, kv_heads))
        mask = torch.ones(2, 45, dtype=torch.bool, device=device) if masked else None
        call = contract.Inputs(q, k, k, mask), contract.Options(0.125, Rule(causal), backend)
        out, lse = api.local_attention(*call)
        grads = api._backward(contract.Upstream(out, lse, out, lse), *call)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, dtype, (2, 4, 45), torch.float32)
    assert [x.shape for x in grads] == [q.shape, k.shape, k.shape]
    assert set(seen.calls) == {operator, f"{operator}_backward"}
    backward = seen.calls[f"{operator}_backward"]
    if operator == "cudnn_attention":
        assert backward[5].shape == (2, 4, 45, 1)
    if operator == "efficient_attention":
        assert backward[2].shape[1] == 4 and backward[6].shape == (2, 4, 64)
    if masked:
        assert (backward[4].dtype, backward[4].shape, backward[4].stride(0) % 8) == (dtype, (2, 4, 45, 45), 0)


def test_auto_on_cpu_is_the_fused_kernel():
    import seqpar_kernels

    q = torch.randn(1, 9, 2, 16, requires_grad=True)
    with Operators() as seen:
        seqpar_kernels.attention(q, q, q, causal=True, key_mask=torch.ones(1, 9) > 0)[0].sum().backward()
    assert set(seen.calls) == {"flash_attention_for_cpu", "flash_attention_for_cpu_backward"}
