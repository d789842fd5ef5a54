"""One rank's share of a Wan A14B block with the recipe's LoRA: bfloat16, fp8 and int8, beside torchao."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqpar
from seqpar.weights import quantization
from seqpar.weights.loras.layers import LoraLayer
from seqpar_kernels.fused import operators

from . import DEVICE, GPU
from .attention import Section
from .measuring import peak_gigabytes, race, share_of, warm_up
from .wan import DTYPE, LAYERS, Blocks, transformer, with_context_parallelism

RANKS, LORA_RANK = 8, 64


def with_linears(stock: Any, name: str | None) -> Any:
    """The loader merges a recipe's LoRA into weights that it quantises, and runs it beside those in bfloat16."""
    model, quantized = copy.deepcopy(stock), quantization.by_name(name)
    for path, linear in quantization.eligible_layers(model.blocks).items():
        if quantized is None:
            shapes = (LORA_RANK, linear.in_features), (linear.out_features, LORA_RANK)
            layer: torch.nn.Module = LoraLayer(linear, *(linear.weight.new_zeros(shape) for shape in shapes))
        else:
            layer = quantized(linear.weight, linear.bias, DTYPE, quantized.matmul_works(linear.weight.device, DTYPE))
        model.blocks.set_submodule(path, layer)
    return model


def with_torchao(stock: Any, compiled: bool) -> Any:
    """Its LoRA counts as merged too."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    model = copy.deepcopy(stock)
    quantize_(model.blocks, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    return with_context_parallelism(model, RANKS, compiled)


@torch.no_grad()
def linears() -> Section:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    stock = transformer(LAYERS)
    models = {
        f"seqpar, {name or 'bfloat16'}": with_linears(stock, name) for name in (None, *quantization.QUANTIZATIONS)
    }
    for model in models.values():
        seqpar.parallelize(model, share_of(RANKS))
    if GPU and torch.cuda.get_device_capability() >= (8, 9):
        models["diffusers, torchao fp8"] = with_torchao(stock, compiled=False)
        models["diffusers, torchao fp8, compiled"] = with_torchao(stock, compiled=True)
    jobs = {name: Blocks(model) for name, model in models.items()}
    yield warm_up(jobs)
    times, device = race(jobs, Blocks.milliseconds, runs=9), torch.empty(0, device=DEVICE).device
    results = {
        name: {"a block's ms": times[name], "peak GB": peak_gigabytes(job), **job.profile()}
        for name, job in jobs.items()
    }
    yield results | {
        "has a working matmul": {name: x.matmul_works(device, DTYPE) for name, x in quantization.QUANTIZATIONS.items()},
        "kernels that failed their own check": sorted(operators._failed),
    }
