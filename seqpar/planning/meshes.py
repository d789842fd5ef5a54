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
