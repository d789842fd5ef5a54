"""Catch a module's `scaled_dot_product_attention`, whoever wrote the module, and run it over the mesh."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqpar_kernels.errors import UsageError

from .. import schedulers
from ..torch_private import allow_side_effects
from .plan import Keys, names
from .sdpa_call import SdpaCall
from .streams import Call, NeedsWholeTokens
from .whole import attend_here, attend_whole


class Intercept(TorchFunctionMode):
    """With `keys`, q, k and v are shards of those streams; without, k and v are whole."""

    def __init__(self, call: Call, keys: Keys | None) -> None:
        super().__init__()
        self.call, self.keys = call, keys
        self.reached = self.projected = False

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Inside a checkpoint Dynamo refuses any change to the stack of modes, even one that is undone at once.
            return allow_side_effects(_run_under, self, forward, args, kwargs)
        return _run_under(self, forward, args, kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            sdpa = SdpaCall.of(*args, **kwargs)
            if self.keys is not None:
                return self._attend_shards(sdpa, self.keys)
            if self.call.sharded:
                return attend_here(sdpa, self.call.backend)
            if not torch.compiler.is_compiling():  # compiled code may not change a mode that was entered outside it
                self.reached = True
            return attend_whole(sdpa, self.call)
        if func is Tensor.unflatten:  # Dynamo cannot trace the method under a mode
            return torch.unflatten(*args, **kwargs)
        if func is F.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # it calls SDPA inside, where a mode is normally off
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func is F.linear and self.keys is not None:
            self.projected = True
        return func(*args, **kwargs)

    def _attend_shards(self, sdpa: SdpaCall, keys: Keys) -> Tensor:
        call, streams = self.call, names(keys.stream)
        if self.reached and streams:
            raise NeedsWholeTokens(f"{keys.module} attends more than once, and the plan does not say to what")
        self.reached = True
        if sdpa.q.ndim != 4:
            raise NeedsWholeTokens(f"{keys.module} does not attend over (batch, heads, tokens, head_dim)")
        lengths = call.lengths_of(streams, keys.module) if streams else None
        if lengths is not None and not sdpa.q.shape[2] == sdpa.k.shape[2] == lengths[call.mesh.rank]:
            raise UsageError(
                f"{keys.module} cannot be split exactly: it attends {sdpa.q.shape[2]} queries to {sdpa.k.shape[2]} "
                f"keys, but this rank's shard has {lengths[call.mesh.rank]} tokens. Pass a plan that describes it"
            )
        if sdpa.causal and len(streams) != 1:
            raise NeedsWholeTokens(f"{keys.module} is causal over several streams")
        key_mask = None
        if sdpa.mask is not None:
            # On a rank with one token, a mask over pairs of tokens looks like a key mask.
            certain = keys.pair_mask or (lengths is not None and min(lengths) > 1)
            key_mask = sdpa.key_mask(keys.pair_mask) if certain else None
            if key_mask is None:
                raise NeedsWholeTokens(f"{keys.module} has a mask that is more than a bool for each key")
        out = schedulers.attention(
            *(x.transpose(1, 2) for x in (sdpa.q, sdpa.k, sdpa.v)),
            mesh=call.mesh,
            scale=sdpa.scale,
            causal=sdpa.causal,
            key_mask=key_mask,
            backend=call.backend,
            lengths=lengths,
            wire=call.wire,
        )
        if keys.pair_mask and key_mask is not None:
            out = out * key_mask[:, :, None, None]
        return out.transpose(1, 2)


def _run_under(mode: Intercept, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with mode:
        return forward(*args, **kwargs)
