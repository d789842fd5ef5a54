"""The simulated NCCL refuses what the real one does, and its streams are checked. Two ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.gpu.inside.simulator_controls import _keep_findings_from_the_outer_test, finds, ones  # noqa: F401

RANK = int(os.environ["RANK"])


@pytest.fixture(scope="module", autouse=True)
def _group():
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    yield
    dist.destroy_process_group()


def test_what_nccl_refuses():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(8))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones().view(2, 4).T)
    with pytest.raises(TypeError, match="not supported"):
        dist.all_reduce(ones().short())
    with pytest.raises(RuntimeError, match="constrained to"):
        dist.all_reduce(ones().to(1 - RANK))


def test_a_result_is_read_after_its_wait():
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    with finds("RACE"):
        x + 1
    work.wait()
    with finds():
        assert x.tolist() == [2] * 8


def test_a_buffer_is_not_overwritten_while_it_is_sent():
    sent, received = ones() * RANK, ones()
    works = dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, 1 - RANK), dist.P2POp(dist.irecv, received, 1 - RANK)])
    with finds("RACE"):
        sent.zero_()
    for work in works:
        work.wait()
    assert received.tolist() == [1 - RANK] * 8


def test_fsdp2s_streams_raise_no_alarm():
    def train(shard):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).cuda()
        for module in (*model, model) if shard else ():
            fully_shard(module)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(3):
            (loss := model(ones()).square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    with finds():
        assert train(shard=True) == pytest.approx(train(shard=False), rel=1e-4)
