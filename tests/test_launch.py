"""However a job ends, all ranks stop promptly, the first cause is reported, and nothing is left behind."""

import contextlib
import os
import signal
import time

import psutil
import pytest
import torch

import seqpar
from seqpar import launch
from tests.support import wan


def _fail(how):
    mesh, x = seqpar.init(timeout=3 if how == "stall" else None), torch.ones(1, 4, 3, 8)
    for step in range(5):
        if step == 2 and mesh.rank == 1:
            if how == "raise":
                raise MemoryError("the first cause")
            if how == "stall":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL) if how == "die" else os._exit(3)
        seqpar.attention(x, x, x, mesh=mesh)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raise", "^rank 1 failed: MemoryError: the first cause"),
        ("die", "^rank 1 was killed by SIGKILL"),
        ("exit", "^rank 1 exited with code 3"),
        ("stall", "Timed out"),
    ],
)
def test_a_failing_rank_ends_the_job_with_the_first_cause(how, cause):
    def ranks():
        return {
            p.pid
            for p in psutil.Process().children(recursive=True)
            if p.status() != psutil.STATUS_ZOMBIE and p.ppid() != os.getpid()
        }

    before = ranks()
    with pytest.raises(launch.JobFailed, match=cause):
        launch.run(_fail, (how,), 3, device="cpu")
    assert ranks() <= before


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "sigterm", "launcher killed"])
def test_signals_leave_no_process_and_no_partial_video(ending, tmp_path):
    words = ["-m", "seqpar", "generate", "--device=cpu", "--num-gpus=2", "--num-inference-steps=1000"]
    words.append(f"--output-path={tmp_path}")
    # A suite run in the background ignores SIGINT, and its children would inherit that; a terminal's do not.
    job = wan.start(*words, start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    try:
        assert any("seqpar: loading" in line for line in job.stdout)
        family = psutil.Process(job.pid).children(recursive=True)
        listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::1"}
        if ending == "ctrl-c":
            os.killpg(job.pid, signal.SIGINT)
        else:
            job.send_signal(signal.SIGTERM if ending == "sigterm" else signal.SIGKILL)
        output = job.communicate(timeout=30)[0]  # the pipe closes once every rank has gone
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL) if job.poll() is None else None
    assert (
        job.returncode == {"ctrl-c": 130, "sigterm": 143, "launcher killed": -9}[ending] and "Traceback" not in output
    )
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(family, timeout=3)[1])
    assert not list(tmp_path.iterdir())
