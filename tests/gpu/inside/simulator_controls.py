"""Each fault that the simulator is meant to catch is caught, and the cure for it is not. Two GPUs of 10 MB."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl

from tests.gpusim import report


@pytest.fixture(autouse=True)
def _keep_findings_from_the_outer_test(monkeypatch):
    monkeypatch.delenv("GPUSIM_REPORT")
    torch.cuda.synchronize()


@contextlib.contextmanager
def finds(*kinds):
    report.findings.clear()
    yield
    assert sorted({finding.partition(":")[0] for finding in report.findings}) == list(kinds), report.findings


def ones(size=8):
    return torch.ones(size, device="cuda")


def test_new_memory_is_nan():
    assert torch.empty(8, device="cuda").isnan().all()


def test_each_gpu_has_its_own_memory():
    held = [torch.empty(6_000_000, dtype=torch.uint8, device=f"cuda:{gpu}") for gpu in (0, 1)]
    with pytest.raises(torch.OutOfMemoryError):
        held[0].clone()
    with pytest.raises(RuntimeError, match="same device"):
        ones() + ones().to("cuda:1")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(2)
    with finds():
        assert (ones().to("cuda:1") + 1).to("cuda:0").sum().item() == 16


ORDERS = {
    "wait_stream": lambda side: side.wait_stream(torch.cuda.current_stream()),
    "event": lambda side: side.wait_event(torch.cuda.current_stream().record_event()),
    "synchronize": lambda side: torch.cuda.synchronize(),
    "item": lambda side: ones(1).item(),
    "none": lambda side: None,
    "the wrong way round": lambda side: torch.cuda.current_stream().wait_stream(side),
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_read_must_wait_for_a_write(order):
    side, x = torch.cuda.Stream(), ones()
    ORDERS[order](side)
    with finds(*["RACE"] if order in ("none", "the wrong way round") else []), torch.cuda.stream(side):
        x + 1


def test_an_event_covers_only_what_came_before_it():
    side, x = torch.cuda.Stream(), ones()
    event = torch.cuda.current_stream().record_event()
    x.add_(1)
    side.wait_event(event)
    with finds("RACE"), torch.cuda.stream(side):
        x + 1


def test_a_write_must_wait_for_a_read_of_the_same_bytes():
    side, x = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[0::2] + 1
    with finds():
        x + 1
        x[1::2].zero_()
    with finds("RACE"):
        x[2].zero_()


@pytest.mark.parametrize("cure", [None, "record_stream", "wait"])
def test_memory_that_another_stream_uses_is_not_freed(cure):
    side, x = torch.cuda.Stream(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    if cure == "record_stream":
        x.record_stream(side)
    del x
    if cure == "wait":  # after the free, but before the memory is next written, as FSDP2 does
        torch.cuda.current_stream().wait_stream(side)
    with finds(*[] if cure else ["FREED EARLY"]):
        ones()


def test_another_stream_waits_before_it_writes_new_memory():
    side = torch.cuda.Stream()
    ones()
    x = torch.empty(8, device="cuda")  # perhaps the block that the line above is still filling
    with finds("FREED EARLY"), torch.cuda.stream(side):
        x.zero_()


def test_autograd_orders_a_backward_pass_over_two_streams():
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), ones().requires_grad_()
    with finds():
        doubled = x * 2
        side.wait_stream(main)
        with torch.cuda.stream(side):
            tripled = doubled * 3
        main.wait_stream(side)
        (tripled + doubled).sum().backward()
        assert x.grad.tolist() == [8] * 8


def test_a_finding_names_both_lines():
    side, x = torch.cuda.Stream(), ones()
    with finds("RACE"), torch.cuda.stream(side):
        x.neg()
    (finding,) = report.findings
    assert "neg on stream" in finding and "fill_ on stream 0" in finding and finding.count(__file__) == 3


@triton.jit
def _reduce_rows(x, out, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + places)
    tl.store(out + places, values - tl.sum(values) / WIDTH + tl.max(values) + tl.cumsum(values))


def test_triton_programs_reduce_their_own_values():
    x = torch.randn(1500, 8, device="cuda")
    _reduce_rows[(len(x),)](x, out := torch.empty_like(x), 8)
    torch.testing.assert_close(out, x - x.mean(1, keepdim=True) + x.amax(1, keepdim=True) + x.cumsum(1))


@triton.jit
def _add_repeatedly(x, out, size, BLOCK: tl.constexpr):
    """Program i adds its block of x to out i + 1 times, so the programs disagree about the loop, after a store."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, mask=places < size)
    tl.store(out + places, tl.load(out + places, mask=places < size) + values, mask=places < size)
    for _ in range(tl.program_id(0)):
        tl.store(out + places, tl.load(out + places, mask=places < size) + values, mask=places < size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_programs_take_their_own_branches(dtype):
    x = torch.linspace(0.1, 3, 10).to("cuda", dtype)
    out, expected = torch.zeros_like(x), torch.zeros_like(x)
    _add_repeatedly[(3,)](x, out, 10, 4)
    for first in (0, 4, 8):
        expected[first:] += x[first:]
    assert torch.equal(out, expected)


def test_triton_launches_are_checked():
    side, x, out = torch.cuda.Stream(), ones(), ones()
    with pytest.raises(ValueError, match="cannot be accessed"):
        _add_repeatedly[(2,)](x.cpu(), out, 8, 4)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        _add_repeatedly[(3,)](x, out, 9, 4)
    with pytest.raises(RuntimeError, match="invalid argument"):
        _add_repeatedly[(1, 65536)](x, out, 8, 4)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        _add_repeatedly[(2,)](x, out, 8, 4)
    with finds():
        x + 1
    with finds("RACE"):
        out + 1
