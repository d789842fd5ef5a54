"""Replicas on two real Ray nodes."""

import contextlib
import json
import socket
import types

import numpy as np
import pytest

from seqpar.cli.main import main
from seqpar.generate.saving import records
from seqpar.generate.workers import ray_actor
from seqpar.options.declarations import LoadOptions, Request
from seqpar.options.spelling import FLAGS
from tests.generate.weight_files import comfy, lora, save
from tests.serve.ray_cluster import RayCluster
from tests.serve.support import QUICK, Server, png, until
from tests.support import wan

pytestmark = pytest.mark.slow
LONGER = QUICK | {"num_inference_steps": 80}


def replicas(server):
    return sorted(json.loads(server.fetch("/health")[1])["replicas"])


def test_a_lost_machine_costs_no_job_and_one_that_joins_is_used(tmp_path):
    with contextlib.closing(RayCluster(nodes=2)) as cluster:
        server = Server(tmp_path, f"--ray-address={cluster.address}", "--dp-size=2")
        try:
            assert replicas(server) == ["ok", "ok"]
            quiet = server.download(server.finished(server.create(LONGER, input_reference=png())))
            videos = [server.create(LONGER, input_reference=png()) for _ in range(2)]
            for video in videos:
                server.running(video)
            cluster.remove_node(0)
            assert [server.download(server.finished(video)) for video in videos] == [quiet] * 2
            assert records.find(tmp_path / f"{videos[0].id}.mp4").origin.stored["settings"]["seed"] == 5
            until(lambda: replicas(server) == ["down", "ok"])
            cluster.add_node()
            until(lambda: replicas(server) == ["ok", "ok"])
        finally:
            server.stop()


def test_a_machine_whose_weights_differ_is_refused_before_it_loads_them(monkeypatch):
    monkeypatch.setattr(ray_actor, "log", types.SimpleNamespace(addHandler=id, setLevel=id))
    monkeypatch.setattr(ray_actor.ReplicaActor, "machine", lambda _: "127.0.0.1")
    with contextlib.closing(ray_actor.ReplicaActor()) as actor:
        answer = actor.load(LoadOptions(device="cpu"), Request(), {"the vae's weights": "another"}, FLAGS, 60)
    assert str(answer.error) == "the machines disagree on the vae's weights (on the Ray node 127.0.0.1)"


def test_an_address_that_does_not_answer_is_refused(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert main(["generate", f"--ray-address={address}", f"--output-path={tmp_path}"]) == 2
    assert f"--ray-address '{address}' cannot be reached" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_batch_on_ray_leaves_the_files_that_a_local_one_does(tmp_path):
    wan.picture().save(tmp_path / "a.png")
    style = save(tmp_path / "style.safetensors", lora(comfy)[0])
    lines = [{"image_path": "a.png", "save_latents": True}, {"output_format": "png", "lora_path": str(style)}]
    (tmp_path / "shots.jsonl").write_text("\n".join(json.dumps({"prompt": "a"} | line) for line in lines))

    def made(name, *flags):
        words = ["generate", "--device=cpu", "--height=32", "--width=32", "--num-frames=5", "--seed=1", *flags]
        assert main([*words, f"--output-path={tmp_path / name}"]) == 0
        return [(path.name, records.find(path).origin.stored) for path in wan.listing(tmp_path / name)]

    batch = f"--prompt-path={tmp_path / 'shots.jsonl'}", "--resume"
    with contextlib.closing(RayCluster(nodes=2)) as cluster:
        assert made("ray", *batch, f"--ray-address={cluster.address}", "--dp-size=2") == made("local", *batch)
        latents = f"--from-latents={tmp_path / 'ray/a_001.latents.safetensors'}"
        assert made("decoded", latents, f"--ray-address={cluster.address}")[0][1]["settings"]["prompt"] == "a"
    clips = [wan.frames(tmp_path / x).astype(int) for x in ("ray/a_001.mp4", "local/a_001.mp4", "decoded/video.mp4")]
    assert np.array_equal(clips[0], clips[2]) and np.abs(clips[0] - clips[1]).mean() < 1
