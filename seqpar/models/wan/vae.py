"""Wan's VAE over all the ranks of a replica, exactly: each takes a band of rows, and borrows its neighbours' edges."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import shards
from ...comm import Comm
from ...comm.agreement import agree
from .. import fingerprint, swap


def is_wan_vae(module: object) -> bool:
    return any(cls.__name__ == "AutoencoderKLWan" for cls in type(module).__mro__)


class WrappedVae:
    """Around the encoder and the decoder, which the VAE calls once for each chunk of frames."""

    def __init__(self, vae: Any, comm: Comm) -> None:
        self.model, self._comm = vae, comm
        self.enabled = True

    def attach(self) -> None:
        swap.attach(self.model.encoder, self)
        swap.attach(self.model.decoder, self)

    def detach(self) -> None:
        swap.detach(self.model.encoder)
        swap.detach(self.model.decoder)

    def __call__(
        self, module: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        comm, (x, *rest) = self._comm, args  # x: (batch, channels, frames, height, width)
        # Bands are whole latent rows, so that every stride-2 layer meets an even height.
        unit = 2 ** (len(self.model.config.dim_mult) - 1) if module is self.model.encoder else 1
        rows, odd = divmod(x.shape[3], unit)
        if not self.enabled or comm.size == 1 or odd or rows < comm.size:
            return forward(*args, **kwargs)
        agree(
            comm, "the call of the VAE", lambda: (fingerprint.of_inputs((x,), {}), ()), "Pass every rank the same input"
        )
        if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in module.parameters())):
            return forward(*args, **kwargs)  # the halo exchange has no backward pass
        bands = shards.shard_lengths(rows, comm.size)
        with _Bands(comm, bands) as mode:
            result = forward(shards.own_slice(x, 3, [n * unit for n in bands], comm.rank), *rest, **kwargs)
        return mode.gather(result, 3)


class _Bands(TorchFunctionMode):
    """The VAE mixes rows in three ways only: convolutions after `pad`, padded `conv2d`, and attention in a frame."""

    def __init__(self, comm: Comm, bands: list[int]) -> None:
        super().__init__()
        self._comm, self._bands = comm, bands

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.pad:
            padding = kwargs["pad"] if "pad" in kwargs else args[1]
            if len(padding) >= 4 and any(padding[2:4]):
                return self._pad(args[0], padding)
        elif func is F.conv2d and args[4][0]:
            x, weight, bias, stride, (rows, columns), *rest = args
            return func(self._pad(x, (0, 0, rows, rows)), weight, bias, stride, (0, columns), *rest, **kwargs)
        elif func is F.scaled_dot_product_attention:
            q, k, v = args
            return func(q, *self.gather(torch.stack([k, v]), 3), **kwargs)
        return func(*args, **kwargs)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        per_row = x.shape[dim] // self._bands[self._comm.rank]
        return self._comm.gather(x, dim, [n * per_row for n in self._bands])

    def _pad(self, x: Tensor, padding: Any) -> Tensor:
        """Zero padding, but where a band has a neighbour, that neighbour's rows."""
        left, right, top, bottom, *others = padding
        rank, height = self._comm.rank, x.shape[-2]
        edges = {rank - 1: x[..., :bottom, :], rank + 1: x[..., height - top :, :]}
        sends = {peer: rows.contiguous() for peer, rows in edges.items() if 0 <= peer < self._comm.size}
        halos = {peer: x.new_empty(*x.shape[:-2], top if peer < rank else bottom, x.shape[-1]) for peer in sends}
        transfer = self._comm.exchange(sends, halos)
        padded = F.pad(x, padding)
        transfer.wait()
        for peer, halo in halos.items():
            rows = slice(top) if peer < rank else slice(top + height, None)
            padded[..., rows, :] = F.pad(halo, (left, right, 0, 0, *others))
        return padded
