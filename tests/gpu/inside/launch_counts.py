"""What a Wan block of real width launches on an H100, counted on tensors without data, as rank 0 of up to eight."""

import collections
import contextlib

import pytest
import torch
import torch.distributed as dist
from diffusers import WanTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed import fake_pg

import seqpar
from seqpar.weights.placement import place
from tests.gpu.inside.recording import Launches

TOKENS, WIDTH = 75600, 5120
SYNCS = {"_local_scalar_dense", "nonzero", "equal", "to_host"}

# torch's process group that sends nothing, under a name that says which kind of ranks it stands for.
dist.Backend.register_backend("fake_nccl", fake_pg._create_fake_pg, extended_api=True, devices=["cpu", "cuda"])


@contextlib.contextmanager
def without_peers(ranks):
    dist.init_process_group("fake_nccl", rank=0, world_size=ranks, store=fake_pg.FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@torch.no_grad()
def one_call(layers, degrees, placement="resident", **options):
    with without_peers(degrees[0] * degrees[1]):
        mesh = seqpar.init(*degrees, overlap=False)
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = WanTransformer3DModel(num_layers=layers).eval()
            place([model], placement, mesh.device, torch.bfloat16)
            seqpar.parallelize(model, mesh, **options)
            inputs = torch.empty(1, 16, 21, 90, 160).bfloat16(), torch.ones(1), torch.empty(1, 512, 4096).bfloat16()
            inputs = [x.to(mesh.device) for x in inputs]
            model(*inputs)
            with Launches() as launches:
                model(*inputs)
    return launches.seen


def one_block(degrees, **options):
    """Its launches by name, and those among them that pass over a shard of activations."""
    two, one = (collections.Counter(one_call(layers, degrees, **options)) for layers in (2, 1))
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
def test_a_block_passes_over_its_tokens_no_more_than_it_must(degrees):
    launches, passes = one_block(degrees)
    assert passes == OUTSIDE_ATTENTION | PASSES[degrees]
    assert launches.total() - passes.total() <= 6 and not SYNCS & set(launches)


def test_a_call_waits_for_the_gpu_a_fixed_few_times():
    assert 1 <= sum(x.name in SYNCS for x in one_call(3, (4, 2))) <= 3


@pytest.mark.parametrize(("ranks", "placement"), [(1, "streamed"), (2, "streamed"), (2, "sharded")])
def test_each_blocks_weights_are_posted_before_the_block_before_it_runs(ranks, placement):
    def letter(launch):
        arrives = launch.name == ("copy_" if ranks == 1 else "_allgather_base_") and launch.values > 7e8
        return "w" if arrives else "b" if launch.name == "layer_norm_modulate" else ""

    assert "".join(map(letter, one_call(6, (ranks, 1), placement))) == "wwbwbwbwbwbb"
