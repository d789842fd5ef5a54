"""What seqpar asks of torch.distributed, where NCCL is stricter than gloo."""

import os
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import seqpar
from scripts.support import oracle
from seqpar.comm import distributed
from tests.support.ranks import mesh_of


@pytest.mark.slow
@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0")])
def test_nccl_is_told_to_order_its_communicators_unless_the_user_says_not(given, expected):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")} | given
    script = "import os, seqpar; print(os.environ['NCCL_LAUNCH_ORDER_IMPLICIT'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == expected


def _collectives():
    comm, lengths = mesh_of(2, 2).groups.sequence, [3, 0, 2, 2]
    whole = torch.arange(2 * 7 * 2).view(2, 7, 2)
    with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
        for x in (whole, whole % 3 == 0, whole.double()):
            assert torch.equal(comm.gather(x.split(lengths, 1)[comm.rank], 1, lengths), x)
            assert torch.equal(comm.gather(x[:, comm.rank, None], 1, [1] * 4), x[:, :4])
            assert torch.equal(comm.broadcast(x.mT if comm.rank == 2 else torch.empty_like(x.mT), 2), x.mT)


def test_gather_and_broadcast_are_the_backends_own(on_ranks):
    on_ranks(4, _collectives)


def _some_ranks():
    groups, bound, new_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])], [], dist.new_group
    if dist.get_rank() >= 2:
        return

    def watched(*args, **kwargs):
        bound.append(dist.group.WORLD.bound_device_id)
        return new_group(*args, **kwargs)

    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)  # as `device_id=` leaves it
    try:
        with mock.patch.object(dist, "new_group", watched):
            mesh = seqpar.Mesh.from_device_mesh(DeviceMesh.from_group(groups[0], "cpu", mesh_dim_names=("ring",)))
        assert bound and not any(bound) and dist.group.WORLD.bound_device_id == torch.device("cuda", 0)
    finally:
        dist.group.WORLD.bound_device_id = None
    qkv, _ = oracle.inputs()
    oracle.assert_matches(oracle.over_mesh(mesh)(*qkv), oracle.exact(*qkv))


def _a_group_of_all():
    dist.all_reduce(count := torch.ones(()), group=dist.new_group())
    return count.item()


@pytest.mark.on_each_torch
def test_a_mesh_over_some_ranks_neither_splits_the_worlds_communicator_nor_stops_later_groups(on_ranks):
    on_ranks(4, _some_ranks)
    assert on_ranks(4, _a_group_of_all) == [4] * 4


def _again_and_again():
    def held():
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    seqpar.init(2, 2, device="cpu")
    before = held()
    for _ in range(5):
        seqpar.init(2, 2, device="cpu")
    assert held() == before


def test_init_again_makes_no_more_groups(on_ranks):
    on_ranks(4, _again_and_again)


def _own_names():
    theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "sp"))
    meshes = [seqpar.Mesh.from_device_mesh(theirs, dims) for dims in ({"cp": "ring", "sp": "ulysses"}, {"sp": "ring"})]
    assert [(mesh.ulysses, mesh.ring, mesh.dp) for mesh in meshes] == [(2, 2, 1), (1, 2, 2)]
    for dims in (None, {"tp": "ring"}, {"cp": "rings"}, {"cp": "ring", "sp": "ring"}, ["cp"]):
        with pytest.raises(ValueError, match="dims"):
            seqpar.Mesh.from_device_mesh(theirs, dims)


def test_a_device_mesh_may_have_its_own_names(on_ranks):
    on_ranks(4, _own_names)


def test_device_is_checked():
    assert distributed.world("cpu").device == seqpar.init(device="cpu").device == torch.device("cpu")
    with pytest.raises(ValueError, match="device must be"):
        seqpar.init(device="gpu")
