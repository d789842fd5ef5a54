"""`--resume` loses no take: through kills, moves, edits, retakes and full disks, and for an earlier release's batch."""

import errno
import itertools
import json
import os
import random
import shutil
import threading
import types
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from seqpar.cli.main import main, parse
from seqpar.families.generic.calling import PipelineCaller
from seqpar.families.wan.checkpoints import BUILT_IN
from seqpar.generate.batches import resume
from seqpar.generate.results import Made
from seqpar.generate.saving import disk, records
from seqpar.generate.workers import in_process
from seqpar.media import encoding
from seqpar.media.values import Clip, Media
from tests.generate.support import generate
from tests.support import wan

QUICK = "--device=cpu", "--height=32", "--width=32", "--num-frames=5", "--num-inference-steps=1"
KILLED = 9


def words(folder, lines, *flags, name="shots.jsonl"):
    (path := folder.parent / name).write_text("\n".join(map(json.dumps, lines)))
    return ["generate", *QUICK, f"--prompt-path={path}", f"--output-path={folder}", *flags]


def named(count):
    return [{"prompt": f"shot {n}", "output_file_name": f"{n}.mp4"} for n in range(count)]


def files(folder):
    """Each file's identity on the disk too, by which one that was made again is told from one that was kept."""
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in wan.listing(folder)}


def settings(path):
    return records.find(path).origin.stored["settings"]


@pytest.fixture
def instant(monkeypatch):
    """In place of the model, noise that depends on the prompt and the seed."""

    def run(job, *_):
        noise = np.random.default_rng([zlib.crc32(job.request.prompt.encode()), job.request.seed])
        return Made(Media([Clip(noise.integers(0, 256, (5, 32, 32, 3), np.uint8))]), None, {"total": 0}, 0)

    engine = types.SimpleNamespace(run=run, log=types.SimpleNamespace(timings={}))
    monkeypatch.setattr(in_process, "Engine", lambda *_: engine)
    monkeypatch.setattr(in_process, "gc", types.SimpleNamespace(collect=list))


def run_until_killed(command, operations):
    """The exit code of a child, which dies with no cleaning up just before that many writes to the disk."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def mortal(function):
            return lambda *given: os._exit(KILLED) if next(count) == operations else function(*given)

        try:
            disk.sync, os.link, Path.replace = mortal(disk.sync), mortal(os.link), mortal(Path.replace)
            os._exit(main(command))
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_kills_moves_and_edits(seed, instant, tmp_path):
    rng, prompts = random.Random(seed), (f"take {n}" for n in itertools.count())

    def new_line():
        line = {"prompt": next(prompts)}
        return line | rng.choice([{}, {"output_file_name": f"{line['prompt']}.mp4"}]) | rng.choice([{}, {"seed": 5}])

    lines = [new_line() for _ in range(3)]
    (folder := tmp_path / "out").mkdir()
    (folder / "take_0_001.mp4").write_bytes(b"the user's own, under a name that the batch would like")
    for turn in range(9):
        change = rng.choice(["move", "insert", "edit", "shuffle", "delete", "none"])
        if change == "move":
            folder = shutil.copytree(folder, tmp_path / str(turn), copy_function=shutil.copy)  # with new times
        elif change == "insert":
            lines.insert(rng.randrange(len(lines)), new_line())
        elif change == "edit":
            rng.choice(lines)["prompt"] = next(prompts)
        elif change == "shuffle":
            rng.shuffle(lines)
        elif change == "delete" and (made := [path for path in wan.listing(folder) if records.find(path)]):
            rng.choice(made).unlink()
        before = {name: x for name, x in files(folder).items() if not name.startswith(".")}
        prompt_of = {name: settings(folder / name)["prompt"] for name in before if records.find(folder / name)}
        edited = {
            x["output_file_name"] for x in lines if prompt_of.get(x.get("output_file_name"), x["prompt"]) != x["prompt"]
        }
        operations = rng.randrange(12) if turn < 8 and rng.random() < 0.6 else None
        code = run_until_killed(words(folder, lines, "--resume"), operations)
        assert code == 0 or (code == KILLED and operations is not None)

        after = files(folder)
        assert {name for name in before if after.get(name) != before[name]} <= edited
        new = [name for name in after.keys() - before.keys() if not name.startswith(".")]
        assert not {settings(folder / name)["prompt"] for name in new} & {*prompt_of.values()}
        if code == 0:
            found = [(settings(path)["prompt"], path.name) for path in wan.listing(folder) if records.find(path)]
            for line in lines:
                (name,) = (name for prompt, name in found if prompt == line["prompt"])
                assert name == line.get("output_file_name", name)


def test_a_later_take_and_another_programs_file_are_kept(instant, tmp_path, capsys):
    generate(words(folder := tmp_path / "out", lines := named(3), "--resume"))
    generate(["generate", *QUICK, "--prompt=retake", f"--output-path={folder}", "--output-file-name=0.mp4"])
    before = files(folder)
    generate(words(folder, lines, "--resume"))
    assert files(folder) == before and "0.mp4 is a later take" in capsys.readouterr().err

    (folder / "1.mp4").write_bytes(b"graded")
    before = files(folder)
    lines[0]["seed"] = lines[2]["seed"] = 1
    with pytest.raises(ValueError, match=r"0.mp4 was made by another command.*line 2: .*1.mp4 has no record"):
        generate(words(folder, lines, "--resume"))
    assert {name for name, content in files(folder).items() if content != before[name]} == {"2.mp4"}


def test_an_edit_can_be_undone_and_the_list_renamed(instant, tmp_path):
    generate(words(folder := tmp_path / "out", lines := named(2), "--resume"))
    before = files(folder)
    generate(words(folder, [lines[0] | {"prompt": "edited"}, lines[1]], "--resume", name="v2.jsonl"))
    assert settings(folder / "0.mp4")["prompt"] == "edited"
    generate(words(folder, lines, "--resume", name="v2.jsonl"))
    assert files(folder)["0.mp4"][0] == before["0.mp4"][0] and len(records.read_all(folder)) == 2


def test_a_file_that_comes_while_the_job_runs_is_not_replaced(instant, tmp_path, monkeypatch):
    def write(path, stock=encoding.write, **options):
        (tmp_path / "out/0.mp4").write_bytes(b"a later take")
        stock(path, **options)

    monkeypatch.setattr(encoding, "write", write)
    generate(words(tmp_path / "out", named(1), "--resume"))
    assert (tmp_path / "out/0.mp4").read_bytes() == b"a later take" and (tmp_path / "out/0-2.mp4").exists()


def test_a_model_is_known_by_its_contents(instant, tmp_path, capsys):
    def skips(model):
        generate(words(tmp_path / "out", named(1), "--resume", f"--model-path={model}"))
        return "1 of 1 results" in capsys.readouterr().out

    first, second = (shutil.copytree(BUILT_IN, tmp_path / name, copy_function=shutil.copy) for name in "ab")
    assert not skips(first) and skips(second)
    index = json.loads((second / "model_index.json").read_text())
    (second / "model_index.json").write_text(json.dumps(index | {"boundary_ratio": 0.5}))
    assert not skips(second) and skips(second)
    (weights,) = second.glob("vae/*.safetensors")
    save_file({name: x * 1.01 for name, x in load_file(weights).items()}, weights)
    assert not skips(second)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_second_run_waits_for_the_first_and_makes_nothing_twice(instant, tmp_path, monkeypatch, capsys):
    command, (has_claimed, claim), (is_waiting, wait) = (
        words(tmp_path / "out", [{"prompt": "a"}], "--resume"),
        os.pipe(),
        os.pipe(),
    )

    def select(*given, stock=resume.select):
        os.write(claim, b".")
        os.read(is_waiting, 1)
        return stock(*given)

    if (child := os.fork()) == 0:
        resume.select = select
        try:
            os._exit(main(command))
        finally:
            os._exit(1)
    os.close(claim)
    assert os.read(has_claimed, 1)
    monkeypatch.setattr(resume.log, "warning", lambda *_: os.write(wait, b"."))
    (rescue := threading.Timer(120, os.write, (wait, b"."))).start()
    generate(command)
    rescue.cancel()
    assert "1 of 1 results" in capsys.readouterr().out and os.waitpid(child, 0)[1] == 0


def test_a_result_and_its_record_reach_the_disk_before_its_name_does(instant, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, (tmp_path / "out/0.mp4").exists())))
    generate(words(folder := tmp_path / "out", named(1)))
    assert {(path.stat().st_ino, False) for path in folder.iterdir()} <= {*synced}
    assert synced[-1] == (folder.stat().st_ino, True)


@pytest.mark.slow
def test_after_a_full_disk_the_latents_are_finished_from(tmp_path, monkeypatch):
    def no_room(path, **_):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = words(folder := tmp_path / "out", named(2), "--resume", "--fps=24")
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "write", no_room)
        assert main(command) == 1
    generate(
        ["generate", "--device=cpu", f"--from-latents={wan.listing(folder)[0]}", f"--output-path={tmp_path}/alone"]
    )
    with monkeypatch.context() as patch:
        patch.setattr(PipelineCaller, "__call__", None)
        generate(command)
    assert list(files(folder)) == ["0.mp4", "1.mp4"] and len(records.read_all(folder)) == 2

    (alone,) = wan.listing(tmp_path / "alone")
    assert settings(alone) == settings(folder / "0.mp4") and settings(alone)["prompt"] == "shot 0"
    with av.open(alone) as video:
        assert video.streams.video[0].average_rate == 24
    generate(["generate", "--device=cpu", f"--config={folder}/0.mp4", f"--output-path={tmp_path}/again"])
    assert wan.listing(tmp_path / "again")[0].read_bytes() == (folder / "0.mp4").read_bytes() == alone.read_bytes()


@pytest.mark.slow
def test_a_default_name_replaces_no_file_beside_the_result(tmp_path):
    command = ["generate", *QUICK, "--prompt=a", "--save-latents", f"--output-path={tmp_path}"]
    generate(command)
    before = files(tmp_path)
    generate([*command, "--output-format=prores"])
    assert files(tmp_path).items() > before.items() and {"a-2.mov", "a-2.latents.safetensors"} < files(tmp_path).keys()


def test_an_earlier_releases_batch_resumes_in_a_folder_that_has_moved(instant, tmp_path, capsys):
    """The resume file and the settings inside the clips are as 7cc464e wrote them."""
    (folder := tmp_path / "out").mkdir()
    entries = []
    for number in range(2):
        stored = {"version": 1, "seqpar": "0.1.0", "files": {}}
        stored["settings"] = json.loads(OLD_SETTINGS) | {"prompt": f"shot {number}"}
        clip = Clip(np.full((5, 32, 32, 3), number, np.uint8))
        encoding.write(path := folder / f"{number}.mp4", ".mp4", clip, 16, text=json.dumps(stored))
        key = {"version": 1, "key": str(number) * 32}
        entries += [key | {"seed": 77, "token": "0a1b2c3d", "stem": None, "digest": None, "is_done": False}]
        entries += [key | {"digest": disk.digest_of(path)}, key | {"is_done": True}]
    (folder / ".seqpar-resume.jsonl").write_text("".join("\n" + json.dumps(each) for each in entries))
    assert parse(["generate", f"--config={folder}/1.mp4"]).seed == 77
    before, lines = files(folder), named(3)
    lines[1]["prompt"] = "edited"
    generate(words(folder, lines, "--resume"))
    assert "1 of 3 results" in capsys.readouterr().out and files(folder)["0.mp4"] == before["0.mp4"]
    assert [(x["prompt"], x["seed"]) for x in map(settings, folder.glob("[12].mp4"))].count(("edited", 77)) == 1


OLD_SETTINGS = """{"prompt": "x", "seed": 77, "height": 32, "width": 32, "num_frames": 5, "fps": 16.0,
"num_inference_steps": 1, "negative_prompt": "", "guidance_scale": 3.0}"""


def test_a_clip_with_no_record_is_known_by_the_settings_inside_it(instant, tmp_path):
    """An earlier release's batch that had no --resume kept its resume file on the machine that it ran on."""
    generate(words(folder := tmp_path / "out", named(2), "--save-settings"))
    for path in records.read_all(folder):
        path.unlink()
    before, lines = files(folder), named(2)
    lines[1]["prompt"] = "edited"
    with pytest.raises(ValueError, match=r"^[^;]*line 2: .*1.mp4 has no record"):
        generate(words(folder, lines, "--resume"))
    assert files(folder) == before
