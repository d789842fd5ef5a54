"""Batches that are killed and resumed, and that go on after one request fails."""

import json
import random
import time

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from seqpar.cli.main import main
from seqpar.families.base import RequestFailed
from seqpar.families.generic.prompts import SharedPrompts
from seqpar.generate.engine import Engine
from seqpar.generate.saving import records
from tests.generate.support import generate
from tests.support import wan

pytestmark = pytest.mark.slow
QUICK = "--device=cpu", "--height=32", "--width=32", "--num-frames=5", "--num-inference-steps=2"


def words(folder, lines, *flags):
    (path := folder.parent / "lines.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return ["generate", *QUICK, f"--prompt-path={path}", f"--output-path={folder}", *flags]


def clips(folder):
    """Every file but the hidden records must be a whole clip."""
    return {path.name: wan.frames(path) for path in wan.listing(folder)}


def assert_same(found, expected):
    assert found.keys() == expected.keys() and all(np.array_equal(found[name], expected[name]) for name in found)


def test_a_batch_that_is_killed_and_resumed_leaves_what_an_uninterrupted_one_does(tmp_path):
    """It has no seed, and no --resume, when it starts."""
    lines, folder = [{"prompt": wan.PROMPT, "guidance_scale": 2 + n} for n in range(10)], tmp_path / "killed"
    process = wan.start("-m", "seqpar", *words(folder, lines))
    try:
        assert any(".mp4" in line for line in process.stdout)
        time.sleep(random.Random(0).random() / 4)
    finally:
        process.kill()
        process.communicate()
    before = {path: path.stat().st_mtime_ns for path in sorted(folder.glob("*.mp4"))}
    assert 0 < len(before) < len(lines)

    generate(words(folder, lines, "--resume"))
    first = next(iter(before))
    assert first.stat().st_mtime_ns == before[first]
    seed = records.find(first).origin.stored["settings"]["seed"]
    generate(words(tmp_path / "whole", lines, f"--seed={seed}"))
    assert_same(clips(folder), clips(tmp_path / "whole"))


def test_only_results_that_are_there_and_have_the_same_settings_are_skipped(tmp_path, capsys):
    lines = [{"prompt": wan.PROMPT, "output_file_name": f"{n}.mp4"} for n in range(4)]
    generate(words(folder := tmp_path / "out", lines, "--resume"))
    expected = clips(folder)
    (folder / "0.mp4").unlink()
    (folder / "1.mp4").write_bytes(b"")
    lines[2]["num_frames"] = 9
    generate(words(folder, lines, "--resume"))
    assert "1 of 4 results are there already" in capsys.readouterr().out
    found = clips(folder)
    assert len(found.pop("2.mp4")) == 9 and len(expected.pop("2.mp4")) == 5
    assert_same(found, expected)


def test_saved_latents_are_known_by_their_contents(tmp_path, capsys):
    latents = tmp_path / "latents.safetensors"
    command = words(tmp_path / "out", [{"from_latents": str(latents)}], "--resume")
    for value, skipped in ((0.0, 0), (0.0, 1), (1.0, 0)):
        save_file({"latents": torch.full((1, 4, 2, 4, 4), value)}, latents)
        generate(command)
        assert f"{skipped} of 1 results are there already" in capsys.readouterr().out


@pytest.mark.parametrize("error", [RequestFailed, RuntimeError])
def test_a_request_that_fails_is_listed_at_the_end_and_the_rest_are_made(error, tmp_path, monkeypatch, capsys):
    def run(self, job, *args, stock=Engine.run):
        if job.request.seed == 1:
            raise error("no luck")
        return stock(self, job, *args)

    monkeypatch.setattr(Engine, "run", run)
    lines = [{"prompt": "a", "seed": n, "output_file_name": f"{n}.mp4"} for n in range(3)]
    assert main(words(tmp_path / "out", lines)) == 1
    *_, heading, listed = capsys.readouterr().err.splitlines()
    assert "1 of 3 requests failed" in heading and "line 2" in listed and "no luck" in listed
    assert clips(tmp_path / "out").keys() == {"0.mp4", "2.mp4"}


def test_a_long_batch_encodes_a_bounded_number_of_prompts_ahead(tmp_path, monkeypatch):
    lines = [{"prompt": f"a {colour} circle moving up", "seed": 1} for colour in ("red", "green", "blue", "yellow")]
    generate(words(tmp_path / "at once", lines))
    encode_all, ahead = SharedPrompts.encode_all, []

    def counting(self, requests):
        ahead.append(len(requests))
        encode_all(self, requests)

    monkeypatch.setattr("seqpar.families.generic.runner.PROMPTS_AHEAD", 2)
    monkeypatch.setattr(SharedPrompts, "encode_all", counting)
    generate(words(tmp_path / "bounded", lines))
    assert ahead == [2]
    assert_same(clips(tmp_path / "bounded"), clips(tmp_path / "at once"))


def test_several_outputs_of_a_prompt_have_consecutive_seeds(tmp_path):
    generate(words(tmp_path / "both", [{"prompt": "a", "seed": 5}], "--num-outputs-per-prompt=2"))
    generate(words(tmp_path / "each", [{"prompt": "a", "seed": 5}, {"prompt": "a", "seed": 6}]))
    both, each = ([x for _, x in sorted(clips(tmp_path / name).items())] for name in ("both", "each"))
    assert np.array_equal(both, each) and not np.array_equal(*both)


def test_a_lines_image_is_found_beside_its_file(tmp_path):
    wan.picture().save(tmp_path / "beside.png")
    generate(words(tmp_path / "out", [{"prompt": "a", "image_path": "beside.png"}]))
    assert len(clips(tmp_path / "out")) == 1


def test_a_prompt_that_would_end_the_ranks_refuses_the_batch(tmp_path):
    with pytest.raises(ValueError, match="line 2: prompt holds an HTML character reference"):
        generate(words(tmp_path / "out", [{"prompt": "a"}, {"prompt": f"&#{'9' * 5000};"}]))


def test_json_with_a_mistake_does_not_pass_for_prompts(tmp_path):
    (tmp_path / "a.txt").write_text('{"prompt": "a cat"},\n{"prompt": "a dog"}')
    with pytest.raises(ValueError, match="line 1: it must be one whole JSON object"):
        generate(["generate", f"--prompt-path={tmp_path / 'a.txt'}"])


def test_inputs_are_read_when_their_turn_nears_and_must_not_have_changed(tmp_path, monkeypatch, capsys):
    for number in range(6):
        wan.picture().save(tmp_path / f"{number}.png")
    held = []

    def run(self, job, *args, stock=Engine.run):
        held.append([isinstance(each.request.image_path[0], str) for each in self._runner._requests].count(False))
        if len(held) == 1:
            wan.picture().rotate(90).save(tmp_path / "5.png")
        return stock(self, job, *args)

    monkeypatch.setattr(Engine, "run", run)
    assert main(words(tmp_path / "out", [{"prompt": "a", "image_path": f"{n}.png"} for n in range(6)])) == 1
    assert "line 6: image_path names a file that has changed" in capsys.readouterr().err
    assert held == [0] * 5 and len(clips(tmp_path / "out")) == 5


def test_a_prompt_is_refused_from_the_first_token_that_would_be_cut(tmp_path):
    def line(count, **more):
        return [{"prompt": "red " * count, "pipeline_args": {"max_sequence_length": 8}} | more]

    generate(words(tmp_path / "out", line(7)))
    with pytest.raises(ValueError, match="prompt has 9 tokens, and this model reads only the first 8"):
        generate(words(tmp_path / "out", line(8)))
    with pytest.raises(ValueError, match="negative_prompt has 10 tokens"):
        generate(words(tmp_path / "out", line(1, negative_prompt="red " * 9)))
