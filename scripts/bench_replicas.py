"""How many more clips several replicas make than one, with a model that only sleeps.

All else is real: a `Generator`, its queue, a process for each replica, and the files with their records.
"""

import argparse
import logging
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import seqpar
from seqpar import supervisor

SECONDS = 1.0  # of each job


def run_alone(caller: Connection, heartbeats: Connection) -> Exception | None:
    """Takes the place of a rank's own program, which it runs with a model that sleeps."""
    from seqpar.families.generic.runner import Runner
    from seqpar.generate.workers import rank
    from seqpar.media.values import Clip, Media

    def sleep(*_: Any) -> tuple[Media, None]:
        time.sleep(SECONDS)
        return Media([Clip(np.zeros((17, 80, 80, 3), np.uint8))]), None

    with mock.patch.object(Runner, "run", sleep):
        return rank.run_alone(caller, heartbeats)


def clips_a_second(replicas: int, clips: int) -> float:
    command = supervisor.launcher_command
    with (
        mock.patch.object(supervisor, "launcher_command", lambda _, *rest: command(Path(__file__).stem, *rest)),
        tempfile.TemporaryDirectory() as folder,
        seqpar.Generator(device="cpu", dp_size=replicas, output_path=folder) as model,
    ):
        start = time.perf_counter()
        results = model.generate(num_outputs_per_prompt=clips)
        return len({result.path for result in results}) / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--clips", type=int, default=24)
    flags = parser.parse_args()
    logging.getLogger("seqpar").setLevel(logging.WARNING)
    one, several = (clips_a_second(replicas, flags.clips) for replicas in (1, flags.replicas))
    print(f"1 replica: {one:.3f} clips a second")
    print(f"{flags.replicas} replicas: {several:.3f} clips a second, which is {several / one:.2f} times as many")
    return 0


if __name__ == "__main__":
    sys.exit(main())
