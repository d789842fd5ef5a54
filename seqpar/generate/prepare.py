"""The one sequence that comes before any rank loads a model: check everything, decide what fits, and download."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from .. import launch, topology
from ..families import registry
from ..families.base import LoadConfig, compute_dtype
from ..options import backends, spelling
from ..options.declarations import LoadOptions, Request
from ..options.spelling import OptionError, spell
from ..planning.hardware import Hardware
from ..weights.files import check_disk_space
from .coordinator import Coordinator
from .job import Job
from .resolver import Resolver, new_seed

MakeJobs = Callable[[Resolver, int], list[Job]]
"""Given the resolver and a seed for the requests that have none, which is the same on every rank."""


@dataclass(frozen=True)
class PreparedModel:
    config: LoadConfig
    resolver: Resolver
    jobs: list[Job]  # all the jobs of a run, or the default job of a model that stays loaded

    def resolve(self, make_request: Callable[[], Request], coordinator: Coordinator) -> Job:
        """A further job for a model that stays loaded. It is refused if it cannot fit."""

        def make_jobs(resolver: Resolver, seed: int) -> list[Job]:
            job = resolver.job(make_request(), seed)
            if self.config.memory is not None:
                self.config.memory.check(job.workload)
            return [job]

        return _resolve(self.resolver, make_jobs, coordinator)[0]


def prepare(options: LoadOptions, make_jobs: MakeJobs, stays_loaded: bool, coordinator: Coordinator) -> PreparedModel:
    config = coordinator.run(lambda: configure(options, stays_loaded), _config_fields)
    if config.hardware is not None:
        nodes = (Hardware(*node) for node in coordinator.all_gather(config.hardware))
        config = dataclasses.replace(config, hardware=Hardware.weakest(nodes))
    resolver = coordinator.run(lambda: Resolver(config, saves_results=launch.is_rank_zero()))
    jobs = _resolve(resolver, make_jobs, coordinator)
    fitted = coordinator.run(lambda: fit_and_download(config, jobs), lambda x: {"the memory plan": x.memory})
    return PreparedModel(fitted, resolver, jobs)


def choose_ranks(options: LoadOptions) -> tuple[int, str]:
    """How many ranks there are, and their type of device."""
    ranks = launch.world_size(options.num_gpus)
    return ranks, launch.choose_device(options.device, ranks, registry.is_built_in(options.model_path))


def configure(options: LoadOptions, stays_loaded: bool = False) -> LoadConfig:
    """Check the options against the model's configs and this machine. No weights are downloaded."""
    ranks, device = choose_ranks(options)
    cfg = 2 if options.enable_cfg_parallel else 1
    _check_mesh(options, ranks, cfg)  # first, since it needs nothing from the hub
    checkpoint, family = registry.locate(options.model_path, options.revision)
    family.check_options(options, checkpoint)
    sizes = (checkpoint.denoiser_config.get(name) for name in ("num_attention_heads", "attention_head_dim"))
    heads, head_dim = (size if isinstance(size, int) else None for size in sizes)  # a UNet's may be lists
    per_node = topology.ranks_per_node() if launch.already_started() else ranks
    degrees = ranks, options.ulysses_degree, options.ring_degree, cfg
    return LoadConfig(
        options,
        family,
        checkpoint,
        family.denoiser_files(options, checkpoint),
        device,
        (*topology.choose_degrees(*degrees, per_node=per_node, heads=heads), cfg),
        backends.resolve(options.attention_backend, device, compute_dtype(device), head_dim or 128),
        stays_loaded,
        spelling.current(),
        Hardware.detect(launch.local_rank_count(ranks)) if device == "cuda" else None,
    )


def fit_and_download(config: LoadConfig, jobs: Sequence[Job]) -> LoadConfig:
    """The weights are downloaded only once their headers have been checked and they are known to fit."""
    checkpoint = config.checkpoint
    only_decodes = not config.stays_loaded and all(job.request.from_latents for job in jobs)
    components = ["vae"] if only_decodes else checkpoint.components
    small = [name for name in components if not checkpoint.has_weights(name)]
    checkpoint.source.fetch([], [f"{name}/*.{kind}" for name in small for kind in ("json", "txt", "model", "jinja")])
    files = []
    for name in filter(checkpoint.has_weights, components):
        files += config.denoiser_files[name].all_files if name in config.denoiser_files else [checkpoint.weights(name)]
    sizes = config.family.check_weights(config, components)
    if config.hardware is not None:
        config = config.family.fit(config, jobs, sizes)
    check_disk_space(files)
    for each in dict.fromkeys(files):
        each.fetch()
    return config


def _check_mesh(options: LoadOptions, ranks: int, cfg: int) -> None:
    topology.choose_degrees(ranks, options.ulysses_degree, options.ring_degree, cfg)
    if options.tp_size != 1:
        raise OptionError(
            "tp_size", f"must be 1; to divide the weights between GPUs, add {spell('use_fsdp_inference')}"
        )
    if (degree := options.sp_degree) is not None and degree * cfg != ranks:
        raise OptionError("sp_degree", f"{degree} needs {spell('num_gpus', degree * cfg)}, got {ranks}")


def _resolve(resolver: Resolver, make_jobs: MakeJobs, coordinator: Coordinator) -> list[Job]:
    def fields(jobs: list[Job]) -> dict[str, object]:
        every = repr([_comparable(job.request) for job in jobs]).encode()
        return _comparable(jobs[0].request) | {"the requests' digest": hashlib.sha256(every).hexdigest()[:16]}

    seed = coordinator.all_gather(new_seed())[0]
    return coordinator.run(lambda: make_jobs(resolver, seed), fields)


def _config_fields(config: LoadConfig) -> dict[str, object]:
    return _comparable(config.options) | {"mesh": config.degrees, spell("revision"): config.checkpoint.source.commit}


def _comparable(options: LoadOptions | Request) -> dict[str, Any]:
    """What must be equal on every node. Paths may differ, but the images that they hold may not."""
    fields = {}
    for name, value in vars(options).items():
        if isinstance(value, Image):
            value = f"an image with digest {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
        elif "path" in name or name == "from_latents":
            value = f"given {len(value) if isinstance(value, tuple) else int(bool(value))} times"
        fields[spell(name)] = value
    return fields
