"""What a real-width Wan block launches on an H100, counted on tensors without data."""

import collections
import contextlib

import pytest
import torch
from diffusers import WanTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqpar
import seqpar_kernels
from scripts.trace_real_size import as_on_an_h100, fake_group
from seqpar.generate.placement import place
from seqpar_kernels.backends import cudnn

pytest.importorskip("triton")

TOKENS, WIDTH = 75600, 5120
SYNCS = {"_local_scalar_dense", "nonzero", "equal", "tolist", "cpu"}
Launch = collections.namedtuple("Launch", "name values")


class Launches(TorchDispatchMode):
    """Every operator but views and allocations, with the size of its largest tensor."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        if not (func.is_view or "empty" in name or name in ("device", "_unsafe_view")):
            sizes = [x.numel() for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
            self.seen.append(Launch(name.removeprefix("_scaled_dot_product_"), max(sizes, default=0)))
        return result


@pytest.fixture(autouse=True)
def _an_h100():
    with as_on_an_h100():
        yield


@contextlib.contextmanager
def recording(monkeypatch):
    with Launches() as launches, monkeypatch.context() as patch:
        for name in ("tolist", "cpu"):  # they reach no operator on a CPU tensor
            original = getattr(torch.Tensor, name)
            patch.setattr(
                torch.Tensor, name, lambda x, f=original, n=name: (launches.seen.append(Launch(n, 0)), f(x))[1]
            )
        yield launches.seen


@torch.no_grad()
def one_call(monkeypatch, layers, degrees, placement="resident", **options):
    with fake_group(degrees[0] * degrees[1]):
        mesh = seqpar.init(*degrees, overlap=False, device="cpu")
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = WanTransformer3DModel(num_layers=layers).eval()
            place([model], placement, mesh.device, torch.bfloat16)
            seqpar.parallelize(model, mesh, **options)
            inputs = torch.empty(1, 16, 21, 90, 160).bfloat16(), torch.ones(1), torch.empty(1, 512, 4096).bfloat16()
            model(*inputs)
            with recording(monkeypatch) as seen:
                model(*inputs)
    return seen


def one_block(monkeypatch, degrees, **options):
    """Its launches by name, and those among them that pass over a shard of activations."""
    two, one = (collections.Counter(one_call(monkeypatch, layers, degrees, **options)) for layers in (2, 1))
    block, large = list((two - one).elements()), TOKENS * WIDTH // 8 // 8
    return [collections.Counter(x.name for x in block if x.values >= least) for least in (0, large)]


OUTSIDE_ATTENTION = {
    "addmm": 9,
    "linear_gelu": 1,
    "layer_norm_modulate": 1,
    "rms_norm_rope": 3,
    "residual_norm": 2,
    "gated_residual": 1,
}
PASSES = {  # one of the kernel calls is cross-attention; the copies unpack our own tokens and the others'
    (8, 1): {"pack_heads": 1, "alltoall_base_": 2, "cudnn_attention": 2, "copy_": 2},
    (1, 8): {"pack_heads": 1, "send": 7, "recv_": 7, "cudnn_attention": 9, "merge_into": 1},
    (4, 2): {
        "pack_heads": 2,
        "alltoall_base_": 3,
        "send": 1,
        "recv_": 1,
        "cudnn_attention": 3,
        "merge_into": 1,
        "copy_": 2,
    },
}


@pytest.mark.parametrize("degrees", PASSES, ids=str)
def test_a_block_passes_over_its_tokens_no_more_than_it_must(degrees, monkeypatch):
    launches, passes = one_block(monkeypatch, degrees)
    assert passes == OUTSIDE_ATTENTION | PASSES[degrees]
    assert launches.total() - passes.total() <= 6 and not SYNCS & set(launches)


def test_a_call_waits_for_the_gpu_a_fixed_few_times(monkeypatch):
    assert 1 <= sum(x.name in SYNCS for x in one_call(monkeypatch, 3, (4, 2))) <= 3


def test_the_fp8_wire_converts_q_k_and_v_inside_the_pack(monkeypatch):
    launches, _ = one_block(monkeypatch, (8, 1), wire="fp8")
    assert (launches["pack_heads"], launches["to_fp8"], launches["from_fp8"]) == (1, 7, 14)  # the 7 are the output's
    assert not {"frexp", "cat", *SYNCS} & set(launches)


@pytest.mark.parametrize(("ranks", "placement"), [(1, "streamed"), (2, "streamed"), (2, "sharded")])
def test_each_blocks_weights_are_posted_before_the_block_before_it_runs(ranks, placement, monkeypatch):
    def letter(launch):
        arrives = launch.name == ("copy_" if ranks == 1 else "_allgather_base_") and launch.values > 7e8
        return "w" if arrives else "b" if launch.name == "layer_norm_modulate" else ""

    assert "".join(map(letter, one_call(monkeypatch, 6, (ranks, 1), placement))) == "wwbwbwbwbwbb"


def test_cudnn_is_not_asked_about_on_every_call(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "empty", lambda *shape, **_: torch.zeros(shape))
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda _: not asked.append(1))
    cudnn._torch_allows.cache_clear()
    x = torch.ones(1, 2, 1, 64).half()
    assert [seqpar_kernels.explain(x, x, x).backend for _ in range(3)] == ["cudnn"] * 3 and len(asked) == 1
    cudnn._torch_allows.cache_clear()
