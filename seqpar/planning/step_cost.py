"""The traffic and the time of one denoising step, on one rank of a mesh."""

from typing import NamedTuple

from ..weights.placement import WeightPlacement
from .deployment import Deployment, Workload
from .gpus import HOST_LINK


class StepCost(NamedTuple):
    all_to_all_bytes: int  # each of these is sent by one GPU in one step
    ring_bytes: int
    weight_bytes: int
    seconds: float


def step_cost(deployment: Deployment, placement: WeightPlacement, workload: Workload) -> StepCost:
    model, cluster, ulysses, ring = deployment.model, deployment.cluster, deployment.ulysses, deployment.ring
    gpu = cluster.gpu
    links = (cluster.link(ulysses), cluster.link(ulysses * ring))
    work = model.step_work(deployment, workload)
    attention = deployment.attention(workload)

    attending = attention.seconds(gpu.attention_rate(deployment.backend), *links, one_link=links[0] == links[1])
    compute = work.matmul_flop / deployment.matmul_rate
    compute += work.attentions * (attending + attention.copied_bytes() / gpu.bandwidth)
    moves_weights = placement in ("sharded", "streamed")
    gathered = model.layers * deployment.slice_bytes * (cluster.gpus - 1) if moves_weights else 0
    fetch = model.layers * fetch_seconds(deployment, from_host=placement == "streamed") if moves_weights else 0

    scattered, passed_on = (work.attentions * n for n in attention.sent_bytes())
    # Once a pass, each rank sends the others 24 bytes to agree on the call and, at the end, its tokens of the output.
    scattered += (ulysses * ring - 1) * (24 + work.output_bytes)
    sent = [round(work.passes * size) for size in (scattered, passed_on, gathered)]
    return StepCost(sent[0], sent[1], sent[2], work.passes * max(compute, fetch))


def fetch_seconds(deployment: Deployment, from_host: bool) -> float:
    """How long one block's weights take to become whole on every GPU."""
    cluster, own = deployment.cluster, deployment.slice_bytes
    return own * (cluster.gpus - 1) / cluster.link(cluster.gpus) + (own / HOST_LINK if from_host else 0)
