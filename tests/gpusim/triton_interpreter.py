"""Runs a Triton kernel in Triton's interpreter, many programs at a time.

Triton's own loop runs one program at a time, which takes minutes for one step of the smallest model. Here a value has
a last axis with an entry for each program (triton_builder.py), so Python runs the kernel's text once for all of them.
If they disagree about a branch or a loop's bounds, their stores are undone and each group that agrees runs again.
"""

import contextlib
import functools
import math

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.gpusim.triton_builder import Builder, Memory

_PROGRAMS_AT_ONCE = 1024
_REDUCTIONS = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}


class _Divergence(Exception):
    def __init__(self, values):
        self.values = values  # one for each program


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def call_from_kernel(jit_function, *args, **kwargs):
    return _rewritten(jit_function.fn)(*args, **kwargs)


def _common_value(x):
    values = x.handle.data.reshape(-1)
    if (values != values[0]).any():
        raise _Divergence(values)
    return values[0].item()


def _tensor(data, dtype):
    kind = tl.block_type(dtype, list(data.shape[:-1])) if data.ndim > 1 else dtype
    return tl.tensor(TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype), kind)


def _reduce(x, axis, combine_fn, keep_dims=False, **_):
    function = _REDUCTIONS.get(combine_fn.fn)
    if function is None or x.dtype == tl.bfloat16:
        raise NotImplementedError(f"the simulated GPU cannot reduce {x.dtype} with {combine_fn}")
    axis, keep_dims = tl.core._unwrap_if_constexpr(axis), tl.core._unwrap_if_constexpr(keep_dims)
    axes = tuple(range(len(x.shape))) if axis is None else axis % len(x.shape)
    return _tensor(function.reduce(x.handle.data, axes, keepdims=keep_dims), x.dtype)


def _scan(x, axis, combine_fn, reverse=False, **_):
    if combine_fn is not tl.standard._sum_combine or reverse:
        raise NotImplementedError("the simulated GPU's only scan is a forward cumsum")
    return _tensor(x.handle.data.cumsum(tl.core._unwrap_if_constexpr(axis) % len(x.shape)), x.dtype)


@functools.cache
def _language_patches():
    """The (object, attribute, value) with which the interpreter replaces triton.language, with ours on top."""
    scopes = [interpreter._patch_lang(function) for function in (_reduce, tl.standard.sum.fn)]  # `tl`, and `tl.core`
    patches = {(owner, name): getattr(owner, name) for scope in scopes for owner, name, _ in scope._changes}
    for scope in reversed(scopes):
        scope.restore()
    for module in (tl, tl.core):
        patches[module, "reduce"], patches[module, "associative_scan"] = _reduce, _scan
    patches[tl.tensor, "__bool__"] = lambda x: x.type.is_block() or bool(_common_value(x))  # Triton has `if mask`
    patches[tl.tensor, "__index__"] = lambda x: int(_common_value(x))
    patches[tl.tensor, "T"] = property(lambda x: _tensor(x.handle.data.swapaxes(-2, -3), x.dtype))
    return patches


@contextlib.contextmanager
def _interpreting(builder):
    scope = interpreter._LangPatchScope()
    for (owner, name), value in _language_patches().items():
        scope.set_attr(owner, name, value)
    scope.set_attr(interpreter.interpreter_semantic, "builder", builder)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()  # the compiler needs the language as it was


def run(kernel, arguments, grid, storages):
    """`storages` is all the memory that the kernel may touch."""
    grid, memory = (*grid, 1, 1)[:3], Memory(storages)
    builder, function, programs = Builder(grid, memory), _rewritten(kernel.fn), np.arange(math.prod(grid))
    groups = [programs[start : start + _PROGRAMS_AT_ONCE] for start in range(0, len(programs), _PROGRAMS_AT_ONCE)]
    with _interpreting(builder):
        constants = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
        values = {name: x if name in constants else interpreter._implicit_cvt(x) for name, x in arguments.items()}
        while groups:
            builder.programs = group = groups.pop()
            try:
                function(**values)
            except _Divergence as divergence:
                memory.undo_stores()
                groups += [group[divergence.values == value] for value in np.unique(divergence.values)]
            memory.keep_stores()
