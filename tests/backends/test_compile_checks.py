"""The checks of `scripts/compile_kernels.py` find the faults that they are for."""

import pytest

from tests.support import wan

pytest.importorskip("triton")

# Compiling needs a process without Triton's interpreter.
FAULTY = """
import torch
from scripts.compile_kernels import Attention, check, tiles

def report(name, tile):
    print(name, *check(Attention("forward", 89, torch.bfloat16, 128, tile, "dense"))[1], sep="|")

report("one stage", tiles.TileConfig(128, 64, 8, 1))
report("too few warps", tiles.TileConfig(128, 32, 4, 3))
report("six stages", tiles.TileConfig(128, 32, 8, 6))
"""


@pytest.mark.slow
def test_blocking_loads_spills_a_costly_loop_and_too_much_shared_memory_are_faults():
    from seqpar_kernels.triton_ops import tiles

    lines = [line.split("|") for line in wan.run("-c", FAULTY, cwd=wan.ROOT).splitlines()]
    faults = {name: found for name, *found in lines}
    assert "has a blocking load of q, k, v or dout in a main loop" in faults["one stage"]
    assert "needs too much shared memory" in faults["six stages"]
    if tiles.TUNED_COMPILER:
        assert faults["too few warps"] == [
            "spills in a main loop",
            "its main loop is not under 1000 instructions per MFLOP",
        ]
