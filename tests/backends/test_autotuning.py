"""The autotuner's choices outlast the process."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

# No kernel is launched. The second process must choose the tile that the first one timed as the fastest.
PROGRAM = """
import torch, triton
from scripts import kernel_launches
from seqpar_kernels.triton_ops import forward, traversal

timings = []
forward._tuned._bench = lambda *_, config, **__: timings.append(config) or [-len(timings)] * 3
forward._tuned.early_config_prune = lambda configs, *_, **__: configs[:3]
q, lse = torch.empty(1, 256, 2, 128, dtype=torch.bfloat16, device="meta"), torch.empty(1, 2, 256, device="meta")
with kernel_launches._compiling(90, lambda *_: False):
    forward.attend(q, q, q, None, traversal.Traversal(256, 256, 256, None, None, 0, (0, 0)), 0.1, (q, lse), False)
print(len(timings), forward._tuned.configs.index(forward._tuned.best_config))
"""


@pytest.mark.slow
def test_a_second_process_times_nothing_and_makes_the_same_choice(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True) for _ in range(2)]
    assert [run.split() for run in runs] == [["3", "2"], ["0", "2"]]
