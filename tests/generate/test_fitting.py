"""What `generate`, `Generator` and `serve` decide about memory, at the real models' sizes."""

import dataclasses
import itertools
import json
import re

import pytest
import safetensors.torch
import torch

from scripts import trace_real_size
from seqpar.cli.main import main
from seqpar.families.wan.sizing import OFFICIAL_SIZES
from seqpar.generate import prepare
from seqpar.generate.resolver import Resolver
from seqpar.options.declarations import LoadOptions, Request
from seqpar.planning.deployment import Cluster, Deployment, Workload
from seqpar.planning.fitting import MemoryFlags
from seqpar.planning.gpus import GPUS
from seqpar.planning.hardware import Hardware
from seqpar.planning.policy import MemoryPolicy
from seqpar.weights.quantization import QUANTIZATIONS
from tests.support import wan

AT_720P = Workload(81, 720, 1280, 40, from_image=True)


def policy(gpu="rtx4090", gpus=1, name="I2V-A14B", workload=AT_720P, stays=False, host=128e9, loras=0, **flags):
    cluster = Hardware(GPUS[gpu].memory, gpu, GPUS[gpu].arch, GPUS[gpu].nvlink, host, gpus).cluster(gpus)
    deployment = Deployment(OFFICIAL_SIZES[name], cluster, gpus, lora_bytes=loras)
    return MemoryPolicy.choose(deployment, MemoryFlags(**flags), [workload], stays)


@pytest.mark.parametrize("name", OFFICIAL_SIZES)
def test_every_official_model_fits_every_card_and_takes_the_placement_that_plan_prints(name, capsys, caplog):
    for gpu, gpus in itertools.product(trace_real_size.CARDS.values(), (1, 2, 4, 8)):
        assert main(["plan", f"--model-path={name}", "--720p", f"--gpu={gpu}", f"--num-gpus={gpus}", "--json"]) == 0
        printed = capsys.readouterr()
        (row,) = (row for row in json.loads(printed.out)["meshes"] if row["ulysses"] == gpus)
        assert row["fits"] and row["host_memory"] < 128e9 and row["memory"] == max(row["stages"].values())
        for stays in (False, True):
            assert policy(gpu, gpus, name, trace_real_size.workload(name), stays).placement == row["weights"]
        assert not caplog.text


@pytest.mark.parametrize(("gpu", "expected"), [("rtx4090", "sharded"), ("rtx5090", "sharded"), ("h100", "resident")])
def test_the_four_step_recipe_fits_four_cards(gpu, expected):
    assert policy(gpu, 4, workload=Workload(81, 480, 832, 4, False, True), loras=int(0.62e9)).placement == expected


def test_flags_that_are_given_are_kept_and_one_that_is_false_is_never_chosen():
    assert policy("h100", dit_layerwise_offload=True).placement == "streamed"
    assert policy("h100", 2, use_fsdp_inference=True, dit_cpu_offload=True).placement == "streamed"
    assert policy("l40s").placement == "parked" and policy("l40s", dit_cpu_offload=False).placement == "streamed"
    plan = policy("h200", text_encoder_cpu_offload=True, vae_cpu_offload=True).plan(AT_720P)
    assert plan.offload_text_encoder and plan.offload_vae and plan.placement == "resident"


def test_with_memory_flags_a_request_over_the_budget_is_only_warned_of(caplog):
    assert policy("rtx5090", dit_cpu_offload=True).placement == "parked"
    assert re.search("warning: .* needs 3.* GB .* leave out --dit-cpu-offload", caplog.text)
    assert policy("rtx4090", stays=True, use_fsdp_inference=True).placement == "streamed"
    assert "the weights are streamed" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"max_gpu_memory": 8},
            r"needs 8\.\d GB on each GPU in the denoise stage, and the budget is 8.0 GB.*--num-gpus 2",
        ),
        ({"dit_cpu_offload": True}, "leave out --dit-cpu-offload, which lets seqpar choose --dit-layerwise-offload"),
        ({"gpu": "rtx5090", "dit_cpu_offload": True, "max_gpu_memory": 30}, "leave out --dit-cpu-offload"),
        ({"host": 48e9}, r"needs \d\d\.\d GB of host memory.*has 48.0.*--quantization fp8, which is lossy"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_figure_and_the_flags_that_would_help(options, message):
    with pytest.raises(ValueError, match=message):
        policy(**options)


def test_the_budget_that_a_refusal_names_is_enough():
    with pytest.raises(ValueError) as refusal:
        policy(max_gpu_memory=4)
    assert (
        policy(max_gpu_memory=float(re.search(r"--max-gpu-memory ([\d.]+)", str(refusal.value))[1])).plan(AT_720P).fits
    )


def test_the_vae_leaves_the_allocator_room_and_a_desktop_counts():
    """A model of the allocator needs up to 1.36 times the VAE's tensors. A14B's decode in one band has 13.7 GB."""

    def plan(free_bytes, **flags):
        cluster = Hardware(25.4e9, "RTX 4090", 89, False, 128e9, 1).cluster(1, free_bytes)
        return MemoryPolicy.choose(
            Deployment(OFFICIAL_SIZES["I2V-A14B"], cluster), MemoryFlags(**flags), [AT_720P], False
        ).plan(AT_720P)

    assert plan(22e9).decode_bands == 1 and plan(19e9).decode_bands == plan(19e9, max_gpu_memory=19).decode_bands == 2
    beside_a_desktop = plan(13e9)
    assert beside_a_desktop.decode_bands > 1 and 1.36 * beside_a_desktop.stages["decode"] < 13e9
    with pytest.raises(ValueError, match=r"the budget is 7.0 GB \(8.0 of the card's 25.4 GB are free\)"):
        plan(8e9)


def test_without_a_measurement_nccls_buffers_are_modelled():
    def free(gpu, ulysses):
        return Deployment(OFFICIAL_SIZES["T2V-A14B"], Cluster(GPUS[gpu], 8, 8), ulysses, 8 // ulysses).free_bytes

    assert free("h100", 1) - free("h100", 8) == 7 * 32 * 12 * 2**20 > free("rtx4090", 1) - free("rtx4090", 8) > 0


def test_ranks_plan_for_the_weakest_node():
    nodes = Hardware(48, "L40S", 89, True, 64, 2), Hardware(24, "RTX 4090", 89, False, 128, 4)
    assert Hardware.weakest(nodes) == Hardware(24, "RTX 4090", 89, False, 64, 4)


@pytest.mark.parametrize(
    ("name", "arch", "nvlink", "like", "has_fp8"),
    [
        ("NVIDIA H800", 90, True, "h100", True),
        ("NVIDIA RTX A6000", 86, False, "rtx3090", False),
        ("NVIDIA B300", 103, True, "b200", True),
        ("NVIDIA RTX A1000", 86, False, "rtx3090", False),
    ],
)
def test_a_card_that_is_not_listed_is_known_by_its_compute_capability(name, arch, nvlink, like, has_fp8):
    cluster = Hardware(48e9, name, arch, nvlink, 128e9, 2).cluster(2)
    deployment = Deployment(OFFICIAL_SIZES["T2V-A14B"], cluster, quantization=QUANTIZATIONS["fp8"])
    assert cluster.gpu.matmul == GPUS[like].matmul and deployment.has_8_bit_matmuls == has_fp8


def on_a_4090(options, request):
    config = prepare.configure(dataclasses.replace(options, device="cpu"))
    config = dataclasses.replace(config, device="cuda", hardware=Hardware(24e9, "RTX 4090", 89, False, 128e9, 1))
    jobs = [Resolver(config, saves_results=False).job(request, seed=0)]
    return prepare.fit(config, jobs, prepare.check_weights(config, jobs))


def test_what_cannot_fit_is_refused_before_the_download(hub, saved):
    hub.repositories["some/model"] = saved / "T2V"
    with pytest.raises(ValueError, match="pass --max-gpu-memory"):
        on_a_4090(LoadOptions("some/model", max_gpu_memory=1e-3), Request(wan.PROMPT))
    assert not hub.weights


def test_saved_latents_are_planned_at_their_own_size(tmp_path):
    safetensors.torch.save_file({"latents": torch.zeros(1, 4, 3, 100, 200)}, path := tmp_path / "latents.safetensors")
    with pytest.raises(ValueError, match=r"9 frames at 1600x800 needs .* decode stage"):
        on_a_4090(LoadOptions(max_gpu_memory=1e-2), Request(from_latents=str(path)))


@pytest.mark.parametrize(("gpu", "gpus"), [("rtx5090", 1), ("rtx5090", 8), ("rtx4080", 2), ("l40s", 4)])
@pytest.mark.parametrize("stays", [False, True])
def test_spare_memory_holds_as_many_blocks_as_fit(gpu, gpus, stays):
    memory = policy(gpu, gpus, stays=stays)
    plan, deployment = memory.plan(AT_720P), memory.deployment
    spare = memory.flags.budget(deployment) - max(plan.needs.values())
    margin = deployment.model.activation_bytes(deployment, AT_720P) / 4
    assert plan.fits and plan.residency.blocks > 0 and (stays or not plan.residency.is_lasting)
    spare_while_denoising = memory.flags.budget(deployment) - plan.needs["denoise"]
    assert spare >= 0 and (plan.residency.blocks >= 40 or 0 <= spare_while_denoising - margin < deployment.block_bytes)
    tighter = policy(gpu, gpus, stays=stays, max_gpu_memory=(plan.stages["denoise"] - 2 * deployment.block_bytes) / 1e9)
    assert tighter.plan(AT_720P).stages["denoise"] < plan.stages["denoise"]
