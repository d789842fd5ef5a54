"""Apply the planner's choices to this machine, and refuse what cannot fit before anything large is downloaded."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from seqpar_kernels.errors import UsageError

from .. import launch
from ..logs import log
from ..options.spelling import spell
from ..weights.placement import WeightPlacement
from ..weights.quantization import QUANTIZATIONS
from . import denoiser_memory, fitting
from .deployment import Deployment, Workload
from .fitting import PLACEMENT_OPTIONS, MemoryFlags, MemoryPlan, gigabytes


@dataclass(frozen=True)
class MemoryPolicy:
    """How a model is kept within its GPUs. Every rank holds an equal one, so all choose alike for each request."""

    deployment: Deployment
    flags: MemoryFlags
    stays_loaded: bool
    placement: WeightPlacement  # the one to load the weights in

    @staticmethod
    def choose(
        deployment: Deployment, flags: MemoryFlags, workloads: Sequence[Workload], stays_loaded: bool
    ) -> "MemoryPolicy":
        """`workloads` are all the requests of a run, or the default request of a model that stays loaded."""
        placement = fitting.choose_placement(deployment, set(workloads), flags)
        policy = MemoryPolicy(deployment, flags, stays_loaded, placement)
        if stays_loaded:
            policy = dataclasses.replace(policy, placement=policy.plan(workloads[0]).placement)
            if policy.placement not in flags.placements:
                _warn("the weights are streamed from the host, since the memory flags leave no room to stay loaded")
        last = max((index for index, workload in enumerate(workloads) if workload.steps), default=0)
        for workload, is_last in dict.fromkeys((x, index >= last) for index, x in enumerate(workloads)):
            policy.check(workload, is_last)
        return policy

    def plan(self, workload: Workload, is_last: bool = True, placement: WeightPlacement | None = None) -> MemoryPlan:
        """For one request, with the weights in `placement` or as they were loaded.

        A model that stays loaded starts to stream its weights when a request is too large for anything else.
        """

        def under(placement: WeightPlacement) -> MemoryPlan:
            return fitting.plan_request(self.deployment, placement, workload, self.flags, self.stays_loaded, is_last)

        plan = under(placement or self.placement)
        may_stream = self.stays_loaded and ("streamed" in self.flags.placements or self.flags.max_gpu_memory is None)
        return streamed if not plan.fits and may_stream and (streamed := under("streamed")).fits else plan

    def check(self, workload: Workload, is_last: bool = True) -> None:
        """Refuses a request that cannot fit. If memory flags were given and no budget, it only warns of one."""
        if (plan := self.plan(workload, is_last)).fits:
            return
        message = f"{self._shortfall(workload, plan)}; {self._advice(workload, plan, is_last)}"
        is_strict = self.flags == MemoryFlags() or self.flags.max_gpu_memory is not None
        # A trace is less certain than a family's formulas, so the card itself is the limit unless a budget was given.
        fits_card = plan.fits_host and plan.gpu_bytes <= self.deployment.free_bytes
        may_try = workload.trace is not None and fits_card and self.flags.max_gpu_memory is None
        if (is_strict and not may_try) or not self._weights_load(plan):
            raise UsageError(message)
        _warn(message)

    def _weights_load(self, plan: MemoryPlan) -> bool:
        """Whether the transformers' weights alone fit, in the card's free memory and on the host."""
        deployment, cluster, experts = self.deployment, self.deployment.cluster, self.deployment.model.experts
        on_gpu = denoiser_memory.idle_weight_bytes(deployment, plan.placement)
        if plan.placement == "parked":
            on_gpu = denoiser_memory.idle_weight_bytes(deployment, "resident") // experts
        on_host = denoiser_memory.host_weight_bytes(deployment, plan.placement)
        return "denoise" not in plan.stages or (on_gpu <= deployment.free_bytes and on_host <= cluster.host_memory)

    def _shortfall(self, workload: Workload, plan: MemoryPlan) -> str:
        cluster = self.deployment.cluster
        what = "an image of" if workload.frames == 1 else f"a video of {workload.frames} frames at"
        video = f"{what} {workload.width}x{workload.height}"
        if plan.fits_gpu:
            need = gigabytes(plan.host_bytes)
            limit = gigabytes(cluster.host_memory)
            return f"{video} needs {need} GB of host memory with the weights offloaded, and this machine has {limit}"
        stage = max(plan.needs, key=plan.needs.__getitem__)
        need = gigabytes(plan.needs[stage])
        limit = gigabytes(self.flags.budget(self.deployment))
        card = f"{gigabytes(self.deployment.free_bytes)} of the card's {gigabytes(cluster.gpu.memory)} GB are free"
        return f"{video} needs {need} GB on each GPU in the {stage} stage, and the budget is {limit} GB ({card})"

    def _advice(self, workload: Workload, plan: MemoryPlan, is_last: bool) -> str:
        """The changes of flags that are each modelled to make the request fit."""
        deployment, cluster = self.deployment, self.deployment.cluster
        free = MemoryFlags(self.flags.max_gpu_memory)

        def fitted(deployment: Deployment, flags: MemoryFlags) -> MemoryPlan | None:
            placement = fitting.choose_placement(deployment, [workload], flags)
            plan = fitting.plan_request(deployment, placement, workload, flags, self.stays_loaded, is_last)
            return plan if plan.fits else None

        remedies = [f"ask for less with {spell('num_frames')}, {spell('height')} or {spell('width')}"]
        if unforced := fitted(deployment, free):
            given = [spell(name) for name, x in vars(self.flags).items() if x is not None and name != "max_gpu_memory"]
            switch = PLACEMENT_OPTIONS.get(unforced.placement)
            instead = (
                f", which lets seqpar choose {spell(switch)}" if switch and unforced.placement != plan.placement else ""
            )
            remedies.append(f"leave out {' and '.join(given)}{instead}")
        if plan.fits_host and plan.gpu_bytes <= deployment.free_bytes:
            enough = float(f"{1.01 * plan.gpu_bytes / 1e9:.3g}")
            remedies.append(f"pass {spell('max_gpu_memory', enough)}")
        for factor in () if unforced else (2, 4, 8):
            gpus = factor * cluster.gpus
            more = dataclasses.replace(cluster, gpus=gpus, per_node=max(cluster.per_node, min(gpus, 8)))
            if fitted(dataclasses.replace(deployment, cluster=more, ulysses=factor * deployment.ulysses), free):
                remedies.append(f"use {spell('num_gpus', gpus)}")
                break
        if not unforced and fitted(dataclasses.replace(deployment, quantization=QUANTIZATIONS["fp8"]), free):
            remedies.append(f"add {spell('quantization', 'fp8')}, which is lossy")
        if workload.trace is not None and max(plan.needs, key=plan.needs.__getitem__) in ("encode", "decode"):
            remedies += [f"add {spell('vae_tiling')}, which is lossy"] if plan.decode_bands == 1 else []
        return ", or ".join(remedies)


def _warn(message: str) -> None:
    if launch.is_rank_zero():
        log.warning("seqpar: warning: %s", message)
