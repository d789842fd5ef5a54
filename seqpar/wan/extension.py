"""What `parallelize` adds for Wan: the fused block, sparse self-attention and the parallel VAE."""

from typing import Any

import torch
from torch import nn

from seqpar_kernels import contract
from seqpar_kernels.errors import UsageError

from ..mesh import Mesh
from ..models import extensions
from ..models.adapters.diffusers_compat import stock_name
from .fusion import FusedNorms, check_triton, is_exact
from .sparse import Sparse, Sparsifier
from .vae.parallel import WrappedVae


class WanExtension(extensions.Extension):
    denoiser_name = "Wan's transformer"
    sparse_config = Sparse

    def is_denoiser(self, module: nn.Module) -> bool:
        return _derives_from(module, "WanTransformer3DModel")

    def is_vae(self, module: nn.Module) -> bool:
        return _derives_from(module, "AutoencoderKLWan")

    def wrap_vae(self, vae: nn.Module, mesh: Mesh) -> WrappedVae:
        return WrappedVae(vae, mesh.groups.replica)

    def fuses_by_default(self, denoiser: nn.Module, device: torch.device) -> bool:
        if contract.device_and_arch(device)[0] != "cuda" or not _is_stock(denoiser):
            return False
        try:
            check_triton("fuse_norms")
        except UsageError:
            return False
        return is_exact(denoiser)

    def fuse_norms(self, denoiser: nn.Module) -> FusedNorms:
        check_triton("fuse_norms")
        if not is_exact(denoiser):
            raise UsageError("fuse_norms cannot be used, as this release of diffusers computes Wan's block another way")
        return FusedNorms(denoiser)

    def sparse_attention(self, config: Sparse, mesh: Mesh, pipeline: Any) -> Sparsifier:
        return Sparsifier(config, mesh, pipeline)


def _derives_from(module: nn.Module, class_name: str) -> bool:
    """Classes are compared by name, so that diffusers need not be imported."""
    return any(cls.__name__ == class_name for cls in type(module).__mro__)


def _is_stock(model: Any) -> bool:
    """Return whether the model, its blocks and their attention processors all run diffusers' own code."""
    return stock_name(model) == "WanTransformer3DModel" and all(
        stock_name(block) == "WanTransformerBlock"
        and all(stock_name(x.processor, "__call__") == "WanAttnProcessor" for x in (block.attn1, block.attn2))
        for block in model.blocks
    )


extensions.register(WanExtension())
