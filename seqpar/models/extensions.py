"""How a family of models adds its own features to `parallelize`: fused layers, sparse attention and a parallel VAE.

This package knows no family. A family implements `Extension` and calls `register`.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..mesh import Mesh


class Component(Protocol):
    """A change that `parallelize` makes to one module, and that `Handle.remove` undoes."""

    model: Any
    enabled: bool  # `verify` and `paused` turn this off, and the module then runs as on one device

    def attach(self) -> None: ...

    def detach(self) -> None: ...

    def explain(self) -> str:
        """Return this component's part of `Handle.explain`, which may be empty."""


class SparseConfig(Protocol):
    """The type of `parallelize`'s `sparse` argument. `seqpar.Sparse` implements it."""

    @property
    def keep(self) -> float: ...


class SparseAttention(Protocol):
    """Runs the self-attention of the denoisers that one `parallelize` call wraps, skipping some tiles of keys."""

    key: int  # differs between any two of these objects
    tokens: int  # an attention with this many queries and keys is the self-attention of the current call

    @property
    def settings(self) -> SparseConfig: ...

    def begin(self, model: Any, given: Mapping[str, Any], by_plan: bool) -> None:
        """Called before each call of a model, with its arguments by name."""

    def attend(
        self, qkv: list[Tensor], scale: float | None, backend: str, wire: str | None, lengths: list[int]
    ) -> Tensor:
        """Attend over shards of shape (batch, tokens, heads, head_dim), which are in the sequence's order."""

    def end(self) -> None:
        """Called after each call of a model."""

    def loss(self, reset: bool = False) -> Any:
        """Return the error that has been measured so far, or None if no call has been sparse yet."""


class Extension(Protocol):
    denoiser_name: str  # how error messages name the family's denoiser
    sparse_config: type  # the class of the `sparse` argument that it takes

    def is_denoiser(self, module: nn.Module) -> bool: ...

    def is_vae(self, module: nn.Module) -> bool: ...

    def wrap_vae(self, vae: nn.Module, mesh: Mesh) -> Component: ...

    def fuses_by_default(self, denoiser: nn.Module, device: torch.device) -> bool: ...

    def fuse_norms(self, denoiser: nn.Module) -> Component: ...

    def sparse_attention(self, config: Any, mesh: Mesh, pipeline: Any) -> SparseAttention:
        """`pipeline` is None if the denoiser is wrapped on its own."""


_registered: list[Extension] = []


def register(extension: Extension) -> None:
    _registered.append(extension)


def for_denoiser(module: nn.Module) -> Extension | None:
    return next((extension for extension in _registered if extension.is_denoiser(module)), None)


def for_vae(module: nn.Module) -> Extension | None:
    return next((extension for extension in _registered if extension.is_vae(module)), None)


def is_sparse_config(value: object) -> bool:
    return any(isinstance(value, extension.sparse_config) for extension in _registered)


def denoiser_names() -> str:
    return " or ".join(extension.denoiser_name for extension in _registered)
