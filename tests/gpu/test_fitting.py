"""Requests stay inside `--max-gpu-memory`. A real GPU adds its libraries' workspaces, which dwarf these models."""

import json
import re

import pytest

pytestmark = pytest.mark.usefixtures("simulated_only")


def findings(on_gpus, folder, *arguments):
    finished = on_gpus("-m", "tests.gpu.fitting_script", *arguments, arch=89, cwd=folder)
    return json.loads(finished.stdout.splitlines()[-1])


def modelled_bytes(run):
    return 1e9 * float(re.search(r"modelled to take (\S+) GB", run["plan"])[1])


@pytest.mark.core
def test_the_built_in_model_makes_the_same_video_in_half_its_peak(on_gpus, tmp_path):
    run = findings(on_gpus, tmp_path, "half_the_peak")
    assert run["peak"] <= run["unconstrained peak"] / 2 and "bands" in run["plan"]
    assert modelled_bytes(run) == pytest.approx(run["peak"], rel=0.1)
    assert run["largest difference"] <= 1 and run["mean difference"] < 0.02  # of 255


def test_a_loaded_model_makes_room_for_a_larger_request_and_refuses_one_that_cannot_fit(on_gpus, tmp_path):
    found = findings(on_gpus, tmp_path, "growing_requests", 0.043)
    assert [re.search(r"weights (\w+)", run["plan"])[1] for run in found["requests"]] == ["resident", *2 * ["streamed"]]
    for run in found["requests"]:
        assert run["peak"] <= 43e6 and run["largest difference"] <= 1
    kept = [re.search(r"(\d+) blocks kept whole|$", run["plan"])[1] or 0 for run in found["requests"][1:]]
    assert int(kept[0]) < int(kept[1])  # the small request has room for them again
    assert re.search(r"1024x1024 needs \S+ GB on each GPU .* pass max_gpu_memory=", found["refusal"])
