"""The first lines of a user's script on GPUs. The cases are in `startup_script.py`, and share two launches."""

import json

import pytest
import torch

from seqpar import launch
from seqpar.cli.main import main

SCRIPT = "-m", "tests.gpu.startup_script"
ONLY_LAUNCH_KERNELS = {
    *("to_int8", "from_int8", "dot_rows", "triton_int8_attention"),
    *("pack_heads", "merge_into", "triton_attention", "triton_attention_backward"),
    *("gated_residual", "layer_norm_modulate", "linear_gelu", "residual_norm", "rms_norm_rope"),
    *("layer_norm_modulate_fp8", "residual_norm_fp8", "round_to_fp8", "fp8_linear", "int8_linear"),
    *("average_tiles", "attend_to_means", "conv_input", "mxfp8_linear", "nvfp4_linear"),
}


def results_in(folder):
    """A function from a case's name to each rank's result."""
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
    assert ranks

    def of(case):
        for rank in ranks:
            assert "traceback" not in rank[case], rank[case]["traceback"]
        return [rank[case]["result"] for rank in ranks]

    return of


@pytest.fixture(scope="module")
def on_two_gpus(on_gpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("startup")
    cases = "backend_left_to_torch", "verified", "on_the_first_gpu", "cuda_as_default_device"
    on_gpus("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *SCRIPT, *cases, gpus=2, cwd=folder)
    return results_in(folder)


@pytest.fixture(scope="module")
def on_a_t4(on_gpus, simulated_only, tmp_path_factory):
    folder = tmp_path_factory.mktemp("t4")
    on_gpus(*SCRIPT, "bfloat16_attention", "falling_back", arch=75, cwd=folder)
    return results_in(folder)


def test_a_program_may_start_torch_distributed_without_naming_a_backend(on_two_gpus):
    for rank, found in enumerate(on_two_gpus("backend_left_to_torch")):
        assert found["devices"] == [f"cuda:{rank}"] * 2 and max(found["errors"]) < 1e-4
        assert "started with cuda:nccl" in found["on cpu"]


def test_verify_accepts_a_pipeline_in_float32_and_in_bfloat16(on_two_gpus):
    assert on_two_gpus("verified") == [{"ok": [True, True], "tf32 afterwards": True}] * 2


def test_a_model_on_another_ranks_gpu_is_refused_on_all_ranks(on_two_gpus):
    first, second = on_two_gpus("on_the_first_gpu")
    *refusals, as_advised = first
    assert first == second and as_advised is None
    assert all("computes on cuda:0" in x and "enable_model_cpu_offload(device=mesh.device)" in x for x in refusals)


def test_cuda_may_be_torchs_default_device(on_two_gpus):
    for found in on_two_gpus("cuda_as_default_device"):
        assert max(found["patterns' errors"]) < 1e-4 and found["followed"]
        assert found["same latents"] and found["default afterwards"] == "cuda"


def test_bfloat16_gets_a_fused_kernel_before_sm80(on_a_t4):
    (found,) = on_a_t4("bfloat16_attention")
    assert found["backend"] == "sdpa" and found["dtypes"] == ["torch.bfloat16"] and found["error"] < 2e-2


def test_falling_back_to_the_reference_on_a_gpu_is_said_once(on_a_t4):
    ((when_named, (warning,)),) = on_a_t4("falling_back")
    assert not when_named and "`reference`" in warning and "float64 on CPU only" in warning


def test_a_driver_that_is_too_old_is_named_and_the_built_in_model_takes_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert launch.choose_device(None, 2, small=True) == launch.choose_device("cpu", 2) == "cpu"
    assert "driver" in launch.why_on_cpu(2)
    for asked, small in ((None, False), ("cuda", True)):
        with pytest.raises(ValueError, match=r"driver.*--device cpu"):
            launch.choose_device(asked, 2, small)
    assert main(["doctor"]) == 0 and "driver is too old" in capsys.readouterr().out


def test_only_operators_that_just_launch_kernels_may_be_captured_in_a_cuda_graph():
    """A new operator fails here until it is tagged `OUTSIDE_CUDA_GRAPHS`, or is listed above."""
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("seqpar::")}
    operators = {name: getattr(torch.ops.seqpar, name).default for name in (x.partition("::")[2] for x in names)}
    captured = {name for name, operator in operators.items() if torch.Tag.cudagraph_unsafe not in operator.tags}
    assert {"attention", "attention_backward", "sparse_attention", "gather", "regroup"} <= operators.keys()
    assert not captured - ONLY_LAUNCH_KERNELS
