"""Wan's VAE on GPUs, whole and in bands. The script compares the results with diffusers'."""

import functools
import re
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("vae_script.py")


@pytest.fixture(scope="module")
def output(on_gpus):
    @functools.cache
    def run(gpus):
        return on_gpus(
            "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={gpus}", SCRIPT, gpus=gpus
        ).stdout

    return run


@pytest.mark.parametrize("gpus", [1, 2])
def test_results_equal_diffusers_and_nothing_stays_on_the_gpu(output, gpus):
    assert output(gpus).count("measured over modelled") == 4 * gpus


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_fullest_gpus_peak_is_the_modelled_one(simulated_only, output, gpus):
    """A real GPU's peak also holds cuDNN's workspace, which at this size can be larger than the tensors."""
    ratios = re.findall(r"measured over modelled: (\w+ \d) ([\d.]+)", output(gpus))
    for job in {job for job, _ in ratios}:
        assert 0.92 < max(float(ratio) for other, ratio in ratios if other == job) < 1.02, ratios
