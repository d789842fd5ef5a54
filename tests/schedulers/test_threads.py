"""Ranks that are threads. tests/gpu/inside/threads.py runs them on GPUs, where the order of streams is checked."""

import pytest
import torch

import seqpar
from scripts.support import oracle
from seqpar.comm.threads import ThreadRanks
from seqpar.mesh import of_threads


def on_cpu(ranks, ulysses=None):
    threads = ThreadRanks([torch.device("cpu")] * ranks)
    return threads, of_threads(threads, ulysses or ranks)


def gather_ranks(meshes):
    return lambda rank: meshes[rank].groups.sequence.gather(torch.tensor([rank]), 0, [1] * len(meshes)).tolist()


@pytest.mark.parametrize(("ranks", "ulysses"), [(2, 2), (3, 3), (3, 1), (4, 2)])
def test_attention_equals_one_devices(ranks, ulysses):
    threads, meshes = on_cpu(ranks, ulysses)
    qkv, options = oracle.inputs(tokens=37)
    found = threads.run(lambda rank: oracle.with_grads(oracle.over_mesh(meshes[rank]), qkv, options))
    for each in found:
        oracle.assert_matches(each, oracle.exact_with_grads(qkv, options), torch.float32)


def test_each_rank_counts_the_bytes_that_it_sent():
    threads, meshes = on_cpu(2)
    x = torch.ones(1, 10, 4, 8)
    threads.run(lambda rank: seqpar.attention(x, x, x, mesh=meshes[rank]))
    half_of_q_k_v_and_out = 4 * x.nbytes // 2
    assert all(half_of_q_k_v_and_out <= mesh.count_bytes_sent() < 1.2 * half_of_q_k_v_and_out for mesh in meshes)


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_one_ranks_error_ends_the_others_and_the_next_job_works(failing, error):
    threads, meshes = on_cpu(3)

    def job(rank):
        if rank == failing:
            raise error("its own")
        return gather_ranks(meshes)(rank)

    with pytest.raises(error, match="its own"):
        threads.run(job)
    assert threads.run(gather_ranks(meshes)) == [[0, 1, 2]] * 3


def test_ranks_that_are_out_of_step_raise_and_do_not_hang():
    threads, meshes = on_cpu(2)
    with pytest.raises(ValueError, match="each has ended, or waits for another"):
        threads.run(lambda rank: rank and gather_ranks(meshes)(rank))
    with pytest.raises(ValueError, match=r"sends \d+ bytes, and rank \d expects"):
        threads.run(lambda rank: meshes[rank].groups.sequence.sum(torch.ones(1 + rank)))
    with pytest.raises(ValueError, match="after the model's call had ended"):
        gather_ranks(meshes)(0)


def test_every_thread_takes_on_the_callers_inference_mode():
    threads, _ = on_cpu(2)
    with torch.inference_mode():
        assert threads.run(lambda _: torch.is_inference_mode_enabled()) == [True, True]
    assert threads.run(lambda _: torch.is_grad_enabled()) == [True, True]
