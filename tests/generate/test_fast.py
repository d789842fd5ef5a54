"""What `--fast` chooses, and what is refused before the download when the GPUs' checks find a problem."""

import dataclasses
import importlib.util
import json
import sys
import types

import pytest

from scripts.support import oracle
from seqpar.cli import flags
from seqpar.cli.main import main, parse
from seqpar.families.registry import ANY_PIPELINE
from seqpar.generate import prepare
from seqpar.generate.gpus import fast, machine, preflight
from seqpar.generate.gpus.preflight import Findings
from seqpar.options.declarations import LoadOptions
from seqpar.planning.gpus import GPUS
from seqpar.planning.hardware import Hardware
from tests.generate.support import generate, latents
from tests.generate.weight_files import comfy, lora, save, stock, words

NO_TRITON = {"triton": "Triton needs a C compiler"}


def adapted(gpu, gpus, *arguments, problems=None, per_node=None, **changes):
    """The config of `generate` with these flags, on cards whose checks have found these problems."""
    options = flags.read(parse(["generate", "--device=cpu", f"--num-gpus={gpus}", *arguments]), LoadOptions)
    config, card = prepare.configure(dataclasses.replace(options, attention_backend=None)), GPUS[gpu]
    config = dataclasses.replace(
        config,
        options=options.without_none(),
        backend=options.attention_backend or "auto",
        left_to_fast=tuple(fast.open_options(options)),
        hardware=Hardware(card.memory, gpu, card.arch, card.nvlink, 128e9, per_node or gpus),
        **changes,
    )
    return machine.adapt(config, Findings(20e9, problems or {}))


def choices(config):
    options = config.options
    assert not options.fast and options.step_cache is None
    return options.quantization, config.backend, options.wire, options.vae_precision


@pytest.mark.parametrize(
    ("gpu", "gpus", "expected"),
    [
        ("rtx3090", 1, ("int8", "triton_int8", None, "bf16")),
        ("rtx4090", 4, ("int8", "triton_int8", "int8", "bf16")),
        ("rtx5090", 8, ("int8", "triton_int8", "int8", "bf16")),
        ("a100", 4, ("int8", "triton_int8", None, "bf16")),
        ("h100", 8, ("fp8", "auto", None, "bf16")),
        ("b200", 8, ("fp8", "auto", None, "bf16")),
    ],
)
def test_generate_and_plan_choose_alike_by_the_card_and_its_link(gpu, gpus, expected, capsys):
    config = adapted(gpu, gpus, "--fast")
    assert choices(config) == expected and config.options.sparse_attention is None
    assert main(["plan", "--fast", "--720p", f"--gpu={gpu}", f"--num-gpus={gpus}", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["quantization"], plan["backend"], plan["wire"]) == expected[:3] and "bf16" in plan["best"]


def test_the_wire_follows_the_slowest_link_that_attention_takes():
    assert adapted("h100", 4, "--fast", per_node=2).options.wire == "int8"
    assert adapted("rtx4090", 2, "--fast", "--enable-cfg-parallel").options.wire is None


def test_flags_that_are_given_win_even_those_that_say_exact(monkeypatch):
    exact = "--quantization=none", "--attention-backend=auto", "--wire=none", "--vae-precision=fp32"
    assert choices(adapted("rtx4090", 4, "--fast", *exact)) == (None, "auto", None, "fp32")
    assert choices(adapted("rtx4090", 4, "--fast", "--quantization=fp8")) == ("fp8", "triton_int8", "int8", "bf16")
    assert choices(adapted("rtx4090", 4)) == (None, "auto", None, None)
    monkeypatch.setenv("SEQPAR_BACKEND", "sdpa")
    assert adapted("rtx4090", 4, "--fast").options.attention_backend is None


def test_a_library_that_is_missing_or_broken_is_passed_over_and_named(monkeypatch):
    config = adapted("rtx4090", 1, "--fast", problems=NO_TRITON | {"int8": "the driver is too old"})
    assert choices(config) == ("fp8", "auto", None, "bf16") and config.options.fuse_norms is False
    assert "--fast would use --quantization int8: the driver is too old" in config.notes
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    config = adapted("rtx3090", 1, "--fast")
    assert config.options.quantization is None and any("`int8` extra" in note for note in config.notes)


def test_sage_is_chosen_only_where_it_takes_every_call(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "sageattention" or find_spec(name))
    assert adapted("h100", 8, "--fast").backend == "sage"
    assert adapted("rtx4090", 1, "--fast", "--sparse-attention=0.25").backend == "sage"  # for its dense steps
    assert choices(adapted("rtx4090", 1, "--fast", family=ANY_PIPELINE)) == ("int8", "triton_int8", None, None)


def test_it_merges_a_recipes_loras_once_it_has_chosen_to_quantise(tmp_path):
    base = f"--base-lora-path={save(tmp_path / 'x.safetensors', lora(comfy)[0])}"
    assert not any(adapted("h100", 1, base, "--fast").loras.unmerged().values())
    assert all(adapted("h100", 1, base).loras.unmerged().values())


def test_on_cpu_it_changes_nothing_and_says_so(tmp_path, capsys):
    generate(words(tmp_path, "--fast", "--quantization=none"))
    log = capsys.readouterr().out
    assert "--fast: no effect on CPU" in log and "lossy" not in log
    assert oracle.max_error(latents(tmp_path), stock({})) < 1e-4


@pytest.mark.parametrize(
    "flag", ["--enable-torch-compile", "--fuse-norms", "--attention-backend=triton_int8", "--sparse-attention=0.25"]
)
def test_what_needs_triton_is_refused_by_name_if_it_cannot_build(flag):
    with pytest.raises(ValueError, match=f"{flag.partition('=')[0]} .*C compiler"):
        adapted("rtx4090", 1, flag, problems=NO_TRITON)


def test_a_missing_compiler_and_missing_headers_are_told_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "there is none" in preflight.compiler_problem()
    monkeypatch.setenv("CC", "false")
    assert "cannot compile that header" in preflight.compiler_problem()


def test_a_containers_small_shared_memory_is_named(monkeypatch, capsys):
    monkeypatch.setattr(preflight.shutil, "disk_usage", lambda _: types.SimpleNamespace(free=64e6))
    assert any("--shm-size" in note for note in adapted("rtx5090", 4).notes)
    assert not any("--shm-size" in note for note in adapted("h100", 4).notes)
    assert main(["doctor"]) == 0 and "64 MB free" in capsys.readouterr().out
