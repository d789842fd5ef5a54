"""A first run on a machine that is not ready: the checks before the download, and running out of memory later."""

import re

import pytest

from tests.support import wan

QUICK = "generate", "--num-inference-steps=1", "--guidance-scale=1", "--height=32", "--width=32", "--num-frames=1"


@pytest.mark.core
def test_doctor_runs_the_checks_on_all_the_gpus(on_gpus, up_to):
    report = on_gpus("-m", "seqpar", "doctor", gpus=up_to(2), arch=89).stdout
    assert "ProcessGroupNCCL" in report and "Triton's kernels: ok" in report and "the int8 matmul: ok" in report
    assert re.search(r"free on each GPU.*: \d+\.\d GB", report)
    assert up_to(2) == 1 or "all-to-all between 2 GPUs: ok" in report


def test_with_no_compiler_the_plain_path_runs_and_is_planned_for(on_gpus, tmp_path):
    finished = on_gpus("-m", "seqpar", *QUICK, "--fast", arch=89, cwd=tmp_path, env={"CC": "no-such-compiler"})
    assert "fused kernels are off" in finished.stdout and "triton_int8: Triton needs a C compiler" in finished.stdout
    assert wan.frames(next(tmp_path.glob("outputs/*"))).size


def test_memory_that_another_program_holds_is_not_planned_with(on_gpus, simulated_only, tmp_path):
    taken = {"GPUSIM_TAKEN_GB": "23.5"}
    finished = on_gpus("-m", "seqpar", *QUICK, arch=89, gigabytes=24, cwd=tmp_path, env=taken, check=False)
    assert finished.returncode == 2 and "0.5 of the card's 24.0 GB are free" in finished.stderr


BROKEN_LINK = """
from seqpar.comm import Transfer, distributed
distributed.TorchComm.all_to_all = lambda *_: Transfer(lambda: None)
"""


@pytest.mark.core
def test_an_all_to_all_that_delivers_nothing_ends_the_run_before_any_rank_loads(on_gpus, simulated_only, tmp_path):
    script = f"""
from seqpar.cli.main import main
from seqpar.generate import prepare
from seqpar.generate.gpus import preflight
prepare.download = None
preflight._PROGRAM = {BROKEN_LINK!r} + preflight._PROGRAM
raise SystemExit(main({[*QUICK, "--num-gpus=2"]!r}))
"""
    finished = on_gpus("-c", script, gpus=2, arch=89, cwd=tmp_path, check=False)
    assert finished.returncode == 1 and re.search("failed a first exchange.*wrong data", finished.stderr, re.DOTALL)


SHRINKING = """
import os, torch, seqpar
from seqpar.wan.vae.parallel import WrappedVae

request = {"height": 256, "width": 256, "num_inference_steps": 1, "guidance_scale": 1, "seed": 0, "return_frames": True}
decode, peaks = WrappedVae.decode_frames, []

def decode_in_less(self, latents, sink):
    held = torch.cuda.memory_allocated()
    if peaks and os.environ["RANK"] == "1":  # another program has taken some of this card since the plan was made
        torch.cuda.set_per_process_memory_fraction((held + 0.7 * peaks[0]) / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    decode(self, latents, sink)
    peaks.append(torch.cuda.max_memory_allocated() - held)

WrappedVae.decode_frames = decode_in_less
with seqpar.Generator(fuse_norms=False) as model:
    roomy, tight = (model.generate("a red circle moving up", **request).frames for _ in range(2))
assert roomy is None or abs(roomy.astype(int) - tight).max() <= 1
"""


@pytest.mark.core
def test_a_decode_that_runs_out_on_one_gpu_is_run_again_and_the_request_succeeds(on_gpus, simulated_only, tmp_path):
    (tmp_path / "script.py").write_text(SHRINKING)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    assert "ran out of memory, so it decodes again" in on_gpus(*torchrun, "script.py", gpus=2, cwd=tmp_path).stderr
