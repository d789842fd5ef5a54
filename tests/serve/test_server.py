"""A real 2-rank server, through OpenAI's client."""

import base64
import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from openai.types import Video
from PIL import Image

from scripts import bench_serving, pipeline_matrix, pipeline_zoo
from seqpar.cli.main import main
from tests.generate.support import generate
from tests.serve.support import KEY, QUICK, SLOW, Server, png, until
from tests.support import wan

MULTIPART = {"Content-Type": "multipart/form-data"}


def test_its_video_equals_generates_for_the_same_seed(server, style, on_ranks, tmp_path):
    extra = QUICK | {
        "fps": 8,
        "negative_prompt": "red",
        "guidance_scale": 2.5,
        "guidance_scale_2": 2,
        "scheduler": "euler",
    }
    form = {"prompt": wan.PROMPT, "size": "48x32", "extra_body": json.dumps(extra)}  # as SGLang's clients send it
    form |= {"loras": '[{"name": "style", "scale": 0.5}]'}
    uploads = [("input_reference", ("../first.png", png()))]
    options = {"headers": MULTIPART}
    video = server.finished(server.client.post("/videos", body=form, files=uploads, options=options, cast_to=Video))
    assert (video.progress, video.size, video.seconds, video.seed) == (100, "48x32", "0.625", 5)
    (tmp_path / "first.png").write_bytes(png())
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in (extra | {"prompt": wan.PROMPT, "flow_shift": 4}).items()]
    flags += [f"--lora-path={style}", "--lora-scale=0.5"]
    flags += [f"--image-path={tmp_path / 'first.png'}", f"--output-path={tmp_path}", "--output-file-name=x"]
    on_ranks(2, generate, ["generate", "--device=cpu", "--width=48", "--height=32", *flags])
    assert server.download(video) == (tmp_path / "x.mp4").read_bytes()

    for variant, size in {"thumbnail": (48, 32), "spritesheet": (5 * 48, 32)}.items():
        assert (
            Image.open(io.BytesIO(server.client.videos.download_content(video.id, variant=variant).read())).size == size
        )
    assert json.loads((server.folder / f"{video.id}.json").read_text()) == video.to_dict()


@pytest.mark.slow
def test_another_family_gets_its_video_its_mask_and_only_the_arguments_that_are_allowed(tmp_path):
    model, call = pipeline_zoo.save("WanVACEPipeline", tmp_path / "model"), pipeline_zoo.SETUPS["WanVACEPipeline"].call
    flags = [*pipeline_matrix.flags_for(call, tmp_path), "--seed=5", "--pipeline-arg=conditioning_scale=0.5"]
    fields = {name: x for name, x in call.items() if name not in ("video", "mask", "max_sequence_length")} | {"seed": 5}
    uploads = [(name, (f"{name}.mkv", (tmp_path / f"{name}.mkv").read_bytes())) for name in ("video", "mask")]
    allowed = {"conditioning_scale": 0.5} | {name: call[name] for name in call.keys() & {"max_sequence_length"}}
    other = Server(tmp_path / "jobs", f"--model-path={model}", *(f"--allow-pipeline-arg={name}" for name in allowed))
    try:
        form, options = fields | {"pipeline_args": json.dumps(allowed)}, {"headers": MULTIPART}
        video = other.client.post("/videos", body=form, files=uploads, options=options, cast_to=Video)
        generate(["generate", "--device=cpu", f"--model-path={model}", f"--output-path={tmp_path / 'out'}", *flags])
        assert other.download(other.finished(video)) == wan.listing(tmp_path / "out")[0].read_bytes()
        status, answer = other.post({"prompt": "x", "pipeline_args": {"num_videos_per_prompt": 2}})
        assert (status, answer["error"]["param"]) == (400, "pipeline_args")
    finally:
        other.stop()


def test_a_last_frame_reaches_the_models_own_check(server):
    uploads = [(name, ("a.png", png())) for name in ("input_reference", "last_image")]
    with pytest.raises(openai.BadRequestError, match="last_image cannot be used: this model would ignore it"):
        server.client.post(
            "/videos", body={"prompt": "x"}, files=uploads, options={"headers": MULTIPART}, cast_to=Video
        )


def test_json_seconds_and_paging_and_a_prompt_stays_text(server):
    prompt = '../../x\r\nSet-Cookie: a="一"'
    fields = {"width": 32, "height": 32, "seconds": "1", "fps": 8, "seed": None, "num_inference_steps": 1}
    status, first = server.post({"prompt": prompt} | fields)
    assert (status, first["status"], first["prompt"]) == (200, "queued", prompt)
    assert (first["num_frames"], first["seconds"]) == (9, "1.125")  # the length that is made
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
    kept = {f"{id}.{end}" for id in ids for end in ("json", "mp4")}
    until(lambda: {path.name for path in wan.listing(server.folder) if "video" in path.name} == kept)
    assert server.metric('seqpar_jobs_total{outcome="completed"}') >= 3 and server.metric("seqpar_queued_jobs") == 0
    assert server.metric('seqpar_stage_seconds_sum{stage="denoising"}') > 0


def test_images_and_models(server):
    call = {"prompt": wan.PROMPT, "size": "48x32", "extra_body": {"seed": 5, "num_inference_steps": 1}}
    before = len(list(server.folder.glob("image_*")))
    both = server.client.images.generate(**call, n=2).data
    pictures = [base64.b64decode(image.b64_json) for image in both]
    assert pictures[0] != pictures[1] and np.asarray(Image.open(io.BytesIO(pictures[0]))).shape == (32, 48, 3)
    assert server.fetch(both[1].url, Authorization=f"Bearer {KEY}") == (200, pictures[1])
    (again,) = server.client.images.generate(**call, response_format="b64_json").data
    assert (again.b64_json, again.url) == (both[0].b64_json, None)
    assert len(list(server.folder.glob("image_*"))) == before + 2
    (edited,) = server.client.images.edit(**call, image=("a.png", png()), response_format="b64_json").data
    assert edited.b64_json != again.b64_json
    _, answer = server.post({"prompt": "x", "size": "16x16"}, "/v1/images/generations", **{"X-Forwarded-Prefix": "/a"})
    assert answer["data"][0]["url"].startswith("/a/v1/images/")
    for refused in ({"n": 4}, {"style": "vivid"}, {"output_format": "jpeg"}, {"n": 11}, {"n": 0}):
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.images.generate(**call, **refused)
        assert refusal.value.param == next(iter(refused))
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("built-in").id]


def test_every_route_but_health_and_the_page_needs_the_key(server):
    assert server.fetch("/health") == (200, b'{"status":"ok","queued":0,"replicas":["ok"]}')
    for path in (
        "/v1/videos",
        "/v1/models",
        "/v1/videos/x/content",
        "/v1/images/x/content",
        "/metrics",
        "/openapi.json",
    ):
        assert server.fetch(path)[0] == server.fetch(path, b"{}", Authorization="Bearer é")[0] == 401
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
        ({"size": "80x80", "num_frames": 401}, "num_frames"),
        ({"num_frames": 10**400}, "num_frames"),
        ({"seconds": "NaN"}, "seconds"),
        ({"seconds": 1, "fps": 10**400}, "fps"),
        ({"num_inference_steps": 901}, "num_inference_steps"),
        ({"lora_path": "a.safetensors"}, "lora_path"),
        ({"loras": [{"name": "other"}]}, "loras"),
        ({"loras": [{"name": "style", "scale": "x"}]}, "loras"),
        ({"pipeline_args": {"max_sequence_length": 4}}, "pipeline_args"),
        ({"extra_body": {"output_path": "x"}}, "output_path"),
        ({"video": "clip.mp4"}, "video"),
        ({"seed": 1.5}, "seed"),
        ({"seed": True}, "seed"),
        ({"scheduler": "ddim"}, "scheduler"),
        ({"guidance_scale": 1, "negative_prompt": "x"}, "negative_prompt"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_field_is_refused_by_name(server, fields, param):
    status, answer = server.post({"prompt": "x"} | fields)
    assert (status, answer["error"]["param"]) == (400, param) and "--" not in answer["error"]["message"]


def test_bad_bodies_uploads_and_addresses(server):
    for body in (b"", b"[]", b"{", b'{"prompt": "a", "prompt": "b"}', b"[" * 10**5):
        assert server.post(body)[0] == 400
    wan.picture().save(tiff := io.BytesIO(), "TIFF")
    for reference in (b"no image", png()[:99], tiff.getvalue()):
        with pytest.raises(openai.BadRequestError, match="input_reference"):
            server.create(input_reference=reference)
    with pytest.raises(openai.BadRequestError, match="fetches no URL"):
        server.create({"input_reference": {"image_url": "http://127.0.0.1/x.png"}})
    with pytest.raises(openai.APIStatusError, match="1 MiB") as refusal:
        server.create(input_reference=bytes(2**20))
    assert refusal.value.status_code == server.post(iter([b" " * 2**19] * 2 + [b"{}"]))[0] == 413  # sent in chunks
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


def test_forms_as_clients_really_send_them(server):
    text = "prompt=café 猫&num_frames=1&num_inference_steps=1".encode()
    assert server.post(text, kind="application/x-www-form-urlencoded")[1]["prompt"] == "café 猫"
    parts = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\nx\r\n'
    parts += b'--b\r\nContent-Disposition: form-data; name="input_reference"; filename="a.png"\r\n\r\n' + png()[:99]
    status, answer = server.post(parts, kind="multipart/form-data; boundary=b")
    assert status == 400 and "cut short" in answer["error"]["message"]
    wan.picture().save(cut_exif := io.BytesIO(), "PNG", exif=b"Exif\0\0II*\0\x08")
    with pytest.raises(openai.BadRequestError, match="input_reference is a damaged image"):
        server.create(input_reference=cut_exif.getvalue())
    status, answer = server.post(b'{"prompt":[' + b"[]," * 10**5 + b"[]]}")
    assert status == 413 and "128 KiB" in answer["error"]["message"]
    video = server.finished(server.create(QUICK | {"loras": [{"name": "style", "scale": 0.5}]}))
    assert video.settings["loras"] == [{"name": "style", "scale": 0.5}]


def test_uploads_that_stall_are_capped_and_then_dropped(server):
    head = f"POST /v1/videos HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 900000\r\n"
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        clients = [stack.enter_context(socket.create_connection(address, timeout=60)) for _ in range(3)]
        for client in clients:
            client.sendall(f"{head}Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n".encode())
        server.create()  # a request with no upload is still taken
        assert sorted(client.recv(12)[-3:] for client in clients) == [b"408", b"408", b"429"]
    server.create(input_reference=png())


def test_ranges_and_downloads_that_race_a_delete(server):
    video, key = server.finished(server.create()), f"Bearer {KEY}"
    content, path = server.download(video), f"/v1/videos/{video.id}/content"
    assert server.fetch(path, Authorization=key, Range="bytes=4-7") == (206, content[4:8])
    for wrong, status in (("bytes=x", 400), ("bytes=999999-", 416)):
        found, answer = server.fetch(path, Authorization=key, Range=wrong)
        assert (found, json.loads(answer)["error"]["code"]) == (status, "bad_range")
    with ThreadPoolExecutor(8) as pool:
        downloads = [pool.submit(server.fetch, path, Authorization=key) for _ in range(40)]
        downloads[4].result()
        server.client.videos.delete(video.id)
    assert all(status == 404 or body == content for status, body in (each.result() for each in downloads))


def test_schemathesis_finds_no_server_error(server, tmp_path):
    options = "--checks=not_a_server_error", "--max-examples=10", "--seed=0", "--phases=examples,fuzzing"
    options += "--generation-database=none", f"--header=Authorization: Bearer {KEY}", "--request-timeout=100"
    code = "from schemathesis.cli import schemathesis; schemathesis()"
    output = wan.run("-c", code, "run", f"{server.url}/openapi.json", *options, cwd=tmp_path, env={"no_proxy": "*"})
    assert "Tested: 12" in output, output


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
