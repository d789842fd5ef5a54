"""Recognise a float mask that only hides some keys, so that the schedulers can take it as a bool for each key."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from ...torch_private.selective import hidden_from_policy
from ..sharded import differentiable

# Reading a mask makes the host wait, so the answer is kept for the tensor that each block's mask is a view of.
_answers = WeakIdKeyDictionary()


@hidden_from_policy
def as_bool(mask: Tensor | None) -> Tensor | None:
    """Return the bool mask of shape (batch or 1, 1, 1, keys) that equals `mask`, or `mask` if there is none."""
    if mask is None or mask.ndim != 4 or mask.requires_grad or torch_private.is_tracing():
        return mask
    if not mask.is_floating_point() or any(mask.shape[dim] > 1 and mask.stride(dim) for dim in (1, 2)):
        return mask
    base = torch_private.base_of(mask)
    state = torch_private.version(base), mask.shape, mask.stride(), mask.storage_offset(), mask.dtype
    row = differentiable.full_tensor(mask[:, :1, :1], "attention's mask")
    if state[0] is None or base not in _answers or _answers[base][0] != state:
        hidden = row <= max(torch.finfo(row.dtype).min, -1e30)
        # A mask that is the lowest float everywhere gives uniform attention, so it cannot become all False.
        _answers[base] = state, bool((hidden | (row == 0)).all() & ~hidden.all(3).any())
    return row == 0 if _answers[base][1] else mask
