"""Many clients on one `seqpar serve` of the built-in model: what is lost, what grows, and what a request costs.

The server is never idle, so the run's time, less the engine's own for each job, is what serving adds.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import psutil


def footprint(server: psutil.Process) -> tuple[float, int]:
    """The resident MB and the open descriptors of the server and of all that it has started."""
    family = [server, *server.children(recursive=True)]
    return round(sum(x.memory_info().rss for x in family) / 1e6, 1), sum(x.num_fds() for x in family)


def measure(client: openai.OpenAI, server: psutil.Process, requests: int, clients: int) -> dict[str, Any]:
    footprints = []

    def request(seed: int) -> tuple[float, str] | None:
        work = {"seed": seed, "num_frames": 5, "num_inference_steps": 2}
        video = client.videos.create_and_poll(prompt="a red circle moving up", size="48x48", extra_body=work)
        if video.status != "completed":
            return None
        content = client.videos.download_content(video.id).read()
        client.videos.delete(video.id)
        if (seed + 1) % max(1, requests // 4) == 0:
            footprints.append(footprint(server))
        return video.to_dict()["timings"]["total"], hashlib.sha256(content).hexdigest()  # type: ignore[index]

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        done = [result for result in pool.map(request, range(requests)) if result is not None]
    seconds, engine = time.perf_counter() - start, sum(own for own, _ in done)
    return {
        "completed": len(done),
        "distinct videos": len({digest for _, digest in done}),
        "the engine's ms a request": round(1e3 * engine / requests, 1),
        "ms a request beyond it": round(1e3 * (seconds - engine) / requests, 1),
        "resident MB after each quarter": [megabytes for megabytes, _ in footprints],
        "descriptors after each quarter": [descriptors for _, descriptors in footprints],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--num-gpus", type=int, default=2)
    flags = parser.parse_args()
    warnings.filterwarnings("ignore", "The Sora API")
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--num-gpus={flags.num_gpus}", "--port=0", "--api-key=bench", "--warmup", f"--output-path={folder}"]
        server = subprocess.Popen(
            [sys.executable, "-m", "seqpar", "serve", *options], stdout=subprocess.PIPE, text=True
        )
        try:
            assert server.stdout is not None
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
            threading.Thread(target=server.stdout.read, daemon=True).start()
            client = openai.OpenAI(base_url=url, api_key="bench", max_retries=0)
            print(json.dumps(measure(client, psutil.Process(server.pid), flags.requests, flags.clients), indent=2))
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
