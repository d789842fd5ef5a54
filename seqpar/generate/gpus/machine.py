"""Adapt a model's options to this machine's GPUs: refuse what cannot run on them, and make `--fast`'s choices."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from ... import launch
from ...families.base import LoadConfig
from ...options.spelling import OptionError, spell
from . import fast, preflight
from .preflight import Findings

_NEED_TRITON = ("triton", "triton_int8", "sage")  # of the attention backends


@contextlib.contextmanager
def trying_the_gpus(config: LoadConfig) -> Iterator[Callable[[], Findings]]:
    """Start the checks of the GPUs, and yield a function that returns their findings. Every rank must call it."""
    assert config.hardware is not None
    libraries = dict.fromkeys(["triton", *fast.libraries_to_try(_fast_candidates(config))])
    trial = preflight.Trial(config.degrees, config.options.dist_timeout, config.family.follows_tokens, tuple(libraries))
    if launch.already_started() or (config.ranks * config.replicas == 1 and not config.stays_loaded):
        yield lambda: preflight.run_here(trial)
        return
    with contextlib.ExitStack() as stack:
        shares = (launch.replica_environment(n, config.replicas, config.ranks, "cuda") for n in range(config.replicas))
        trials = [stack.enter_context(contextlib.closing(preflight.TrialProcesses(trial, each))) for each in shares]
        yield lambda: Findings.of_all([each.findings() for each in trials])


def adapt(config: LoadConfig, findings: Findings) -> LoadConfig:
    """The config as it will run. It no longer has `fast`, but the options that `fast` chose."""
    assert config.hardware is not None
    options = config.options
    notes = list(config.notes)
    changes: dict[str, Any] = {}
    if (problem := findings.problems.get("triton")) is not None:
        _refuse_what_needs_triton(config, problem)
        if options.fuse_norms is None:
            changes["fuse_norms"] = False
            notes.append(f"seqpar's fused kernels are off, which costs time and memory: {problem}")
    if config.ranks > 1 and not config.hardware.nvlink and (problem := preflight.shared_memory_problem()) is not None:
        notes.append(problem)
    if options.fast:
        choice = fast.choose(_fast_candidates(config), findings.problems)
        changes |= choice.values | {"fast": False}
        notes += choice.notes
    options = dataclasses.replace(options, **changes)
    return dataclasses.replace(
        config,
        options=options,
        loras=config.loras.for_options(options, config.checkpoint),
        backend=changes.get("attention_backend", config.backend),
        free_bytes=findings.free_bytes,
        notes=tuple(notes),
    )


def _refuse_what_needs_triton(config: LoadConfig, problem: str) -> None:
    for name in ("enable_torch_compile", "fuse_norms"):
        if getattr(config.options, name):
            raise OptionError(name, f"cannot run here: {problem}")
    if config.backend in _NEED_TRITON:
        raise OptionError("attention_backend", f"{config.backend} cannot run here: {problem}")
    if config.options.sparse_attention is not None and config.backend != "fa4":
        raise OptionError("sparse_attention", f"needs Triton, or {spell('attention_backend', 'fa4')}: {problem}")


def _fast_candidates(config: LoadConfig) -> dict[str, list[str]]:
    assert config.hardware is not None
    cluster = config.hardware.cluster(config.ranks)
    ulysses, ring, _ = config.degrees
    job = fast.Job(cluster, ulysses * ring, config.checkpoint.head_dim)
    return fast.candidates(config.left_to_fast, config.family, job)
