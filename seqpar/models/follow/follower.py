"""The scope of a followed call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from seqpar_kernels.contract import needs_grad
from seqpar_kernels.errors import UsageError
from seqpar_kernels.fused.block_scaled import mxfp8_linear, nvfp4_linear
from seqpar_kernels.fused.linear import fp8_linear, int8_linear

from ... import torch_private
from ...mesh import PLAIN_SHARDING
from .. import stats
from ..call import ModelCall
from ..scope import SET_DATA, CallScope, current_scope, may_be_intercepted
from ..sdpa_call import SDPA, SdpaCall
from ..sharded import differentiable
from ..sharded.containers import replace_sharded, tensors_in
from ..sharded.tensor import ShardedTensor, is_split_by_heads, redistribute, split_of
from ..stats import ATTENTION, CONVOLUTIONS, LINEAR, PRODUCTS
from . import assembly, attention, caches, indexing, layers, libraries, tokenwise, zero3
from .function_work import FunctionWork
from .split_policy import SplitPolicy
from .weight_sums import WeightSums

_NO_MEMORY = "Cannot access data pointer"  # in torch's error when C++ code asks for a sharded tensor's address
_QUANTIZED_LINEARS = (fp8_linear, int8_linear, mxfp8_linear, nvfp4_linear)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_TAKE_TENSORS_AS_THEY_ARE = (F.multi_head_attention_forward, torch.autograd.grad, torch.autograd.backward)


class FollowScope(CallScope):
    """Starts sharding at linear layers and patch embeddings, spreads attention, and gathers for opaque code."""

    follows = True

    def __init__(self, call: ModelCall, calls_attention: Callable[[Any], bool]) -> None:
        """`calls_attention` says whether a Python function calls an attention function that we intercept."""
        super().__init__(call)
        self._calls_attention = calls_attention
        _declare_to_dynamo()
        self.split_policy = SplitPolicy(call.mesh.groups.sequence)
        self._assembler = assembly.Assembler(self.split_policy)
        self.weight_sums: WeightSums | None = None  # set if a wrapper such as DDP averages gradients over the mesh
        self.paused = False  # true in code that was given full tensors, and that may run on some ranks only
        self.busy = False  # true while this scope is itself handling a function
        self._function_work: FunctionWork | None = None  # set while an `autograd.Function` runs on plain tensors
        # This is passed to the functions that Dynamo does not trace, so that it recompiles when a setting changes.
        self._settings = call.compile_key()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        try:
            with super().entered():
                yield
        except RuntimeError as error:
            if _NO_MEMORY not in str(error):
                raise
            raise UsageError(
                "C++ code asked for the memory of a tensor that is spread over the ranks. Call it from a custom "
                "operator or an autograd.Function, which get whole tensors, or pass follow=False"
            ) from error

    @contextlib.contextmanager
    def working_on_shards(self) -> Iterator[None]:
        """Pause following while seqpar's own code works on local shards."""
        mesh = self.call.mesh
        before, self.paused, mesh.sharding = (self.paused, mesh.sharding), True, PLAIN_SHARDING
        try:
            with self._counting(None):
                yield
        finally:
            self.paused, mesh.sharding = before

    @contextlib.contextmanager
    def _counting(self, work: FunctionWork | None) -> Iterator[None]:
        before, self._function_work = self._function_work, work
        try:
            yield
        finally:
            self._function_work = before

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_watched = not is_dynamo_compiling() and func in assembly.WATCHED and not (self.paused or self.busy)
        if not is_watched or torch_private.is_transformed():  # under vmap, a tensor has no storage to be known by
            return self._run_function(func, types, args, kwargs)
        if func in assembly.WRITES:
            self._assembler.shard_target(func, args)
            return self._run_function(func, types, args, kwargs)
        result = self._run_function(func, types, args, kwargs)
        self._assembler.note(func, args, kwargs, result)
        return result

    def _run_function(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (is_dynamo_compiling() or may_be_intercepted(func) or torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if not is_dynamo_compiling() and func == SET_DATA:
            return _assign_data(*args)
        if self.paused or self.busy:
            result = self.run_unchanged(func, types, args, kwargs)
            if not is_dynamo_compiling() and self._function_work is not None and current_scope() is self:
                self._function_work.count(func, args, kwargs, result)
            return result
        if func is SDPA:
            return _attention(self._settings, *SdpaCall.of(*args, **kwargs))
        if func is torch_private.linear and args:
            return _linear(self._settings, *args, **kwargs)
        if func in _QUANTIZED_LINEARS:
            return _quantized_linear(self._settings, _QUANTIZED_LINEARS.index(func), *args)
        if func in CONVOLUTIONS and len(args) > 1:
            return _convolution(self._settings, CONVOLUTIONS.index(func), *args, **kwargs)
        if func in _MATMULS and len(args) == 2 and args[0].ndim > 2 and args[1].ndim == 2:
            return _linear(self._settings, args[0], args[1].T)
        if is_dynamo_compiling() and torch_private.is_higher_order_op(func):
            return func(*self.gather_all(args, "a higher-order operator"), **kwargs)
        if func is Tensor.__setitem__ and not is_dynamo_compiling() and _writes_tokens_to_whole(*args):
            return caches.write_whole(args[0], args[1], args[2], self.call.mesh.groups.sequence)
        if torch.is_grad_enabled() and func not in _TAKE_TENSORS_AS_THEY_ARE:
            args, kwargs = _with_plain_gradients(args, kwargs)
        if torch.compiler.is_compiling():
            return self.run_unchanged(func, types, args, kwargs)
        if torch_private.is_custom_op(func):
            return self._run_custom_op(func, args, kwargs)
        result = self.run_unchanged(func, types, args, kwargs)
        if func in PRODUCTS and "out" not in kwargs:
            _count(self, stats.work_of(func, args, result), result)
            layers.on_shards_in_backward(result)
        return result

    def _run_custom_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if str(func).startswith("seqpar."):
            result = func(*args, **kwargs)
            if "linear_gelu" in str(func):
                _count(self, stats.work_of(torch_private.linear, args, result), result)
            return result
        result = self.while_paused(tokenwise.run_on_shards, (torch_private.operator_name(func), func, args, kwargs), {})
        if result is not NotImplemented:
            return result
        # If the operator only wraps an attention function, follow its body. That would bypass its own backward pass.
        tensors = list(tensors_in((args, kwargs)))
        body = torch_private.python_body(func, self.call.mesh.device.type)
        if body is not None and not needs_grad(*tensors) and self._calls_attention(body):
            try:
                with self:
                    return body(*args, **kwargs)
            except RuntimeError as error:  # if it also calls C++ code, it needs full tensors after all
                if _NO_MEMORY not in str(error):
                    raise
        with self.counting_opaque_attention(args):
            return func(*args, **kwargs)

    def apply(self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if cls.__module__.startswith("seqpar.") or (self.paused and self._function_work is None):
            return apply(*args, **kwargs)
        if self.paused:  # inside another Function, this may be flash-attn's
            with self.counting_opaque_attention(args):
                return apply(*args, **kwargs)
        if zero3.is_marker(cls):
            return apply(*args, **kwargs)
        if zero3.is_linear(cls) and not kwargs:
            return self._zero3_linear(apply, *args)
        if not cls.__module__.startswith(("torch.", "torchao.")):  # its kernels may read a tensor's memory directly
            result = self._apply_on_shards(cls, apply, args, kwargs)
            return self._apply_gathered(cls, apply, args, kwargs) if result is NotImplemented else result
        result = apply(*args, **kwargs)
        # Its backward pass was compiled for gradients that are split like its outputs.
        if cls.__name__ == "CompiledFunction":
            for x in tensors_in(result):
                layers.on_shards_in_backward(x)
        return result

    def _zero3_linear(self, apply: Callable[..., Any], x: Tensor, *weights: Any) -> Tensor:
        x = layers.rows_on_shards(x, self.split_policy)
        weights = tuple(None if w is None else differentiable.full_tensor(w, "linear") for w in weights)
        result = self.while_paused(zero3.linear, (apply, x, weights, self.weight_sums), {})
        _count(self, stats.work_of(torch_private.linear, (x, weights[0]), result), result)
        return result

    def _apply_on_shards(
        self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a Function that is known to treat tokens independently, or return NotImplemented."""
        counting = self._counting(FunctionWork(self.call, on_shards=True))
        result = self.while_paused(tokenwise.run_on_shards, (cls, apply, args, kwargs, counting), {})
        if result is not NotImplemented or kwargs:
            return result
        result = self.while_paused(libraries.run_on_shards, (cls, apply, args), {})
        return indexing.run_on_shards(cls, apply, args) if result is NotImplemented else result

    def _apply_gathered(
        self, cls: type, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        work, attention_before = FunctionWork(self.call), self.call.stats.attention_so_far(spread=False)
        with self.counting_opaque_attention(args):
            with self._counting(work):
                result = self.run_gathered(apply, args, kwargs, cls.__name__)
            if work.has_linear and self.call.stats.attention_so_far(spread=False) > attention_before:
                self.call.stats.whole_blocks[cls.__name__] += 1
        return result

    def run_tokenwise(
        self, claim: tokenwise.Claim, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run a declared module or function on plain tensors: on this rank's tokens, or else on all of them.

        Either way the ranks make the same transfers, whichever path each takes through that code.
        """
        counting = self._counting(FunctionWork(self.call, on_shards=True))
        result = self.while_paused(tokenwise.run_claimed, (claim, function, args, kwargs, counting), {})
        if result is not NotImplemented:
            return result
        with self._counting(FunctionWork(self.call)):
            return self.run_gathered(function, args, kwargs, getattr(claim.key, "__name__", "a token-wise layer"))

    def run_gathered(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
    ) -> Any:
        """Run `function` as one device would, on full plain tensors, and write back any in-place edits."""
        (args, kwargs), copies = self.gather_args((args, kwargs), reason)
        result = self.while_paused(function, args, kwargs)
        self.write_back(copies)
        return result

    def while_paused(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before, self.paused = self.paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self.paused = before

    def gather_all(self, value: Any, reason: str) -> Any:
        """Return `value` with every sharded tensor in it replaced by the full tensor."""
        return self.gather_args(value, reason, watched=False)[0]

    def gather_output(self, value: Any) -> Any:
        """Gather what the model returns, but for a split cache, which the caller passes to the next call."""
        return replace_sharded(value, lambda x: x if caches.is_whole_cache(x) else self.gather_all(x, "its output"))

    def gather_args(self, value: Any, reason: str, watched: bool = True) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """Return `value` with full tensors in place of sharded ones, and the list of (sharded, full) pairs.

        With `watched`, `write_back` can later tell which of the full tensors were edited.
        """
        copies: list[tuple[Tensor, Tensor]] = []

        def gathered(x: Tensor) -> Tensor:
            for original, whole in copies:
                if original is x:
                    return whole
            copies.append((x, _gather(self._settings, x, reason, watched)))
            return copies[-1][1]

        return replace_sharded(value, gathered), copies

    def write_back(self, copies: list[tuple[Tensor, Tensor]]) -> None:
        for original, whole in copies:
            _write_back(original, whole)


def _assign_data(target: Tensor, value: Tensor) -> None:
    """Implement `target.data = value`. torch does it by copying a data pointer, which a sharded tensor lacks."""
    if not isinstance(target, ShardedTensor):
        target.data = redistribute(value, None, "assigning .data")
        return
    if not isinstance(value, ShardedTensor):
        split = split_of(target)
        if split is None or value.shape != target.shape:
            raise UsageError("assigning .data changes the shape of a tensor that is spread over the ranks")
        value = redistribute(value, split, "assigning .data")
    target.data = value
    vars(target).update(vars(value))


def _writes_tokens_to_whole(target: Tensor, index: Any, value: Any) -> bool:
    return type(target) is Tensor and isinstance(value, ShardedTensor) and needs_grad(value)


def _with_plain_gradients(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Make each plain trainable tensor among sharded ones get a full gradient, even if the operator shards it.

    Likewise, tokens that are written to a split cache get a gradient that is split by tokens again.
    """
    if len(args) + len(kwargs) < 2 and not (args and isinstance(args[0], (list, tuple))):
        return args, kwargs
    tensors = list(tensors_in((args, kwargs)))
    has_cache = not is_dynamo_compiling() and any(map(is_split_by_heads, tensors))

    def needs_guard(x: Any) -> bool:
        by_tokens = has_cache and isinstance(x, ShardedTensor) and not is_split_by_heads(x)
        return _is_plain_and_trained(x) or (by_tokens and x.requires_grad)

    if not any([isinstance(x, ShardedTensor) for x in tensors]) or not any([needs_guard(x) for x in tensors]):  # noqa: C419
        return args, kwargs

    def guarded(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([guarded(x) for x in value])
        return _with_plain_gradient(value) if needs_guard(value) else value

    return guarded(args), {name: guarded(x) for name, x in kwargs.items()}


def _is_plain_and_trained(x: Any) -> bool:
    plain = isinstance(x, Tensor) and (type(x) is Tensor or type(x) is nn.Parameter)
    return plain and x.requires_grad and x.ndim > 0


_OPAQUE: list[Callable[..., Any]] = []


def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make Dynamo put a call of `function` in its graph without tracing it.

    Its operators are traced later, by AOTAutograd.
    """

    @torch_private.eager
    def body(*args: Any, **kwargs: Any) -> Any:
        # With an eager backend, the graph calls this while the mode is still on, and the mode must not see our work on
        # shards.
        follower = _follower()
        before, follower.busy = follower.busy, True
        try:
            with torch_private.flagged_as_compiling() if torch_private.is_tracing() else contextlib.nullcontext():
                return function(*args, **kwargs)
        finally:
            follower.busy = before

    def call(*args: Any, **kwargs: Any) -> Any:
        return body(*args, **kwargs)

    call.__name__ = call.__qualname__ = function.__name__
    _OPAQUE.append(call)
    return call


@functools.cache
def _declare_to_dynamo() -> None:
    """This is not done at import, because it imports Dynamo, and with it Triton."""
    torch.compiler.allow_in_graph(_OPAQUE)


def _follower() -> FollowScope:
    scope = current_scope()
    assert isinstance(scope, FollowScope)
    return scope


def _count(follower: FollowScope, work: tuple[str, int] | None, result: Tensor, spread: bool = False) -> None:
    if work is not None and not torch_private.is_tracing_again():
        spread = spread or isinstance(result, ShardedTensor) or follower.call.mesh.size == 1
        follower.call.stats.count(work[0], int(work[1]), spread, torch_private.is_tracing())


@_opaque
def _linear(settings: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    follower = _follower()
    if isinstance(weight, ShardedTensor) or isinstance(bias, ShardedTensor):
        x, weight, bias = _with_plain_gradients((x, weight, bias), {})[0]
    else:
        x = layers.rows_on_shards(x, follower.split_policy)
        if bias is not None and bias.ndim > 1 and needs_grad(bias):
            bias = _with_plain_gradient(bias)
    result = layers.linear(x, weight, bias, follower.weight_sums)
    _count(follower, stats.work_of(torch_private.linear, (x, weight), result), result)
    return layers.on_shards_in_backward(result)


@_opaque
def _quantized_linear(settings: str, kind: int, x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    follower = _follower()
    x = layers.rows_on_shards(x, follower.split_policy)
    result = _QUANTIZED_LINEARS[kind](x, weight, *args)
    _count(follower, (LINEAR, result.numel() * x.shape[-1]), result)  # a byte of the weight may hold two values
    return result


@_opaque
def _convolution(settings: str, kind: int, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    follower = _follower()
    result = layers.patch_embedding(
        follower.split_policy, x, differentiable.full_tensor(weight, "convolution"), *args, **kwargs
    )
    if result is None:
        result = CONVOLUTIONS[kind](
            differentiable.full_tensor(x, "convolution"),
            differentiable.full_tensor(weight, "convolution"),
            *args,
            **kwargs,
        )
    _count(follower, stats.work_of(CONVOLUTIONS[kind], (x, weight), result), result)
    return result


@_opaque
def _attention(settings: str, *arguments: Any) -> Tensor:
    follower, sdpa = _follower(), SdpaCall(*arguments)
    with follower.working_on_shards():
        result = attention.attend(sdpa, follower.call, follower.split_policy)
    _count(follower, (ATTENTION, sdpa.work()), result, spread=True)
    follower.call.record_ulysses(sdpa)
    return result


@_opaque
def _gather(settings: str, x: Tensor, reason: str, watched: bool) -> Tensor:
    whole = differentiable.full_tensor(x, reason)
    if watched:
        whole.seqpar_version = torch_private.version(whole)  # type: ignore[attr-defined]
    return whole


@_opaque
def _write_back(original: Tensor, whole: Tensor) -> None:
    """Copy edits from a gathered tensor to its sharded original.

    Inference mode has no version counter, so there it always copies.
    """
    version = torch_private.version(whole)
    if version is None and (split := split_of(original)) is not None and 0 not in original.stride():
        original.copy_(redistribute(whole, split, "write"))
    elif version != getattr(whole, "seqpar_version", 0):
        original.copy_(_with_plain_gradient(whole) if needs_grad(whole) else whole)


@_opaque
def _with_plain_gradient(x: Tensor) -> Tensor:
    return differentiable.expect_gradient(x.view_as(x))
