"""`handle.explain()` reports the error of 8-bit attention."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqpar


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 3 * 128)

    def forward(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4))


@torch.no_grad()
def _explained(wire):
    torch.manual_seed(0)
    model, x = Block(), 3 * torch.randn(1, 200, 32)
    exact = model(x)
    handle = seqpar.parallelize(model, seqpar.init(1, 2, device="cpu"), wire=wire)
    return ((model(x) - exact).norm() / exact.norm()).item(), handle.explain()


def test_explain_gives_the_error_of_the_int8_wire_and_none_for_exact_attention(on_ranks):
    for error, text in on_ranks(2, _explained, "int8"):
        reported = float(re.search(r"8-bit attention had a relative error of ([\d.]+),", text)[1])
        assert error > 0.002 and reported == pytest.approx(error, rel=0.3)
    assert "8-bit" not in on_ranks(2, _explained, None)[0][1]
