"""Send jobs to `seqpar serve` while its ranks are killed and frozen, and it is itself killed, at random moments.

No job is hit twice. Every accepted job must complete, and each clip must equal that of a quiet run, byte for byte.
Run it as `python -m tests.serve.soak`. With `--ray` there is a replica on each of two Ray nodes, and a node is also
removed and another added.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import openai

from tests.serve.ray_cluster import RayCluster
from tests.serve.support import QUICK, Server, png, until

FAULTS = ("kill a rank", "freeze a rank", "kill the server")
RAY_FAULTS = (*FAULTS, "replace a node")
IN_FLIGHT = 8
PATIENCE_SECONDS = 180  # for any job to end


class Run:
    """One server's folder, and the jobs that have been accepted for it."""

    def __init__(self, folder: Path, ranks: int, cluster: RayCluster | None) -> None:
        """`ranks` are those of one replica."""
        self._folder, self._ranks, self._cluster = folder, ranks, cluster
        self.server = self._start()
        self.waiting: dict[str, int] = {}  # each accepted job's seed, by its id
        self.outcomes: dict[int, str] = {}  # by seed: the clip's digest, or why there is none

    def advance(self, jobs: int) -> None:
        """Start the server again if it is dead, top up its queue, and collect the oldest job if that has ended."""
        if self.server.process.poll() is not None:
            self.server.stop()
            self.server = self._start()
        client = self.server.client.with_options(max_retries=0)
        with contextlib.suppress(openai.APIConnectionError):  # it has just been killed
            while len(self.waiting) < IN_FLIGHT and (seed := len(self.waiting) + len(self.outcomes)) < jobs:
                upload = {"input_reference": ("first.png", png())} if seed % 3 == 0 else {}
                request = {"prompt": "a red circle moving up", "size": "48x32", "extra_body": QUICK | {"seed": seed}}
                self.waiting[client.videos.create(**request, **upload).id] = seed
            if (video := client.videos.retrieve(next(iter(self.waiting)))).status == "completed":
                digest = hashlib.sha256(client.videos.download_content(video.id).read()).hexdigest()
                self.outcomes[self.waiting.pop(video.id)] = digest
            elif video.error is not None:
                self.outcomes[self.waiting.pop(video.id)] = f"failed: {video.error.message}"
        time.sleep(0.05)

    def has_every_replica(self) -> bool:
        return set(json.loads(self.server.fetch("/health")[1])["replicas"]) == {"ok"}

    def strike(self, fault: str, rank: int) -> None:
        if fault == "kill the server":
            self.server.process.kill()
        elif fault == "replace a node":
            self._cluster.remove_node(0)
            time.sleep(5)
            self._cluster.add_node()
        else:
            process = (self.server if self._cluster is None else self._cluster).ranks(self._ranks)[rank]
            process.kill() if fault == "kill a rank" else process.suspend()

    def _start(self) -> Server:
        flags = [f"--num-gpus={self._ranks}"]
        if self._cluster is not None:
            flags = [f"--num-gpus={2 * self._ranks}", "--dp-size=2", f"--ray-address={self._cluster.address}"]
        return Server(self._folder, *flags, "--stall-timeout=3")


def run_jobs(
    jobs: int, ranks: int, faults: list[str], rng: random.Random, cluster: RayCluster | None
) -> dict[int, str]:
    """The faults are spread over the run. Between two of them, all the jobs that were in flight must have ended."""
    starts = [(index + rng.random() / 4) * (jobs - IN_FLIGHT) / len(faults) for index in range(len(faults))]
    pending, due = collections.deque(zip(starts, faults)), None
    with tempfile.TemporaryDirectory() as folder:
        run, exposed, deadline = Run(Path(folder), ranks, cluster), set[str](), time.monotonic() + PATIENCE_SECONDS
        try:
            while (ended := len(run.outcomes)) < jobs and time.monotonic() < deadline:
                run.advance(jobs)
                deadline = deadline if len(run.outcomes) == ended else time.monotonic() + PATIENCE_SECONDS
                if due is None and pending and ended >= pending[0][0] and not exposed & run.waiting.keys():
                    until(run.has_every_replica)
                    due = time.monotonic() + rng.random() / 2
                if due is not None and time.monotonic() >= due:
                    print(f"after {ended} jobs: {pending[0][1]}", file=sys.stderr, flush=True)
                    exposed, due = set(run.waiting), None
                    run.strike(pending.popleft()[1], rng.randrange(ranks))
        finally:
            run.server.stop()
    if pending:
        raise SystemExit(f"{len(pending)} faults were not made: the run hung, or has too few jobs for them")
    return run.outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--faults", type=int, default=18)
    parser.add_argument("--num-gpus", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ray", action="store_true")
    flags = parser.parse_args()
    warnings.filterwarnings("ignore", "The Sora API")
    kinds = RAY_FAULTS if flags.ray else FAULTS
    rng, faults = random.Random(flags.seed), [kinds[index % len(kinds)] for index in range(flags.faults)]
    rng.shuffle(faults)
    with contextlib.closing(RayCluster(2, flags.num_gpus)) if flags.ray else contextlib.nullcontext() as cluster:
        found, quiet = (run_jobs(flags.jobs, flags.num_gpus, each, rng, cluster) for each in (faults, []))
    failures = {seed: outcome for seed, outcome in found.items() if outcome.startswith("failed")}
    equal = sum(seed not in failures and outcome == quiet.get(seed) for seed, outcome in found.items())
    figures = {"faults": collections.Counter(faults), "completed": len(found) - len(failures), "failures": failures}
    print(json.dumps(figures | {"equal to the quiet run's": equal, "distinct clips": len({*found.values()})}, indent=2))
    return int(equal < flags.jobs)


if __name__ == "__main__":
    sys.exit(main())
