"""Short descriptions of a call's inputs and a model's weights, for the ranks to compare."""

import collections
import dataclasses
import enum
import functools
import numbers
import re
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import pytree

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**22
_SAMPLED = 2**18
_VALUES = (numbers.Number, str, types.NoneType, enum.Enum, torch.dtype, range, slice)
_LEAVES = (*_VALUES, Tensor, nn.Module, torch.Generator, type, bytes)
# The objects of these packages, such as loggers, progress bars and process groups, differ between ranks by design.
_NOT_DATA = sys.stdlib_module_names - {"types", "argparse"} | {"seqpar", "tqdm", "accelerate"}


def leaves(value: Any, path: str = "", seen: dict[int, Any] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of everything in `value`, through containers, dataclasses and other objects.

    `seen` holds the objects that have been opened, so that each is opened once, however they refer to each other.
    """
    seen = {} if seen is None else seen
    children = None if isinstance(value, _LEAVES) or id(value) in seen else _children(value)
    if children is None:
        yield path, value
    elif not isinstance(value, tuple):  # whether two equal tuples are one object is up to Python
        seen[id(value)] = value
    for step, child in children or ():
        yield from leaves(child, path + step, seen)


def _children(value: Any) -> list[tuple[str, Any]] | None:
    if isinstance(value, Mapping):
        return [
            (f"[{key!r}]" if isinstance(key, _VALUES) else f"[key {index}]", x)
            for index, (key, x) in enumerate(value.items())
        ]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"[{index}]", x) for index, x in enumerate(value)]
    if isinstance(value, functools.partial):
        return [(".args", value.args), (".keywords", value.keywords)]
    if not pytree.tree_is_leaf(value):
        return [(f"[{index}]", x) for index, x in enumerate(pytree.tree_leaves(value))]
    module = type(value).__module__
    is_data = module.partition(".")[0] not in _NOT_DATA and not module.startswith("torch.distributed")
    if not (is_data or dataclasses.is_dataclass(value)) or hasattr(type(value), "__array_interface__"):
        return None
    slotted = (cls for cls in type(value).__mro__ if "__slots__" in vars(cls))
    slots = (x for cls in slotted for x in vars(cls).values() if isinstance(x, types.MemberDescriptorType))
    names = [*getattr(value, "__dict__", ()), *(x.__name__ for x in slots if not x.__name__.startswith("__"))]
    return [(f".{name}", getattr(value, name, None)) for name in names] or None


def named_leaves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = {f"argument {index}": x for index, x in enumerate(args)} | dict(sorted(kwargs.items()))
    return {path: leaf for name, value in named.items() for path, leaf in leaves(value, name)}


def describe_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """Describe each leaf of a call's arguments in a short string. A tensor's description includes its checksum."""
    return describe_leaves(named_leaves(args, kwargs), with_checksums=True)


def describe_leaves(named: dict[str, Any], with_checksums: bool) -> dict[str, str]:
    fields = {key: _describe(leaf) for key, leaf in named.items()}
    tensors = readable_tensors(named) if with_checksums else {}
    for key, checksum in zip(tensors, checksums(list(tensors.values()))):
        fields[key] += f" with checksum {checksum % 2**64:016x}"
    return fields


def readable_tensors(named: dict[str, Any]) -> dict[str, Tensor]:
    return {key: x for key, x in named.items() if isinstance(x, Tensor) and _has_values(x)}


def _describe(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        kind = "" if _has_values(leaf) else f"{type(leaf).__name__} of "
        return f"{kind}{leaf.dtype}{list(leaf.shape)}" + (" requiring grad" if leaf.requires_grad else "")
    if isinstance(leaf, _VALUES):
        return re.sub(r"^'cuda:\d+'$", "'cuda'", repr(leaf))  # each rank names its own GPU
    if isinstance(leaf, torch.Generator):
        return f"a generator with state {hash(tuple(leaf.get_state().tolist())) % 2**64:016x}"
    if hasattr(type(leaf), "__array_interface__") and getattr(leaf, "dtype", None) != "O":  # NumPy's and Pillow's
        return f"{type(leaf).__name__} with checksum {zlib.crc32(leaf.tobytes()):08x}"
    return type(leaf).__name__


def weights_checksum(model: nn.Module) -> str:
    return sample_checksum(list(model.parameters()))


@torch.no_grad()
def sample_checksum(tensors: list[Tensor]) -> str:
    """Return a checksum of evenly spaced values: all values of a small model, and a few hundred thousand at most."""
    plain = [x for x in tensors if _has_values(x)]
    most, groups = _SAMPLED // max(len(plain), 1), collections.defaultdict(list)
    for x in plain:
        groups[x.device, x.dtype].append(sample(x, most))
    return full_checksum([torch.cat(samples) for samples in groups.values()])


def sample(x: Tensor, count: int) -> Tensor:
    """Return about `count` evenly spaced values of `x`, or its first row if it is not contiguous."""
    x = _as_plain(x)
    step = (x.numel() // count) | 1  # an odd step does not stay in one column
    return x.as_strided((x.numel() // step,), (step,)) if x.is_contiguous() else x[(0,) * (x.ndim - 1)]


def full_checksum(tensors: list[Tensor]) -> str:
    """Return a checksum of every value in the tensors."""
    return f"{hash(tuple(checksums([x for x in tensors if _has_values(x)]))) % 2**64:016x}"


def stored_tensors(weight: Tensor) -> list[Tensor]:
    """Return the codes and scales inside a quantised weight, or else the weight itself."""
    kind = type(weight)
    # The parts of a distributed tensor differ between the ranks by design.
    if not hasattr(kind, "__tensor_flatten__") or kind.__module__.startswith(("torch.", "seqpar.")):
        return [weight]
    names, _ = weight.__tensor_flatten__()  # type: ignore[attr-defined]
    inner = (getattr(weight, name) for name in names)
    return [x for part in inner if isinstance(part, Tensor) for x in stored_tensors(part)]


def _as_plain(x: Tensor) -> Tensor:
    """Bypass the methods of a subclass, which may report another shape than that of its memory."""
    return x if type(x) in (Tensor, nn.Parameter) else Tensor.as_subclass(x, Tensor)


def _has_values(x: Tensor) -> bool:
    """Return False for a fake, meta, quantised, sparse or sharded tensor, whose values cannot simply be read."""
    plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(x)
    plain = plain and x.layout == torch.strided
    return plain and not (x.is_meta or x.is_quantized or x.is_nested) and x.untyped_storage().nbytes() > 0


def checksums(tensors: list[Tensor]) -> list[int]:
    """Return a checksum for each tensor, with one host sync in all.

    Each value's bits are mixed with its position before the wrapping sum, so the order of the values matters.
    """
    sums = []
    for x in tensors:
        x = _as_plain(x).detach().resolve_conj()
        x = (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)
        total = torch.zeros((), dtype=torch.int64, device=x.device)
        for start in range(0, len(x), _CHUNK):
            bits = x[start : start + _CHUNK].view(_BITS[x.itemsize])
            mixed = torch.arange(start, start + len(bits), device=x.device).mul_(0x2545F4914F6CDD1D).add_(bits)
            mixed.bitwise_xor_(mixed >> 29).mul_(0x5851F42D4C957F2D)
            total += mixed.bitwise_xor_(mixed >> 32).sum()
        sums.append(total)
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []
