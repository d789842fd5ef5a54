"""Average a sharded model's parameter gradients over the mesh, unless FSDP2 or DDP is going to."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..mesh import Mesh
from ..torch_private import active_ddp


class GradientAverager:
    """Averaging twice changes nothing, so wherever it is unclear whether someone else does it, we do."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._hooks = WeakIdKeyDictionary()
        self._ddp_averages = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientAverager":
        return GradientAverager(self._mesh)  # copied parameters have no hooks

    def watch(self, model: nn.Module) -> None:
        """Called before each training step, since LoRA and FSDP2 may have brought new parameters."""
        ddp = active_ddp()
        self._ddp_averages = ddp is not None and self._spans(dist.get_process_group_ranks(ddp.process_group))
        for parameter in model.parameters():
            if not parameter.requires_grad or parameter in self._hooks:
                continue
            device_mesh = getattr(parameter, "device_mesh", None)
            if device_mesh is None:
                self._hooks[parameter] = parameter.register_hook(self._mean)
            elif self._spans(device_mesh.mesh.flatten().tolist()):
                self._hooks[parameter] = None
            else:  # FSDP2 over the replicas alone: it assigns `.grad` itself, then runs this kind of hook
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._mean_of_shard)

    def remove(self) -> None:
        for hook in filter(None, self._hooks.values()):
            hook.remove()
        self._hooks.clear()

    def _spans(self, ranks: list[int]) -> bool:
        return set(self._mesh.world_ranks) <= set(ranks)

    def _mean(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or self._ddp_averages:
            return grad
        return self._mesh.groups.sequence.sum(grad / self._mesh.size)

    def _mean_of_shard(self, parameter: Any) -> None:
        shard = parameter.grad.to_local()
        shard.copy_(self._mean(shard))
