"""The traffic and the time of one denoising step, on one rank of a mesh. Each is the mean over a request's steps."""

import math
from typing import NamedTuple

from ..weights.placement import WeightPlacement
from ..weights.streaming import Residency
from .attention_cost import AttentionCost
from .denoiser_memory import least_residency
from .deployment import Deployment, Workload
from .gpus import HOST_LINK, UNPINNED_LINK


class StepCost(NamedTuple):
    all_to_all_bytes: int  # each of these is sent by one GPU in one step
    ring_bytes: int
    weight_bytes: int
    parts: dict[str, float]  # the seconds of each kind of work, and of the transfers that no work hides

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


class _Call(NamedTuple):
    """One call of attention."""

    kernel_seconds: float
    waiting_seconds: float
    link_seconds: float  # for which the link is busy, whether or not a kernel runs meanwhile
    copied_bytes: float
    all_to_all_bytes: float
    ring_bytes: float


def step_cost(
    deployment: Deployment, placement: WeightPlacement, workload: Workload, residency: Residency | None = None
) -> StepCost:
    cluster, work = deployment.cluster, deployment.model.step_work(deployment, workload)
    call = _mean_call(deployment, workload)
    parts = {  # of one pass
        "attention": work.attentions * call.kernel_seconds,
        "linear layers": work.matmul_flop / deployment.matmul_rate,
        "element-wise": (work.moved_bytes + work.attentions * call.copied_bytes) / cluster.gpu.bandwidth,
        "exchange": work.attentions * call.waiting_seconds,
    }
    # Weights come over the link that attention uses, so they hide only in the time for which that is idle.
    idle_link = max(sum(parts.values()) - work.attentions * call.link_seconds, 0)
    fetch = _fetch_seconds(deployment, from_host=placement != "sharded")
    passes = _fetches(deployment, placement, residency, work.passes * workload.steps)
    parts["weights"] = sum(share * max(blocks * fetch - idle_link, 0) for share, blocks in passes)
    gathered = sum(share * blocks for share, blocks in passes) * deployment.slice_bytes * (cluster.gpus - 1)

    scattered, passed_on = work.attentions * call.all_to_all_bytes, work.attentions * call.ring_bytes
    # Once a pass, each rank sends the others 24 bytes to agree on the call and, at the end, its tokens of the output.
    scattered += (deployment.ulysses * deployment.ring - 1) * (24 + work.output_bytes)
    sent = [round(work.passes * size) for size in (scattered, passed_on, gathered)]
    return StepCost(sent[0], sent[1], sent[2], {name: work.passes * seconds for name, seconds in parts.items()})


def _mean_call(deployment: Deployment, workload: Workload) -> _Call:
    dense = _call(deployment, deployment.attention(workload))
    settings, attention = deployment.sparse, deployment.sparse_attention(workload)
    if settings is None or attention is None:
        return dense
    steps, layers = max(workload.steps, 1), deployment.model.layers
    sparse_steps = sum(step / steps >= settings.dense_steps for step in range(steps))
    share = sparse_steps / steps * max(layers - settings.dense_layers, 0) / layers
    return _Call(*((1 - share) * a + share * b for a, b in zip(dense, _call(deployment, attention))))


def _call(deployment: Deployment, attention: AttentionCost) -> _Call:
    cluster, gpu = deployment.cluster, deployment.cluster.gpu
    links = cluster.link(deployment.ulysses), cluster.link(deployment.ulysses * deployment.ring)
    rate = gpu.attention_rate(attention.backend) * (1 if attention.keep is None else gpu.tile_share)
    kernels = attention.seconds(rate, math.inf, math.inf, one_link=True)
    waiting = attention.seconds(rate, *links, one_link=links[0] == links[1]) - kernels
    sent = attention.sent_bytes()
    return _Call(kernels, waiting, sent[0] / links[0] + sent[1] / links[1], attention.copied_bytes(), *sent)


def _fetches(
    deployment: Deployment, placement: WeightPlacement, residency: Residency | None, passes: float
) -> list[tuple[float, int]]:
    """For an expert's first pass and for its later ones: their share of a request's passes, and the blocks fetched."""
    if placement == "resident":
        return []
    experts, layers = deployment.model.experts, deployment.model.layers
    resident, _, is_lasting = residency or least_residency(deployment, placement)
    never_leave = 0 if not is_lasting else resident if experts == 1 else max(resident - layers, 0)
    first = min(experts / max(passes, 1), 1)
    return [(first, layers - never_leave), (1 - first, max(layers - resident, 0))]


def _fetch_seconds(deployment: Deployment, from_host: bool) -> float:
    """How long one block's weights take to become whole on every GPU."""
    cluster, own = deployment.cluster, deployment.slice_bytes
    host_link = HOST_LINK if deployment.pins_memory else UNPINNED_LINK
    return own * (cluster.gpus - 1) / cluster.link(cluster.gpus) + (own / host_link if from_host else 0)
