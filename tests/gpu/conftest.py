"""These tests run on real GPUs where the machine has some, and on simulated ones (tests/gpusim) otherwise."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpusim import native

REAL_GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
ROOT = Path(__file__).parents[2]
SECONDS = 900


def _skip(reason):
    if os.environ.get("SEQPAR_REQUIRE_GPU_TESTS"):
        pytest.fail(f"SEQPAR_REQUIRE_GPU_TESTS is set, so this test may not skip: {reason}", pytrace=False)
    pytest.skip(reason)


def pytest_collection_modifyitems(items):
    """On real GPUs, of the tests that differ only by a parameter named `arch`, run the one nearest to the GPU's."""
    if not REAL_GPUS:
        return
    major, minor = torch.cuda.get_device_capability()
    alike = collections.defaultdict(list)
    for item in items:
        if (
            "on_gpus" in getattr(item, "fixturenames", ())
            and hasattr(item, "callspec")
            and "arch" in item.callspec.params
        ):
            others = {name: value for name, value in item.callspec.params.items() if name != "arch"}
            alike[item.path, item.originalname, repr(others)].append(item)
    for group in alike.values():
        group.sort(key=lambda item: abs(item.callspec.params["arch"] - (10 * major + minor)))
        for item in group[1:]:
            item.add_marker(pytest.mark.skip(reason="on a real GPU, a test that differs only by arch runs once"))


def _run(command, environment, cwd):
    """Like `subprocess.run`, but a timeout or an interrupt also ends the ranks that the command started."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=cwd, text=True, start_new_session=True, **pipes) as process:
        try:
            stdout, stderr = process.communicate(timeout=SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


@pytest.fixture(scope="session")
def on_gpus(tmp_path_factory):
    """`on_gpus(*python_arguments, gpus=1, arch=90, gigabytes=80, cwd=None, check=True, env={})`: the finished process.

    The test fails if the simulator finds a race or an early free in any process, whatever `check` is. On real GPUs
    `arch` is the card's own, and a test that asks for more GPUs than there are, or for another `gigabytes`, skips.
    """

    def run(*python_arguments, gpus=1, arch=90, gigabytes=80, cwd=None, check=True, env=None):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment.update(env or {})
        report = tmp_path_factory.mktemp("gpusim") / "report.txt"
        if REAL_GPUS:
            if gpus > REAL_GPUS:
                _skip(f"it needs {gpus} GPUs, and this machine has {REAL_GPUS}")
            if gigabytes != 80:
                _skip(f"it needs a simulated GPU of {gigabytes} GB")
            visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(REAL_GPUS))))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:gpus])
            python = [sys.executable]
        else:
            if reason := native.unavailable_reason():
                _skip(reason)
            environment.pop("CUDA_VISIBLE_DEVICES", None)
            environment.update(GPUSIM_GPUS=str(gpus), GPUSIM_ARCH=str(arch), GPUSIM_GB=str(gigabytes))
            environment.update(GPUSIM_REPORT=str(report))
            python = [sys.executable, "-m", "tests.gpusim"]
        finished = _run([*python, *map(str, python_arguments)], environment, cwd)
        if check and finished.returncode:
            pytest.fail(f"exit status {finished.returncode}:\n{finished.stdout}\n{finished.stderr}", pytrace=False)
        if report.exists():
            pytest.fail(f"the simulated GPU reports:\n{report.read_text()}", pytrace=False)
        return finished

    return run


@pytest.fixture(scope="session")
def simulated_only():
    """For a test of what only the simulator has or shows, such as another card's name or its count of launches."""
    if REAL_GPUS:
        _skip("it needs the simulated GPU, and this machine has a real one")


@pytest.fixture(scope="session")
def run_inside(on_gpus):
    """`run_inside(name, ranks=None, **machine)` runs the tests of inside/NAME.py: with `ranks`, under torchrun."""

    def run(name, ranks=None, **machine):
        command = ["-m", "pytest", "-q", "--noconftest", f"tests/gpu/inside/{name}.py"]
        command += ["-p", "no:cacheprovider", "-p", "tests.gpu.inside.plugin"]
        if ranks:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command = [*torchrun, f"--nproc-per-node={ranks}", *command]
        return on_gpus(*command, cwd=ROOT, **{"gpus": ranks or 1} | machine)

    return run


@pytest.fixture(scope="session")
def up_to():
    """`up_to(n)`: n ranks, or as many as there are real GPUs, for a test that is worth running on fewer."""
    return lambda ranks: min(ranks, REAL_GPUS or ranks)
