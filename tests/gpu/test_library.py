"""The library on GPUs. The tests themselves are in inside/, and each test here is one launch of a file of them."""

import pytest


@pytest.mark.parametrize("arch", [80, pytest.param(89, marks=pytest.mark.core), 90])
def test_backends(run_inside, arch):
    run_inside("backends", arch=arch)


@pytest.mark.parametrize("arch", [80, 89, pytest.param(90, marks=pytest.mark.core)])
def test_schedulers(run_inside, up_to, arch):
    run_inside("schedulers", ranks=up_to({80: 2, 89: 3, 90: 4}[arch]), arch=arch)


@pytest.mark.parametrize("arch", [80, pytest.param(90, marks=pytest.mark.core)])
def test_generator_memory_flags_and_a_followed_model(run_inside, up_to, arch):
    run_inside("generating", ranks=up_to({80: 1, 90: 2}[arch]), arch=arch)


def test_the_manual_and_the_examples(run_inside, up_to):
    run_inside("manual", ranks=up_to(2), arch=80)


@pytest.mark.core
def test_launch_counts(run_inside, simulated_only):
    run_inside("launch_counts", arch=90)


def test_other_pipelines_with_streamed_weights(run_inside, up_to):
    run_inside("any_pipeline", ranks=up_to(2), arch=90)


def test_quantised_files_and_other_kinds_of_lora(run_inside):
    run_inside("files", arch=89)


@pytest.mark.core
def test_threads_as_ranks_and_the_comfyui_node(run_inside, up_to):
    run_inside("threads", gpus=max(up_to(3), 2), arch=89)
