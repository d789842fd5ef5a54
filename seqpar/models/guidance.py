"""CFG parallel for a pipeline: each half of the mesh computes one of the two guidance passes, where that is exact."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from seqpar_kernels.errors import UsageError

from ..comm import Comm
from ..comm.agreement import RankReport, all_gather_json, require_agreement
from ..mesh import Mesh
from ..torch_private import eager, pytree
from . import fingerprint
from .adapters import diffusers_compat
from .checks.ranks import SAME_INPUTS, AgreedState
from .checks.stock import original_class
from .modes import builtin_plans

log = logging.getLogger("seqpar")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Run = Callable[[AgreedState, Args, Kwargs], Any]

# Models that treat the samples of a batch independently, then the arguments that have a row for each sample, and then
# the arguments that all samples share.
_BATCH_SEPARABLE = {
    "AuraFlowTransformer2DModel",
    "CogVideoXTransformer3DModel",
    "CogView3PlusTransformer2DModel",
    "DiTTransformer2DModel",
    "LTXVideoTransformer3DModel",
    "MochiTransformer3DModel",
    "PixArtTransformer2DModel",
    "SD3Transformer2DModel",
    "SanaTransformer2DModel",
    "UNet2DConditionModel",
    "ZImageTransformer2DModel",
}
_BY_SAMPLE = {
    *("hidden_states", "sample", "timestep", "timestep_cond", "ofs", "guidance", "class_labels", "video_coords"),
    *("encoder_hidden_states", "encoder_attention_mask", "pooled_projections", "added_cond_kwargs"),
    *("original_size", "target_size", "crop_coords", "block_controlnet_hidden_states", "controlnet_block_samples"),
    *("down_block_additional_residuals", "mid_block_additional_residual", "down_intrablock_additional_residuals"),
    "t",
}
_LISTS_BY_SAMPLE = {"x", "cap_feats"}  # Z-Image takes a list with a tensor for each sample, and returns one
_SHARED = {"image_rotary_emb"}

# diffusers' hooks that keep no state between calls, and those that keep a separate state for each guidance pass.
_STATELESS = {"group_offloading", "layerwise_casting"}
_BY_PASS = {"first_block_cache", "mag_cache", "taylorseer_cache"}
# The packages of the pipelines that tell those caches which guidance pass is running.
_PIPELINES_THAT_NAME_PASSES = ("diffusers.pipelines.wan.",)


class CfgParallel:
    """Wraps a pipeline's call, and divides its guidance passes between the two halves of the mesh.

    If the pipeline doubles the batch, each half takes half of it. If it calls the model twice, each call returns a
    placeholder at once, so the second half reaches its own pass while the first half is still computing. The halves
    exchange their results when a placeholder is first used.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._pipeline: Any = None
        self._pending: list[PendingPass] = []
        self._warned: set[str] = set()

    def __call__(self, pipeline: Any, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        self._pipeline = pipeline
        try:
            return run(*args, **kwargs)
        finally:
            self._pipeline, self._pending = None, []

    @eager(recursive=False)
    def call(self, model: nn.Module, check: Callable[[Comm], AgreedState], run: Run, args: Args, kwargs: Kwargs) -> Any:
        """Handle one call of a model. `check` compares the ranks of a group, and `run` runs the model."""
        groups = self._mesh.groups
        # outside the pipeline's inference, both halves run all of the call
        if self._pipeline is None or torch.is_grad_enabled():
            return run(check(groups.sequence), args, kwargs)
        given = builtin_plans.arguments_by_name(model, args, kwargs)
        if self._pending:
            if (
                len(self._pending) == 1
                and self._pending[0].model is model
                and not self._reason_not_to_split_passes(model, given)
            ):
                return self._defer(model, lambda: run(check(groups.sequence), args, kwargs), (args, kwargs))
            self._exchange()
        agreed = check(groups.replica)
        if not getattr(self._pipeline, "do_classifier_free_guidance", True) and not _is_even(given):
            return run(agreed, args, kwargs)
        reason = agreed.non_stock_reason
        if reason is None and original_class(model).__name__ in _BATCH_SEPARABLE and _is_even(given):
            if (reason := _reason_not_to_split_batch(model, given)) is None:
                return self._split_batch(model, run, agreed, args, kwargs)
        elif reason is None and (reason := self._reason_not_to_split_passes(model, given)) is None:
            return self._defer(model, lambda: run(agreed, args, kwargs), None)
        if reason not in self._warned and groups.replica.rank == 0:
            log.warning("seqpar: cfg=2 splits nothing, and both halves run all of %s: %s", type(model).__name__, reason)
        self._warned.add(reason)
        return run(agreed, args, kwargs)

    def _reason_not_to_split_passes(self, model: nn.Module, given: Kwargs) -> str | None:
        """Each half sees only some of the calls, so a split is exact only if no call leaves state for another."""
        pipeline = original_class(self._pipeline)
        names_its_passes = pipeline.__module__.startswith(_PIPELINES_THAT_NAME_PASSES)
        if given.get("return_dict") is not False:
            return "the pipeline does not call it with return_dict=False"
        if isinstance(_latents(given), list):
            return "it takes its samples as a list"
        for name, value in given.items():
            if not builtin_plans.is_plain_data(value) or ("cache" in name and value is not None):
                return f"`{name}` may carry state from call to call"
        return _stateful_hook(model, _STATELESS | (_BY_PASS if names_its_passes else set()))

    @eager(recursive=False)
    def _defer(
        self, model: nn.Module, compute: Callable[[], Any], unchecked: tuple[Args, Kwargs] | None
    ) -> "PendingPass":
        """Compute this pass if it belongs to this half of the mesh, and return a placeholder for its result."""
        item = PendingPass(self._exchange, model)
        if unchecked is not None:  # the other half is busy, so these are compared later
            item.inputs = fingerprint.describe_inputs(*unchecked)
        if len(self._pending) == self._mesh.groups.cfg.rank:
            try:
                item.keep(compute())
            except UsageError as error:  # every rank of this half has raised it, and the other half must be told
                item.error = error
        self._pending.append(item)
        return item

    def _split_batch(self, model: nn.Module, run: Run, agreed: AgreedState, args: Args, kwargs: Kwargs) -> Any:
        comm, given = self._mesh.groups.cfg, builtin_plans.arguments_by_name(model, args, kwargs)
        batch = len(_latents(given))

        def half(x: Any) -> Any:
            has_samples = (isinstance(x, list) or x.ndim) and len(x) == batch
            return x[comm.rank * batch // 2 : (comm.rank + 1) * batch // 2] if has_samples else x

        def whole(x: Any) -> Any:
            return list(whole(torch.stack(x))) if isinstance(x, list) else comm.gather(x, 0, [len(x)] * 2)

        values = [
            x if name in _SHARED else half(x) if name in _LISTS_BY_SAMPLE else pytree.tree_map_only(Tensor, half, x)
            for name, x in given.items()
        ]
        result = run(agreed, tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :])))
        kinds = (Tensor, list) if isinstance(_latents(given), list) else (Tensor,)
        return pytree.tree_map_only(kinds, whole, result, is_leaf=lambda x: isinstance(x, kinds))

    @eager
    def _exchange(self) -> None:
        """Send each pending pass's result from the half that computed it to the other half."""
        groups, pending, self._pending = self._mesh.groups, self._pending, []

        def report() -> RankReport:
            for item in pending:
                if item.error is not None:
                    raise item.error
            return pending[-1].inputs, ()

        require_agreement(groups.replica, "the second guidance pass", report, SAME_INPUTS)
        layouts = all_gather_json(groups.cfg, [[(x.shape, str(x.dtype)) for x in item.outputs] for item in pending])
        for source, item in enumerate(pending):
            outputs = item.outputs or [
                torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=groups.cfg.device)
                for shape, dtype in layouts[source][source]
            ]
            item.outputs, item.arrived = [groups.cfg.broadcast(x, source) for x in outputs], True
            item.on_arrival(item.outputs)


def _latents(given: Kwargs) -> Any:
    return next((given[name] for name in ("hidden_states", "sample", "x") if name in given), None)


def _is_even(given: Kwargs) -> bool:
    return isinstance(latents := _latents(given), Tensor | list) and len(latents) % 2 == 0


def _reason_not_to_split_batch(model: nn.Module, given: Kwargs) -> str | None:
    """Any even batch can be split, whatever its halves mean, if we know which tensors have a row for each sample."""
    batch = len(_latents(given))
    for name, value in given.items():
        tensors = [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor) and x.ndim]
        known = name in _SHARED or (name in _BY_SAMPLE and all(len(x) in (1, batch) for x in tensors))
        if name in _LISTS_BY_SAMPLE and isinstance(value, list):
            known = len(value) == len(tensors) == batch and (name != "x" or len({x.shape for x in tensors}) == 1)
        if not builtin_plans.is_plain_data(value) or (tensors and not known):
            return f"it is not known how to halve `{name}`"
    return _stateful_hook(model, _STATELESS)


def _stateful_hook(model: nn.Module, allowed: set[str]) -> str | None:
    for hook in diffusers_compat.hooks_of(list(model.modules())):
        if diffusers_compat.hook_kind(hook) not in allowed:
            return f"its {type(hook).__name__} needs to see both guidance passes"
    return None


class PendingPass:
    """A placeholder for the tuple of tensors that one guidance pass returns."""

    def __init__(self, exchange: Callable[[], None], model: nn.Module) -> None:
        self._exchange, self.model, self.arrived = exchange, model, False
        self.inputs: dict[str, str] = {}
        self.outputs: list[Tensor] = []
        self.error: UsageError | None = None
        self.on_arrival: Callable[[list[Tensor]], None] = lambda _: None

    def keep(self, outputs: Any) -> None:
        if not (isinstance(outputs, tuple | list) and all(isinstance(x, Tensor) for x in outputs)):
            raise UsageError("cfg=2 needs a model that returns a tuple of tensors with return_dict=False")
        self.outputs = list(outputs)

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
    """A tensor that the first torch function to use it replaces with the real result."""

    resolve: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(_Placeholder, lambda x: x.resolve(), (args, kwargs or {}))
        return func(*args, **kwargs)
