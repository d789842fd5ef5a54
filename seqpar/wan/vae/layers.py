"""Make the layers of Wan's VAE that mix rows (convolutions, and attention within a frame) work on one rank's rows."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqpar_kernels.fused.operators import OUTSIDE_CUDA_GRAPHS

from ... import shards
from ...comm import Comm
from ...models.adapters import swap

_CONVOLUTIONS = nn.Conv2d, nn.Conv3d
# Apart from convolutions and attention, each layer from these modules treats rows independently, or in pairs that are
# never split between ranks.
_STOCK = (
    "diffusers.models.autoencoders.autoencoder_kl_wan",
    "torch.nn.modules.container",
    "torch.nn.modules.dropout",
    "torch._dynamo.eval_frame",
)


@dataclass
class RankRows:
    """How the rows are currently split over the ranks. The patched layers read it at each call."""

    comm: Comm
    lengths: list[int] | None = None  # each rank's latent rows; None while the VAE runs whole

    def gather(self, x: Tensor, dim: int) -> Tensor:
        if self.lengths is None:
            return x
        per_row = x.shape[dim] // self.lengths[self.comm.rank]
        return shards.gather(x, dim, [n * per_row for n in self.lengths], self.comm)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside this, the layers exchange nothing with other ranks."""
        lengths, self.lengths = self.lengths, None
        try:
            yield
        finally:
            self.lengths = lengths


def unknown_layer(coder: nn.Module) -> str | None:
    """Return the path of the first layer of an encoder or decoder that may mix rows in a way that we do not know."""
    for path, layer in coder.named_modules():
        if isinstance(layer, _CONVOLUTIONS) and "_conv_forward" not in vars(layer):  # added since `attach_layers`
            return path
        known = _owner(layer).__module__ in _STOCK or _owner(layer) in (nn.Conv2d, nn.Identity, nn.SiLU, nn.Module)
        if not known and type(layer) is not nn.ZeroPad2d:
            return path or type(layer).__name__
    return None


def _owner(layer: nn.Module) -> type:
    return next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))


def attach_layers(coder: nn.Module, ranks: RankRows, channels_last: bool) -> None:
    """Patch the layers of an encoder or decoder so that they exchange the rows that they need with other ranks.

    With `channels_last`, convolutions on a GPU use the layout that tensor cores read, which changes their rounding.
    """
    before = None
    for layer in coder.modules():
        if isinstance(layer, _CONVOLUTIONS):
            # Patch `_conv_forward`, because offloading patches `forward`, and because its input is already padded.
            zero_rows = _zero_rows(layer, before)
            vars(layer)["_conv_forward"] = functools.partial(_convolve, layer, ranks, zero_rows, channels_last)
        elif _is_attention(layer):
            swap.attach(layer, functools.partial(_attend, ranks))
        elif channels_last and _is_resampler(layer):
            swap.attach(layer, _resample_to_channels_last)
        before = layer


def detach_layers(coder: nn.Module) -> None:
    for layer in coder.modules():
        vars(layer).pop("_conv_forward", None)
        if _is_attention(layer) or _is_resampler(layer):
            swap.detach(layer)


def _is_attention(layer: nn.Module) -> bool:
    return _owner(layer).__name__ == "WanAttentionBlock"


def _is_resampler(layer: nn.Module) -> bool:
    return _owner(layer).__name__ == "WanResample"


def _resample_to_channels_last(
    layer: nn.Module, forward: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """A resampler's first frame has strides that torch reads as channels-first, which the frame cache passes on.

    The next convolution would then copy its input, which is the largest tensor of the whole decode.
    """
    x = forward(*args, **kwargs)
    return x if x.is_cpu or x.shape[2] > 1 else x.clone(memory_format=torch.channels_last_3d)


def _zero_rows(conv: Any, before: nn.Module | None) -> tuple[int, int]:
    """Return how many rows of zeros have been added above and below this convolution's input.

    A causal convolution pads its own input, and a strided convolution follows a `ZeroPad2d`.
    """
    padding = before.padding if isinstance(before, nn.ZeroPad2d) else getattr(conv, "_padding", (0, 0, 0, 0))
    return padding[2], padding[3]


def _convolve(
    conv: Any,
    ranks: RankRows,
    zero_rows: tuple[int, int],
    channels_last: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    if channels_last and not x.is_cpu:  # the result, and so the next input, has this layout too
        weight = weight.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
    if ranks.lengths is not None and (rows := conv.padding[-2]):
        x = with_halo(F.pad(x, (0, 0, rows, rows)), rows, rows, ranks.comm)
        return F.conv2d(x, weight, bias, conv.stride, (0, conv.padding[-1]), conv.dilation, conv.groups)
    if ranks.lengths is not None and any(zero_rows):
        x = with_halo(x, *zero_rows, ranks.comm)
    return type(conv)._conv_forward(conv, x, weight, bias)


def with_halo(padded: Tensor, top: int, bottom: int, comm: Comm) -> Tensor:
    """Overwrite the padding rows with the edge rows of the neighbouring ranks."""
    end = padded.shape[-2] - bottom
    exchange = _exchange_halo_op if torch.compiler.is_compiling() else _exchange_halo
    above, below = exchange(padded[..., top : top + bottom, :], padded[..., end - top : end, :], comm.key)
    padded[..., :top, :], padded[..., end:, :] = above, below
    return padded


def _exchange_halo(first_rows: Tensor, last_rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return the last rows of the rank above and the first rows of the rank below, or zeros at the image's edges."""
    comm = Comm.find(group)
    above, below = last_rows.new_zeros(last_rows.shape), first_rows.new_zeros(first_rows.shape)
    sides = {comm.rank - 1: (first_rows, above), comm.rank + 1: (last_rows, below)}
    sides = {peer: side for peer, side in sides.items() if 0 <= peer < comm.size}
    sends = {peer: rows.contiguous() for peer, (rows, _) in sides.items()}
    comm.send_recv(sends, {peer: halo for peer, (_, halo) in sides.items()}).wait()
    return above, below


_exchange_halo_op = torch.library.custom_op(
    "seqpar::trade_rows", _exchange_halo, mutates_args=(), tags=OUTSIDE_CUDA_GRAPHS
)
_exchange_halo_op.register_fake(lambda first, last, _: (last.new_empty(last.shape), first.new_empty(first.shape)))


def _attend(
    ranks: RankRows, layer: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if ranks.lengths is None:
        return forward(*args, **kwargs)
    with _GatherKeys(ranks):
        return forward(*args, **kwargs)


class _GatherKeys(TorchFunctionMode):
    """Gathers the keys and values of the VAE's attention, so that this rank's queries see every row."""

    def __init__(self, ranks: RankRows) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            q, k, v = args
            args = q, *self._ranks.gather(torch.stack([k, v]), 3).unbind()
        return func(*args, **kwargs or {})
