"""Run a benchmark's ranks over loopback, or each in a network namespace behind a rate-limited link.

The slow link gives CPU ranks the ratio of transfer to compute that PCIe and multi-node users have. It needs root,
`ip` and `tc`. The namespaces are joined to each other only, and are removed afterwards.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from seqpar.comm import Comm, distributed


@contextlib.contextmanager
def namespaces(ranks: int, bits_a_second: float) -> Iterator[list[list[str]]]:
    """Create the rate-limited namespaces, and yield the command prefix that runs each rank in its own."""
    switch, *hosts = [f"seqpar-{os.getpid()}-{name}" for name in ("switch", *range(ranks))]
    # 2 ms of traffic, but room for one of TCP's 64 kB packets: splitting those would take a tenth of each rank's core.
    burst = max(72_000, int(bits_a_second / 8 * 0.002))
    commands = [f"ip netns add {switch}", f"ip -n {switch} link add br0 type bridge", f"ip -n {switch} link set br0 up"]
    for rank, host in enumerate(hosts):
        commands += [
            f"ip netns add {host}",
            f"ip -n {switch} link add port{rank} type veth peer name slow0 netns {host}",
            f"ip -n {switch} link set port{rank} master br0 up",
            f"ip -n {host} address add 10.77.0.{rank + 1}/24 dev slow0",
            f"ip -n {host} link set slow0 up",
            f"ip -n {host} link set lo up",
            f"tc -n {host} qdisc add dev slow0 root tbf rate {int(bits_a_second)}bit burst {burst} latency 100ms",
        ]
    try:
        for command in commands:
            if subprocess.run(command.split()).returncode:
                sys.exit(f"`{command}` failed; a slow link needs root and iproute2")
        yield [["ip", "netns", "exec", host] for host in hosts]
    finally:
        for name in (switch, *hosts):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def run_ranks(ranks: int, bits_a_second: float | None, job: dict[str, Any]) -> Any:
    """Run this script again on each rank, where `serve` picks up `job`. Returns rank 0's result."""
    slow = namespaces(ranks, bits_a_second) if bits_a_second else contextlib.nullcontext([[]] * ranks)
    with slow as prefixes, tempfile.TemporaryDirectory() as folder:
        interface = "slow0" if bits_a_second else "lo"
        shared = {
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": "1" if bits_a_second else str(ranks),  # a namespace stands for a node
            "BENCH_FOLDER": folder,
            "BENCH_JOB": json.dumps(job),
            "OMP_NUM_THREADS": "1",
        }
        shared |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
        if bits_a_second:  # or NCCL would go around the link
            shared |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
        processes = [
            subprocess.Popen(
                [*prefix, sys.executable, sys.argv[0]],
                env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            )
            for rank, prefix in enumerate(prefixes)
        ]
        try:
            while (codes := [process.poll() for process in processes]) != [0] * ranks:
                if any(codes):
                    sys.exit("a rank failed")
                time.sleep(0.5)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        return json.loads(Path(folder, "result").read_text())


def serve(work: Callable[..., Any]) -> bool:
    """If this process is one of `run_ranks`' ranks, do `work(world, **job)` and return True."""
    if "BENCH_JOB" not in os.environ:
        return False
    folder = os.environ["BENCH_FOLDER"]
    distributed.start(None, dist.FileStore(f"{folder}/store", int(os.environ["WORLD_SIZE"])))
    with torch.no_grad():
        result = work(distributed.world(), **json.loads(os.environ["BENCH_JOB"]))
    if dist.get_rank() == 0:
        Path(folder, "result").write_text(json.dumps(result))
    distributed.finish()
    return True


def transfers_alone(world: Comm, sent_bytes: int) -> Callable[[], None]:
    """Return a function that sends `sent_bytes` to the next rank. gloo's all-to-all would serialise the directions."""
    send, receive = torch.zeros(2, sent_bytes, dtype=torch.uint8, device=world.device)
    return lambda: world.send_recv(
        {(world.rank + 1) % world.size: send}, {(world.rank - 1) % world.size: receive}
    ).wait()
