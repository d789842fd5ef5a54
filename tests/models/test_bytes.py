"""A training step and a rollout send about what hand-written Ulysses sends."""

import pytest

from scripts import bench_bytes


@pytest.mark.parametrize("ranks", [2, 4])
def test_bytes_beside_hand_written_ulysses(on_ranks, ranks):
    for found in on_ranks(ranks, bench_bytes.measure):
        for work in ("training step", "rollout, split cache"):
            ours, theirs = found[work]
            assert ours <= 1.1 * theirs, work
