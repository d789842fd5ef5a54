"""The part of the scope that running by a plan and attention-only mode share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from seqpar_kernels.errors import UsageError

from ... import torch_private
from .. import stats
from ..scope import CallScope, may_be_intercepted
from ..sdpa_call import SDPA
from ..sharded.tensor import is_split_by_heads
from ..stats import CONVOLUTIONS, PRODUCTS

_COUNTED = {torch_private.linear, *CONVOLUTIONS, *PRODUCTS}


class SdpaScope(CallScope):
    """Intercepts `scaled_dot_product_attention`, and counts the work of linear layers. Tensors stay plain."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (is_dynamo_compiling() or may_be_intercepted(func)):
            return func(*args, **kwargs)
        if func is SDPA:
            if not is_dynamo_compiling() and any(map(is_split_by_heads, (*args, *kwargs.values()))):
                raise UsageError("shard_cache needs a followed model: use follow=True, and no hook on all modules")
            return self._attend(args, kwargs)
        if func is torch_private.linear:
            self._note_linear()
        result = self.run_unchanged(func, types, args, kwargs)
        if not torch.compiler.is_compiling():
            if func in _COUNTED and "out" not in kwargs:
                self._count(
                    stats.work_of(func, args, result), args[0] if func is torch_private.linear and args else result
                )
            elif torch_private.is_custom_op(func) and "linear_gelu" in str(func):
                self._count(stats.work_of(torch_private.linear, args, result), args[0])
        return result

    def _count(self, work: tuple[str, int] | None, rows: Tensor) -> None:
        if work is not None:
            spread = self._is_shard(rows)
            self.call.stats.count(work[0], work[1] * (self.call.mesh.size if spread else 1), spread)

    def _note_linear(self) -> None:
        """Called before each linear layer."""

    @abstractmethod
    def _is_shard(self, x: Tensor) -> bool:
        """Return whether `x` holds only this rank's tokens."""

    @abstractmethod
    def _attend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Run one call of `scaled_dot_product_attention`."""
