"""Recognise the autograd functions that only select or place rows, as those that remove and restore padding do."""

import functools
from typing import Any

import torch
from torch import Tensor

_PADDING_MODULES = ("flash_attn.bert_padding",)
# Code that uses no other name than these cannot reach a tensor's memory, so it can be given sharded tensors.
_INDEXING_NAMES = {
    "shape",
    "new_zeros",
    "index_select",
    "index_copy",
    "index_add",
    "save_for_backward",
    "saved_tensors",
}


def run_on_shards(cls: Any, apply: Any, args: tuple[Any, ...]) -> Any:
    """Run such a function without gathering its input, or return NotImplemented if `cls` is another kind."""
    # flash-attn's own two build a full tensor of zeros or of indices, so they are replaced by what they compute.
    if cls.__module__ in _PADDING_MODULES and cls.__name__ == "IndexFirstAxis":
        return args[0].index_select(0, args[1])
    if cls.__module__ in _PADDING_MODULES and cls.__name__ == "IndexPutFirstAxis":
        values, indices, rows = args
        return values.new_zeros(rows, *values.shape[1:]).index_copy(0, indices, values)
    has_index = any(isinstance(x, Tensor) and x.dtype == torch.int64 for x in args)
    if has_index and all(isinstance(x, Tensor | int) for x in args) and _only_indexes(cls):
        return apply(*args)
    return NotImplemented


@functools.cache
def _only_indexes(cls: Any) -> bool:
    methods = [
        vars(cls).get("forward"),
        *(vars(cls)[name] for name in ("backward", "setup_context") if name in vars(cls)),
    ]
    return cls.__bases__ == (torch.autograd.Function,) and all(_is_indexing(getattr(x, "__func__", x)) for x in methods)


def _is_indexing(function: Any) -> bool:
    if (code := getattr(function, "__code__", None)) is None or any(hasattr(x, "co_code") for x in code.co_consts):
        return False
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    captured += [function.__globals__.get(name) for name in set(code.co_names) - _INDEXING_NAMES]
    return all(isinstance(x, int) for x in captured)
