"""Our Triton kernels against plain operations, in the interpreter or on a GPU, and what happens when one is wrong."""

import importlib
import random

import pytest
import torch
import torch.nn.functional as F

import seqpar_kernels
from scripts.support import oracle
from scripts.support.threads import run_in_threads
from seqpar_kernels import contract, merging, patterns
from seqpar_kernels.fused import conv_input, linear, norms, operators, tile_means, wire

pytest.importorskip("triton")
from seqpar_kernels.triton_ops import loading, tiles

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = {tile[:2] + tile[4:]: tile for found in tiles.FORWARD.values() for tile in found}  # all the interpreter sees


def kernels(name):
    return importlib.import_module(f"seqpar_kernels.triton_ops.{name}")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


@pytest.fixture(autouse=True)
def _no_self_test_has_run(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(operators, "_passed", set())
    monkeypatch.setattr(operators, "_failed", set())


@pytest.fixture
def on_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(contract, "device_and_arch", lambda device: ("cuda", 80))


@pytest.fixture(params=["pointers", "TMA"])
def either_way_of_loading(request, monkeypatch):
    family = 80 if request.param == "pointers" else 90
    if DEVICE == "cuda" and family == 90 and tiles.family_of(torch.device(DEVICE)) == 80:
        pytest.skip("this GPU loads through pointers only")
    if DEVICE == "cpu" or family == 80:
        monkeypatch.setattr(tiles, "family_of", lambda device: family)
    return family


@pytest.mark.parametrize(
    ("arch", "tma"), [(80, False), (86, False), (89, False), (90, True), (100, True), (120, False)]
)
def test_which_gpus_load_by_tma(arch, tma, monkeypatch):
    monkeypatch.setattr(tiles, "device_and_arch", lambda device: ("cuda", arch))
    x = randn(1, 8, 1, 16)
    arguments = tiles.shared_arguments(
        x, x, x, None, kernels("traversal").Traversal(8, 8, 8, None, None, 0, (0, 0)), 1.0
    )
    assert [isinstance(arguments[name], loading.Strided) for name in "qkv"] == [not tma] * 3


def attend_in_place(qkv, dout, **options):
    """out, lse and the gradients, with no copy that would change the inputs' strides."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    out, lse = seqpar_kernels.attention(*leaves, **options, backend="triton")
    return out, lse, *torch.autograd.grad(out, leaves, dout)


def exact_results(qkv, dout, **options):
    leaves = [x.double().requires_grad_() for x in qkv]
    out, lse = oracle.exact(*leaves, **options)
    return out, lse, *torch.autograd.grad(out, leaves, dout.double())


@pytest.mark.parametrize(("dim", "pattern"), [(128, None), (128, "tiles"), (72, None)])
def test_views_are_read_in_place_and_nothing_beside_them(dim, pattern, either_way_of_loading):
    """The tensors lie in one buffer, with NaN after the last token and the last column of each."""
    buffer = torch.full((150 + 128, 2, 4, dim + 64), torch.nan, dtype=torch.float16, device=DEVICE)
    buffer[:150, :, :, :dim] = randn(150, 2, 4, dim)
    *qkv, dout = buffer[:150, :, :, :dim].transpose(0, 1).chunk(4, dim=2)
    assert all(loading.source(x, either_way_of_loading == 90).base is x for x in (*qkv, dout))
    options = {"pattern": patterns.tiles(torch.ones(1, 1, 2, 2, dtype=torch.bool).tril())} if pattern else {}
    oracle.assert_matches(attend_in_place(qkv, dout, **options), exact_results(qkv, dout, **options), torch.float16)


@pytest.mark.parametrize("layout", ["address", "stride", "broadcast", "columns"])
def test_a_layout_that_rules_out_16_byte_loads_is_copied(layout, either_way_of_loading):
    x = {
        "address": randn(1, 20, 2, 24)[..., 1:17],
        "stride": randn(1, 20, 2, 18)[..., :16],
        "broadcast": randn(1, 1, 2, 16).expand(1, 20, 2, 16),
        "columns": randn(1, 20, 2, 32)[..., ::2],
    }[layout]
    copy = loading.source(x, either_way_of_loading == 90).base
    assert copy.is_contiguous() and copy.data_ptr() % 16 == 0 and torch.equal(copy, x)


@pytest.mark.parametrize(("token_stride", "tokens"), [(2**23, 260), (2**25, 66)], ids=["of a tile", "inside a tile"])
def test_offsets_past_32_bits(token_stride, tokens, either_way_of_loading):
    """The buffer spans 4.4 GB, of which a CPU touches only a page for each token."""
    rows = torch.empty(tokens, token_stride, dtype=torch.float16, device=DEVICE)[:, :64]
    *qkv, dout = rows.copy_(randn(tokens, 64)).view(1, tokens, 4, 16).chunk(4, dim=2)
    oracle.assert_matches(attend_in_place(qkv, dout), exact_results(qkv, dout), torch.float16)


def test_attention_goes_on_from_a_running_part_in_place(either_way_of_loading):
    (q, k, v), options = oracle.inputs(value_dim=8, mask="prefix", device=DEVICE)
    running = merging.empty_part(q, 8)
    for keys in (slice(0, 9), slice(9, 30), slice(30, None)):
        keywords = {"scale": 0.25, "causal": False, "key_mask": options["key_mask"][:, keys]}
        kernels("attention").forward(q, k[:, keys], v[:, keys], running=running, **keywords)
    oracle.assert_matches(running, oracle.exact(q, k, v, **options))


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU runs only its own family's tiles")
@pytest.mark.parametrize("tile", SHAPES.values(), ids=str)
def test_every_forward_tile(tile, either_way_of_loading, monkeypatch):
    monkeypatch.setitem(tiles.FORWARD, (either_way_of_loading, 4, 64), [tile])
    monkeypatch.setattr("seqpar_kernels.triton_ops.forward._tuned.cache", {})
    qkv, options = oracle.inputs(140, 270, batch=1, heads=1, causal=True)
    oracle.assert_matches(seqpar_kernels.attention(*qkv, **options, backend="triton"), oracle.exact(*qkv, **options))


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU runs only its own family's tiles")
@pytest.mark.parametrize("index", [0, 1])
def test_each_backward_tile_of_sm80_at_wans_head_size(index, monkeypatch):
    for table, tuner in ((tiles.DQ, "_tuned_dq"), (tiles.DKV, "_tuned_dkv")):
        monkeypatch.setitem(table, (80, 4, 64), [table[80, 2, 128][index]])
        monkeypatch.setattr(getattr(kernels("backward"), tuner), "cache", {})
    qkv, options = oracle.inputs(140, 150, batch=1, heads=2, kv_heads=1, causal=True)
    found = oracle.with_grads(seqpar_kernels.attention, qkv, options | {"backend": "triton"})
    oracle.assert_matches(found, oracle.exact_with_grads(qkv, options))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_any_pattern_round_a_ring(seed, either_way_of_loading):
    """A ring cuts tiles anywhere, or assigns the tokens in stripes."""
    rng = random.Random(seed)
    tokens, call = rng.randint(60, 150), {"mask": rng.choice([None, "random"]), "causal": rng.random() < 0.3}
    qkv, options = oracle.inputs(tokens, batch=1, heads=2, kv_heads=1, dtype=torch.float16, device=DEVICE, **call)
    keep = torch.rand(1, 2, *[-(-tokens // 64)] * 2) < 0.6
    options["pattern"] = patterns.tiles(keep, 64) if seed < 3 else oracle.random_pattern(rng, 1, 2, tokens, tokens)
    found = run_in_threads(
        lambda mesh: oracle.with_grads(oracle.over_mesh(mesh, backend="triton"), qkv, options), 1, 2, device=DEVICE
    )
    oracle.assert_matches(found[0], oracle.exact_with_grads(qkv, options), torch.float16)


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter's steps can be counted")
@pytest.mark.parametrize(
    "keywords",
    [
        {"key_mask": (torch.arange(512) % 4 == 0)[None]},
        {"pattern": patterns.packed([0, 128, 256, 384, 512])},
        {"pattern": patterns.tiles(torch.eye(4, dtype=torch.bool).flip(0)[None, None])},
    ],
    ids=["mask", "packed", "tiles"],
)
def test_a_quarter_of_the_scores_is_a_quarter_of_the_steps(keywords, monkeypatch):
    steps, absorb = [], kernels("forward")._softmax_step
    monkeypatch.setattr(
        kernels("forward"), "_softmax_step", lambda *args: (steps.append(args[3].numel), absorb(*args))[1]
    )
    x = randn(1, 512, 1, 16, dtype=torch.float16)
    seqpar_kernels.attention(x, x, x, backend="triton", **keywords)
    assert sum(int(n) for n in steps) == 512**2 // 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_many_parts_merge_in_one_pass(dtype, on_a_gpu, monkeypatch):
    (q, k, v), options = oracle.inputs(9, 20, heads=2, value_dim=13, mask="row", dtype=dtype, device=DEVICE)
    merger, calls, merge = merging.Merger(q, v), [], merging._merge_into
    monkeypatch.setattr(merging, "_merge_into", lambda *args: (calls.append(len(args[0])), merge(*args)))
    for keys in torch.arange(20).split(2):
        out, lse = oracle.exact(q, k[:, keys], v[:, keys], key_mask=options["key_mask"][:, keys])
        merger.add((out.to(dtype), lse.float()))
    oracle.assert_matches(merger.result(dtype), oracle.exact(q, k, v, **options), dtype)
    assert calls == [8, 3] and not operators._failed


@pytest.mark.parametrize(("own_rank", "dim", "count"), [(0, 12, 3), (1, 128, 2), (2, 12, 1), (3, 128, 1)])
def test_pack(own_rank, dim, count):
    tensors = list(randn(count, 2, 19, 9, dim, dtype=torch.float16))
    tensors[0] = tensors[0].transpose(1, 2).contiguous().transpose(1, 2)
    blocks = [torch.cat([x[:, :, p + 1 : p + 3] for x in tensors], 2).transpose(0, 1).flatten() for p in (0, 3, 6)]
    for pack in (wire.pack_heads, kernels("wire").pack_heads):
        own = torch.zeros_like(blocks[0])
        send = own.new_zeros((2 + (own_rank == 3)) * len(own))
        pack(tensors, send, own, 1, 2, 3, own_rank)
        assert own_rank == 3 or torch.equal(own, blocks[own_rank])
        assert torch.equal(send, torch.cat(blocks[:own_rank] + blocks[own_rank + 1 :]))


@pytest.mark.parametrize(("degrees", "causal"), [((2, 1), False), ((2, 2), False), ((2, 1), True), ((1, 2), False)])
@pytest.mark.parametrize("lossy", [None, "int8"])
def test_the_gpus_passes_give_the_cpus_result(degrees, causal, lossy, request):
    qkv, _ = oracle.inputs(21, batch=1, heads=2, dim=64, dtype=torch.float16)

    def run(device):
        def job(mesh):
            attend = oracle.over_mesh(mesh, wire=lossy, backend="reference")
            return attend(*(x.to(device) for x in qkv), causal=causal)

        return run_in_threads(job, *degrees, device=device)[0][0].cpu()

    expected = run("cpu")
    request.getfixturevalue("on_a_gpu")
    assert oracle.relative_l2(run(DEVICE), expected) < (5e-3 if lossy else 1e-3)
    assert operators._passed and not operators._failed


@pytest.mark.parametrize("head_dim", [16, 12])
def test_rms_norm_with_rope(head_dim):
    x, weight, angles = randn(2, 7, 3 * 48)[..., 48:96], randn(48), randn(1, 7, 1, head_dim // 2)
    cos, sin = (f(angles).repeat_interleave(2, 3) for f in (torch.cos, torch.sin))
    normed = F.rms_norm(x, (48,), weight, 1e-6)
    pairs = torch.view_as_complex(normed.reshape(2, 7, -1, head_dim // 2, 2))
    expected = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(2)
    for module in (norms, kernels("norms")):
        assert oracle.max_error(module.rms_norm_rope(x, weight, 1e-6, cos, sin), expected) < 1e-5
        assert oracle.max_error(module.rms_norm_rope(x, weight, 1e-6, None, None), normed) < 1e-5


@pytest.mark.parametrize("tokens", [1, 7])
def test_residuals_and_layer_norms(tokens):
    x, update, (gate, gain, shift) = randn(2, 7, 48) + 3, randn(2, 7, 48), randn(2, tokens, 3, 48).unbind(2)
    total = x + update * gate
    normed = F.layer_norm(total, (48,), eps=1e-6) * gain + shift
    for module in (norms, kernels("norms")):
        found = [
            *module.residual_norm(x, update, gate, gain, shift, 1e-6),
            module.gated_residual(x, update, None),
            module.layer_norm_modulate(total, gain, shift, 1e-6),
        ]
        assert max(map(oracle.max_error, found, (total, normed, x + update, normed))) < 1e-5


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="it needs fp8")
def test_rounding_to_fp8_keeps_each_value_within_half_a_step():
    x = randn(3, 7, 48) * torch.tensor([0, 1e-6, 30], device=DEVICE).view(3, 1, 1)
    update, gate, gain, shift = randn(4, 3, 7, 48)
    normed = F.layer_norm(x + update * gate, (48,), eps=1e-6) * gain + shift
    for rounding, module in ((linear, norms), (kernels("norms"),) * 2):
        total, *rounded = module.residual_norm_fp8(x, update, gate, gain, shift, 1e-6)
        for (codes, scales), exact in (
            (rounding.round_to_fp8(x, False), x),
            (rounding.round_to_fp8(x[2, :, :16], True), F.gelu(x[2, :, :16], approximate="tanh")),
            (module.layer_norm_modulate_fp8(total, gain, shift, 1e-6), normed),
            (rounded, normed),
        ):
            assert torch.allclose(448 * scales, exact.abs().amax(-1, keepdim=True), rtol=1e-5, atol=1e-7)
            assert ((codes.float() * scales - exact).abs() <= exact.abs() / 16 + scales / 256).all()


@pytest.mark.parametrize(("frames", "channels", "terms"), [(1, 96, "bsg"), (4, 16, "g"), (2, 24, "b"), (3, 384, "sg")])
def test_a_causal_convolutions_input(frames, channels, terms):
    def results(function):
        torch.manual_seed(0)
        x, shortcut, cache, padded = (randn(2, n, 7, 5, channels) for n in (frames, frames, 2, frames + 2))
        x[0, 0, 1, 0] = shortcut[0, 0, 1, 0] = 0
        optional = {"b": randn(channels), "s": shortcut[:, :, 1:-1], "g": randn(channels)}
        given = (term if name in terms else None for name, term in optional.items())
        function(x[:, :, 1:-1], *given, cache[:, :, 1:-1], padded[:, :, 1:-1], "s" in terms)
        return x, cache, padded  # with the rows beside those that it may write

    for found, expected in zip(results(kernels("conv_input").conv_input), results(conv_input.conv_input)):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "is_ordered"), [(torch.float32, True), (torch.float16, False), (torch.int8, True)])
def test_the_means_of_tiles_and_attention_to_them(dtype, is_ordered):
    def results(module):
        torch.manual_seed(0)
        floats = dtype if dtype.is_floating_point else torch.float16
        q = (randn(300, 2, 3, 24) * (1 if dtype.is_floating_point else 30)).to(dtype).transpose(0, 1)[:, :, 1:]
        scales = None if dtype.is_floating_point else randn(2, 300, 2, 1).abs() / 30
        order = torch.randperm(300).to(DEVICE) if is_ordered else None
        ordered, means = torch.zeros_like(q) if is_ordered else None, randn(2, 3, 2, 24)
        module.average_tiles(q, scales, order, ordered, means)
        keep = randn(2, 2, 3, 70) > 0
        keep[0, 0, 0] = True  # a tile of queries that drops nothing
        k, v, out = (randn(2, n, 2, dim, dtype=floats) for n, dim in ((70, 24), (70, 40), (300, 40)))
        result = torch.zeros_like(out)
        module.attend_to_means(q, scales, k, v, keep, out, randn(2, 2, 300) + 8, order, result, 69 * 128 + 5, 0.2)
        return means, result, *([ordered] if is_ordered else [])

    operators.assert_close(
        results(kernels("tile_means")), results(tile_means), torch.float32 if dtype == torch.float32 else torch.float16
    )


def broken(fault, right):
    def kernel(*args, **kwargs):
        result = right(*args, **kwargs)
        if fault == "does not compile" or (fault == "fails at the real size" and args[0].shape[1] == 7):
            raise RuntimeError("ptxas has fallen over")
        if fault in ("wrong", "NaN"):
            (result[0] if isinstance(result, tuple) else result)[:, 0] = 0 if fault == "wrong" else torch.nan
        return result

    return kernel


@pytest.mark.parametrize("fault", ["wrong", "NaN", "does not compile", "fails at the real size"])
def test_a_broken_kernel_is_caught_at_first_use(fault, monkeypatch, caplog):
    monkeypatch.setattr(kernels("norms"), "gated_residual", broken(fault, kernels("norms").gated_residual))
    x, state = randn(2, 7, 48), torch.get_rng_state()
    assert all(torch.equal(torch.ops.seqpar.gated_residual(x, x, None), 2 * x) for _ in range(3))
    assert [record.getMessage().split(" kernel")[0] for record in caplog.records] == ["seqpar: the gated_residual"]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", [None, "wrong", "does not compile"])
def test_auto_takes_our_attention_for_a_mask_unless_it_is_broken(fault, on_a_gpu, monkeypatch, caplog):
    monkeypatch.setattr(kernels("attention"), "forward", broken(fault, kernels("attention").forward))
    qkv, options = oracle.inputs(mask="random", causal=True, dtype=torch.float16, device=DEVICE)
    assert seqpar_kernels.explain(*qkv, **options).backend == ("sdpa" if fault else "triton")
    oracle.assert_matches(seqpar_kernels.attention(*qkv, **options), oracle.exact(*qkv, **options), torch.float16)
    assert len(caplog.records) == bool(fault)
