"""Give the hooks that pack saved tensors this rank's shard, so that offloading moves and holds only that.

torch's pinned offload would otherwise allocate the full shape, and gather the tensor in order to fill it.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ...torch_private.patches import SavedTensorHooks
from . import tensor
from .spec import ShardSpec
from .tensor import ShardedTensor, split_of


class _PackedShard(NamedTuple):
    packed: Any
    spec: ShardSpec


def for_shards(hooks: SavedTensorHooks) -> SavedTensorHooks:
    """Return hooks that pass a sharded tensor's shard through these. A checkpoint's own hooks are left as they are."""
    pack, unpack = hooks
    if getattr(pack, "__module__", None) in (__name__, "torch.utils.checkpoint"):
        return hooks

    def pack_shard(x: Tensor) -> Any:
        if not isinstance(x, ShardedTensor) or split_of(x) is None:
            return pack(x)
        return _PackedShard(pack(x.local), x.spec)

    def unpack_shard(saved: Any) -> Tensor:
        if not isinstance(saved, _PackedShard):
            return unpack(saved)
        (shape, stride, _, _), split = saved.spec.tensor_meta, saved.spec.split
        # Tokens that span several dimensions may have no other dense layout than the contiguous one.
        return tensor.from_local(unpack(saved.packed), shape, split, stride if split.stop == split.start + 1 else None)

    return pack_shard, unpack_shard
