"""`seqpar plan` against traces of the real models at 720p."""

import dataclasses
import json

import pytest

from scripts import bench_block, bench_request, trace_real_size
from scripts.trace_real_size import Job
from seqpar.cli.main import main
from seqpar.families.wan.model_sizes import TextEncoderSizes
from seqpar.planning import denoiser_memory
from seqpar.planning.step_cost import step_cost
from seqpar.topology import choose_degrees
from seqpar.wan.sparse import Sparse
from seqpar.weights.streaming import Residency


def planned_memory(job):
    deployment, workload = trace_real_size.deployment(job), trace_real_size.workload(job.model)
    weights = denoiser_memory.idle_weight_bytes(deployment, job.weights)
    return weights + denoiser_memory.working_bytes(deployment, job.weights, workload, job.residency)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "limit"),
    [
        (Job(2, 2, "sharded"), 36e9),
        (Job(2, 2, "streamed"), 22e9),
        (Job(8, 1, "resident", "l40s"), 80e9),
        (Job(8, 8, "sharded"), 36e9),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_bytes_equal_the_trace_and_memory_is_within_a_tenth(job, limit):
    traced = trace_real_size.trace(job)
    planned = step_cost(trace_real_size.deployment(job), job.weights, trace_real_size.workload(job.model))
    assert traced.ring_bytes == planned.ring_bytes
    # The model's output is an all-gather too, like the weights.
    assert traced.all_to_all_bytes + traced.weight_bytes == planned.all_to_all_bytes + planned.weight_bytes
    assert abs(planned_memory(job) - traced.memory) <= 0.1 * traced.memory and traced.memory < limit


@pytest.mark.slow
@pytest.mark.parametrize("model", ["I2V-A14B", "TI2V-5B"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fused": False},
        {"lora_rank": 64},
        {"quantization": "fp8"},
        {"quantization": "fp8", "gpu": "a100"},
        {"quantization": "fp8", "lora_rank": 64},
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_activations_are_within_a_tenth_for_each_kind_of_block(model, options):
    job = Job(1, 1, "streamed", model=model, layers=2, **options)
    assert planned_memory(job) == pytest.approx(trace_real_size.trace(job).memory, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        Job(2, 1, "sharded", "rtx5090", layers=6, residency=Residency(2, 6)),
        Job(1, 1, "streamed", "rtx4090", layers=2, sparse=Sparse(0.125)),
        Job(2, 2, "resident", layers=2, sparse=Sparse(0.125)),
    ],
    ids=["resident blocks", "sparse", "sparse on a ring"],
)
def test_memory_is_within_a_twentieth_with_resident_blocks_and_with_sparse_attention(job):
    assert planned_memory(job) == pytest.approx(trace_real_size.trace(job).memory, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "lora", "model", "fused"),
    [(None, None, "I2V-A14B", False), (None, "added", "TI2V-5B", True), ("int8", None, "I2V-A14B", True)],
)
def test_the_element_wise_work_that_is_priced_is_the_traced_one(quantization, lora, model, fused):
    deployment = trace_real_size.deployment(Job(8, 1, "resident", "h100", model, quantization, fused, 64 * bool(lora)))
    attention = deployment.attention(trace_real_size.workload(model))
    modelled = deployment.model.block_moved_bytes(deployment, attention.lengths[0]) + attention.copied_bytes()
    assert modelled == pytest.approx(bench_block.count(quantization, lora, model, fused).moved_bytes, rel=0.06)


def test_sparse_attention_at_720p_has_dense_attentions_rounds_one_kernel_call_in_each_and_no_gather():
    dense, sparse = (bench_request.attention_counts(keep) for keep in (None, 0.125))
    assert dense.rounds == sparse.rounds == sparse.kernel_calls == 5 and sparse.gathers == 0
    assert sparse.exposed_share <= 0.2 + 1e-6


def test_weights_and_attention_share_a_link_and_resident_blocks_relieve_it():
    deployment = trace_real_size.deployment(Job(8, 1, "sharded", "rtx4090"))
    slow_link = dataclasses.replace(deployment.cluster, gpu=dataclasses.replace(deployment.cluster.gpu, link=4e9))
    deployment = dataclasses.replace(deployment, cluster=slow_link)
    workload = trace_real_size.workload("I2V-A14B")
    none, half, whole = (step_cost(deployment, "sharded", workload, Residency(n, 40)) for n in (0, 20, 40))
    busy = (none.weight_bytes + none.all_to_all_bytes) / deployment.cluster.gpu.link
    assert none.seconds == pytest.approx(busy, rel=0.01) and none.parts["weights"] > half.parts["weights"]
    # Each of the two experts gathers all its blocks in the first of its 40 passes.
    assert [half.weight_bytes, whole.weight_bytes] == pytest.approx([none.weight_bytes * x for x in (41 / 80, 2 / 80)])


def test_plan_prices_every_stage_of_a_request(capsys):
    def best(*flags):
        assert (
            main(["plan", "--720p", "--num-gpus=8", "--num-inference-steps=4", "--guidance-scale=1", "--json", *flags])
            == 0
        )
        report = json.loads(capsys.readouterr().out)
        return report["meshes"][0], report["best"]

    (dense, _), (sparse, flags) = best(), best("--sparse-attention=0.125")
    seconds = dense["stage_seconds"]
    assert sum(seconds.values()) == pytest.approx(dense["video_seconds"]) and seconds.pop("weights") == 0
    assert min(seconds.values()) > 0 and {"text", "encode", "element-wise", "decode", "file"} < seconds.keys()
    # The first step, and the first block of each other step, are dense.
    assert 43 / 160 + 117 / 160 * 0.125 < sparse["stage_seconds"]["attention"] / seconds["attention"] < 0.4
    assert "--sparse-attention 0.125" in flags and main(["plan", "--sparse-attention=2"]) == 2


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_text_encoder_is_within_a_fiftieth(offloaded):
    traced = trace_real_size.trace_text_encoder(offloaded)
    assert TextEncoderSizes().peak_bytes(offloaded) == pytest.approx(traced, rel=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.core
def test_a_whole_request_fits_a_card_of_16_gb_and_the_plan_is_within_a_tenth_in_every_stage():
    job, plan = trace_real_size.planned_request("TI2V-5B", 1, 16)
    stages = trace_real_size.trace_request(job, plan)
    assert max(stages.values()) <= 14e9 and plan.stages == pytest.approx(stages, rel=0.1)


def test_both_fp8_experts_are_resident_on_one_gpu_in_under_30_gb():
    job = Job(1, 1, "resident", quantization="fp8", layers=2)
    deployment = trace_real_size.deployment(job)
    assert denoiser_memory.idle_weight_bytes(deployment, "resident") == pytest.approx(
        trace_real_size.trace(job).stored_bytes, rel=1e-3
    )
    assert (
        28e9
        < denoiser_memory.idle_weight_bytes(trace_real_size.deployment(job._replace(layers=None)), "resident")
        < 30e9
    )


def test_a_whole_videos_seconds_follow_the_steps_the_guidance_and_fp8(capsys):
    def best(*flags):
        assert main(["plan", "--720p", "--num-gpus=1", "--json", *flags]) == 0
        (row,) = json.loads(capsys.readouterr().out)["meshes"]
        assert main(["plan", "--720p", "--num-gpus=1", *flags]) == 0
        assert f"{row['video_seconds']:.1f}" in capsys.readouterr().out
        return row["stages"]["denoise"] / 1e9, row["seconds"], row["video_seconds"]

    guided, fast = best(), best("--guidance-scale=1", "--num-inference-steps=4")
    assert fast[1] == pytest.approx(guided[1] / 2)
    assert 0 < fast[2] - 4 * fast[1] == pytest.approx(guided[2] - 40 * guided[1])
    halved = best("--quantization=fp8")
    denoisers = [planned_memory(Job(1, 1, "resident", quantization=x)) / 1e9 for x in (None, "fp8")]  # as traced above
    assert [guided[0] - 0.51, halved[0] - 0.51] == pytest.approx(denoisers, abs=0.01)  # the VAE's weights take 0.51 GB
    assert 0.85 < halved[1] / guided[1] < 1
    assert 1 < best("--gpu=a100", "--quantization=fp8")[1] / best("--gpu=a100")[1] < 1.01  # it has no fp8 matmul


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--image-path nope.png", "--image-path 'nope.png' cannot be read"),
        ("--pipeline-arg nonsense=1", "Wan takes only max_sequence_length"),
        ("--guidance-scale 1 --negative-prompt blur", "--negative-prompt needs guidance"),
        ("--vae-tiling", "--vae-tiling does not apply"),
    ],
)
def test_plan_refuses_what_generate_refuses(flags, message, capsys):
    assert main(["plan", *flags.split()]) == 2 and message in capsys.readouterr().err


def test_plan_takes_generates_default_size_and_repeats_a_size_that_is_given(capsys):
    assert main(["plan", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["width"], report["height"], report["frames"]) == (832, 480, 81)
    assert main(["plan", "--720p", "--num-frames=33", "--json"]) == 0
    assert " --720p --num-frames 33" in json.loads(capsys.readouterr().out)["best"]


def test_8_bit_attention_changes_the_bytes_the_seconds_the_memory_and_the_flags(capsys):
    def plan(*flags, gpus=4):
        common = "--gpu=rtx4090", f"--num-gpus={gpus}", "--guidance-scale=1", "--dit-layerwise-offload", "--json"
        assert main(["plan", "--720p", *common, *flags]) == 0
        report = json.loads(capsys.readouterr().out)
        return next(row for row in report["meshes"] if row["ulysses"] == 1), report["best"]

    (exact, _), (wire, _) = plan(), plan("--wire=int8")
    both, flags = plan("--wire=int8", "--attention-backend=triton_int8", "--vae-precision=bf16")
    sage, sage_flags = plan("--wire=int8", "--attention-backend=sage_attn")
    assert wire["ring_bytes"] == both["ring_bytes"] == exact["ring_bytes"] * 130 // 256
    assert sage["seconds"] < both["seconds"] < exact["seconds"]
    assert flags.endswith("--attention-backend triton_int8 --wire int8 --vae-precision bf16")
    assert sage_flags.endswith("--attention-backend sage --wire int8")
    assert plan("--attention-backend=triton_int8", gpus=1)[0]["resident_blocks"] < plan(gpus=1)[0]["resident_blocks"]


@pytest.mark.parametrize(
    ("gpu", "gpus", "flag"),
    [("h100", 4, ""), ("a100-40", 4, "--use-fsdp-inference"), ("rtx4090", 2, "--dit-layerwise-offload")],
)
def test_it_names_flags_that_fit(gpu, gpus, flag, capsys):
    assert (
        main(["plan", "--model-path=Wan-AI/Wan2.2-I2V-A14B-Diffusers", "--720p", f"--gpu={gpu}", f"--num-gpus={gpus}"])
        == 0
    )
    lines = capsys.readouterr().out.splitlines()
    assert "75,600 tokens" in lines[0] and "modelled" in lines[1]
    assert [word for word in lines[-1].split() if "fsdp" in word or "offload" in word] == flag.split()


@pytest.mark.parametrize(
    ("world", "options", "expected"),
    [
        (8, {}, (8, 1)),
        (16, {"per_node": 8}, (8, 2)),
        (16, {"per_node": 8, "cfg": 2}, (8, 1)),
        (6, {"heads": 40}, (2, 3)),
        (8, {"ring": 2, "dp": 2}, (2, 2)),
    ],
)
def test_default_degrees_keep_ulysses_within_a_node(world, options, expected):
    assert choose_degrees(world, **options) == expected


def test_it_says_which_split_makes_the_most_clips_an_hour(capsys):
    assert main(["plan", "--720p", "--num-gpus=8", "--gpu=h100", "--num-inference-steps=4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [split["dp"] for split in plan["splits"]] == [1, 2, 4, 8]
    for split in plan["splits"]:  # only the end of the file overlaps the next job
        assert 1 <= split["clips_an_hour"] * split["video_seconds"] / (3600 * split["dp"]) < 1.2
    best = max(plan["splits"], key=lambda split: split["clips_an_hour"])
    assert f"--num-gpus 8 --dp-size {best['dp']} " in plan["most_clips"]


@pytest.mark.exhaustive
def test_a14b_from_gguf_files_makes_720p_on_a_card_of_16_gb_with_a_host_of_32():
    job, plan = trace_real_size.gguf_request()
    stages = trace_real_size.trace_request(job, plan)
    assert plan.fits and max(stages.values()) < 14e9 and plan.stages == pytest.approx(stages, rel=0.1)
    assert 18e9 < trace_real_size.trace(job).offloaded_bytes < plan.host_bytes < 24e9
