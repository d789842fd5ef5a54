"""What the simulator says of a GPU's operators. These also run on a real GPU, which checks the simulator itself."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from scripts.support import oracle

aten = torch.ops.aten
ARCH = int("{}{}".format(*torch.cuda.get_device_capability()))


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to("cuda", dtype)


def test_a_module_trains_as_on_the_host():
    layer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.RMSNorm(8))
    found = {}
    for device in ("cpu", "cuda"):
        layer.to(device).zero_grad()
        (layer(noise(4, 8).to(device)) * noise(4, 8, seed=1).to(device)).sum().backward()
        assert all(parameter.grad.device.type == device for parameter in layer.parameters())
        found[device] = [parameter.grad.cpu().clone() for parameter in layer.parameters()]
    torch.testing.assert_close(found["cuda"], found["cpu"], atol=1e-4, rtol=1e-4)
    with torch.autocast("cuda", torch.bfloat16):
        assert layer[0](noise(4, 8)).dtype == torch.bfloat16


def test_devices_do_not_mix_except_for_scalars_and_indices():
    x = noise(4, 4)
    for mixed in (lambda: x + torch.ones(4), lambda: x @ torch.ones(4, 4), lambda: torch.cat([x, x.cpu()])):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4)[torch.tensor([1], device="cuda")]
    with pytest.raises(TypeError, match="can't convert cuda"):
        x.numpy()
    assert torch.equal((x * torch.tensor(2.0))[torch.tensor([1])].cpu(), 2 * x.cpu()[1:2])


def test_the_gpu_has_a_generator_of_its_own():
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())
    torch.manual_seed(3)
    first, on_host = torch.randn(32, device="cuda"), torch.randn(32)
    assert not torch.equal(first.cpu(), on_host)
    assert torch.equal(on_host, torch.randn(32, generator=torch.Generator().manual_seed(3)))
    assert torch.equal(first, torch.randn(32, device="cuda", generator=torch.Generator("cuda").manual_seed(3)))


def test_dtypes_that_only_a_cpu_takes():
    with pytest.raises(RuntimeError, match="not implemented"):
        noise(4, 4, dtype=torch.int64) @ noise(4, 4, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="not implemented"):
        noise(4, dtype=torch.float8_e4m3fn) * noise(4, dtype=torch.float8_e4m3fn)
    with pytest.raises(RuntimeError, match="expected scalar type"):
        F.layer_norm(noise(4, 8, dtype=torch.bfloat16), (8,), noise(8), noise(8))


def test_convolutions_use_tf32_until_it_is_turned_off(monkeypatch):
    x, weight = noise(2, 64, 32, 32), noise(64, 64, 3, 3, seed=1)
    exact = F.conv2d(x.double().cpu(), weight.double().cpu())
    assert 1e-5 < oracle.relative_l2(F.conv2d(x, weight).cpu(), exact) < 1e-3
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert oracle.relative_l2(F.conv2d(x, weight).cpu(), exact) < 1e-5
    channels_last = F.conv2d(x, weight.contiguous(memory_format=torch.channels_last))
    assert channels_last.is_contiguous(memory_format=torch.channels_last)


def test_the_fused_gelu_is_the_tanh_form():
    x = torch.linspace(-4, 4, 64, device="cuda").view(8, 8)
    found = aten._addmm_activation(x.new_zeros(8), x, torch.eye(8, device="cuda"), use_gelu=True)
    assert (found - F.gelu(x, approximate="tanh")).abs().max() < (found - F.gelu(x)).abs().max()


def test_fp8_products():
    a, b = noise(32, 32, dtype=torch.float8_e4m3fn), noise(32, 32, dtype=torch.float8_e4m3fn, seed=1).T
    rows, columns = noise(32, 1).abs(), noise(1, 32).abs()

    def product(a=a, b=b, rows=rows, bias=None):
        return torch._scaled_mm(a, b, rows, columns, bias, out_dtype=torch.bfloat16)

    if ARCH < 89:
        with pytest.raises(RuntimeError, match="compute capability"):
            product()
        return
    assert oracle.relative_l2(product(), (a.double() * rows) @ (b.double() * columns)) < 1e-2
    for wrong, message in (
        ({"rows": rows.view(-1)}, "scal"),
        ({"a": a[:, :24], "b": b[:24]}, "divisible by 16"),
        ({"bias": noise(32)}, "Bias must be"),
        ({"bias": noise(32, dtype=torch.float16)}, "Bias must be"),
    ):
        with pytest.raises(RuntimeError, match=message):
            product(**wrong)


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_forward_and_backward(backend):
    def attend(q, k, v, causal):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal)
        assert backend.split("_")[0].lower() in out.grad_fn.name().lower()
        return out.transpose(1, 2), oracle.exact(q, k, v, causal=causal)[1]

    qkv, options = oracle.inputs(dim=64, dtype=torch.float16, device="cuda", causal=True)
    found = oracle.with_grads(attend, qkv, options, use_lse=False)
    oracle.assert_matches(found, oracle.exact_with_grads(qkv, options, use_lse=False), torch.float16)


def test_what_the_raw_attention_operators_refuse():
    q, odd = noise(1, 2, 5, 16, dtype=torch.float16), noise(1, 2, 5, 12, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        aten._scaled_dot_product_flash_attention(*[q.float()] * 3)
    with pytest.raises(RuntimeError, match="multiple of 8"):
        aten._scaled_dot_product_flash_attention(odd, odd, odd)
    with pytest.raises(RuntimeError, match="invalid dtype for bias"):
        aten._scaled_dot_product_efficient_attention(q, q, q, noise(1, 2, 5, 8)[..., :5], True)
    with pytest.raises(RuntimeError, match="not correctly aligned"):
        aten._scaled_dot_product_efficient_attention(q, q, q, noise(1, 2, 5, 5, dtype=torch.float16), True)


def test_the_efficient_kernel_pads_its_lse_and_gives_a_hidden_row_zero():
    q, bias = noise(1, 2, 5, 16), torch.zeros(1, 2, 5, 8, device="cuda")[..., :5]
    bias[:, :, 0] = -math.inf
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, q, q, bias, True)
    assert lse.shape == (1, 2, 32) and lse[:, :, 5:].isposinf().all()
    assert not lse[:, :, 0].any() and not out[:, :, 0].any()


def test_memory_is_counted_in_blocks_of_512_bytes():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = torch.empty(1000, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == before + 1024
    x.untyped_storage().resize_(0)  # as FSDP2 frees a weight
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 1024)


def test_memory_runs_out_and_can_be_used_again():
    total = torch.cuda.get_device_properties().total_memory
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total + 1, dtype=torch.uint8, device="cuda")
    assert torch.ones(8, device="cuda").sum().item() == 8
