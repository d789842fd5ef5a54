"""The Triton kernels beside attention, in the interpreter or on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from seqpar_kernels import contract, selection
from seqpar_kernels.merging import nothing
from tests.support import oracle

pytest.importorskip("triton")
from seqpar_kernels.triton_ops import merge, norms, pack, tiles

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_attention_goes_on_from_a_running_part_in_place():
    (q, k, v), options = oracle.inputs(value_dim=5, mask="prefix", device=DEVICE)
    kernel = selection.kernel_for(contract.Inputs(q, k, v), contract.Options(0.25, backend="triton"))
    running = nothing(q, v)
    for keys in (slice(0, 9), slice(9, 30), slice(30, None)):
        result = kernel.forward(q, k[:, keys], v[:, keys], False, options["key_mask"][:, keys], running)
        assert result[0] is running[0] and result[1] is running[1]
    oracle.assert_matches(running, oracle.exact(q, k, v, **options))


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU runs only its own family's tiles")
@pytest.mark.parametrize("tile", sorted({tile for found in tiles.FORWARD.values() for tile in found}), ids=str)
def test_every_forward_tile(tile, monkeypatch):
    monkeypatch.setitem(tiles.FORWARD, (80, 4, 64), [tile])
    monkeypatch.setattr("seqpar_kernels.triton_ops.forward._tuned.cache", {})
    (q, k, v), options = oracle.inputs(140, 270, batch=1, heads=1, causal=True)
    kernel = selection.kernel_for(contract.Inputs(q, k, v), contract.Options(0.25, True, "triton"))
    oracle.assert_matches(kernel.forward(q, k, v, True), oracle.exact(q, k, v, **options))


def test_fused_merge():
    (q, k, v), options = oracle.inputs(value_dim=13, mask="row", device=DEVICE)
    options["key_mask"][1, :20] = False
    spans = (slice(20), slice(20, None))
    a, b = ([x.float() for x in oracle.exact(q, k[:, s], v[:, s], key_mask=options["key_mask"][:, s])] for s in spans)
    merge.merge_into(*a, *b)
    oracle.assert_matches(a, oracle.exact(q, k, v, **options))


@pytest.mark.parametrize("rank", range(3))
def test_pack(rank):
    (q, k, v), _ = oracle.inputs(19, heads=9, dim=12, dtype=torch.float16, device=DEVICE)
    k = k.transpose(1, 2).contiguous().transpose(1, 2)
    blocks = [
        torch.cat([x[:, :, 3 * p + 1 : 3 * p + 3].flatten(2) for x in (q, k, v)], 2).transpose(0, 1) for p in range(3)
    ]
    own, send = q.new_empty(blocks[0].shape), q.new_empty(2, *blocks[0].shape)
    pack.pack_qkv(q, k, v, send, own, range(1, 3), rank, 3)
    assert torch.equal(own, blocks.pop(rank)) and torch.equal(send, torch.stack(blocks))


def test_rms_norm_with_rope():
    torch.manual_seed(0)
    x, weight, angles = (torch.randn(s, device=DEVICE) for s in ((2, 7, 3 * 48), (48,), (1, 7, 1, 8)))
    x, (cos, sin) = x[..., 48:96], (f(angles).repeat_interleave(2, 3) for f in (torch.cos, torch.sin))
    pairs = torch.view_as_complex(F.rms_norm(x, (48,), weight, 1e-6).view(2, 7, 3, 8, 2))
    expected = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(2)
    assert oracle.max_error(norms.rms_norm_rope(x, weight, 1e-6, cos, sin), expected) < 1e-5


@pytest.mark.parametrize("tokens", [1, 7])
def test_layer_norm_with_modulation(tokens):
    torch.manual_seed(0)
    x, (gain, shift) = torch.randn(2, 7, 48, device=DEVICE) + 3, torch.randn(2, tokens, 2, 48, device=DEVICE).unbind(2)
    expected = F.layer_norm(x, (48,), eps=1e-6) * gain + shift
    assert oracle.max_error(norms.layer_norm_modulate(x, gain, shift, 1e-6, torch.float32), expected) < 1e-5
