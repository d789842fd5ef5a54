"""A real 2-rank server, through OpenAI's client."""

import base64
import io
import json
import os
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from PIL import Image

from scripts import bench_serving
from seqpar.cli.main import main
from tests.generate.support import generate
from tests.serve.support import KEY, QUICK, SLOW, Server
from tests.support import wan

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")  # the client's note on OpenAI's own service
LIMITS = "--max-queued=3", "--max-kept=8", "--max-upload-mib=1", "--max-prompt-chars=200", "--max-pixels=200000"


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("jobs"), "--num-gpus=2", "--flow-shift=4", *LIMITS)
    yield running
    running.stop()


@pytest.fixture
def server(started):
    yield started
    for video in started.client.videos.list(limit=2):  # deleting while paging
        started.client.videos.delete(video.id)
    assert not started.client.videos.list().data and not list(started.folder.glob("video_*"))


def png():
    wan.picture().save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def fetch(server, path, data=None, **headers):
    """(status, body), from a client with no manners."""
    request = urllib.request.Request(server.url + path, data, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def post(server, body, path="/v1/videos"):
    data = body if not isinstance(body, dict) else json.dumps(body).encode()
    status, answer = fetch(server, path, data, **{"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"})
    return status, json.loads(answer)


def test_its_video_equals_generates_for_the_same_seed(server, on_ranks, tmp_path):
    extra = QUICK | {
        "fps": 8,
        "negative_prompt": "red",
        "guidance_scale": 2.5,
        "guidance_scale_2": 2,
        "scheduler": "euler",
    }
    video = server.client.videos.create_and_poll(
        prompt=wan.PROMPT, model="sora-2", size="48x32", input_reference=("../x.png", png()), extra_body=extra
    )
    assert (video.status, video.progress, video.size, video.seconds, video.seed) == (
        "completed",
        100,
        "48x32",
        "0.625",
        5,
    )
    (tmp_path / "first.png").write_bytes(png())
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in (extra | {"prompt": wan.PROMPT, "flow_shift": 4}).items()]
    flags += [f"--image-path={tmp_path / 'first.png'}", f"--output-path={tmp_path}", "--output-file-name=x"]
    on_ranks(2, generate, ["generate", "--device=cpu", "--width=48", "--height=32", *flags])
    assert server.download(video) == (tmp_path / "x.mp4").read_bytes()

    for variant, size in {"thumbnail": (48, 32), "spritesheet": (5 * 48, 32)}.items():
        assert (
            Image.open(io.BytesIO(server.client.videos.download_content(video.id, variant=variant).read())).size == size
        )
    assert json.loads((server.folder / f"{video.id}.json").read_text()) == video.to_dict()


def test_json_seconds_and_paging_and_a_prompt_stays_text(server):
    prompt = '../../x\r\nSet-Cookie: a="一"'
    status, first = post(
        server,
        {"prompt": prompt, "width": 32, "height": 32, "seconds": "1", "fps": 8, "seed": None, "num_inference_steps": 1},
    )
    assert (status, first["status"], first["prompt"], first["num_frames"], first["seconds"]) == (
        200,
        "queued",
        prompt,
        9,
        "1",
    )
    videos = [server.finished(server.create()) for _ in range(2)]
    ids = [first["id"], *(video.id for video in videos)]
    assert [video.id for video in server.client.videos.list(limit=1, order="asc")] == ids
    page = server.client.videos.list(limit=2)
    assert [video.id for video in page.data] == ids[:0:-1] and page.has_more and not page.get_next_page().has_more
    headers = server.client.videos.download_content(first["id"]).response.headers
    assert (headers["content-type"], headers["content-disposition"]) == (
        "video/mp4",
        f'attachment; filename="{ids[0]}.mp4"',
    )
    assert {path.name for path in server.folder.glob("*video*")} == {
        f"{id}.{end}" for id in ids for end in ("json", "mp4")
    }


def test_images_and_models(server):
    call = {"prompt": wan.PROMPT, "size": "48x32", "extra_body": {"seed": 5, "num_inference_steps": 1}}
    both = server.client.images.generate(**call, n=2).data
    pictures = [base64.b64decode(image.b64_json) for image in both]
    assert pictures[0] != pictures[1] and np.asarray(Image.open(io.BytesIO(pictures[0]))).shape == (32, 48, 3)
    assert fetch(server, both[1].url, Authorization=f"Bearer {KEY}") == (200, pictures[1])
    (again,) = server.client.images.generate(**call, response_format="b64_json").data
    assert (again.b64_json, again.url) == (both[0].b64_json, None) and len(list(server.folder.glob("image_*"))) == 2
    for refused in ({"style": "vivid"}, {"output_format": "jpeg"}, {"n": 11}, {"n": 0}):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.images.generate(**call, **refused)
        assert refusal.value.param == next(iter(refused))
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("built-in").id]


def test_every_route_but_health_needs_the_key(server):
    assert fetch(server, "/health") == (200, b'{"status":"ok","queued":0}')
    for path in ("/v1/videos", "/v1/models", "/v1/videos/x/content", "/v1/images/x/content", "/docs", "/nowhere"):
        assert fetch(server, path)[0] == fetch(server, path, b"{}", Authorization="Bearer é")[0] == 401
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key=KEY[:-1]).videos.list()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": "x" * 201}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ["a"]}, "prompt"),
        ({"steps": 2}, "steps"),
        ({"output_path": "elsewhere"}, "output_path"),
        ({"image_path": "first.png"}, "image_path"),
        ({"reference_url": "http://127.0.0.1/x.png"}, "reference_url"),
        ({"input_reference": "first.png"}, "input_reference"),
        ({"input_reference": {"image_url": "http://127.0.0.1/x.png"}}, "input_reference"),
        ({"size": "big"}, "size"),
        ({"size": "50x32"}, "width"),
        ({"size": "32x32", "width": 48}, "width"),
        ({"size": "160x160"}, "size"),
        ({"num_frames": 6}, "num_frames"),
        ({"num_frames": 10**400}, "num_frames"),
        ({"seconds": "NaN"}, "seconds"),
        ({"seconds": 1, "fps": 10**400}, "fps"),
        ({"num_inference_steps": 901}, "num_inference_steps"),
        ({"seed": 1.5}, "seed"),
        ({"seed": True}, "seed"),
        ({"scheduler": "ddim"}, "scheduler"),
        ({"guidance_scale": 1, "negative_prompt": "x"}, "negative_prompt"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_field_is_refused_by_name(server, fields, param):
    status, answer = post(server, {"prompt": "x"} | fields)
    assert (status, answer["error"]["param"]) == (400, param) and "--" not in answer["error"]["message"]


def test_bad_bodies_uploads_and_addresses(server):
    for body in (b"", b"[]", b"{", b'{"prompt": "a", "prompt": "b"}', b"[" * 10**5):
        assert post(server, body)[0] == 400
    wan.picture().save(tiff := io.BytesIO(), "TIFF")
    for reference in (b"no image", png()[:99], tiff.getvalue()):
        with pytest.raises(openai.BadRequestError, match="input_reference"):
            server.create(input_reference=reference)
    with pytest.raises(openai.BadRequestError, match="fetches no URL"):
        server.create({"input_reference": {"image_url": "http://127.0.0.1/x.png"}})
    with pytest.raises(openai.APIStatusError, match="1 MiB") as refusal:
        server.create(input_reference=bytes(2**20))
    assert refusal.value.status_code == post(server, iter([b" " * 2**19] * 2 + [b"{}"]))[0] == 413  # sent in chunks
    for call in (server.client.videos.retrieve, server.client.videos.delete, server.client.videos.download_content):
        with pytest.raises(openai.NotFoundError, match="no video"):
            call("video_0")
    for query in ({"limit": 101}, {"order": "up"}, {"after": "x"}, {"extra_query": {"page": 2}}):
        with pytest.raises(openai.BadRequestError):
            server.client.videos.list(**query)


def test_a_full_queue_refuses_and_deleting_cancels(server):
    running = server.running(server.create(SLOW))
    waiting = [server.create(SLOW), server.create(), server.create()]
    with pytest.raises(openai.RateLimitError) as refusal:
        server.create()
    assert refusal.value.code == "queue_full" and running.status == "in_progress"
    with pytest.raises(openai.NotFoundError, match="in_progress"):
        server.download(running)
    family = server.family()
    assert server.client.videos.delete(waiting[0].id).deleted
    waiting[0] = server.create()
    server.client.videos.delete(running.id)
    assert len({server.download(server.finished(video)) for video in waiting}) == 1
    assert server.family() == family
    assert not any(running.id in line for line in server.log)  # it was neither saved nor failed

    for _ in range(5):
        server.finished(server.create(QUICK | {"num_frames": 1, "num_inference_steps": 1}))
    with pytest.raises(openai.RateLimitError, match="at most 8 video jobs"):
        server.create()


def test_the_benchmark_loses_nothing(server):
    figures = bench_serving.measure(server.client, psutil.Process(server.process.pid), requests=6, clients=3)
    assert figures["completed"] == 6 and figures["distinct videos"] == 6


def test_a_killed_rank_fails_one_job_and_a_restart_loses_no_video(tmp_path):
    first = Server(tmp_path, "--num-gpus=2")
    try:
        before = first.finished(first.create())
        doomed, queued, content = first.running(first.create(SLOW)), first.create(), first.download(before)
        max(first.family(), key=lambda process: process.create_time() + process.pid / 1e9).kill()
        failed = first.wait(doomed, lambda video: video.status == "failed")
        assert failed.error.message.startswith("rank 1 was killed by SIGKILL")
        assert first.download(first.finished(queued)) == content

        assert main(["serve", "--port=0", f"--output-path={tmp_path}"]) == 2  # the folder is taken
        unfinished, family = [first.running(first.create(SLOW)), first.create()], first.family()
        with ThreadPoolExecutor() as pool:
            image = pool.submit(first.client.images.generate, prompt="x")
            while json.loads(fetch(first, "/health")[1])["queued"] < 2:
                assert not image.done()
            first.process.terminate()
            assert image.exception(30).code == "server_stopping"
        assert first.process.wait(30) == 143 and not any(process.is_running() for process in family)
    finally:
        first.stop()
    videos = {f"{video.id}.mp4" for video in (before, queued)}
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".json"} == videos

    # As a server that was killed would leave them, beside a record of a later version.
    for video in (queued, unfinished[1]):
        path = tmp_path / f"{video.id}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "queued", "error": None}))
    (partial := tmp_path / f".{unfinished[0].id}.0.part").touch()
    (later := tmp_path / f"video_{'0' * 32}.json").write_text('{"version": 2}')
    second = Server(tmp_path)
    try:
        listed = second.client.videos.list(order="asc").data
        assert [x.error.code if x.error else x.status for x in listed] == [
            *("completed", "generation_failed", "completed", "server_stopped", "server_stopped")
        ]
        assert second.download(before) == second.download(queued) == content and later.exists() and not partial.exists()
    finally:
        second.stop()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host=0.0.0.0", "--allow-unauthenticated"),
        ("--api-key=", "empty"),
        ("--port={taken}", "cannot be listened on"),
        ("--num-frames=6", "--num-frames"),
    ],
)
def test_what_is_refused_before_the_model_loads(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("SEQPAR_API_KEY", raising=False)
    monkeypatch.setattr("subprocess.Popen", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = "--device=cpu", "--port=0", f"--output-path={tmp_path}", flags.format(taken=taken.getsockname()[1])
        assert main(["serve", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(shutil.which("curl") is None, reason="curl is not installed")
def test_the_manuals_curl_lines_save_the_video(server, tmp_path):
    pages = "README.md", "docs/serving.md"
    (lines,) = {re.search(r"^id=\$\(curl.*\n.*", (wan.ROOT / page).read_text(), re.M)[0] for page in pages}
    lines = lines.replace("localhost:30000", server.url).replace("curl ", f'curl -H "Authorization: Bearer {KEY}" ')
    subprocess.run(["sh", "-ec", lines], cwd=tmp_path, check=True, env=os.environ | {"no_proxy": "127.0.0.1"})
    assert wan.frames(tmp_path / "video.mp4").shape[1:] == (80, 80, 3)
