"""Frames are encoded as they are decoded, the next job does not wait for the file, and nothing is lost for that."""

import contextlib
import json
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import seqpar
from seqpar.cli.main import main
from seqpar.families.generic.runner import Runner
from seqpar.generate.batches import running as batch
from seqpar.generate.workers.processes import WorkerProcesses
from seqpar.media import encoding
from seqpar.wan.vae import frames as vae_frames
from tests.generate.support import generate
from tests.support import wan

QUICK = "--device=cpu", "--height=32", "--width=32", "--num-frames=9", "--num-inference-steps=2"
PATIENCE = 120  # seconds, after which a wait that should have ended is taken for a fault


def two_jobs(folder):
    lines = [{"prompt": "a", "seed": n, "output_file_name": f"{n}.mp4"} for n in range(2)]
    (folder / "lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return ["generate", *QUICK, f"--prompt-path={folder / 'lines.jsonl'}", f"--output-path={folder / 'out'}"]


@contextlib.contextmanager
def first_file_held_open(until):
    """The first file is not closed before `until` is set. Yields a list that says whether it was set in time."""
    was_set, write = [], encoding.write

    def frames_then_wait(frames):
        yield from frames
        was_set.append(until.wait(PATIENCE))

    class Held:
        def __init__(self, frames):
            self.shape, self._frames = frames.shape, frames

        def __iter__(self):
            return iter(self._frames) if was_set else frames_then_wait(self._frames)

    with mock.patch.object(
        encoding, "write", lambda path, clip, **rest: write(path, clip=clip._replace(frames=Held(clip.frames)), **rest)
    ):
        yield was_set


def _overlapping(words):
    """It watches the progress that the ranks report, so it works however they were started."""
    second_is_denoising, jobs, progress_bar = threading.Event(), [], batch._progress_bar

    @contextlib.contextmanager
    def watched():
        jobs.append(None)
        with progress_bar():
            yield lambda done, steps: len(jobs) == 2 and done and second_is_denoising.set()

    with mock.patch.object(batch, "_progress_bar", watched), first_file_held_open(second_is_denoising) as was_set:
        generate(words)
    return was_set


def test_the_second_job_of_a_batch_starts_before_the_first_ones_file_is_closed(on_ranks, tmp_path):
    assert on_ranks(2, _overlapping, two_jobs(tmp_path)) == [[True], []]
    assert [wan.frames(path).shape for path in wan.listing(tmp_path / "out")] == [(9, 32, 32, 3)] * 2


@pytest.mark.slow
def test_on_spawned_ranks_a_decoded_video_is_saved_although_they_die_in_the_next_job(tmp_path, capsys):
    have_died, run = threading.Event(), WorkerProcesses.run

    def die_in_the_second(self, job, progress, *rest):
        def kill(done, steps):
            if job.request.seed == 1 and done:
                self.stop()
                have_died.set()
                raise RuntimeError("the ranks are gone")

        run(self, job, kill, *rest)

    with mock.patch.object(WorkerProcesses, "run", die_in_the_second), first_file_held_open(have_died) as was_set:
        assert main([*two_jobs(tmp_path), "--num-gpus=2"]) == 1
    assert was_set == [True] and "1 of 2 requests failed" in capsys.readouterr().err
    assert wan.frames(tmp_path / "out/0.mp4").shape == (9, 32, 32, 3)


def test_the_first_chunk_is_encoded_before_the_last_is_decoded(tmp_path):
    encoding_has_begun, to_bytes, waits = threading.Event(), vae_frames.to_bytes, []

    def decoded(piece):
        waits.append(not waits or encoding_has_begun.wait(PATIENCE))
        return to_bytes(piece)

    def encoded(*_):
        encoding_has_begun.set()

    with mock.patch.object(vae_frames, "to_bytes", decoded), mock.patch.object(encoding, "_write_png", encoded):
        generate(["generate", *QUICK, "--output-format=png", f"--output-path={tmp_path}"])
    assert waits == [True] * 3


@pytest.mark.parametrize("fault", ["out of memory", "NaN"])
def test_frames_of_a_decode_that_fails_part_way_never_reach_a_file(fault, tmp_path):
    words = ["generate", *QUICK, "--seed=1", "--output-format=ffv1"]
    generate([*words, f"--output-path={tmp_path / 'quiet'}"])
    decode, pieces = vae_frames.gather_on_rank_0, []

    def spoilt(chunk, *rest):
        pieces.append(None)
        if len(pieces) == 3:
            raise torch.OutOfMemoryError if fault == "out of memory" else RuntimeError(fault)
        return decode(chunk * (len(pieces) > 3), *rest)

    with mock.patch.object(vae_frames, "gather_on_rank_0", spoilt):
        assert main([*words, f"--output-path={tmp_path / 'out'}"]) == (fault == "NaN")
    (expected,), (found,) = wan.listing(tmp_path / "quiet"), wan.listing(tmp_path / "out")
    if fault == "NaN":
        assert found.name.endswith(".latents.safetensors")
    else:
        assert np.abs(wan.frames(found).astype(int) - wan.frames(expected)).max() <= 1


def _failing_to_write(folder):
    def no_room(path, **_):
        raise OSError(28, "No space left on device")

    with seqpar.Generator(device="cpu", output_path=folder, height=32, width=32, num_inference_steps=1) as model:
        with (
            mock.patch.object(encoding, "write", no_room),
            pytest.raises(RuntimeError, match=r"No space.*\n.*from_latents"),
        ):
            model.generate("a")
        with mock.patch.object(Runner, "__init__", None):  # the model is still loaded
            result = model.generate("a", seed=3)
    dist.barrier()
    return result


def test_every_rank_learns_how_the_writing_went(on_ranks, tmp_path):
    first, second = on_ranks(2, _failing_to_write, tmp_path)
    assert first == second and first.path.exists() and 0 < first.timings["writing"] < first.timings["total"]
