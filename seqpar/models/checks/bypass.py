"""Warn if a program runs a wrapped model's layers without calling the model, since nothing is then spread."""

import logging
from typing import Any

import torch
from torch import nn

from ..scope import current_scope

log = logging.getLogger("seqpar")

BYPASSED = (
    "had its layers run outside its forward, so every rank did all of that work. "
    "If a function drives the layers, call handle.wrap(function) in its place"
)


class BypassWatch:
    """A hook on one linear layer in the middle of a model. It stays only until the model's first call."""

    tokenwise = True

    def __init__(self, name: str) -> None:
        self._name = name
        self._handle: Any = None
        self.seen = False

    def start(self, model: nn.Module) -> None:
        if layers := [module for module in model.modules() if isinstance(module, nn.Linear) and module is not model]:
            self._handle = layers[len(layers) // 2].register_forward_pre_hook(self)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self.seen or current_scope() is not None:
            return
        self.seen = True
        log.warning("seqpar: %s %s", self._name, BYPASSED)  # on any rank, since the others may not come here
