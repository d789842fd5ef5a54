"""A real Ray cluster on loopback, with no dashboard and no usage statistics (see `__init__.py`).

Its head takes no replica.
"""

import os
import signal
from unittest import mock

import psutil

from seqpar import launch

_NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20, "include_dashboard": False}


class RayCluster:
    def __init__(self, nodes, cpus=1):
        self._cpus = cpus
        self._on_sigterm = signal.getsignal(signal.SIGTERM)  # which Ray replaces
        self._environment = mock.patch.dict(os.environ, launch.import_path())
        self._environment.start()
        from ray.cluster_utils import Cluster

        self._cluster = Cluster(initialize_head=True, head_node_args=_NODE | {"num_cpus": 0})
        self.address = self._cluster.address
        self.nodes = []
        for _ in range(nodes):
            self.add_node()

    def add_node(self):
        self.nodes.append(self._cluster.add_node(num_cpus=self._cpus, **_NODE))

    def remove_node(self, index):
        self._cluster.remove_node(self.nodes.pop(index), allow_graceful=False)

    def ranks(self, count):
        """Those of the replica on the oldest node."""
        raylet = psutil.Process(self.nodes[0].all_processes["raylet"][0].process.pid)
        (actor,) = (child for child in raylet.children() if child.name().startswith("ray::Replica"))
        return sorted(actor.children(recursive=True), key=lambda process: (process.create_time(), process.pid))[-count:]

    def close(self):
        self._cluster.shutdown()
        self._environment.stop()
        signal.signal(signal.SIGTERM, self._on_sigterm)
