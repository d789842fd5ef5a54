"""The one sequence that comes before any rank loads a model: check everything, decide what fits, and download."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .. import launch, topology
from ..extras import require_extra
from ..families import registry
from ..families.base import PROMPTS_AHEAD, CheckedRequest, LoadConfig, compute_dtype
from ..families.generic import preparing
from ..options import backends, spelling
from ..options.declarations import INPUT_OPTIONS, LoadOptions, Request
from ..options.spelling import OptionError, spell
from ..planning.deployment import Deployment, ModelCost, Workload
from ..planning.fitting import MemoryFlags
from ..planning.hardware import Hardware
from ..planning.policy import MemoryPolicy
from ..wan.sparse import Sparse
from ..weights import fingerprints, quantization
from ..weights.files import WeightFiles, check_disk_space
from ..weights.loras import lists
from ..weights.loras.model_loras import ModelLoras
from . import inputs
from .coordinator import Coordinator
from .gpus import fast, machine
from .job import Job
from .resolver import Resolver, new_seed

MakeJobs = Callable[[Resolver, int], list[Job]]
"""Given the resolver and a seed for the requests that have none, which is the same on every rank."""


class Batch(Protocol):
    """Requests that are all known before the model loads."""

    def make_jobs(self, resolver: Resolver, seed: int) -> list[Job]: ...

    def select(self, config: LoadConfig, jobs: list[Job], coordinator: Coordinator) -> list[Job]:
        """The jobs that are to run. If there are none, nothing is downloaded."""


@dataclass(frozen=True)
class PreparedModel:
    config: LoadConfig
    resolver: Resolver
    jobs: list[Job]  # all the jobs of a run, or the default job of a model that stays loaded

    def resolve(self, make_request: Callable[[], Request], coordinator: Coordinator) -> list[Job]:
        """The jobs of a further request, for a model that stays loaded. It is refused if it cannot fit."""

        def make_jobs(resolver: Resolver, seed: int) -> list[Job]:
            jobs = resolver.jobs([inputs.SourcedRequest(make_request())], seed)
            if self.config.memory is not None:
                self.config.memory.check(jobs[0].workload)
            return jobs

        return _resolve(self.resolver, make_jobs, coordinator)


def prepare(
    options: LoadOptions,
    defaults: Request,
    coordinator: Coordinator,
    batch: Batch | None,
    on_accepted: Callable[[LoadConfig, list[Job]], None],
) -> PreparedModel:
    """With no `batch`, the model is prepared to stay loaded, for requests that add to `defaults`.

    `on_accepted` is called once the options and the requests have passed, before the slower checks and the download.
    """
    config = coordinator.run(lambda: configure(options, stays_loaded=batch is None), _config_fields)
    if config.hardware is not None:
        nodes = (Hardware(*node) for node in coordinator.all_gather(config.hardware))
        config = dataclasses.replace(config, hardware=Hardware.weakest(nodes))
    with contextlib.ExitStack() as stack:
        # The GPUs are tried meanwhile, and what they have shown is waited for only when it is needed.
        findings = None if config.hardware is None else stack.enter_context(machine.trying_the_gpus(config))

        def adapted(config: LoadConfig) -> LoadConfig:
            if findings is None or config.free_bytes is not None:
                return config
            found = findings()
            return coordinator.run(lambda: machine.adapt(config, found), _config_fields)

        if config.options.fast:  # its choices are among a job's settings
            config = adapted(config)
        resolver = coordinator.run(lambda: Resolver(config, saves_results=coordinator.rank % config.ranks == 0))
        if batch is None:
            jobs = _resolve(resolver, lambda resolver, seed: [resolver.default_job(defaults, seed)], coordinator)
        else:
            jobs = batch.select(config, _resolve(resolver, batch.make_jobs, coordinator), coordinator)
            if config.replicas == 1 or len(jobs) == 1:  # otherwise no replica knows which of them it will get
                jobs = [dataclasses.replace(job, requests_after=len(jobs) - n) for n, job in enumerate(jobs, 1)]
        if not jobs:
            return PreparedModel(config, resolver, jobs)
        on_accepted(config, jobs)
        if options.ray_address is not None:  # each of its machines does the rest for itself
            return PreparedModel(config, resolver, jobs)
        config = without_unused_denoisers(config, jobs)
        lora_bytes = coordinator.run(lambda: check_weights(config, jobs))
        coordinator.run(lambda: _weights_fields(config, resolver, jobs), lambda fields: fields)
        config = adapted(config)
    # No rank downloads until all have checked the disk, where another's unfinished files would count twice.
    fitted = coordinator.run(lambda: fit(config, jobs, lora_bytes), lambda x: {"the memory plan": x.memory})
    coordinator.run(lambda: download(fitted, jobs))
    return PreparedModel(fitted, resolver, jobs)


def choose_ranks(options: LoadOptions) -> tuple[int, str]:
    """How many ranks there are in all, and their type of device. A process that hands its jobs to Ray needs no GPU."""
    ranks = launch.world_size(options.num_gpus, default=options.dp_size)
    if ranks % options.dp_size:
        raise OptionError("dp_size", f"must divide the number of ranks, which is {ranks}; got {options.dp_size}")
    if options.ray_address is not None:
        return ranks, "cpu"
    return ranks, launch.choose_device(options.device, ranks, registry.is_built_in(options.model_path))


def configure(options: LoadOptions, stays_loaded: bool = False) -> LoadConfig:
    """Check the options against the model's configs and this machine. No weights are downloaded."""
    all_ranks, device = choose_ranks(options)
    ranks = all_ranks // options.dp_size
    left_to_fast = fast.open_options(options)
    keeps_inputs_exact = options.quantization == "none"
    notes = []
    if options.fast and device != "cuda":
        notes.append(f"{spell('fast')}: no effect on CPU")
    options = dataclasses.replace(options.without_none(), fast=options.fast and device == "cuda")
    cfg = 2 if options.enable_cfg_parallel else 1
    _check_mesh(options, ranks, cfg)  # first, since it needs nothing from the hub
    checkpoint, family = registry.locate(options.model_path, options.revision)
    preparing.check_options(family, options, checkpoint)
    if (layer := quantization.by_name(options.quantization)) is not None and layer.extra is not None:
        require_extra(layer.extra)
    checkpoint = checkpoint.with_single_files(options)
    if checkpoint.packed_cost(checkpoint.denoisers) is not None:  # its format is the user's choice already
        left_to_fast = [name for name in left_to_fast if name != "quantization"]
        options = dataclasses.replace(options, quantization="none") if keeps_inputs_exact else options
    loras = ModelLoras.locate(options, checkpoint)
    heads = checkpoint.denoiser_config.get("num_attention_heads")
    heads = heads if isinstance(heads, int) else None  # a UNet's may be a list
    per_node = topology.ranks_per_node() if launch.already_started() else ranks
    backend = backends.our_name(options.attention_backend)
    if options.ray_address is None:
        backend = backends.resolve(backend, device, compute_dtype(device), checkpoint.head_dim)
    degrees = ranks, options.ulysses_degree, options.ring_degree, cfg
    return LoadConfig(
        options,
        family,
        checkpoint,
        loras,
        device,
        (*topology.choose_degrees(*degrees, per_node=per_node, heads=heads), cfg),
        backend,
        stays_loaded,
        spelling.current(),
        Hardware.detect(launch.local_rank_count(all_ranks)) if device == "cuda" else None,
        tuple(left_to_fast),
        tuple(notes),
    )


def trace_for_planning(options: LoadOptions, request: Request) -> tuple[ModelCost, Workload]:
    """The model and the request as they would be on a GPU, whatever this machine has. No weights are downloaded."""
    checkpoint, family = registry.locate(options.model_path, options.revision)
    preparing.check_options(family, options, checkpoint)
    loras = ModelLoras.locate(options, checkpoint)
    config = LoadConfig(options, family, checkpoint, loras, "cuda", (1, 1, 1), "auto", False, spelling.current(), None)
    resolver = Resolver(config, saves_results=False)
    if (job := resolver.default_job(request, seed=0)).total_steps is None:  # a real request will say what is wrong
        job = resolver.job(request.updated({"prompt": job.request.prompt}), seed=0)
    if job.total_steps is None:
        raise OptionError("model_path", f"cannot be planned for: {job.notes[-1]}")
    return preparing.model_cost(family, without_unused_denoisers(config, [job]).checkpoint), job.workload


def check_weights(config: LoadConfig, jobs: Sequence[Job]) -> int:
    """Check the weights from their headers. Returns the bytes of the LoRAs that run beside one denoiser's weights."""
    checkpoint = config.checkpoint
    components, loras = _needed(config, jobs)
    checkpoint.fetch_small_files(components)
    if not loras and registry.is_built_in(config.options.model_path) and not checkpoint.single_files:
        return 0  # which spares the seconds that importing diffusers takes
    from ..weights import components as loader
    from ..weights import denoisers

    loader.check_all(checkpoint, components)
    if not loras:
        return 0
    denoisers.check_loras(checkpoint, config.loras.merged())
    return denoisers.check_loras(checkpoint, config.loras.unmerged())


def fit(config: LoadConfig, jobs: Sequence[Job], lora_bytes: int) -> LoadConfig:
    """Plan the GPUs' memory, and refuse jobs that do not fit it, or a download that does not fit the disk."""
    if config.hardware is not None:
        config = dataclasses.replace(config, memory=_choose_memory(config, config.hardware, jobs, lora_bytes))
    components, loras = _needed(config, jobs)
    check_disk_space([*loras, *_weight_files(config, components)])
    return config


def download(config: LoadConfig, jobs: Sequence[Job]) -> None:
    """The LoRAs come first, because they are small and their values can still be refused."""
    components, loras = _needed(config, jobs)
    for files in loras:
        lists.fetch(files)
    for files in dict.fromkeys(_weight_files(config, components)):
        files.fetch()


def _weight_files(config: LoadConfig, components: Sequence[str]) -> list[WeightFiles]:
    checkpoint = config.checkpoint
    return [checkpoint.weights(name) for name in components if checkpoint.has_weights(name)]


def _needed(config: LoadConfig, jobs: Sequence[Job]) -> tuple[list[str], list[WeightFiles]]:
    """The components and the LoRAs that these jobs load."""
    if not config.stays_loaded and all(job.request.from_latents for job in jobs):
        return ["vae"], []
    return config.checkpoint.components, lists.files_of(config.loras.in_effect())


def without_unused_denoisers(config: LoadConfig, requests: Sequence[CheckedRequest]) -> LoadConfig:
    """A modular pipeline may have a denoiser for each kind of request. One that no request will run is not loaded."""
    checkpoint = config.checkpoint
    used = [request.denoisers_used for request in requests]
    if config.stays_loaded or not checkpoint.is_modular or not all(used):
        return config
    unused = tuple(name for name in checkpoint.denoisers if not any(name in (each or ()) for each in used))
    return dataclasses.replace(config, checkpoint=checkpoint.without(unused), loras=config.loras.without(unused))


def _choose_memory(config: LoadConfig, hardware: Hardware, jobs: Sequence[Job], lora_bytes: int) -> MemoryPolicy:
    options = config.options
    packed = config.checkpoint.packed_cost(config.checkpoint.denoisers, may_use_matmul=options.quantization != "none")
    deployment = Deployment(
        preparing.model_cost(config.family, config.checkpoint),
        hardware.cluster(config.ranks, config.free_bytes),
        *config.degrees,
        quantization=quantization.by_name(options.quantization) or packed,
        fused=hardware.arch >= 80 and options.fuse_norms is not False,
        compiled=options.enable_torch_compile,
        step_cache=options.step_cache is not None,
        lora_bytes=lora_bytes,
        decoder_itemsize=2 if options.vae_precision == "bf16" else 4,
        backend=config.backend,
        wire=options.wire,
        pins_memory=options.pin_cpu_memory,
        sparse=None if options.sparse_attention is None else Sparse(options.sparse_attention),
    )
    keeps_text_encoder = config.stays_loaded or len(jobs) > PROMPTS_AHEAD
    return MemoryPolicy.choose(deployment, MemoryFlags.of(options), [job.workload for job in jobs], keeps_text_encoder)


def _check_mesh(options: LoadOptions, ranks: int, cfg: int) -> None:
    topology.choose_degrees(ranks, options.ulysses_degree, options.ring_degree, cfg)
    if options.tp_size != 1:
        raise OptionError(
            "tp_size", f"must be 1; to divide the weights between GPUs, add {spell('use_fsdp_inference')}"
        )
    if (degree := options.sp_degree) is not None and degree * cfg != ranks:
        raise OptionError(
            "sp_degree",
            f"{degree} needs {spell('num_gpus', degree * cfg * options.dp_size)}, got {ranks * options.dp_size}",
        )


def _resolve(resolver: Resolver, make_jobs: MakeJobs, coordinator: Coordinator) -> list[Job]:
    def fields(jobs: list[Job]) -> dict[str, object]:
        every = [(_comparable(job.request), _loras_fingerprints(job.loras or {})) for job in jobs]
        return _comparable(jobs[0].request) | {"the requests' digest": fingerprints.digest(every)[:16]}

    seed = coordinator.all_gather(new_seed())[0]
    return coordinator.run(lambda: make_jobs(resolver, seed), fields)


def _weights_fields(config: LoadConfig, resolver: Resolver, jobs: Sequence[Job]) -> dict[str, object]:
    """Every node must have the same weights, although under most placements no two ranks ever hold the same tensor."""
    components, loras = _needed(config, jobs)
    needed = {part: x for (component, part), x in resolver.fingerprints.items() if component in (*components, "")}
    needed["the LoRAs"] = fingerprints.digest(_loras_fingerprints(config.loras.in_effect()) if loras else None)
    return {f"the fingerprint of {part}": fingerprint[:12] for part, fingerprint in needed.items()}


def _loras_fingerprints(loras: lists.LoraLists) -> list[str]:
    return [fingerprints.of_weights(lora.files) for each in loras.values() for lora in each]


def _config_fields(config: LoadConfig) -> dict[str, object]:
    return _comparable(config.options) | {"mesh": config.degrees, spell("revision"): config.checkpoint.source.commit}


def _comparable(options: LoadOptions | Request) -> dict[str, Any]:
    """What must be equal on every node. Paths may differ, but the inputs that they hold may not."""
    fields = {}
    for name, value in vars(options).items():
        if name in INPUT_OPTIONS or name == "pipeline_args":
            value = inputs.with_digests(value)
        elif options.options()[name].is_path:
            value = f"given {len(value) if isinstance(value, tuple) else int(bool(value))} times"
        fields[spell(name)] = value
    return fields
