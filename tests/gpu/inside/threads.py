"""Ranks that are threads of one process, each on its own GPU, and the ComfyUI node on them."""

import pytest
import torch

from scripts.support import oracle
from seqpar.comm.threads import ThreadRanks
from seqpar.mesh import of_threads
from tests.comfyui import standin
from tests.comfyui.standin import Patcher, sample, with_lora, with_options

GPUS = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


@pytest.mark.parametrize("ulysses", [1, len(GPUS)])
@torch.no_grad()
def test_attention_with_transfers_beside_the_compute(ulysses):
    threads = ThreadRanks(GPUS)
    meshes = of_threads(threads, ulysses)

    def job(rank):
        qkv, _ = oracle.inputs(heads=6, dim=64, dtype=torch.bfloat16, device=GPUS[rank])
        oracle.assert_matches(oracle.over_mesh(meshes[rank])(*qkv), oracle.exact(*qkv), torch.bfloat16)

    threads.run(job)


def test_memory_is_safe_to_use_again_after_a_failure_with_a_copy_in_flight():
    threads = ThreadRanks(GPUS[:2])
    meshes = of_threads(threads, 2)

    def job(rank, fails):
        whole = torch.full((8,), rank, device=GPUS[rank])
        transfer = meshes[rank].groups.sequence.all_gather(whole[4 * rank : 4 * rank + 4], whole)
        if fails and rank:
            raise KeyError
        transfer.wait()
        return whole.tolist()

    with pytest.raises(KeyError):
        threads.run(lambda rank: job(rank, fails=True))
    assert threads.run(lambda rank: job(rank, fails=False)) == [[0] * 4 + [1] * 4] * 2


@pytest.fixture
def node(monkeypatch):
    return standin.install(monkeypatch)


@pytest.mark.parametrize(("own", "gpus"), [("cuda:0", "all"), ("cuda:1", "0,1")])
def test_the_node_with_a_lora_and_a_patch_that_holds_a_tensor_and_draws_noise(node, own, gpus):
    shift = torch.ones(standin.WIDTH, device=own)
    model = with_options(
        with_lora(Patcher(own), 0), after_block=lambda x: x + shift * torch.rand(x.shape, device=shift.device)
    )
    results = []
    for each in (node(model, gpus), model):
        torch.cuda.manual_seed_all(0)
        torch.rand(1, device=own)  # so that the GPUs' generators differ
        results.append(sample(each))
    assert results[0].device == torch.device(own) and oracle.relative_l2(*results) < 1e-5
    assert "100% on shards" in node.shown[-1]


@pytest.mark.parametrize(("attention", "tolerance"), [("exact", 1e-2), ("8-bit (Triton)", 3e-2)])
def test_the_node_in_bfloat16(node, attention, tolerance):
    model = Patcher("cuda:0", dtype=torch.bfloat16)
    assert oracle.relative_l2(sample(node(model, "0,1", attention)), sample(model)) < tolerance


@pytest.mark.parametrize(("gpus", "message"), [("0,9", "--cuda-device all"), ("1,2", "must include 0|ComfyUI sees 2")])
def test_gpus_that_the_node_cannot_use(node, gpus, message):
    with pytest.raises(ValueError, match=message):
        node(Patcher("cuda:0"), gpus)
