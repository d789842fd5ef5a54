"""Have Inductor generate Wan's block at 720p, as `--enable-torch-compile` does, and print its memory beside the plan's.

The argument is a JSON list of jobs for `trace_real_size`. Each is compiled down to machine code, and never launched.
"""

import ast
import dataclasses
import functools
import json
import math
import sys
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode

import seqpar
from scripts import trace_real_size
from seqpar.planning.gpus import GPUS
from seqpar.weights import placement
from tests.cuda_build import imaginary_gpu


def peak_bytes(source):
    """Replay the allocations of the generated `call`, in which a buffer lives until its last name is deleted."""
    (call,) = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef) and x.name == "call")
    statements = [x for x in ast.walk(call) if isinstance(x, ast.Assign | ast.Delete | ast.Expr)]
    buffers, peak = {}, 0  # by name, each a (first name, bytes)
    for statement in sorted(statements, key=lambda x: (x.lineno, x.col_offset)):
        if isinstance(statement, ast.Delete):
            for name in statement.targets:
                buffers.pop(name.id, None)
            continue
        value = statement.value
        function = ast.unparse(value.func) if isinstance(value, ast.Call) else None
        target = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else None
        if function == "empty_strided_cuda":
            buffers[target] = target, _bytes(value.args[0], value.args[2])
        elif function == "assert_tensor_metadata" and value.args[0].id.startswith("buf"):  # an operator's result
            buffers[value.args[0].id] = value.args[0].id, _bytes(value.args[1], value.args[3])
        elif (viewed := ast.unparse(value.args[0] if function == "reinterpret_tensor" else value)) in buffers:
            buffers[target] = buffers[viewed]
        peak = max(peak, sum(size for _, size in set(buffers.values())))
    return peak


def _bytes(shape, dtype):
    return math.prod(ast.literal_eval(shape)) * getattr(torch, dtype.attr).itemsize


@torch.no_grad()
def compiled_sources(job):
    sources = []

    def generate_only(graph, inputs):
        with (
            mock.patch.object(GraphLowering, "save_output_code", staticmethod(sources.append)),
            mock.patch.object(CachingAutotuner, "_make_launchers"),
        ):
            compile_fx(graph, inputs)
        return graph.forward

    model, workload = trace_real_size.deployment(job).model, trace_real_size.workload(job.model)
    grid = 1 + workload.frames // 4, *(2 * side // model.pixels_per_token for side in (workload.height, workload.width))
    device = torch.device("cuda", 0)
    torch._dynamo.reset()
    with trace_real_size.fake_group(job.ulysses):
        mesh = seqpar.init(device="cpu", overlap=True)
        with FakeTensorMode(allow_non_fake_inputs=True):
            expert = trace_real_size.build(model)
            convert = functools.partial(trace_real_size.convert, job)
            placement.place([expert], "resident", device, torch.bfloat16, convert=convert)
            for block in expert.blocks:
                block.compile(dynamic=False, backend=generate_only)
            seqpar.parallelize(expert, mesh)
            empty = functools.partial(torch.empty, device=device, dtype=torch.bfloat16)
            timestep = torch.ones((1, model.tokens(*workload[:3])) if model.per_token_timesteps else 1, device=device)
            expert(empty(1, model.in_channels, *grid), timestep, empty(1, 512, model.text_dim))
    return sources


def main(jobs):
    config.compile_threads = 1
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    # Each of these would run something on the GPU.
    config.shape_padding = config.joint_graph_constant_folding = False
    config.dynamic_scale_rblock = config.use_static_cuda_launcher = False
    imaginary_gpu.install(GPUS[jobs[0].gpu].arch)
    for job in jobs:
        deployment = dataclasses.replace(trace_real_size.deployment(job), compiled=True)
        model, workload = deployment.model, trace_real_size.workload(job.model)
        sources = compiled_sources(job)
        shard = 2 * deployment.attention(workload).lengths[0] * model.dim
        held = shard * (7 if model.per_token_timesteps else 1)  # the block's input, and six vectors of modulation
        found = {"graphs": len(sources), "peak": held + max(map(peak_bytes, sources))}
        print(json.dumps(found | {"planned": model.activation_bytes(deployment, workload)}), flush=True)


if __name__ == "__main__":
    main([trace_real_size.Job(weights="resident", ring=1, layers=2, **job) for job in json.loads(sys.argv[1])])
