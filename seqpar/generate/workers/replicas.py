"""A model that has been prepared, with the `Workers` of its replicas. Every front end starts here."""

import contextlib
from collections.abc import Callable

from ... import launch
from ...comm import distributed
from ...extras import require_extra
from ...families.base import LoadConfig
from ...options.declarations import LoadOptions, Request
from ...options.spelling import OptionError
from ..coordinator import Coordinator, RankCoordinator
from ..job import Job
from ..prepare import Batch, choose_ranks, prepare
from .base import Workers
from .in_process import InProcessWorkers
from .spawned import SpawnedWorkers

STALL_SECONDS = 600


class Replicas:
    """The constructor checks the options and downloads the model. Each of `workers` loads it when it is started.

    With a `batch`, all of `jobs` are run, and each component is freed after its last use. Without one, the model stays
    loaded for any request, `defaults` apply to each, and `jobs` holds only the job that they describe.
    Under torchrun, `workers` has only this rank's own replica.
    """

    def __init__(
        self, options: LoadOptions, defaults: Request, batch: Batch | None = None, stall_timeout: float = STALL_SECONDS
    ) -> None:
        self.defaults = defaults
        self.workers: list[Workers] = []
        self.expected = 1  # how many of them must start before the first job
        self.coordinator = _coordinator(options, batch)
        self._options = options
        self._stall_timeout = stall_timeout
        self._stack = contextlib.ExitStack()
        self._stack.callback(self.coordinator.close)
        try:
            self._model = prepare(options, defaults, self.coordinator, batch, self._make_workers)
            self.config, self.resolver, self.jobs = self._model.config, self._model.resolver, self._model.jobs
            self.checker = self.resolver.checker
            if self.jobs and options.warmup:  # which runs the first job's request
                first = self.coordinator.run(lambda: self.resolver.read_inputs(self.jobs[0]))
                self.jobs[0] = self.coordinator.run(lambda: self.resolver.with_inputs_read(self.jobs[0], first))
            for workers in self.workers:
                workers.assign(self.config, self.jobs)
        except BaseException:
            self.close()
            raise

    @property
    def needs_queue(self) -> bool:
        """Whether jobs go to `workers` through a `ReplicaQueue`. Otherwise the caller's own thread can run them."""
        return len(self.workers) > 1 or self._options.ray_address is not None

    def resolve(self, make_request: Callable[[], Request]) -> list[Job]:
        """The jobs of a further request, one for each output. A bad request raises ValueError."""
        return self._model.resolve(make_request, self.coordinator)

    def close(self) -> None:
        self._stack.close()

    def _make_workers(self, config: LoadConfig, jobs: list[Job]) -> None:
        """It is called before the weights are checked and downloaded, so that the ranks can start meanwhile."""
        count = self.expected = config.replicas if config.stays_loaded else min(config.replicas, len(jobs))
        if self._options.ray_address is not None:
            from . import on_ray

            cluster = self._stack.enter_context(contextlib.closing(on_ray.Cluster(self._options, config)))
            self.expected = min(count, cluster.capacity)
            for _ in range(count):
                self._add(on_ray.RayWorkers(cluster, self._stall_timeout))
        elif launch.already_started() or (config.ranks * config.replicas == 1 and not config.stays_loaded):
            self._add(InProcessWorkers(self.coordinator))
        else:
            for replica in range(count):
                self._add(SpawnedWorkers(config, replica, self._stall_timeout))

    def _add(self, workers: Workers) -> None:
        self.workers.append(self._stack.enter_context(contextlib.closing(workers)))


def _coordinator(options: LoadOptions, batch: Batch | None) -> Coordinator:
    if options.ray_address is not None:
        require_extra("ray")
    if not launch.already_started():
        return Coordinator()
    if options.ray_address is not None:
        raise OptionError("ray_address", "places ranks of its own, so start this program once, not under a launcher")
    if options.dp_size > 1 and batch is None:
        reason = "since every rank makes the same calls; run the program once, and it starts its own ranks"
        raise OptionError("dp_size", f"must be 1 for a Generator under torchrun or srun, {reason}")
    _, device = choose_ranks(options)
    distributed.start(launch.duration(options.dist_timeout), device=device)
    return RankCoordinator(device)
