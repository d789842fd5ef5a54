"""Every example, and the scripts that could otherwise rot."""

import contextlib
import io
import json
import re
import runpy

import pytest

from seqpar.cli.main import main
from seqpar.families import registry
from tests.support import wan
from tests.support.ranks import NO_GPU

EXAMPLES, SCRIPTS = wan.ROOT / "examples", wan.ROOT / "scripts"
pytestmark = pytest.mark.slow


def _example(name, folder, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("kind", ["t2v", "i2v", "ti2v"])
def test_wan(kind, on_ranks, tmp_path):
    wan.picture().resize((80, 80)).save(tmp_path / "first.png")
    on_ranks(2, _example, f"wan_{kind}.py", tmp_path, *["first.png"] * (kind != "t2v"))
    assert wan.frames(tmp_path / f"{kind}.mp4").shape == (17, 80, 80, 3)


def _rollout():
    return runpy.run_path(str(EXAMPLES / "rollout.py"))["cached_keys"].shape[1]


def test_rollout_equals_one_call_with_a_share_of_the_cache_on_each_rank(on_ranks):
    assert on_ranks(4, _rollout) == [52, 52, 48, 48]


def test_own_module():
    assert wan.torchrun(2, EXAMPLES / "own_module.py").count("ok=True") == 2


def test_lora_finetune_learns_and_generate_takes_its_file(tmp_path):
    losses = [float(x) for x in re.findall(r"loss (\S+)", wan.torchrun(2, EXAMPLES / "lora_finetune.py", cwd=tmp_path))]
    assert losses[-1] < 0.95 * losses[0]
    assert main(["generate", f"--lora-path={tmp_path}", "--num-inference-steps=1", f"--output-path={tmp_path}"]) == 0


def test_train_tiny_wan(tmp_path):
    wan.torchrun(2, EXAMPLES / "train_tiny_wan.py", f"--output={tmp_path}", "--vae-steps=1", "--steps=1", "--clips=2")
    assert registry.locate(str(tmp_path))[0].denoisers == registry.locate(None)[0].denoisers


@pytest.mark.exhaustive
def test_gpu_check(tmp_path):
    pytest.importorskip("triton")
    wan.run(SCRIPTS / "gpu_check.py", "ring", "linears", cwd=tmp_path)
    results = json.loads((tmp_path / "gpu_check.json").read_text())
    assert results["ring"]["ok"] and results["ring"]["ms"]["1 x 8"] > 0
    assert all(results["linears"][f"seqpar, {name}"]["a block's ms"] > 0 for name in ("bfloat16", "fp8", "int8"))


@pytest.mark.exhaustive
@pytest.mark.core
def test_every_triton_tile_compiles_for_every_architecture():
    pytest.importorskip("triton")
    assert re.search(r"^[1-9]\d* compiled, 0 with faults$", wan.run(SCRIPTS / "compile_kernels.py"), re.M)


def _bench(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", "--device=cpu", "--tokens=65", "--heads=3", "--head-dim=8", "--runs=1", *flags]) == 0
    return output.getvalue()


def test_bench_names_the_best_mesh(on_ranks):
    assert re.search(r"compute alone.*best: ulysses \d x ring \d", on_ranks(2, _bench)[0], re.DOTALL)
    report = json.loads(on_ranks(2, _bench, "--json")[0])
    assert (report["ranks"], report["tokens"], report["best"]) == (2, 65, report["meshes"][0]["name"])
    assert [mesh["max_error"] < 1e-5 and mesh["seconds"]["median"] > 0 for mesh in report["meshes"]] == [True, True]


@pytest.mark.parametrize("keep", [0.15, 0.6])
def test_bench_sets_each_pattern_to_a_share_and_checks_it(on_ranks, keep):
    flags = "--tokens=1700", "--pattern=all", f"--keep={keep}"
    rows = json.loads(on_ranks(2, _bench, *flags, "--json")[0])["patterns"]
    assert [row["pattern"] for row in rows[::2]] == ["window", "packed", "block-causal", "tiles"]
    assert all(abs(row["share"] - keep) < 0.09 and row["max_error"] < 1e-5 for row in rows)
    assert "over dense" in on_ranks(2, _bench, "--pattern=window")[0]


def test_bench_peers(tmp_path):
    options = ["--tokens=256", "--wan-tokens", "--links=loopback", "--runs=1", "--json=out.json", "--plot=out.png"]
    wan.run(SCRIPTS / "bench_peers.py", *options, cwd=tmp_path, env=NO_GPU)
    rows = json.loads((tmp_path / "out.json").read_text())[0]["rows"]
    assert (
        rows["seqpar Ulysses"]["sent"] == rows["diffusers Ulysses"]["sent"] == 2**20 and (tmp_path / "out.png").exists()
    )
