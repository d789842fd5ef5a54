"""Short descriptions of a call's inputs and a model's weights, for the ranks to compare."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_private import pytree

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**22
_SAMPLED = 2**18


def describe_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """Describe each leaf of a call's arguments in a short string. A tensor's description includes its checksum."""
    fields, tensors = {}, {}
    named = {f"argument {index}": x for index, x in enumerate(args)} | dict(sorted(kwargs.items()))
    for name, value in named.items():
        for path, leaf in pytree.tree_flatten_with_path(value)[0]:
            key = name + pytree.keystr(path)
            if isinstance(leaf, Tensor):
                fields[key] = f"{leaf.dtype}{list(leaf.shape)}"
                if leaf.requires_grad:
                    fields[key] += " requiring grad"
                if _has_values(leaf):
                    tensors[key] = leaf
            else:
                fields[key] = repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__
    for key, checksum in zip(tensors, _checksums(list(tensors.values()))):
        fields[key] += f" with checksum {checksum % 2**64:016x}"
    return fields


def weights_checksum(model: nn.Module) -> str:
    return sample_checksum(list(model.parameters()))


@torch.no_grad()
def sample_checksum(tensors: list[Tensor]) -> str:
    """Return a checksum of evenly spaced values: all values of a small model, and a few hundred thousand at most."""
    plain = [x for x in tensors if _has_values(x)]
    most, groups = _SAMPLED // max(len(plain), 1), collections.defaultdict(list)
    for x in plain:
        count = x.numel()
        step = (count // most) | 1  # an odd step does not stay in one column
        sample = x.as_strided((count // step,), (step,)) if x.is_contiguous() else x[(0,) * (x.ndim - 1)]
        groups[x.device, x.dtype].append(sample)
    return full_checksum([torch.cat(samples) for samples in groups.values()])


def full_checksum(tensors: list[Tensor]) -> str:
    """Return a checksum of every value in the tensors."""
    return f"{hash(tuple(_checksums([x for x in tensors if _has_values(x)]))) % 2**64:016x}"


def _has_values(x: Tensor) -> bool:
    """Return False for a fake, meta, quantised, sparse or sharded tensor, whose values cannot simply be read."""
    plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return plain and not (x.is_meta or x.is_quantized or x.is_nested) and x.untyped_storage().nbytes() > 0


def _checksums(tensors: list[Tensor]) -> list[int]:
    """Return a checksum for each tensor, with one host sync in all.

    Each value's bits are mixed with its position before the wrapping sum, so the order of the values matters.
    """
    sums = []
    for x in tensors:
        x = x.detach().resolve_conj()
        x = (torch.view_as_real(x) if x.is_complex() else x).reshape(-1)
        total = torch.zeros((), dtype=torch.int64, device=x.device)
        for start in range(0, len(x), _CHUNK):
            bits = x[start : start + _CHUNK].view(_BITS[x.itemsize])
            mixed = torch.arange(start, start + len(bits), device=x.device).mul_(0x2545F4914F6CDD1D).add_(bits)
            mixed.bitwise_xor_(mixed >> 29).mul_(0x5851F42D4C957F2D)
            total += mixed.bitwise_xor_(mixed >> 32).sum()
        sums.append(total)
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []
