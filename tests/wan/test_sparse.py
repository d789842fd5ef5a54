"""`seqpar.Sparse`: what it keeps, that the mesh makes no difference, and that it reports its loss truly."""

import math
from unittest import mock

import pytest
import torch
from diffusers import WanTransformer3DModel

import seqpar
from scripts.model_zoo import randomise
from scripts.support import oracle
from scripts.support.threads import run_in_threads
from seqpar.schedulers import rounds
from seqpar.schedulers.sparse import api as sparse
from seqpar.schedulers.sparse import loops
from seqpar.schedulers.sparse.order import TokenGrid, cube_order
from tests.support import wan
from tests.support.ranks import mesh_of

GRID, TOKENS = TokenGrid(6, 10, 20), 1200  # ten tiles, the last of 48. The first frame lies in two
ORDER = cube_order(GRID, torch.device("cpu"))
TILE_OF = ORDER.argsort() // 128


def clustered(heads=3):
    """Each tile of queries looks for the keys five tiles on."""
    (q, k, v), _ = oracle.inputs(TOKENS, batch=2, heads=heads, dim=16)
    return q + 4 * torch.eye(16)[(TILE_OF + 5) % 10, None], k + 4 * torch.eye(16)[TILE_OF, None], v


def by_definition(qkv, keep):
    """In float64: dense attention, in which each key of a dropped tile is replaced by that tile's mean."""
    q, k, v = (x.double().transpose(1, 2) for x in qkv)
    averaging = torch.nn.functional.one_hot(TILE_OF).T.double()
    q_means, k_means, v_means = (averaging / averaging.sum(1, keepdim=True) @ x for x in (q, k, v))
    ranking = (q_means @ k_means.mT).masked_fill(torch.eye(10).bool() | (torch.arange(10) < 2), torch.inf)
    kept = ranking >= ranking.topk(math.ceil(10 * keep)).values[..., -1:]
    pairs = kept[:, :, TILE_OF][..., TILE_OF]
    own, stand_in = q @ k.mT / 4, q @ k_means[:, :, TILE_OF].mT / 4
    weights = own.where(pairs, stand_in).softmax(3)
    out = (weights * pairs) @ v + (weights * ~pairs) @ v_means[:, :, TILE_OF]
    return out.transpose(1, 2), own.masked_fill(~pairs, -torch.inf).logsumexp(3), kept


def found_and_measured(mesh, keep, heads=3, **options):
    lengths, qkv = seqpar.shards.shard_lengths(TOKENS, mesh.size), [mesh.shard(x) for x in clustered(heads)]
    out, lse = part = sparse.attention(qkv, mesh, lengths, GRID, keep, return_lse=True, **options)
    return mesh.gather(out), mesh.gather(lse.mT).mT, sparse.estimate_loss(qkv, part, mesh, lengths, None)


@pytest.mark.parametrize("grid", [(21, 45, 80), (21, 30, 52), (31, 22, 40), (2, 9, 9), (1, 3, 5)], ids=str)
def test_tiles_are_small_cubes_and_the_first_frame_comes_first(grid):
    (frames, rows, columns), grid = grid, TokenGrid(*grid)
    order = cube_order(grid, torch.device("cpu"))
    assert torch.equal(order.sort().values, torch.arange(frames * rows * columns))
    assert (order[128 * grid.kept_tiles :] >= rows * columns).all()
    for tile in filter(len, order[128 * grid.kept_tiles :].split(128)):
        places = tile // (rows * columns), tile // columns % rows, tile % columns
        spans = [int(x.max() - x.min() + 1) for x in places]
        assert spans[0] <= 6 and max(spans[1:]) <= 14


def test_the_best_tiles_a_tiles_own_and_the_first_frame_stay():
    *_, kept = by_definition(clustered(), 0.6)
    assert (kept.sum(3) == 6).all() and all(kept[:, :, row, [0, 1, row, (row + 5) % 10]].all() for row in range(10))
    out, _, fewest = by_definition(clustered(), 0.01)
    assert fewest[0, 0, 5].nonzero().flatten().tolist() == [0, 1, 5]
    assert oracle.max_error(run_in_threads(lambda mesh: found_and_measured(mesh, 0.01))[0][0], out) < 1e-5


@pytest.mark.parametrize("degrees", [(1, 1), (2, 1), (4, 1), (1, 3), (2, 6)], ids=str)
def test_any_mesh_gives_the_defined_result_and_measures_it_truly(degrees):
    (out, lse, _), (dense, dense_lse) = by_definition(clustered(), 0.4), oracle.exact(*clustered())
    rows = slice(18, None, 37)
    mass, error = (lse - dense_lse)[..., rows].exp().mean(), oracle.relative_l2(out[:, rows], dense[:, rows])
    for found, found_lse, measured in run_in_threads(lambda mesh: found_and_measured(mesh, 0.4), *degrees):
        assert oracle.max_error(found, out) < 1e-5 and oracle.max_error(found_lse, lse) < 1e-5
        assert measured.tolist() == pytest.approx([mass.item(), error], rel=1e-4) and 0.5 < mass < 0.99


@pytest.mark.parametrize(("degrees", "wire"), [((1, 1), None), ((2, 1), None), ((2, 1), "int8"), ((2, 2), "int8")])
def test_in_several_rounds_and_on_the_int8_wire(degrees, wire, monkeypatch):
    monkeypatch.setattr(rounds, "CPU_FLOPS", 1)
    out, lse, _ = by_definition(clustered(6), 0.4)
    with mock.patch.object(loops, "select_tiles", wraps=loops.select_tiles) as choices:
        found, found_lse, _ = run_in_threads(lambda mesh: found_and_measured(mesh, 0.4, 6, wire=wire), *degrees)[0]
    assert choices.call_count == 6 * degrees[1]
    assert oracle.relative_l2(found, out) < (0.03 if wire else 1e-5) > oracle.relative_l2(found_lse, lse)


@torch.no_grad()
def _wrapped():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 16, "num_layers": 2}
    model = randomise(WanTransformer3DModel(in_channels=2, out_channels=2, **sizes)).eval()
    x, text = torch.randn(1, 2, 10, 20, 24), torch.randn(1, 5, 8)

    def run(mesh, timestep=500.0, compiled=False, **options):
        handle = seqpar.parallelize(model, mesh, **{"sparse": seqpar.Sparse(0.5)} | options)
        try:
            with mock.patch.object(sparse, "attention", wraps=sparse.attention) as choices:
                call = torch.compile(model, backend="aot_eager") if compiled else model
                return call(x, torch.tensor([timestep]), text).sample, choices.call_count, handle.sparse_loss()
        finally:
            handle.remove()

    dense, (expected, choices, loss) = model(x, torch.tensor([500.0]), text).sample, run(mesh_of(2, 1))
    assert choices == 1 and 0.3 < loss.mass_kept < 0.9 and oracle.max_error(expected, dense) > 1e-4
    alone, ring = mesh_of(1, 1, dp=2), mesh_of(1, 2)
    ways = [(ring, {}), (ring, {"follow": True}), (ring, {"follow": False}), (alone, {}), (alone, {"follow": True})]
    for mesh, options in [*ways, (ring, {"compiled": True}), (ring, {"compiled": True, "follow": True})]:
        found, choices, same = run(mesh, **options)
        assert oracle.max_error(found, expected) < 1e-5 and choices == 1 and same == pytest.approx(loss, rel=1e-3)
    assert oracle.max_error(run(ring, sparse=seqpar.Sparse(1.0))[0], dense) < 1e-5
    assert run(ring, timestep=900.0)[1:] == (0, None)
    with torch.enable_grad(), pytest.raises(ValueError, match="inference only"):
        run(ring)


def test_a_wrapped_model_gives_one_result_however_it_runs(on_ranks):
    on_ranks(2, _wrapped)


@torch.no_grad()
def _in_8_bits():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 16, "num_layers": 2}
    model = randomise(WanTransformer3DModel(in_channels=2, out_channels=2, **sizes)).eval()
    inputs = torch.randn(1, 2, 8, 16, 20), torch.tensor([500.0]), torch.randn(1, 5, 8)

    def run(mesh, sparse, compiled=False, **options):
        handle = seqpar.parallelize(model, mesh, sparse=sparse, **options)
        try:
            return (torch.compile(model, backend="aot_eager") if compiled else model)(*inputs).sample
        finally:
            handle.remove()

    # Rounding moves the dense and the sparse result almost alike, so their difference shows that tiles are skipped.
    dense, int8 = model(*inputs).sample, {"backend": "triton_int8", "wire": "int8"}
    effect_of_sparsity = run(mesh_of(2, 1), seqpar.Sparse(0.5)) - dense
    for mesh, compiled in ((mesh_of(2, 1), False), (mesh_of(1, 2), True)):
        rounded, both = run(mesh, None, **int8), run(mesh, seqpar.Sparse(0.5), compiled, **int8)
        assert 1e-4 < oracle.relative_l2(rounded, dense) < 0.015
        assert oracle.relative_l2(both - rounded, effect_of_sparsity) < 0.25


@pytest.mark.exhaustive
def test_it_combines_with_8_bit_attention_eager_and_compiled(on_ranks):
    pytest.importorskip("triton")
    on_ranks(2, _in_8_bits)


def test_a_pipelines_early_steps_and_first_layer_are_dense(caplog):
    pipe = wan.pipeline("T2V")
    handle = seqpar.parallelize(pipe, seqpar.init(device="cpu"), sparse=seqpar.Sparse(dense_steps=0.4))
    with mock.patch.object(sparse, "attention", wraps=sparse.attention) as choices:
        pipe(**wan.arguments("T2V", num_inference_steps=5, guidance_scale=1.0, output_type="latent"))
    assert choices.call_count == 3 * (len(pipe.transformer.blocks) - 1) > 0 and handle.sparse_loss().samples == 3
    assert "of the softmax mass" in handle.explain() and caplog.text.count("of the softmax mass") == 1


@pytest.mark.parametrize("bad", [{"keep": 0}, {"keep": 25}, {"keep": "1"}, {"dense_steps": 8}, {"dense_layers": -1}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        seqpar.Sparse(**bad)


def test_it_is_for_wan_alone():
    for value, message in ((0.25, "must be a seqpar.Sparse"), (seqpar.Sparse(), "for Wan's transformer, not Linear")):
        with pytest.raises(ValueError, match=message):
            seqpar.parallelize(torch.nn.Linear(1, 1), seqpar.init(), sparse=value)
