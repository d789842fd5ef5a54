"""The traffic and the time of one denoising step, on one rank of a mesh."""

from typing import NamedTuple

from ..weights.placement import WeightPlacement
from .deployment import Deployment, Workload
from .gpus import HOST_LINK
from .model_sizes import TEXT_TOKENS

_FP8_SPEEDUP = 1.5  # of the linear layers, net of quantising their inputs: what published runs of Wan imply


class StepCost(NamedTuple):
    all_to_all_bytes: int  # each of these is sent by one GPU in one step
    ring_bytes: int
    weight_bytes: int
    seconds: float


def step_cost(deployment: Deployment, placement: WeightPlacement, workload: Workload) -> StepCost:
    model, cluster, ulysses, ring = deployment.model, deployment.cluster, deployment.ulysses, deployment.ring
    gpu, passes = cluster.gpu, 2 // deployment.cfg if workload.guided else 1
    links = cluster.link(ulysses), cluster.link(ulysses * ring)
    attention = deployment.attention(workload)
    own, dim = attention.lengths[0], model.dim

    matmuls = 2 * own * (6 * dim**2 + 2 * dim * model.ffn_dim) + 4 * TEXT_TOKENS * dim * (dim + own)
    compute = matmuls / (gpu.matmul * (_FP8_SPEEDUP if deployment.fp8_matmuls else 1))
    compute += attention.seconds(gpu.attention_rate(deployment.backend), *links, one_link=links[0] == links[1])
    compute += attention.copied_bytes() / gpu.bandwidth
    moves_weights = placement in ("sharded", "streamed")
    gathered = deployment.slice_bytes * (cluster.gpus - 1) if moves_weights else 0
    fetch = fetch_seconds(deployment, from_host=placement == "streamed") if moves_weights else 0

    scattered, passed_on = (model.layers * n for n in attention.sent_bytes())
    # Once a pass, each rank sends the others 24 bytes to agree on the call and, at the end, its tokens of the output.
    output, peers = 2 * own * 4 * model.out_channels, ulysses * ring - 1
    scattered += peers * (24 + output)
    seconds = passes * model.layers * max(compute, fetch)
    return StepCost(passes * scattered, passes * passed_on, passes * model.layers * gathered, seconds)


def fetch_seconds(deployment: Deployment, from_host: bool) -> float:
    """How long one block's weights take to become whole on every GPU."""
    cluster, own = deployment.cluster, deployment.slice_bytes
    return own * (cluster.gpus - 1) / cluster.link(cluster.gpus) + (own / HOST_LINK if from_host else 0)
