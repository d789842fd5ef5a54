"""One walk over a model's modules for each call, which everything that looks at them shares."""

from torch import Tensor, nn

from .. import torch_private

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")
_CUSTOM_ATTRIBUTES = frozenset(("processor", "forward", "_diffusers_hook", "_hf_hook"))


class ModuleIndex:
    def __init__(self, model: nn.Module) -> None:
        self.all = dict(model.named_modules())
        # Those with a hook of any kind, a processor, or a `forward` of their own: few of a model's.
        self.customized = {
            path: module
            for path, module in self.all.items()
            if any(torch_private.hooks_of(module)) or not vars(module).keys().isdisjoint(_CUSTOM_ATTRIBUTES)
        }
        self.parameters: dict[str, list[Tensor]] = {
            path: own for path, module in self.all.items() if (own := torch_private.own_parameters(module))
        }


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)
