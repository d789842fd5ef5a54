"""Compare every mesh of a cluster for one request."""

import dataclasses
from typing import NamedTuple

from .deployment import Deployment, Workload
from .fitting import PLACEMENTS, TIE, MemoryFlags, MemoryPlan, choose_placement, plan_request
from .step_cost import StepCost, step_cost


class MeshEstimate(NamedTuple):
    deployment: Deployment
    memory: MemoryPlan
    step: StepCost


def estimate(deployment: Deployment, workload: Workload, flags: MemoryFlags) -> MeshEstimate:
    placement = choose_placement(deployment, [workload], flags)
    memory = plan_request(deployment, placement, workload, flags)
    return MeshEstimate(deployment, memory, step_cost(deployment, placement, workload, memory.residency))


def best_first(deployment: Deployment, workload: Workload, flags: MemoryFlags) -> list[MeshEstimate]:
    """An estimate for each mesh of the deployment's GPUs, whatever degrees it has."""
    gpus = deployment.cluster.gpus
    rows = []
    for cfg in (1, 2) if workload.guided and gpus % 2 == 0 else (1,):
        size = gpus // cfg
        for ulysses in (n for n in range(1, size + 1) if size % n == 0):
            mesh = dataclasses.replace(deployment, ulysses=ulysses, ring=size // ulysses, cfg=cfg)
            rows.append(estimate(mesh, workload, flags))
    tie = TIE * min(row.memory.seconds for row in [row for row in rows if row.memory.fits] or rows)

    def order(row: MeshEstimate) -> tuple[object, ...]:
        """Among ties, the simplest comes first, and then the one that depends least on the links' speed."""
        simplicity = PLACEMENTS.index(row.memory.placement), row.deployment.ring
        return not row.memory.fits, max(row.memory.seconds, tie), *simplicity, row.step.all_to_all_bytes

    return sorted(rows, key=order)


class Split(NamedTuple):
    """The GPUs divided among replicas, each on the best mesh for its share."""

    replicas: int
    best: MeshEstimate

    @property
    def clips_an_hour(self) -> float:
        """A replica starts its next job while the last one's file is finished."""
        plan = self.best.memory
        return self.replicas * 3600 / (plan.seconds - plan.stage_seconds["file"])


def splits(deployment: Deployment, workload: Workload, flags: MemoryFlags) -> list[Split]:
    """Each way to divide the GPUs that fits, the fewest replicas first. No replica straddles nodes needlessly."""
    cluster = deployment.cluster
    found = []
    for gpus in range(cluster.gpus, 0, -1):
        fills_nodes = gpus == cluster.gpus or cluster.per_node % gpus == 0 or gpus % cluster.per_node == 0
        if cluster.gpus % gpus == 0 and fills_nodes:
            share = dataclasses.replace(deployment, cluster=cluster.of_one_replica(gpus))
            found.append(Split(cluster.gpus // gpus, best_first(share, workload, flags)[0]))
    return [split for split in found if split.best.memory.fits]
