"""Caches, masks and training on GPUs. The tests themselves are in inside/research.py."""

import pytest


@pytest.mark.slow
def test_caches_masks_and_ddp(run_inside, up_to):
    run_inside("research", ranks=up_to(2))
