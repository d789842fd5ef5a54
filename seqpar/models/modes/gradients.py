"""Average a sharded model's parameter gradients over the mesh, unless FSDP2 or DDP is going to."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...mesh import Mesh
from ...torch_private import active_ddp, count_gradient_hooks, hook_first, own_parameters

_UNORDERED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Embedding)


class GradientAverager:
    """Holds the gradient hooks of one model. Averaging twice changes nothing, so when in doubt it averages."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._hooks = WeakIdKeyDictionary()
        self._ddp_averages = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientAverager":
        return GradientAverager(self._mesh)  # copied parameters have no hooks

    def watch(self, modules: Mapping[str, nn.Module], on_shards: bool) -> None:
        """Hook any new parameters. Call this before each training step, since LoRA and FSDP2 can add parameters.

        `on_shards` means that each rank's gradient covers only its own tokens. Otherwise every rank already has the
        full gradient, and only the gradients that a GPU sums in a nondeterministic order are averaged, so that the
        ranks' weights do not drift apart.
        """
        ddp = active_ddp()
        self._ddp_averages = ddp is not None and self._spans(dist.get_process_group_ranks(ddp.process_group))
        owners = [module for module in modules.values() if on_shards or isinstance(module, _UNORDERED)]
        for parameter in (p for module in owners for p in own_parameters(module)):
            if not parameter.requires_grad or parameter in self._hooks:
                continue
            device_mesh = getattr(parameter, "device_mesh", None)
            if device_mesh is None:
                self._hooks[parameter] = hook_first(parameter, functools.partial(self._mean, weakref.ref(parameter)))
            elif self._spans(device_mesh.mesh.flatten().tolist()):
                self._hooks[parameter] = None
            else:  # FSDP2 spans only the replicas. It assigns `.grad` itself, and then runs post-accumulate hooks.
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._mean_of_shard)

    def remove(self) -> None:
        for hook in filter(None, self._hooks.values()):
            hook.remove()
        self._hooks.clear()

    def _spans(self, ranks: list[int]) -> bool:
        return set(self._mesh.world_ranks) <= set(ranks)

    def _mean(self, parameter: Callable[[], Any], grad: Tensor | None) -> Tensor | None:
        """Average a gradient. This runs before the user's hooks, which may clamp, and so must see the full gradient."""
        if grad is None or (self._ddp_averages and count_gradient_hooks(parameter()) == 1):
            return grad
        return self._mesh.groups.sequence.sum(grad / self._mesh.size)

    def _mean_of_shard(self, parameter: Any) -> None:
        shard = parameter.grad.to_local()
        shard.copy_(self._mesh.groups.sequence.sum(shard / self._mesh.size))
