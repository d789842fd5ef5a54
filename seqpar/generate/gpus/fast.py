"""`--fast`: the 8-bit and bfloat16 paths that suit a card and its link. It skips no step and no tile."""

import importlib.util
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ...families.base import Family
from ...options import backends
from ...options.declarations import LoadOptions
from ...options.spelling import spell
from ...planning.deployment import Cluster


class _Row(NamedTuple):
    """The candidates for each option, fastest first. If none can be used, the exact path runs."""

    quantization: tuple[str, ...]
    attention_backend: tuple[str, ...]
    vae_precision: tuple[str, ...] = ("bf16",)


# By the lowest compute capability that each row is for.
_TABLE = {
    0: _Row((), (), ()),  # there are no bfloat16 tensor cores, and our kernels do not run
    80: _Row(("int8",), ("sage", "triton_int8")),  # Ampere has no fp8 matmul
    89: _Row(("int8", "fp8"), ("sage", "triton_int8")),  # int8 is the faster on GeForce cards, and the more accurate
    90: _Row(("fp8",), ("sage",)),  # from Hopper on, exact attention is faster than triton_int8
    100: _Row(("fp8",), ()),
    120: _Row(("int8", "fp8"), ("sage", "triton_int8")),
}
OPTIONS = (*_Row._fields, "wire")


class _Library(NamedTuple):
    name: str  # as the checks before a run know it
    module: str
    advice: str  # if it is not installed


_LIBRARIES = {  # by the candidate that needs each
    ("quantization", "int8"): _Library("int8", "comfy_kitchen", "install seqpar with its `int8` extra"),
    ("attention_backend", "sage"): _Library("sage", "sageattention", "build SageAttention 2 from its source"),
    ("attention_backend", "triton_int8"): _Library("triton", "triton", "install Triton"),
}


class Job(NamedTuple):
    """What the choice depends on."""

    cluster: Cluster
    sequence_ranks: int
    head_dim: int


class Choice(NamedTuple):
    values: dict[str, str]  # by option
    notes: list[str]  # for the log


def open_options(options: LoadOptions) -> list[str]:
    """The options that are left to `--fast`, since they were not given."""
    names = [name for name in OPTIONS if options.fast and getattr(options, name) is None]
    names_a_backend = backends.our_name(None) != "auto"  # through SEQPAR_BACKEND
    return [name for name in names if not (name == "attention_backend" and names_a_backend)]


def candidates(names: Collection[str], family: Family, job: Job) -> dict[str, list[str]]:
    """For each of these options, the values that suit the job, fastest first."""
    cluster = job.cluster
    row = _TABLE[max(lowest for lowest in _TABLE if lowest <= cluster.gpu.arch)]
    attention = [name for name in row.attention_backend if backends.takes(name, cluster.gpu.arch, job.head_dim)]
    if family.follows_tokens:  # SageAttention takes no mask, which such a model may pass
        attention = [name for name in attention if name != "sage"]
    # Over NVLink, attention's transfers are too short to be worth rounding.
    has_slow_link = job.sequence_ranks > 1 and not (cluster.gpu.nvlink and job.sequence_ranks <= cluster.per_node)
    every = {
        "quantization": list(row.quantization),
        "attention_backend": attention,
        "wire": ["int8"] if has_slow_link else [],
        "vae_precision": list(row.vae_precision),
    }
    return {name: values for name, values in every.items() if name in names and name not in family.refused_options}


def libraries_to_try(options: Mapping[str, list[str]]) -> list[str]:
    needed = (_LIBRARIES.get((name, value)) for name, values in options.items() for value in values)
    return [library.name for library in needed if library is not None and _is_installed(library)]


def choose(options: Mapping[str, list[str]], problems: Mapping[str, str]) -> Choice:
    """Take each option's first candidate whose library works. `problems` are what the libraries' checks have found."""
    values = {}
    hints = []
    for name, each in options.items():
        for value in each:
            if (obstacle := _obstacle(_LIBRARIES.get((name, value)), problems)) is None:
                values[name] = value
                break
            hints.append(f"{spell('fast')} would use {spell(name, value)}: {obstacle}")
    chosen = ", ".join(spell(name, value) for name, value in values.items())
    return Choice(values, [f"{spell('fast')} chose {chosen or 'nothing for this card and these options'}", *hints])


def _obstacle(library: _Library | None, problems: Mapping[str, str]) -> str | None:
    if library is None:
        return None
    return problems.get(library.name) if _is_installed(library) else library.advice


def _is_installed(library: _Library) -> bool:
    return importlib.util.find_spec(library.module) is not None
