"""What this machine's GPUs and host memory allow, found without creating a CUDA context."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from .. import topology
from .deployment import Cluster
from .gpus import gpu_like

_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Hardware(NamedTuple):
    gpu_bytes: int
    gpu_name: str
    arch: int  # the compute capability, such as 89
    nvlink: bool
    host_bytes: int
    ranks_per_node: int

    @staticmethod
    def detect(ranks_per_node: int) -> "Hardware":
        """The smallest of the GPUs that this node's ranks take. `mem_get_info` would leave a context on each."""
        cards = map(torch.cuda.get_device_properties, range(min(ranks_per_node, torch.cuda.device_count())))
        card = min(cards, key=lambda card: card.total_memory)
        nvlink = ranks_per_node > 1 and topology.has_nvlink()
        return Hardware(
            card.total_memory, card.name, 10 * card.major + card.minor, nvlink, _host_bytes(), ranks_per_node
        )

    @staticmethod
    def weakest(nodes: Iterable["Hardware"]) -> "Hardware":
        """What every node can do, so that all the ranks make the same plan."""
        gpu_bytes, names, archs, nvlink, host_bytes, ranks = zip(*sorted(nodes))
        return Hardware(gpu_bytes[0], names[0], min(archs), all(nvlink), min(host_bytes), max(ranks))

    def cluster(self, ranks: int, free_bytes: int | None = None) -> Cluster:
        """As a replica of so many `ranks` sees it."""
        gpu = dataclasses.replace(gpu_like(self.gpu_name, self.arch, self.nvlink), memory=self.gpu_bytes)
        cluster = Cluster(gpu, ranks, self.ranks_per_node, host_memory=self.host_bytes, free_memory=free_bytes)
        return cluster.of_one_replica(ranks)


def _host_bytes() -> int:
    import psutil  # it is not installed with the library alone

    limits = [int(text) for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()).isdigit()]
    return min([psutil.virtual_memory().total, *limits])
