"""Real NCCL ranks that share one GPU, each posing as a machine of its own: this proves results and order, not speed."""

import copy
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import seqpar
import seqpar_kernels
from scripts.support import oracle

from . import DEVICE, GPU

DTYPE = torch.bfloat16 if GPU else torch.float32
SECONDS = 330
Errors = Iterator[tuple[str, float]]


def start_ranks(count: int, *arguments: str) -> str:
    """Rank 0's output, of `python *arguments` on every rank."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "LOCAL_RANK": 0}
    shared |= {"LOCAL_WORLD_SIZE": 1, "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}

    def run(rank: int) -> subprocess.CompletedProcess[str]:
        own = shared | {"RANK": rank, "NCCL_HOSTID": f"rank{rank}", "OMP_NUM_THREADS": 1}
        environment = os.environ | {name: str(value) for name, value in own.items()}
        return subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=SECONDS
        )

    with ThreadPoolExecutor(count) as pool:
        ranks = list(pool.map(run, range(count)))
    if failed := [rank for rank in ranks if rank.returncode]:
        raise RuntimeError(f"{ranks[0].stdout[-300:]}\n" + max((rank.stderr for rank in failed), key=len)[-2300:])
    return ranks[0].stdout


def launch(name: str) -> dict[str, Any]:
    lines = start_ranks(4, "-m", __name__, name).splitlines()
    return {"relative L2 error": dict(json.loads(line) for line in lines if line.startswith("["))}


def schedulers() -> Errors:
    keep = torch.rand(1, 4, 3, 3, generator=torch.Generator().manual_seed(0)) < 0.6
    calls = {
        "uneven": {"heads": 5},
        "empty shards": {"tokens": 3},
        "mask": {"mask": "row"},
        "causal, GQA, sinks": {"heads": 8, "kv_heads": 2, "causal": True, "sinks": True},
        "window": {"pattern": seqpar.patterns.window(20, 9)},
        "block-causal": {"pattern": seqpar.patterns.block_causal(40)},
        "tiles": {"pattern": seqpar.patterns.tiles(keep)},
    }
    torch.manual_seed(0)
    large = torch.randn(3, 1, 16381 if GPU else 301, 40, 128, device=DEVICE, dtype=DTYPE)
    for degrees in ((4, 1), (2, 2), (1, 4)):
        mesh = seqpar.init(*degrees, timeout=SECONDS)
        for name, call in calls.items():
            qkv, options = oracle.inputs(**{"tokens": 301, "dim": 128} | call, dtype=DTYPE, device=DEVICE)
            found = oracle.with_grads(oracle.over_mesh(mesh), qkv, options)
            expected = oracle.exact_with_grads(qkv, options)
            oracle.assert_matches(found, expected, DTYPE)
            yield f"{degrees} {name}", oracle.relative_l2(found[0], expected[0])
        # Large enough to be pipelined. If calls differ in their bits, two streams are racing.
        expected = mesh.shard(seqpar_kernels.attention(*large)[0])
        for wire, bound in ((None, 6e-3), ("int8", 2e-2)):
            first, second = (seqpar.attention(*map(mesh.shard, large), mesh=mesh, wire=wire) for _ in range(2))
            assert torch.equal(first, second) and oracle.relative_l2(first, expected) < bound
            yield f"{degrees} pipelined, wire {wire}", oracle.relative_l2(first, expected)

    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    if dist.get_rank() < 2:  # while the other two do something else
        some = DeviceMesh.from_group(groups[0], DEVICE, mesh_dim_names=("cp",))
        qkv, _ = oracle.inputs(dim=128, dtype=DTYPE, device=DEVICE)
        found = oracle.over_mesh(seqpar.Mesh.from_device_mesh(some, {"cp": "ring"}))(*qkv)
        oracle.assert_matches(found, oracle.exact(*qkv), DTYPE)
        yield "a mesh over some of the ranks", oracle.relative_l2(found[0], oracle.exact(*qkv)[0])


def training() -> Errors:
    import diffusers

    from scripts.model_zoo import randomise

    mesh = seqpar.init(2, 2, timeout=SECONDS)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    sizes = {"num_attention_heads": 4, "text_dim": 32, "ffn_dim": 64, "in_channels": 4, "out_channels": 4}
    stock = randomise(diffusers.WanTransformer3DModel(num_layers=2, **sizes)).to(DEVICE).train()
    inputs = [x.to(DEVICE) for x in (torch.randn(1, 4, 3, 10, 18), torch.tensor([500.0]), torch.randn(1, 7, 32))]

    def gradients(model: Any, autocast: bool) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(*inputs)[0].float().square().mean()
        loss.backward()
        grads = (p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters())
        return torch.cat([x.flatten() for x in grads])

    for follow, sharded, autocast in (
        (None, False, False),
        (None, True, True),
        (True, False, False),
        (True, True, True),
    ):
        model = copy.deepcopy(stock)
        seqpar.parallelize(model, mesh, follow=follow)
        if sharded:
            model.enable_gradient_checkpointing()
            for module in (*model.blocks, model):
                fully_shard(module)
        error = oracle.relative_l2(gradients(model, autocast), gradients(copy.deepcopy(stock), autocast))
        assert error < (5e-2 if autocast else 1e-4), error
        yield f"{'followed' if follow else 'by plan'}{', FSDP2, checkpointing, bfloat16' * sharded}", error


def generate() -> dict[str, Any]:
    """The built-in model's latents, against those of one rank with no flag."""
    runs = {
        "alone": (1,),
        "2 x 2, sharded": (4, "--ulysses-degree=2", "--ring-degree=2", "--use-fsdp-inference"),
        "CFG parallel, streamed": (2, "--enable-cfg-parallel", "--dit-layerwise-offload"),
        "streamed, not fused, bfloat16 decoder": (
            1,
            "--dit-layerwise-offload",
            "--fuse-norms=false",
            "--vae-precision=bf16",
        ),
    }
    with tempfile.TemporaryDirectory() as folder:

        def latents(name: str) -> torch.Tensor:
            (ranks, *flags), path = runs[name], Path(folder, str(list(runs).index(name)))
            words = ["--prompt=a red circle moving right", "--seed=0", "--save-latents", f"--output-path={path}"]
            start_ranks(ranks, "-m", "seqpar", "generate", *words, *flags)
            assert next(path.glob("*.mp4")).stat().st_size
            return safetensors.torch.load_file(next(path.glob("*.safetensors")))["latents"]

        with ThreadPoolExecutor() as pool:
            expected, *others = pool.map(latents, runs)
    errors = {name: oracle.relative_l2(found, expected) for name, found in zip(list(runs)[1:], others)}
    return {"ok": max(errors.values()) < (5e-2 if GPU else 1e-4), "relative L2 error": errors}


if __name__ == "__main__":
    for case, error in {"schedulers": schedulers, "training": training}[sys.argv[1]]():
        print(json.dumps([case, float(f"{error:.2g}")]), flush=True)
    dist.barrier()
    dist.destroy_process_group()
