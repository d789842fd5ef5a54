"""Several replicas, spawned and under a launcher, and what must be equal among nodes."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import seqpar
from seqpar import launch
from seqpar.cli.main import main
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.generate.engine import Engine
from tests.generate.support import generate
from tests.support import wan

pytestmark = pytest.mark.slow
QUICK = {"device": "cpu", "height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}


def words(folder, *flags):
    """Five shots, of which some have an image, so that the replicas rebuild their pipelines at different times."""
    wan.picture().save(folder.parent / "a.png")
    lines = [{"prompt": "a", "seed": n, "image_path": "a.png" if n in (1, 2) else None} for n in range(5)]
    (path := folder.parent / "shots.jsonl").write_text("\n".join(map(json.dumps, lines)))
    quick = (f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items())
    return ["generate", *quick, "--output-format=ffv1", f"--prompt-path={path}", f"--output-path={folder}", *flags]


def assert_as_on_one_rank(folder):
    generate(words(alone := folder.parent / "alone"))
    assert [path.name for path in wan.listing(folder)] == [path.name for path in wan.listing(alone)]
    for found, expected in zip(wan.listing(folder), wan.listing(alone)):
        assert np.abs(wan.frames(found).astype(int) - wan.frames(expected)).max() <= 1


def _seeds_made(command):
    """Each replica's first job waits for the other's, so both must have one."""
    seeds, run = [], Engine.run

    def noting(self, job, *rest):
        if not seeds:
            dist.barrier()
        seeds.append(job.request.seed)
        return run(self, job, *rest)

    with mock.patch.object(Engine, "run", noting):
        generate(command)
    return seeds


def test_under_a_launcher_each_job_goes_to_one_replica(on_ranks, tmp_path):
    command = words(tmp_path / "out", "--dp-size=2", "--use-fsdp-inference", "--resume")
    first, its_peer, second, _ = on_ranks(4, _seeds_made, command)
    assert first == its_peer and first and second and sorted(first + second) == list(range(5))
    assert_as_on_one_rank(tmp_path / "out")
    assert on_ranks(4, _seeds_made, command) == [[]] * 4


def test_a_batch_on_spawned_replicas(tmp_path):
    generate(words(tmp_path / "out", "--num-gpus=2", "--dp-size=2"))
    assert_as_on_one_rank(tmp_path / "out")


def test_a_generator_runs_calls_side_by_side_and_survives_a_replica(tmp_path):
    both_run = threading.Barrier(2, timeout=120)
    with seqpar.Generator(dp_size=2, output_path=tmp_path, **QUICK) as model, ThreadPoolExecutor() as pool:

        def cancelled_once_both_run(_):
            cancel = threading.Event()

            def progress(done, steps):
                if done == 1:
                    both_run.wait()
                    cancel.set()

            with pytest.raises(seqpar.Cancelled):
                model.generate("a", num_inference_steps=1000, progress=progress, cancel=cancel)

        list(pool.map(cancelled_once_both_run, range(2)))
        quiet = model.generate("a", seed=1, num_outputs_per_prompt=2, num_inference_steps=40)
        processes = [model._replicas.workers[0]._processes]

        def kill_one(*_):
            if processes:
                processes.pop().stop()

        found = model.generate("a", seed=1, num_outputs_per_prompt=2, num_inference_steps=40, progress=kill_one)
    assert [x.path.read_bytes() for x in found] == [x.path.read_bytes() for x in quiet]


def test_replicas_take_their_own_cards(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-ab,0")
    shares = [launch.replica_environment(n, 2, 2, "cuda")["CUDA_VISIBLE_DEVICES"] for n in range(2)]
    assert shares == ["7,5", "GPU-ab,0"]


def test_replicas_must_share_the_ranks_evenly(capsys):
    assert main(["generate", "--num-gpus=3", "--dp-size=2"]) == 2
    assert "--dp-size must divide the number of ranks, which is 3" in capsys.readouterr().err


def _with_own_copy(folder, component, flags):
    model = shutil.copytree(BUILT_IN, folder / str(dist.get_rank()))
    for path in model.glob(f"{component}/*.safetensors") if dist.get_rank() else ():
        save_file({name: x * 1.01 for name, x in load_file(path).items()}, path)
    with mock.patch.object(Engine, "__init__", None), pytest.raises(ValueError) as refusal:
        generate(["generate", "--device=cpu", "--prompt=a", f"--model-path={model}", f"--output-path={folder}", *flags])
    return str(refusal.value)


@pytest.mark.parametrize(
    ("component", "flags"),
    [("transformer_2", ["--use-fsdp-inference"]), ("vae", []), ("text_encoder", ["--dp-size=2"])],
)
def test_nodes_whose_weights_differ_are_refused_before_they_load(component, flags, on_ranks, tmp_path):
    for message in on_ranks(2, _with_own_copy, tmp_path, component, flags):
        assert f"the ranks disagree in seqpar generate: the fingerprint of the {component}'s weights is" in message
