"""The scope of a call that runs by a plan, or attention-only: it runs `scaled_dot_product_attention` over the mesh."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from seqpar_kernels.errors import UsageError

from .. import torch_private
from . import ledger
from .ledger import ATTENTION, CONVOLUTIONS, PRODUCTS
from .plan import names
from .running import Scope, is_notable
from .sdpa_call import SDPA, SdpaCall
from .streams import NeedsWholeTokens, Visit
from .whole import attend_here, attend_whole

_COUNTED = {F.linear, *CONVOLUTIONS, *PRODUCTS}


class Intercept(Scope):
    reached = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (is_dynamo_compiling() or is_notable(func)):
            return func(*args, **kwargs)
        if func is SDPA:
            return self._attend(args, kwargs)
        if func is F.linear and self.call.visit is not None:
            self.call.visit.projected = True
        result = self.plainly(func, types, args, kwargs)
        if not torch.compiler.is_compiling():
            if func in _COUNTED and "out" not in kwargs:
                self._count(ledger.work_of(func, args, result), args[0] if func is F.linear and args else result)
            elif torch_private.is_custom_op(func) and "linear_gelu" in str(func):
                self._count(ledger.work_of(F.linear, args, result), args[0])
        return result

    def _count(self, work: tuple[str, int] | None, rows: Tensor) -> None:
        if work is not None:
            spread = self.call.is_shard(rows.shape[:-1])
            self.call.ledger.count(work[0], work[1] * (self.call.mesh.size if spread else 1), spread)

    def _attend(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        call, eager = self.call, not torch.compiler.is_compiling()
        if call.sharded and call.visit is None and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            return SDPA(*args, **kwargs)
        sdpa = SdpaCall.of(*args, **kwargs)
        if not call.sharded:
            out = attend_whole(sdpa, call)
            if eager:
                self.reached = True
                call.ledger.count(ATTENTION, sdpa.work(), spread=True)
            return out
        if eager:
            self._count((ATTENTION, sdpa.work() * (call.mesh.size if call.visit else 1)), sdpa.q)
        return attend_here(sdpa, call.backend) if call.visit is None else self._attend_shards(sdpa, call.visit)

    def _attend_shards(self, sdpa: SdpaCall, visit: Visit) -> Tensor:
        call, keys, streams = self.call, visit.keys, names(visit.keys.stream)
        if visit.reached and streams:
            raise NeedsWholeTokens(f"{keys.module} attends more than once, and the plan does not say to what")
        visit.reached = True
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
        out = call.attend_shards(sdpa, key_mask, lengths)
        return out * key_mask[:, None, :, None] if keys.pair_mask and key_mask is not None else out
