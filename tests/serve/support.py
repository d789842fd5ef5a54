"""A real server in a process of its own, on loopback, and OpenAI's client."""

import io
import json
import re
import threading
import time
import urllib.error
import urllib.request

import openai
import psutil

from tests.support import wan

KEY = "the tests' key"
QUICK = {"num_frames": 5, "num_inference_steps": 2, "seed": 5}
SLOW = {"num_frames": 17, "num_inference_steps": 900}


def png():
    wan.picture().save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def until(condition):
    deadline = time.monotonic() + 200
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return found


class Server:
    def __init__(self, folder, *flags, key=KEY):
        self.folder, self.log = folder, []
        words = "-m", "seqpar", "serve", "--device=cpu", "--port=0", f"--output-path={folder}", "--max-steps=900"
        self.process = wan.start(*words, *flags, env={"SEQPAR_API_KEY": key} if key else {})
        assert any(self.log.append(line) or "serving" in line for line in self.process.stdout), self.log
        self.url = re.search(r"http://127.0.0.1:\d+", self.log[-1])[0]
        self._reader = threading.Thread(target=lambda: self.log.extend(self.process.stdout), daemon=True)
        self._reader.start()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ranks(self, count):
        return sorted(self.family(), key=lambda process: (process.create_time(), process.pid))[-count:]

    def fetch(self, path, data=None, **headers):
        """(status, body), from a client with no manners."""
        request = urllib.request.Request(self.url + path, data, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def post(self, body, path="/v1/videos", kind="application/json", **headers):
        data = body if not isinstance(body, dict) else json.dumps(body).encode()
        status, answer = self.fetch(path, data, Authorization=f"Bearer {KEY}", **{"Content-Type": kind}, **headers)
        return status, json.loads(answer)

    def health(self):
        return json.loads(self.fetch("/health")[1])["status"]

    def metric(self, name):
        text = self.fetch("/metrics", Authorization=f"Bearer {KEY}")[1].decode()
        return float(re.search(rf"^{re.escape(name)} (.*)", text, re.M)[1])

    def create(self, work=QUICK, **fields):
        return self.client.videos.create(**{"prompt": wan.PROMPT, "size": "48x32"} | fields, extra_body=work)

    def wait(self, video, condition):
        deadline = time.monotonic() + 200
        while not condition(video := self.client.videos.retrieve(video.id)):
            assert time.monotonic() < deadline and video.status != "failed", (video, self.log[-20:])
            time.sleep(0.03)
        return video

    def finished(self, video):
        return self.wait(video, lambda found: found.status == "completed")

    def running(self, video):
        return self.wait(video, lambda found: found.progress > 0)

    def download(self, video):
        return self.client.videos.download_content(video.id).read()

    def stop(self):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        self._reader.join(10)
