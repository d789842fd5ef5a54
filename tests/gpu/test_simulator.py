"""The simulated GPU's own controls, and those of the `on_gpus` fixture."""

import re

import pytest

from tests.gpusim import native

RACE = """
import torch
x = torch.ones(8, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    x + 1
"""


@pytest.mark.parametrize("arch", [80, 90])
def test_operators_follow_a_gpus_rules(run_inside, arch):
    run_inside("operator_rules", arch=arch)


def test_it_catches_what_it_should(run_inside, simulated_only):
    run_inside("simulator_controls", gpus=2, gigabytes=0.01)


def test_nccl(run_inside, simulated_only):
    run_inside("nccl_controls", ranks=2)


def test_a_race_in_a_child_process_fails_the_test(on_gpus, simulated_only):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {RACE!r}], capture_output=True)"
    with pytest.raises(pytest.fail.Exception, match="RACE: add on stream"):
        on_gpus("-c", parent, check=False)


def test_the_card_is_the_one_asked_for(on_gpus, simulated_only):
    code = "from torch import cuda as c; print(c.device_count(), c.get_device_name(), c.mem_get_info()[1]); exit(3)"
    finished = on_gpus("-c", code, gpus=3, arch=89, gigabytes=24, check=False)
    assert (finished.returncode, finished.stdout) == (3, "3 NVIDIA GeForce RTX 4090 24000000000\n")


def test_without_the_simulator_a_test_skips_unless_that_is_forbidden(on_gpus, simulated_only, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    reason = native.unavailable_reason()
    assert reason
    monkeypatch.delenv("SEQPAR_REQUIRE_GPU_TESTS", raising=False)
    with pytest.raises(pytest.skip.Exception, match=re.escape(reason)):
        on_gpus("-c", "")
    monkeypatch.setenv("SEQPAR_REQUIRE_GPU_TESTS", "1")
    with pytest.raises(pytest.fail.Exception, match="may not skip"):
        on_gpus("-c", "")
