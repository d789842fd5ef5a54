"""The arguments of one `scaled_dot_product_attention` call, in torch's layout: (..., heads, tokens, head_dim)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

from .. import torch_private
from .stats import attention_work

SDPA = torch_private.scaled_dot_product_attention


class SdpaCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # with as many dimensions as q
    causal: bool  # aligned top-left, as in torch
    scale: float | None

    @staticmethod
    def of(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> "SdpaCall":
        """Check and normalise the arguments of `scaled_dot_product_attention`, whose signature this has."""
        if dropout_p:
            raise UsageError(f"dropout_p={dropout_p}: attention dropout is not offered; set it to 0 or call eval()")
        if query.ndim > 2 and not enable_gqa and query.shape[-3] > 1 and key.shape[-3] not in (1, query.shape[-3]):
            raise UsageError(f"key has {key.shape[-3]} heads and query {query.shape[-3]}, without enable_gqa=True")
        device = query.device.type
        # function modes run before autocast has cast the inputs
        if device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
        ndim = max(query.ndim, key.ndim, value.ndim)
        query, key, value = (_with_dims(x, ndim) for x in (query, key, value))
        mask = None if attn_mask is None else _with_dims(attn_mask, ndim)
        return SdpaCall(query, key, value, mask, bool(is_causal), None if scale is None else float(scale))

    def work(self) -> int:
        """Return the number of multiplications in this attention."""
        return attention_work(self.q.shape, self.k.shape[-2])

    def bytes_per_token(self) -> int:
        """Return the bytes that one token takes in q, k, v and the output together."""
        q, k, v = (math.prod(x.shape[:-2]) for x in self[:3])
        return self.q.itemsize * ((q + k) * self.q.shape[-1] + (q + v) * self.v.shape[-1])

    def key_mask(self, from_pairs: bool = False) -> Tensor | None:
        """Return the mask as bool (batch, keys), or None if its shape shows that it may be more than a key mask.

        `from_pairs` promises that a (queries, keys) mask is a key mask times its transpose, so that its diagonal is
        enough.
        """
        mask = self.mask
        if mask is None or mask.dtype != torch.bool or mask.ndim != 4 or mask.shape[1] != 1:
            return None
        if mask.shape[2] != 1 and not from_pairs:
            return None
        row = mask[:, 0, 0] if mask.shape[2] == 1 else mask[:, 0].diagonal(dim1=1, dim2=2)
        return row.expand(self.k.shape[0], self.k.shape[2])


def _with_dims(x: Tensor, ndim: int) -> Tensor:
    return x if x.ndim >= ndim else x.reshape(*[1] * (ndim - x.ndim), *x.shape)
