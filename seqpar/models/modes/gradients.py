"""Average a sharded model's parameter gradients over the mesh, unless FSDP, DDP or DeepSpeed is going to."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from ...mesh import Mesh
from ...torch_private import own_parameters
from .. import origins
from . import deepspeed

_UNORDERED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Embedding)


class GradientAverager:
    """Holds the gradient hooks of one model. Averaging twice changes nothing, so when in doubt it averages."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._hooks = WeakIdKeyDictionary()
        self._is_suspended = False
        # These record which parameters a wrapper averages over all of the mesh's ranks. DDP and DeepSpeed are relied on
        # only for the one backward pass that follows their forward pass.
        self._in_next_pass: set[int] = set()
        self._by_fsdp = WeakIdKeyDictionary()
        self._fsdp2_names: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientAverager":
        return GradientAverager(self._mesh)  # copied parameters have no hooks

    def watch(self, modules: Mapping[str, nn.Module], on_shards: bool) -> None:
        """Hook any new parameters. Call this before each training step, since LoRA and FSDP2 can add parameters.

        `on_shards` means that each rank's gradient covers only its own tokens. Otherwise every rank already has the
        full gradient, and only the gradients that a GPU sums in a nondeterministic order are averaged, so that the
        ranks' weights do not drift apart.
        """
        self._is_suspended = False
        self._find_wrappers(modules)
        owners = [module for module in modules.values() if on_shards or isinstance(module, _UNORDERED)]
        for parameter in (p for module in owners for p in _leaves(module)):
            if not parameter.requires_grad or parameter in self._hooks:
                continue
            device_mesh = getattr(parameter, "device_mesh", None)
            if device_mesh is None:
                hook = functools.partial(self._mean, weakref.ref(parameter))
                self._hooks[parameter] = torch_private.hook_first(parameter, hook)
            elif self._spans(device_mesh.mesh.flatten().tolist()):
                self._hooks[parameter] = None
            else:  # FSDP2 spans only the replicas. It assigns `.grad` itself, and then runs post-accumulate hooks.
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._mean_of_shard)

    def _find_wrappers(self, modules: Mapping[str, nn.Module]) -> None:
        ddp = torch_private.active_ddp()
        spans = ddp is not None and self._spans(dist.get_process_group_ranks(ddp.process_group))
        self._in_next_pass = set(map(id, torch_private.averaged_by_ddp(ddp))) if spans else set()
        if (found := deepspeed.averaged_by_engine()) is not None and self._spans(
            dist.get_process_group_ranks(found[1])
        ):
            self._in_next_pass.update(map(id, found[0]))
        mesh_spans = functools.cache(lambda device_mesh: self._spans(device_mesh.mesh.flatten().tolist()))
        for module in modules.values():
            if (unit := torch_private.fsdp1_unit(module)) is not None:
                self._by_fsdp[unit[0]] = unit[1] is not None and self._spans(dist.get_process_group_ranks(unit[1]))
            elif module not in self._fsdp2_names and any(hasattr(p, "device_mesh") for p in own_parameters(module)):
                named = module.named_parameters(recurse=False)
                meshes = {name: p.device_mesh for name, p in named if hasattr(p, "device_mesh")}
                self._fsdp2_names[module] = [name for name, device_mesh in meshes.items() if mesh_spans(device_mesh)]

    def has_wrapper(self) -> bool:
        """Return whether DDP, FSDP or DeepSpeed averages any parameter over all of the mesh's ranks."""
        return bool(self._in_next_pass) or any(self._by_fsdp.values()) or any(self._fsdp2_names.values())

    def note_use(self, parameter: Tensor) -> None:
        """Call this as a layer uses a parameter. Only then does its module hold the one that FSDP2 has gathered."""
        if parameter not in self._by_fsdp and self._fsdp2_names:
            held = (getattr(module, name, None) for module, names in self._fsdp2_names.items() for name in names)
            self._by_fsdp[parameter] = any(p is parameter for p in held)

    def is_left_to_wrapper(self, parameter: Tensor) -> bool:
        """Return whether, in this backward pass, a wrapper averages this gradient before a hook can see it."""
        averaged = id(parameter) in self._in_next_pass or self._by_fsdp.get(parameter, False)
        if not (averaged and torch_private.is_accumulating()):
            return False
        hooks = torch_private.count_gradient_hooks(parameter, lambda x: not origins.is_library(x, ("deepspeed",)))
        return hooks <= (parameter in self._hooks)

    def suspend(self) -> None:
        """Leave gradients alone, since this rank runs the model by itself, until a pass over the mesh begins."""
        self._is_suspended = True

    def begin_backward(self) -> None:
        self._is_suspended = False
        # The hook of a parameter cannot tell that `autograd.grad` is about to capture its gradient, so ask here.
        if not torch_private.is_accumulating():
            self._in_next_pass.clear()
        elif self._in_next_pass:
            torch_private.after_backward(self._in_next_pass.clear)

    def remove(self) -> None:
        for hook in filter(None, self._hooks.values()):
            hook.remove()
        self._hooks.clear()

    def _spans(self, ranks: list[int]) -> bool:
        return set(self._mesh.world_ranks) <= set(ranks)

    def _mean(self, parameter: Callable[[], Any], grad: Tensor | None) -> Tensor | None:
        """Average a gradient. This runs before the user's hooks, which may clamp, and so must see the full gradient."""
        if grad is None or self._is_suspended or self.is_left_to_wrapper(parameter()):
            return grad
        return self._mesh.groups.sequence.sum(grad / self._mesh.size)

    def _mean_of_shard(self, parameter: Any) -> None:
        if not self._is_suspended:
            shard = parameter.grad.to_local()
            shard.copy_(self._mesh.groups.sequence.sum(shard / self._mesh.size))


def _leaves(module: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors that receive this module's gradients. Under FSDP1, its weights are views of a flat one."""
    if (unit := torch_private.fsdp1_unit(module)) is not None:
        yield unit[0]
    own = own_parameters(module)
    yield from (p for p in own if not torch_private.is_in_fsdp1(torch_private.base_of(p)))
    bases = (torch_private.base_of(x) for x in (*own, *vars(module).values()) if type(x) is Tensor)
    yield from filter(torch_private.is_flat_parameter, bases)
