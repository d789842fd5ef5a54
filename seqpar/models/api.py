"""`seqpar.parallelize`."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from seqpar_kernels import contract
from seqpar_kernels.errors import UsageError
from seqpar_kernels.selection import resolve_backend

from ..mesh import Mesh, check_mesh
from ..schedulers.api import check_wire
from . import extensions
from .adapters import swap
from .extensions import Component, Extension, SparseAttention, SparseConfig
from .guidance import CfgParallel
from .handle import Handle
from .modes.base import Settings
from .modules import WRAPPED_ATTRIBUTES
from .plan import Plan
from .wrapped import WrappedModel


def parallelize(
    pipeline_or_module: Any,
    mesh: Mesh,
    plan: Plan | None = None,
    backend: str = "auto",
    *,
    wire: str | None = None,
    fuse_norms: bool | None = None,
    follow: bool | None = None,
    sparse: SparseConfig | None = None,
    check_weights: bool = True,
) -> Handle:
    """Spread a model over `mesh`, in place. It still takes and returns full tensors, the same on every rank.

    For a diffusers pipeline, this wraps every transformer (or the UNet), and Wan's VAE.

    plan: your own plan, which is trusted. Without one, seqpar follows the tokens, which is exact for any model.
    follow: by default, a stock model that has a built-in plan runs by that plan, which takes less host time. True
        always follows the tokens. False spreads only the attention.
    wire: "int8" halves attention's traffic. It is lossy, and for inference only.
    fuse_norms: run Wan's norms, RoPE and modulation in Triton kernels. It is on by default for stock Wan on a GPU.
    sparse: a `seqpar.Sparse`, which makes Wan's self-attention sparse. It is lossy, and for inference only.
    check_weights: False leaves the denoisers' weights uncompared, for ranks that keep equal ones in different forms.
    """
    target = pipeline_or_module
    check_mesh(mesh)
    resolve_backend(backend)
    check_wire(wire)
    if not (plan is None or isinstance(plan, Plan)):
        raise UsageError(f"plan must be a seqpar.Plan or None, got {contract.describe_value(plan)}")
    if not (follow is None or isinstance(follow, bool)):
        raise UsageError(f"follow must be True, False or None, got {contract.describe_value(follow)}")
    if not isinstance(check_weights, bool):
        raise UsageError(f"check_weights must be True or False, got {contract.describe_value(check_weights)}")
    if follow and plan is not None:
        raise UsageError("follow=True and a plan exclude each other")
    if follow is False and plan is None and wire:
        raise UsageError(f"wire={wire!r} does not apply to attention-only, which follow=False asks for")
    if isinstance(target, nn.Module):
        if mesh.cfg > 1:
            raise UsageError("cfg=2 needs a pipeline, which makes the two guidance passes; for a module use cfg=1")
        modules = [_unwrapped(target)]
    else:
        modules = _pipeline_modules(target)
    for module in modules:
        if any(swap.is_attached(x) for x in module.modules()):
            raise UsageError(f"{type(module).__name__} is already parallelized; call remove() on its handle first")

    guidance = CfgParallel(mesh) if mesh.cfg > 1 else None
    sparse_attention = None if sparse is None else _sparse_attention(sparse, target, modules, mesh)
    settings = Settings(plan, follow, backend, wire, sparse_attention, check_weights)
    components: list[Component] = []
    for module in modules:
        if (extension := extensions.for_vae(module)) is None:
            components.append(WrappedModel(module, mesh, settings, guidance))
            if fuse_norms or (fuse_norms is None and _fuses_by_default(module, mesh.device)):
                components.append(_extension_for("fuse_norms", module).fuse_norms(module))
        elif len(modules) == 1 and (plan or wire or fuse_norms or backend != "auto" or not check_weights):
            raise UsageError("plan, backend, wire, fuse_norms and check_weights do not apply to a VAE")
        else:
            components.append(extension.wrap_vae(module, mesh))
    for component in components:
        component.attach()
    if guidance is not None:
        swap.attach(target, guidance)
    return Handle(target, mesh, components, guidance, sparse_attention)


def _extension_for(option: str, module: nn.Module) -> Extension:
    """Return the extension that implements `option` for this module, or refuse the option."""
    if (extension := extensions.for_denoiser(module)) is None:
        raise UsageError(f"{option} is for {extensions.denoiser_names()}, not {type(module).__name__}")
    return extension


def _sparse_attention(config: SparseConfig, target: Any, modules: list[nn.Module], mesh: Mesh) -> SparseAttention:
    if not extensions.is_sparse_config(config):
        raise UsageError(f"sparse must be a seqpar.Sparse or None, got {contract.describe_value(config)}")
    denoisers = [module for module in modules if extensions.for_vae(module) is None] or modules
    found = [_extension_for("sparse", module) for module in denoisers]
    return found[0].sparse_attention(config, mesh, None if isinstance(target, nn.Module) else target)


def _fuses_by_default(module: nn.Module, device: torch.device) -> bool:
    extension = extensions.for_denoiser(module)
    return extension is not None and extension.fuses_by_default(module, device)


def _pipeline_modules(pipeline: Any) -> list[nn.Module]:
    """Return the pipeline's denoisers, followed by any VAE that an extension can parallelize."""
    components = getattr(pipeline, "components", None)
    modules = {name: _unwrapped(x) for name, x in (components or {}).items() if isinstance(x, nn.Module)}
    denoisers = [module for name, module in modules.items() if "transformer" in name or name == "unet"]
    if not denoisers:
        raise UsageError(
            f"pipeline_or_module must be a module, or a pipeline with a transformer, got {type(pipeline).__name__}"
        )
    return list(dict.fromkeys([*denoisers, *filter(extensions.for_vae, modules.values())]))


def _unwrapped(module: Any) -> nn.Module:
    """Return the model inside DDP, FSDP, torch.compile, a checkpoint wrapper or PEFT."""
    if isinstance(module, DistributedDataParallel):
        return _unwrapped(module.module)
    for name in WRAPPED_ATTRIBUTES:
        if name in module._modules:
            return _unwrapped(module._modules[name])
    return _unwrapped(module.get_base_model()) if hasattr(type(module), "get_base_model") else module
