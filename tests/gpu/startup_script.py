"""What users' scripts do first. `test_startup.py` runs several of these cases in one launch, and reads the results."""

import json
import logging
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import seqpar
import seqpar_kernels
from scripts.support import oracle

REQUEST = {"prompt": "a red circle moving up", "height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
UNFUSED = {"fuse_norms": False}  # the simulator interprets Triton kernels, which takes minutes for a whole pipeline


def qkv(tokens, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [x.to("cuda", dtype) for x in torch.randn(3, 1, tokens, 2, 16, generator=generator, device="cpu")]


def error_over(mesh, tokens, **options):
    """Against the `reference` backend on one device."""
    whole = qkv(tokens)
    found = mesh.gather(seqpar.attention(*map(mesh.shard, whole), mesh=mesh, **options))
    expected, _ = seqpar_kernels.attention(*whole, backend="reference", **options)
    return (found - expected).abs().max().item()


def pipeline(dtype=torch.float32):
    from diffusers import WanPipeline

    from seqpar.families.wan.checkpoints import BUILT_IN

    return WanPipeline.from_pretrained(BUILT_IN, torch_dtype=dtype)


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return None


def backend_left_to_torch():
    dist.init_process_group()
    meshes = [seqpar.init(), seqpar.Mesh.from_device_mesh(init_device_mesh("cuda", (2,), mesh_dim_names=("ring",)))]
    return {
        "devices": [str(mesh.device) for mesh in meshes],
        "errors": [error_over(mesh, 9) for mesh in meshes],
        "on cpu": refusal(lambda: seqpar.init(device="cpu")),
    }


def verified():
    mesh, reports = seqpar.init(), []
    for dtype in (torch.float32, torch.bfloat16):
        reports.append(seqpar.parallelize(pipeline(dtype).to(mesh.device), mesh, **UNFUSED).verify(**REQUEST))
    return {"ok": [report.ok for report in reports], "tf32 afterwards": torch.backends.cudnn.allow_tf32}


def on_the_first_gpu():
    mesh, pipe = seqpar.init(), pipeline()
    seqpar.parallelize(pipe, mesh, **UNFUSED)

    def call():
        pipe(**REQUEST | {"num_inference_steps": 1}, generator=torch.Generator().manual_seed(0))

    pipe.to("cuda:0")
    refusals = [refusal(call)]
    pipe.enable_model_cpu_offload()
    refusals.append(refusal(call))
    pipe.enable_model_cpu_offload(device=mesh.device)
    return [*refusals, refusal(call)]


def cuda_as_default_device():
    from safetensors.torch import load_file

    def generate(name):
        with seqpar.Generator(dit_layerwise_offload=True, output_path=".", save_latents=True, **UNFUSED) as model:
            model.generate(**REQUEST, seed=1, output_file_name=f"{name}.mp4")
        return load_file(f"{name}.latents.safetensors")["latents"]

    # Loaded first: onto a GPU, transformers would fetch kernels from the hub.
    expected, pipe = generate("plain"), pipeline()
    torch.set_default_device("cuda")
    tiles = seqpar.patterns.tiles(torch.eye(2, dtype=torch.bool).expand(1, 2, 2, 2), size=16)
    mesh, patterns = seqpar.init(), (tiles, seqpar.patterns.window(4, 4))
    result = {
        "patterns' errors": [error_over(on, 32, pattern=x) for x in patterns for on in (mesh, seqpar.init(ring=2))],
        "followed": seqpar.parallelize(pipe.to(mesh.device), mesh, follow=True, **UNFUSED)
        .verify(**REQUEST, guidance_scale=1)
        .ok,
        "same latents": torch.equal(generate("default"), expected),
        "default afterwards": torch.empty(1).device.type,
    }
    torch.set_default_device(None)
    return result


def bfloat16_attention():
    inputs = [x.requires_grad_() for x in qkv(33, torch.bfloat16)]
    inputs[2].data *= 1e5  # beyond float16's range
    out, _ = seqpar_kernels.attention(*inputs)
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    expected, _ = seqpar_kernels.attention(*wide, backend="reference")
    found, wanted = ([y, *torch.autograd.grad(y, x, y.detach() / 1e5)] for y, x in ((out, inputs), (expected, wide)))
    return {
        "backend": seqpar_kernels.explain(*inputs).backend,
        "dtypes": sorted({str(x.dtype) for x in found}),
        "error": max(oracle.relative_l2(a.cpu(), b) for a, b in zip(found, wanted)),
    }


def falling_back():
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("seqpar").addHandler(handler)
    seqpar_kernels.attention(*qkv(5, torch.float64), backend="reference")
    when_named = list(warnings)
    for tokens in (5, 6):
        seqpar_kernels.attention(*qkv(tokens, torch.float64))
    return when_named, warnings


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # read when the hub's client is first imported, which the cases do
    results = {}
    for case in sys.argv[1:]:
        try:
            results[case] = {"result": globals()[case]()}
        except Exception:
            results[case] = {"traceback": traceback.format_exc()}
    Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
    if dist.is_initialized():
        dist.destroy_process_group()
