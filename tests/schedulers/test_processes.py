"""`seqpar.attention` on real processes."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import seqpar
from scripts.support import oracle
from seqpar.comm.duplex import DuplexComm
from tests.support.ranks import mesh_of

MESHES = [(2, 1), (1, 2), (3, 1), (1, 3), (4, 1), (2, 2), (1, 4), (3, 2), (2, 3), (6, 1)]
CALLS = [
    {},
    {"tokens": 2, "heads": 1},
    {"tokens": 0},
    {"tokens": 58, "heads": 10, "kv_heads": 2, "mask": "prefix", "batch": 3},
    {"tokens": 41, "heads": 5, "causal": True, "sinks": True, "mask": "row"},
    {"tokens": 11, "keys": 50, "causal": True, "dim": 24, "value_dim": 16},
    {"tokens": 801, "heads": 7, "batch": 1, "dim": 64},  # large enough to be pipelined
]


def _equals_float64(ulysses, ring, mesh=None):
    attend = oracle.over_mesh(mesh or mesh_of(ulysses, ring))
    for call in CALLS:
        qkv, options = oracle.inputs(**call)
        training, inference = oracle.with_grads(attend, qkv, options), attend(*qkv, **options)
        if dist.get_rank() == 0:
            expected = oracle.exact_with_grads(qkv, options)
            oracle.assert_matches(training, expected)
            oracle.assert_matches(inference, expected)
    (q, k, v), _ = oracle.inputs()
    strided = q.mT.contiguous().mT, k.transpose(1, 2).contiguous().transpose(1, 2), v[:1].expand_as(v)
    oracle.assert_matches(attend(*strided), oracle.exact(*strided))
    assert all(torch.equal(a, b) for a, b in zip(attend(q, k, v), attend(q, k, v)))  # the same bits


@pytest.mark.parametrize("degrees", MESHES, ids=str)
def test_float32_is_within_1e_5_forward_and_backward(on_ranks, degrees):
    on_ranks(degrees[0] * degrees[1], _equals_float64, *degrees)


def _across_nodes(ulysses, ring):
    # Nodes of unequal size, which must still all choose alike.
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="3" if dist.get_rank() < 3 else "1"):
        mesh = seqpar.init(ulysses, ring)
    assert isinstance(mesh.groups.ulysses, DuplexComm)
    _equals_float64(ulysses, ring, mesh)


@pytest.mark.parametrize("degrees", [(4, 1), (2, 2)], ids=str)
def test_ulysses_across_nodes(on_ranks, degrees):
    on_ranks(4, _across_nodes, *degrees)


def _half_error(ulysses, ring, dtype):
    qkv, _ = oracle.inputs(801, batch=1, heads=6, dim=64, dtype=dtype)
    out, _ = oracle.over_mesh(mesh_of(ulysses, ring))(*qkv)
    alone = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)
    expected, _ = oracle.exact(*qkv)
    return oracle.relative_l2(out, expected) / oracle.relative_l2(alone, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("degrees", [(2, 1), (1, 3), (2, 2), (3, 2), (1, 8)], ids=str)
def test_half_precision_error_does_not_grow_with_the_mesh(on_ranks, degrees, dtype):
    assert max(on_ranks(degrees[0] * degrees[1], _half_error, *degrees, dtype)) <= 1.6


def _disagreements():
    mesh, other, x = mesh_of(2, 2), mesh_of(4, 1), torch.ones(1, 5, 4, 8)
    odd_ones = {
        "q's shape": dict.fromkeys("qkv", x[:, :, :2]),
        "dtype": dict.fromkeys("qkv", x.half()),
        "scale": {"scale": 0.5},
        "causal": {"causal": True},
        "the mesh": {"mesh": other},
        "key_mask is": {"key_mask": torch.ones(1, 5) > 0},
        "key_mask must": {"key_mask": torch.ones(1, 4) > 0},
        "sinks": {"sinks": torch.ones(4)},
        "return_lse": {"return_lse": True},
        "requires_grad": {"q": x.clone().requires_grad_()},
        "unknown backend": {"backend": "fa9"},
        "'fa2' cannot serve": {"backend": "fa2"},
        "dropout_p": {"dropout_p": 0.1},
        "q must be a tensor": {"q": None},
    }
    messages = []

    def refused(field, call):
        with pytest.raises(ValueError, match=rf"{field}.*on rank 2\b") as caught:
            call()
        messages.append(str(caught.value))

    odd = mesh.rank == 2
    for field, change in odd_ones.items():
        arguments = {"q": x, "k": x, "v": x, "mesh": mesh} | (change if odd else {})
        refused(field, lambda arguments=arguments: seqpar.attention(**arguments))
    refused("sinks", lambda: seqpar.attention(x, x, x, mesh=mesh, sinks=torch.ones(4) * odd))
    refused("shape", lambda: mesh.gather(x[:, :, : 4 - odd]))
    refused("out of step", lambda: mesh.gather(x) if odd else seqpar.attention(x, x, x, mesh=mesh))
    refused("ulysses", lambda: seqpar.init(ulysses=4 if odd else 2))
    refused("degrees", lambda: seqpar.init(ulysses=3 if odd else 2))
    assert torch.allclose(seqpar.attention(x, x, x, mesh=mesh), x)
    return messages


def test_ranks_that_disagree_all_raise_the_same_error_and_carry_on(on_ranks):
    first, *others = on_ranks(4, _disagreements)
    assert all(messages == first for messages in others)


def _from_device_mesh(shape, names):
    mesh = seqpar.Mesh.from_device_mesh(init_device_mesh("cpu", shape, mesh_dim_names=names))
    for causal in (False, True):
        qkv, options = oracle.inputs(mask="random", causal=causal, seed=mesh.dp_rank)
        assert torch.equal(mesh.shard(qkv[0]), qkv[0].tensor_split(mesh.size, 1)[mesh.rank])
        oracle.assert_matches(oracle.over_mesh(mesh)(*qkv, **options), oracle.exact(*qkv, **options))
    return mesh.size, mesh.dp


@pytest.mark.parametrize(
    ("shape", "names", "size"),
    [((3, 2), ("ulysses", "ring"), 6), ((2, 3), ("ring", "data"), 2), ((3, 2), ("replica", "ulysses"), 2)],
)
def test_any_order_of_device_mesh_dimensions(on_ranks, shape, names, size):
    assert on_ranks(6, _from_device_mesh, shape, names) == [(size, 6 // size)] * 6


def _compiled(known_lengths):
    mesh = mesh_of(2, 2)
    qkv, options = oracle.inputs(mask="random", sinks=True)
    lengths = [10, 9, 9, 9] if known_lengths else None

    @torch.compile(fullgraph=True, backend="aot_eager")
    def inner(q, k, v, key_mask, sinks):
        return seqpar.attention(q, k, v, mesh=mesh, key_mask=key_mask, sinks=sinks, lengths=lengths, return_lse=True)

    def attend(q, k, v, key_mask, sinks):
        out, lse = inner(*map(mesh.shard, (q, k, v, key_mask)), sinks)
        return mesh.gather(out), mesh.gather(lse, 2)

    oracle.assert_matches(oracle.with_grads(attend, qkv, options), oracle.exact_with_grads(qkv, options))


@pytest.mark.parametrize("known_lengths", [True, False])
def test_it_compiles_whole(on_ranks, known_lengths):
    on_ranks(4, _compiled, known_lengths)


def _compiled_disagreements():
    mesh, x = mesh_of(2, 1), torch.ones(1, 5, 4, 8)
    odd_ones = {
        "q's shape": dict.fromkeys("qkv", x[:0]),
        "sinks": {"sinks": torch.ones(4)},
        "return_lse": {"return_lse": True},
        "requires_grad": {"q": x.clone().requires_grad_()},
        "backend is": {"backend": "reference"},
        "'fa2' cannot serve": {"backend": "fa2"},
    }
    attend = torch.compile(lambda given: seqpar.attention(mesh=mesh, **given), fullgraph=True, backend="eager")
    for field, change in odd_ones.items():
        with pytest.raises(ValueError, match=rf"{field}.*on rank 1\b"):
            attend(dict.fromkeys("qkv", x) | (change if mesh.rank else {}))
    assert torch.allclose(attend(dict.fromkeys("qkv", x)), x)


def test_compiled_ranks_that_disagree_raise_and_carry_on(on_ranks):
    on_ranks(2, _compiled_disagreements)


def test_without_torchrun_the_mesh_has_one_rank():
    mesh, (qkv, options) = seqpar.init(), oracle.inputs(causal=True)
    assert (mesh.size, mesh.rank) == (1, 0) and not dist.is_initialized()
    oracle.assert_matches(
        oracle.with_grads(oracle.over_mesh(mesh), qkv, options), oracle.exact_with_grads(qkv, options)
    )
    for bad, name in (
        ({"ulysses": 2}, "world size 1"),
        ({"ring": 0}, "ring"),
        ({"cfg": 3}, "cfg"),
        ({"timeout": -1}, "timeout"),
    ):
        with pytest.raises(ValueError, match=name):
            seqpar.init(**bad)
    with pytest.raises(ValueError, match="lengths"):
        seqpar.attention(*qkv, mesh=mesh, lengths=[36])
