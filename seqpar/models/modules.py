"""An index of a model's modules and parameters."""

from collections.abc import Mapping

from torch import Tensor, nn

from .. import diffusers_private, torch_private

WRAPPED_ATTRIBUTES = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")
_CUSTOM_ATTRIBUTES = frozenset(("processor", "forward", *diffusers_private.HOOK_ATTRIBUTES))


class ModuleIndex:
    """Built once for each call of a model, so that the checks need not each walk the model again."""

    def __init__(self, model: nn.Module, others: Mapping[str, nn.Module] | None = None) -> None:
        """`others` holds further modules that the call runs, each under the name that is to prefix its paths."""
        seen: set[nn.Module] = set()
        self.all = dict(model.named_modules(seen))
        for name, other in (others or {}).items():
            self.all.update(other.named_modules(seen, name))
        # The few modules that have a hook of any kind, an attention processor, or a `forward` set on the instance.
        self.customized = {
            path: module
            for path, module in self.all.items()
            if any(torch_private.hooks_of(module)) or not vars(module).keys().isdisjoint(_CUSTOM_ATTRIBUTES)
        }
        self.parameters: dict[str, list[Tensor]] = {
            path: own for path, module in self.all.items() if (own := torch_private.own_parameters(module))
        }


def plain_path(path: str) -> str:
    """Remove the levels that checkpoint, compile and FSDP wrappers add to a module's path."""
    return ".".join(part for part in path.split(".") if part not in WRAPPED_ATTRIBUTES)
