"""Each library's sequence-parallel attention behind one signature, all on torch's flash kernel.

    pip install --no-deps yunchang cache-dit para-attn pyyaml

ParaAttention's ring asserts CUDA, and cache-dit's is diffusers' own in another package; only their Ulysses is here.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_wan
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from seqpar.comm import Comm

warnings.simplefilter("ignore", FutureWarning)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # local (batch, tokens, heads, head_dim) in and out


def _flash_on_cpu(q: Tensor, k: Tensor, v: Tensor, dropout_p=0.0, is_causal=False, debug=False, *, scale=None) -> tuple:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, dropout_p, is_causal, scale=scale)
    return out, lse, *torch.empty(2, 0), q.shape[2], k.shape[2], *torch.empty(3, 0)


_library = torch.library.Library("aten", "IMPL")  # the peers call the CUDA operator by name
_library.impl("_scaled_dot_product_flash_attention", _flash_on_cpu, "CPU")


def _device_mesh(world: Comm, ulysses: int, ring: int) -> Any:
    return init_device_mesh(world.device.type, (ring, ulysses), mesh_dim_names=("ring", "ulysses"))


def _diffusers_config(world: Comm, ulysses: int, ring: int) -> Any:
    config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses))
    config.setup(world.rank, world.size, world.device, mesh=_device_mesh(world, ulysses, ring))
    return config


def _diffusers(world: Comm, ulysses: int, ring: int) -> Attend:
    options = {
        "backend": "_native_flash" if ring > 1 else "native",
        "parallel_config": _diffusers_config(world, ulysses, ring),
    }
    return functools.partial(attention_dispatch.dispatch_attention_fn, **options)


def _yunchang(world: Comm, ulysses: int, ring: int) -> Attend:
    import yunchang
    from yunchang.kernels import AttnType

    yunchang.set_seq_parallel_pg(ulysses, ring, world.rank, world.size)
    return yunchang.LongContextAttention(attn_type=AttnType.TORCH_FLASH)


def _cache_dit(world: Comm, ulysses: int, ring: int) -> Attend:
    from cache_dit.distributed.core._modeling_parallel import _ContextParallelConfig
    from cache_dit.distributed.core._templated_ulysses import UlyssesAttention

    config = _ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses)
    config.setup(world.rank, world.size, world.device, _device_mesh(world, ulysses, ring))

    def local(_: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    return lambda q, k, v: UlyssesAttention.apply(
        q, k, v, None, 0.0, False, None, False, False, None, local, None, config
    )


def _para_attention(world: Comm, ulysses: int, ring: int) -> Attend:
    from para_attn.para_attn_interface import ulysses_attn_func

    return lambda *qkv: ulysses_attn_func(*(x.transpose(1, 2) for x in qkv), mesh=dist.group.WORLD).transpose(1, 2)


def attentions(world: Comm) -> dict[str, Attend]:
    found = {}
    for name, make, kinds in (
        ("diffusers", _diffusers, ("Ulysses", "ring")),
        ("yunchang", _yunchang, ("Ulysses", "ring")),
        ("cache-dit", _cache_dit, ("Ulysses",)),
        ("ParaAttention", _para_attention, ("Ulysses",)),
    ):
        for kind in kinds:
            try:
                found[f"{name} {kind}"] = make(world, *((1, world.size) if kind == "ring" else (world.size, 1)))
            except ImportError as error:
                if world.rank == 0:
                    print(f"{name} is left out: {error}")
    return found


def sharded_wan(model: Any, world: Comm) -> Callable[..., Tensor]:
    """`run(attend, **inputs)`: Wan cut by diffusers' own plan, with any peer's attention inside."""
    config, stock = _diffusers_config(world, world.size, 1), transformer_wan.dispatch_attention_fn
    diffusers.hooks.apply_context_parallel(model, config.context_parallel_config, model._cp_plan)
    for block in model.blocks:
        block.attn1.processor._parallel_config = config

    def run(attend: Attend, **inputs: Tensor) -> Tensor:
        def dispatch(*qkv: Tensor, parallel_config: Any = None, **options: Any) -> Tensor:
            return stock(*qkv, **options) if parallel_config is None else attend(*qkv)

        with mock.patch.object(transformer_wan, "dispatch_attention_fn", dispatch):
            return model(**inputs, return_dict=False)[0] + 0  # the sum waits for a lazy collective

    return run
