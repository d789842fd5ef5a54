"""The manual's Python blocks and the examples, on GPUs. They hold their own asserts.

The longest loops take 2 steps here, since more would run no other code.
"""

import functools
import os
import re
import runpy
import sys

import pytest
import torch.distributed as dist

import seqpar
from tests.support import wan
from tests.test_docs import blocks

RANKS = int(os.environ["WORLD_SIZE"])
EXAMPLES = wan.ROOT / "examples"


@pytest.fixture(scope="module", autouse=True)
def _on_gpus():
    assert seqpar.init().device.type == "cuda"


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python_blocks(code):
    if RANKS == 1 and re.search(r"(ring|num_gpus)=2", code):
        pytest.skip("it needs two GPUs")
    code = code.replace("num_inference_steps=12", "num_inference_steps=2")
    exec(code.replace("progress=print", "progress=print, num_inference_steps=2"), {})


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    """Runs a script in this rank's own folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [str(name), *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("kind", ["t2v", "i2v", "ti2v"])
def test_wan(kind, run_example, monkeypatch):
    monkeypatch.setattr(seqpar, "Generator", functools.partial(seqpar.Generator, num_inference_steps=2))
    wan.picture().resize((80, 80)).save("first.png")
    output = run_example(f"wan_{kind}.py", *([] if kind == "t2v" else ["first.png"]))
    if dist.get_rank() == 0:
        assert "on cuda" in output and wan.frames(f"{kind}.mp4").shape == (17, 80, 80, 3)


def test_rollout(run_example):
    output = run_example("rollout.py")
    assert dist.get_rank() or "the rollout equals" in output


def test_own_module(run_example):
    output = run_example("own_module.py")
    assert dist.get_rank() or output.count("ok=True") == 2


def test_lora_finetune(run_example, tmp_path):
    shortened = tmp_path / "lora_finetune.py"
    shortened.write_text((EXAMPLES / shortened.name).read_text().replace("range(8)", "range(2)"))
    losses = [float(x) for x in re.findall(r"loss (\S+)", run_example(shortened))]
    assert dist.get_rank() or losses[-1] < losses[0]
