"""CFG parallel under a stock pipeline: each half of the mesh computes one of the two guidance passes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from ..comm import Comm
from ..comm.agreement import share
from ..mesh import Mesh
from ..torch_private import pytree
from . import diffusers_glue


class Guidance:
    """Sits around the pipeline's call. A pipeline that doubles the batch has it split.

    One that calls its model twice gets placeholders at once, so the second half reaches its own pass while the first
    is still computing; the results cross when one is first used.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._pipeline: Any = None
        self._pending: list[_Pass] = []

    def __call__(self, pipeline: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._pipeline = pipeline
        try:
            return run(*args, **kwargs)
        finally:
            self._pipeline, self._pending = None, []

    def call(
        self,
        model: nn.Module,
        check: Callable[[Comm], None],
        run: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        groups = self._mesh.groups
        if self._pipeline is None or torch.is_grad_enabled():  # not the pipeline's call: both halves answer it
            check(groups.sequence)
            return run(*args, **kwargs)
        mine = len(self._pending) % 2 == groups.cfg.rank
        if not self._pending:
            check(groups.replica)
            latents = next(x for x in (kwargs.get("hidden_states"), *args, *kwargs.values()) if isinstance(x, Tensor))
            if len(latents) % 2 == 0 and torch.equal(*latents.chunk(2)):
                return self._split_batch(model, run, len(latents), args, kwargs)
            if kwargs.get("return_dict") is not False or not getattr(
                self._pipeline, "do_classifier_free_guidance", True
            ):
                return run(*args, **kwargs)
        elif mine:
            check(groups.sequence)  # the other half is busy
        self._pending.append(_Pass(self._exchange, run(*args, **kwargs) if mine else None))
        return self._pending[-1]

    def _split_batch(
        self, model: nn.Module, run: Callable[..., Any], batch: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(diffusers_glue.family(hook) == "faster_cache" for hook in diffusers_glue.hooks_of([model])):
            raise UsageError("cfg=2 cannot be used with FasterCache, which needs both guidance passes in one batch")
        comm = self._mesh.groups.cfg

        def half(x: Tensor) -> Tensor:
            return x.chunk(2)[comm.rank] if x.ndim and len(x) == batch else x

        args, kwargs = pytree.tree_map_only(Tensor, half, (args, kwargs))
        return pytree.tree_map_only(Tensor, lambda x: comm.gather(x, 0, [len(x)] * 2), run(*args, **kwargs))

    def _exchange(self) -> None:
        comm, pending, self._pending = self._mesh.groups.cfg, self._pending, []
        layouts = share(comm, [[(x.shape, str(x.dtype)) for x in item.outputs] for item in pending])
        for index, item in enumerate(pending):
            source = index % 2
            outputs = item.outputs or [
                torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=comm.device)
                for shape, dtype in layouts[source][index]
            ]
            item.outputs, item.arrived = [comm.broadcast(x, source) for x in outputs], True


class _Pass:
    """Stands for the tuple of tensors that one guidance pass returns."""

    def __init__(self, exchange: Callable[[], None], outputs: Any) -> None:
        if outputs is not None and not (
            isinstance(outputs, tuple | list) and all(isinstance(x, Tensor) for x in outputs)
        ):
            raise UsageError("cfg=2 needs a model that returns a tuple of tensors with return_dict=False")
        self._exchange, self.arrived = exchange, False
        self.outputs = list(outputs or ())

    def _tensors(self) -> list[Tensor]:
        if not self.arrived:
            self._exchange()
        return self.outputs

    def __getitem__(self, index: int) -> Tensor:
        placeholder = torch.empty(0).as_subclass(_Placeholder)
        placeholder.resolve = lambda: self._tensors()[index]
        return placeholder

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors())

    def __len__(self) -> int:
        return len(self._tensors())


class _Placeholder(Tensor):
    resolve: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(_Placeholder, lambda x: x.resolve(), (args, kwargs or {}))
        return func(*args, **kwargs)
