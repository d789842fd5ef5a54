"""Under srun the tasks join each other, one task stays one rank, and half a set of variables is refused."""

import os
import socket
from unittest import mock

import pytest
import torch

import seqpar
from seqpar import launch
from seqpar.cli.main import main
from seqpar.comm import distributed
from tests.support import wan
from tests.support.ranks import NO_GPU

TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NNODES": 3}
STEP = ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": "3(x2),2"}
STEP |= {"SLURM_PROCID": 7, "SLURM_LOCALID": 1, "SLURM_NODEID": 2, "SLURM_STEP_NODELIST": "gpu[03-04,09]"}


def environment(variables):
    kept = {name: x for name, x in os.environ.items() if name not in TORCHRUNS and not name.startswith("SLURM_")}
    return mock.patch.dict(os.environ, kept | {name: str(x) for name, x in variables.items()}, clear=True)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-04,09]", "gpu03"), ("a1,b[1-2]", "a1"), ("r[1-2]n[5,7].example,c", "r1n5.example"), ("n-1", "n-1")],
)
def test_slurms_variables_become_torchruns(nodes, first):
    with environment(STEP | {"SLURM_STEP_NODELIST": nodes, "WORLD_SIZE": 8}):
        assert not launch.is_rank_zero() and launch.world_size(None) == 8
        assert [os.environ[name] for name in TORCHRUNS] == ["7", "8", "1", "2", first, "20707"]
        with pytest.raises(ValueError, match="srun's world size is 8"):
            launch.world_size(2)


def test_torchrun_under_srun_keeps_its_own_ranks():
    with environment(STEP | {"RANK": 0, "WORLD_SIZE": 16}):
        assert launch.is_rank_zero() and launch.world_size(None) == 16


@pytest.mark.parametrize(
    "variables",
    [
        ALLOCATION,
        ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1},
        ALLOCATION | {"SLURM_STEP_ID": 4294967290, "SLURM_STEP_NUM_TASKS": 8},
        ALLOCATION | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_PTY_PORT": 4000},
        {"WORLD_SIZE": 1, "LOCAL_RANK": -1, "MASTER_ADDR": "127.0.0.1"},
    ],
    ids=["sbatch", "srun -n 1", "salloc", "srun --pty", "a world of one"],
)
def test_one_task_stays_one_rank(variables):
    with environment(variables):
        assert seqpar.init(device="cpu").size == 1 and launch.world_size(4) == 4


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": 2}, "WORLD_SIZE is set, but RANK is not"),
        ({"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0}, r"Lightning, in the module's setup\(\)"),
        ({"RANK": 0}, "RANK is set, but WORLD_SIZE is not"),
        ({"LOCAL_RANK": 1}, "LOCAL_RANK is set, but WORLD_SIZE is not"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": 1}, "MASTER_ADDR is not"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "less than WORLD_SIZE"),
        ({"RANK": "first", "WORLD_SIZE": 2}, "RANK must be a whole number"),
        (STEP | {"WORLD_SIZE": 16}, "srun started 8 tasks"),
    ],
)
def test_half_a_set_of_variables_is_refused(variables, message, capsys):
    with environment(variables):
        with pytest.raises(ValueError, match=message):
            seqpar.init(device="cpu")
        assert main(["bench", "--device=cpu"]) == 2 and len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("visible", "more", "gpu"),
    [
        (2, {"SLURM_GPUS_ON_NODE": 2}, 1),
        (1, {"SLURM_GPUS_ON_NODE": 2}, 0),
        (1, {"SLURM_GPUS_ON_NODE": 1, "SLURM_GPUS_PER_TASK": 1}, 0),
        (1, {"SLURM_GPUS_ON_NODE": 1}, None),
    ],
    ids=["all visible", "bound", "one for each task", "too few"],
)
def test_a_task_takes_its_own_gpu(visible, more, gpu):
    cuda = {"is_available": lambda: True, "device_count": lambda: visible, "set_device": mock.Mock()}
    with (
        environment(STEP | more),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.distributed, "init_process_group") as start,
    ):
        if gpu is None:
            with pytest.raises(ValueError, match="need a GPU each"):
                distributed.start(None)
            return
        assert launch.choose_device(None, 8, small=True) == "cuda"
        distributed.start(None)
    cuda["set_device"].assert_called_once_with(gpu)
    start.assert_called_once_with("nccl", timeout=None, device_id=torch.device("cuda", gpu))


@pytest.mark.slow
def test_two_tasks_of_the_command_line_make_one_video(tmp_path):
    # The test holds the store, as torchrun's agent would, since rank 0 would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= NO_GPU | {
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    words = "-m", "seqpar", "generate", "--ring-degree=2", "--num-inference-steps=1", f"--output-path={tmp_path}"
    tasks = [wan.start(*words, env=step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    try:
        outputs = [task.communicate(timeout=300)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0], outputs
    assert len(list(tmp_path.glob("*.mp4"))) == 1
