"""A real ComfyUI server on CPU and on loopback, with the node installed, and graphs to send to it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import wan

CHECKOUT = os.environ.get("SEQPAR_COMFYUI")
PYTHON = os.environ.get("SEQPAR_COMFYUI_PYTHON", sys.executable)
_REAL = Path(__file__).with_name("real")
_SECONDS = 300


class Node:
    """`Node(kind, **inputs)`. An input that is a node stands for that node's first output."""

    def __init__(self, kind, **inputs):
        self.kind, self.inputs = kind, inputs

    def add_to(self, graph):
        """Equal nodes get one id, so ComfyUI's cache keeps the models that have been loaded."""
        inputs = {name: [x.add_to(graph), 0] if isinstance(x, Node) else x for name, x in self.inputs.items()}
        entry = {"class_type": self.kind, "inputs": inputs}
        graph[key := uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(entry)).hex[:8]] = entry
        return key


class Outcome(NamedTuple):
    latents: torch.Tensor | None
    messages: str  # of the prompt's status, which hold any error
    log: str


class Server(NamedTuple):
    url: str
    folder: Path

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(self.url + path, data, _SECONDS) as response:
            return json.loads(response.read())

    def run(self, latents):
        path, graph, start = self.folder / f"{uuid.uuid4()}.pt", {}, (self.folder / "log").stat().st_size
        Node("TestSave", samples=latents, path=str(path)).add_to(graph)
        prompt = self.ask("/prompt", {"prompt": graph})["prompt_id"]
        status = _wait_for(lambda: self.ask(f"/history/{prompt}"))[prompt]["status"]
        log = (self.folder / "log").read_bytes()[start:].decode()
        return Outcome(torch.load(path) if path.exists() else None, json.dumps(status["messages"]), log)


def _wait_for(ask):
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(urllib.error.URLError):
            if answer := ask():
                return answer
        time.sleep(0.1)
    raise TimeoutError


@contextlib.contextmanager
def serving(folder):
    # The checkout comes first, since both projects have a package named `tests`.
    paths = os.pathsep.join([CHECKOUT, str(wan.ROOT), str(wan.ROOT / "kernels")])
    options = {"cwd": CHECKOUT, "env": os.environ | {"PYTHONPATH": paths}}
    subprocess.run([PYTHON, "-P", _REAL / "make_files.py", folder / "models"], check=True, **options)
    (folder / "custom_nodes").mkdir()
    (folder / "user").mkdir()
    (folder / "custom_nodes/seqpar_nodes.py").write_text("from seqpar.comfyui import comfy_entrypoint\n")
    shutil.copy(_REAL / "nodes.py", folder / "custom_nodes/for_tests.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PYTHON, "main.py", "--cpu", "--fp32-unet", "--listen=127.0.0.1", f"--port={port}", "--disable-api-nodes"]
    command += [f"--base-directory={folder}", f"--database-url=sqlite:///{folder / 'user/db'}"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}", folder)
            _wait_for(lambda: process.poll() is not None or server.ask("/system_stats"))
            assert process.poll() is None, (folder / "log").read_text()
            yield server
        finally:
            process.kill()
