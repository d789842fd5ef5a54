"""`seqpar.Generator`, on real ranks of its own and on ranks that it joins."""

import logging
import os
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import seqpar
from scripts.support import oracle
from tests.support import wan

SMALL = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 3}


def stock():
    call = SMALL | {"guidance_scale": 3, "generator": torch.Generator().manual_seed(5), "output_type": "latent"}
    return wan.built_in()(prompt=wan.PROMPT, **call).frames


def latents_of(result):
    return load_file(result.path.with_suffix(".latents.safetensors"))["latents"]


@pytest.mark.slow
def test_a_life_on_two_ranks(tmp_path):
    """One test, since starting the ranks is what takes the time."""
    before = set(psutil.Process().children(recursive=True))
    options = {"dist_timeout": 2, "output_path": tmp_path, "save_latents": True}
    with seqpar.Generator(device="cpu", num_gpus=2, **options, **SMALL) as model:
        family = set(psutil.Process().children(recursive=True)) - before
        steps = []
        first = model.generate(wan.PROMPT, seed=5, progress=lambda *step: steps.append(step))
        assert (first.path.parent, first.seed, steps) == (tmp_path, 5, [(1, 3), (2, 3), (3, 3)])
        assert oracle.max_error(latents_of(first), stock()) < 1e-4
        assert 0 < first.timings["text_encoding"] + first.timings["denoising"] < first.timings["total"]

        for bad in ({"num_frames": 6}, {"seed": "5"}, {"steps": 3}, {"num_gpus": 4}, {"image_path": "nowhere.png"}):
            with pytest.raises(ValueError, match=next(iter(bad)).replace("_", ".")):
                model.generate(wan.PROMPT, **bad)
        cancel = threading.Event()
        with pytest.raises(seqpar.Cancelled, match=r"after \d\d? of 1000"):
            model.generate(wan.PROMPT, num_inference_steps=1000, progress=lambda *_: cancel.set(), cancel=cancel)
        with pytest.raises(KeyboardInterrupt):
            model.generate(
                wan.PROMPT, num_inference_steps=1000, progress=lambda *_: signal.default_int_handler(2, None)
            )

        time.sleep(0.3)
        spent = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(2.5)  # past the collectives' timeout
        assert sum(sum(process.cpu_times()[:2]) for process in family) - spent < 0.2
        pictured = model.generate(wan.PROMPT, image_path=wan.picture())
        again = model.generate(wan.PROMPT, seed=5)
        assert torch.equal(latents_of(again), latents_of(first)) and pictured.seed != 5
        assert all(process.is_running() for process in family) and len(list(wan.listing(tmp_path))) == 6
    assert len(family) >= 3 and not any(process.is_running() for process in family)
    with pytest.raises(ValueError, match="closed"):
        model.generate(wan.PROMPT)


SCRIPT = """
import seqpar, time
print("the script runs", flush=True)
model = seqpar.Generator(device="cpu", num_gpus=2)
print(model.generate(num_inference_steps=1, num_frames=1, output_file_name="x.png").path, flush=True)
model.generate(num_inference_steps=1000)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_its_death_leaves_no_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script, lines = wan.start("script.py", cwd=tmp_path), []
    try:
        assert any(lines.append(line) or line.startswith(str(tmp_path)) for line in script.stdout), lines
        family = psutil.Process(script.pid).children(recursive=True)
    finally:
        os.kill(script.pid, signal.SIGKILL)
    lines += script.communicate(timeout=30)[0].splitlines(keepends=True)  # the pipe closes once all have gone
    assert lines.count("the script runs\n") == 1
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(family, timeout=3)[1])
    assert [path.name for path in wan.listing(tmp_path / "outputs")] == ["x.png"]


def _joined(folder):
    with seqpar.Generator(device="cpu", warmup=True, output_path=folder, save_latents=True, **SMALL) as model:
        with pytest.raises(ValueError, match=r"num_frames.*rank 1"):
            model.generate(wan.PROMPT, num_frames=5 + dist.get_rank())
        with pytest.raises(ValueError, match=": prompt is"):
            model.generate(f"prompt {dist.get_rank()}")
        with pytest.raises(ZeroDivisionError if dist.get_rank() == 1 else seqpar.Cancelled):
            model.generate(wan.PROMPT, progress=lambda *_: 1 / (1 - dist.get_rank()))
        return model.generate(wan.PROMPT, seed=5), model.generate(wan.PROMPT).seed


def test_it_joins_ranks_that_have_been_started(on_ranks, tmp_path):
    first, second = on_ranks(2, _joined, tmp_path)
    assert first == second and oracle.max_error(latents_of(first[0]), stock()) < 1e-4


@pytest.mark.parametrize("options", [{"num_gpus": 3, "ring_degree": 2}, {"gpus": 2}, {"num_frames": 4}])
def test_bad_options_start_nothing(options, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(ValueError):
        seqpar.Generator(device="cpu", **options)


def test_the_ranks_log_to_the_callers_logger_which_can_silence_them(tmp_path, capfd, caplog):
    request = {"num_inference_steps": 1, "num_frames": 1, "height": 16, "width": 16}
    with seqpar.Generator(device="cpu", output_path=tmp_path, **request) as model:
        result = model.generate(wan.PROMPT)
        assert f"seqpar: saved {result.path}" in caplog.messages and "seqpar: saved" in capfd.readouterr().out
        logging.getLogger("seqpar").setLevel(logging.WARNING)
        model.generate(wan.PROMPT)
        assert capfd.readouterr() == ("", "")
