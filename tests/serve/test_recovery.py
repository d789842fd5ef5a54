"""Real servers whose ranks are killed and frozen, and which are themselves stopped and killed."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from seqpar.cli.main import main
from seqpar.families.wan.checkpoints import BUILT_IN
from tests.generate.weight_files import comfy, lora, save
from tests.serve.support import QUICK, SLOW, Server, png, until
from tests.support import wan

pytestmark = pytest.mark.slow
LONGER = QUICK | {"num_inference_steps": 60}


def test_a_job_is_tried_once_more_after_a_frozen_or_killed_rank_and_no_third_time(tmp_path):
    server = Server(tmp_path, "--num-gpus=2", "--stall-timeout=2")
    try:
        doomed, queued = server.running(server.create(SLOW)), server.create()
        server.ranks(2)[0].suspend()
        until(lambda: server.health() in ("stalled", "restarting"))
        until(lambda: server.metric("seqpar_rank_restarts_total") == 1)
        until(lambda: server.health() == "ok")
        until(lambda: attempts(server, doomed) == 2)
        server.ranks(2)[1].kill()
        failed = server.wait(doomed, lambda video: video.status == "failed")
        assert failed.error.message.startswith("rank 1 was killed by SIGKILL")
        server.finished(queued)
        assert any("no sign of life for 2 s" in line for line in server.log)
    finally:
        server.stop()


def attempts(server, video):
    return json.loads((server.folder / f"{video.id}.request/request.json").read_text())["attempts"]


def test_jobs_and_their_uploads_outlive_sigterm_and_sigkill(tmp_path):
    first = Server(tmp_path)
    try:
        before = first.finished(first.create(LONGER, input_reference=png()))
        content, family = first.download(before), first.family()
        assert main(["serve", "--port=0", f"--output-path={tmp_path}"]) == 2  # the folder is taken
        stopped = first.running(first.create(SLOW))
        unfinished = [first.create(LONGER, input_reference=png()) for _ in range(2)]
        with ThreadPoolExecutor() as pool:
            image = pool.submit(first.client.images.generate, prompt="x")
            until(lambda: first.metric("seqpar_queued_jobs") == 3)
            first.process.terminate()
            assert image.exception(30).code == "server_stopping"
        assert first.process.wait(30) == 143 and not any(process.is_running() for process in family)
        assert attempts(first, stopped) == 0
    finally:
        first.stop()

    second = Server(tmp_path)
    try:
        second.client.videos.delete(second.running(stopped).id)
        second.running(unfinished[0])
        family = second.family()
        second.process.kill()
        until(lambda: not any(process.is_running() and process.status() != "zombie" for process in family))
    finally:
        second.stop()

    old = {f"video_{digit * 32}": changes for digit, changes in OLD_RECORDS.items()}
    for id, changes in old.items():
        (tmp_path / f"{id}.json").write_text(json.dumps(VERSION_1 | {"id": id} | changes))
    path = tmp_path / f"{unfinished[1].id}.request/request.json"  # as 7cc464e wrote it
    path.write_text(
        json.dumps({x: json.loads(path.read_text())[x] for x in ("version", "fields", "uploads", "attempts")})
    )
    (partial := tmp_path / f".{before.id}.0.part").touch()
    third = Server(tmp_path, "--max-steps=1")
    try:
        assert [third.download(third.finished(video)) for video in (before, *unfinished)] == [content] * 3
        whole, cut_short = (x.to_dict() for x in third.client.videos.list(order="asc") if x.id in old)
        assert whole == VERSION_1 | {"id": whole["id"]} and cut_short["error"]["code"] == "server_stopped"
    finally:
        third.stop()
    videos = {f"{video.id}.{end}" for video in (before, *unfinished) for end in ("mp4", "json")}
    assert {path.name for path in wan.listing(tmp_path)} == videos | {
        f"{id}.json" for id in old
    } and not partial.exists()


# A record as the release at 1db39fa wrote it. Then one that it left unfinished, two damaged ones and a later one.
VERSION_1 = {
    "version": 1, "id": "", "object": "video", "model": "built-in", "status": "completed", "progress": 100,
    "created_at": 1790000000, "completed_at": 1790000001, "expires_at": None, "error": None,
    "timings": {"denoising": 0.5, "total": 0.7}, "prompt": "a cat", "user": None, "seed": 5, "fps": 16,
    "size": "48x32", "seconds": "0.3125", "num_frames": 5, "num_inference_steps": 2,
}  # fmt: skip
OLD_RECORDS = {"0": {}, "1": {"status": "queued"}, "2": {"fps": float("nan")}, "3": {"created_at": None}}
OLD_RECORDS |= {"4": {"version": 2}}


def test_a_job_waits_for_room_and_is_made_as_it_was_accepted_or_kept(tmp_path):
    """A limit on the size of the server's files stands in for a disk with room for records, and none for this clip."""
    large = QUICK | {"crf": 0, "num_frames": 9}
    first = Server(tmp_path, "--height=192", "--width=192", "--flow-shift=7")
    try:
        expected = first.download(first.finished(first.create(large, size="auto")))
        process = psutil.Process(first.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (len(expected) // 2, -1))
        waited = first.create(large, size="auto")
        until(lambda: first.health() == "storage_full")
        needed = json.loads(first.fetch("/health")[1])["needed_bytes"]
        assert len(expected) <= needed < len(expected) + 2**16 and first.post({"prompt": "a"})[0] == 507
        process.rlimit(psutil.RLIMIT_FSIZE, (needed, -1))
        video = first.finished(waited)
        assert first.download(video) == expected and "denoising" not in video.timings

        blocking = first.running(first.create(SLOW))
        kept = first.create(large, size="auto")
    finally:
        first.stop()
    (tmp_path / f"{blocking.id}.json").unlink()

    model = shutil.copytree(BUILT_IN, tmp_path.parent / f"{tmp_path.name} models/other")
    (model / "scheduler/notes.txt").write_text("which makes it another model")
    second = Server(tmp_path, f"--model-path={model}")
    try:
        video = second.client.videos.retrieve(kept.id)
        assert video.status == "queued" and "accepted for another model" in video.warning
        assert [card.id for card in second.client.models.list()] == ["other"]
    finally:
        second.stop()

    style = save(model / "style.safetensors", lora(comfy)[0])
    third = Server(tmp_path, "--max-steps=1", "--max-pixels=10", "--guidance-scale=9", f"--lora-path={style}")
    try:
        assert third.download(third.finished(kept)) == expected
        for video in third.client.videos.list():
            third.client.videos.delete(video.id)
        assert not list(tmp_path.iterdir())
    finally:
        third.stop()
