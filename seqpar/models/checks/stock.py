"""Check whether a model is stock, which means exactly what diffusers builds from its config.

Built-in plans and CFG parallel rely on how a model works inside, so they apply only to a stock model.
"""

import functools
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import diffusers_private, torch_private
from .. import origins
from ..adapters import diffusers_compat, swap
from ..modules import ModuleIndex, plain_path
from ..sdpa_call import SDPA

# Hooks from these packages treat tokens independently, as does any hook that has `tokenwise = True`.
_HOOKS = ("torch.distributed.fsdp", "torch.utils", "torch._dynamo.eval_frame", "peft", "deepspeed", "seqpar")
_HARMLESS = (nn.Linear, nn.Identity, nn.Dropout, nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
# These Python modules define wrappers, and layers that treat tokens independently.
_TOKENWISE_MODULES = (
    "peft.tuners.lora.layer",
    "peft.tuners.lora.dora",
    "peft.tuners.lora.torchao",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "torch._dynamo.eval_frame",
    "diffusers.quantizers.gguf.utils",
)


class StockChecker:
    """Caches the answer for one model, and inspects it again only when its structure has changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._structure: list[Any] = []
        self._reason: str | None = None

    def non_stock_reason(self, modules: ModuleIndex) -> str | None:
        """Return the first way in which the model is not stock, or None if it is stock."""
        classes: list[Any] = list(map(type, modules.all.values()))
        weights = [p for own in modules.parameters.values() for p in own]
        structure = [
            modules.all,
            classes,
            [cls.forward for cls in dict.fromkeys(classes)],
            [(path, *_customizations(module)) for path, module in modules.customized.items()],
            [(index, type(p)) for index, p in enumerate(weights) if type(p) is not nn.Parameter],
        ]
        if structure != self._structure:
            self._structure, self._reason = structure, _non_stock_reason(self._model, modules.all)
        return self._reason or _patched(self._model) or _in_training(modules.all)


def _customizations(module: nn.Module) -> tuple[Any, ...]:
    """Return what a user may have set on this module, in a form that can be compared between calls."""
    own = vars(module)
    hooks = [hook for hooks in torch_private.hooks_of(module) for hook in hooks.values()]
    processor = type(own.get("processor"))
    return (
        own.get("forward"),
        diffusers_private.accelerate_hook(module),
        processor,
        processor.__call__,
        hooks,
        diffusers_compat.hooks_of([module]),
    )


def original_class(module: object) -> type:
    """Return the object's class without the subclasses that FSDP2 and seqpar have put on top of it."""
    cls = swap.original(type(module))
    fsdp = any(base.__name__ == "FSDPModule" for base in cls.__bases__)
    return swap.original(cls.__bases__[-1]) if fsdp else cls


def _generic_path(path: str) -> str:
    """Replace the index of a repeated block in a module's path with `*`."""
    return re.sub(r"(?<=blocks)\.\d+", ".*", plain_path(path))


def _kinds(module: nn.Module) -> tuple[type, str]:
    """Return the module's class, and the name of its attention processor's class, whether fused or not."""
    processor = type(vars(module).get("processor"))
    return original_class(module), f"{processor.__module__}.{processor.__name__.removeprefix('Fused')}"


@functools.lru_cache(maxsize=16)
def _built(cls: Any, config: "_Config") -> set[tuple[str, type, str]]:
    """Build the model on the meta device, and return the path, class and processor of each of its modules."""
    with torch_private.outside_modes(), torch.random.fork_rng([]), torch.device("meta"):
        return {(_generic_path(path), *_kinds(module)) for path, module in cls.from_config(config).named_modules()}


class _Config(dict[str, Any]):
    """A config that can be the key of a cache."""

    def __hash__(self) -> int:  # type: ignore[override]
        return len(self)


def _non_stock_reason(model: Any, modules: Mapping[str, nn.Module]) -> str | None:
    cls = original_class(model)
    if not cls.__module__.startswith("diffusers.") or not hasattr(cls, "from_config"):
        return f"{cls.__name__} is not a class of diffusers"
    try:
        built = _built(cls, _Config(model.config))
    except Exception as error:
        return f"its config builds no model ({type(error).__name__})"
    for path, module in modules.items():
        if (found := _changed(path, module, built)) is not None:
            return f"{path or 'it'} {found}"
    hooks = diffusers_compat.hooks_of(list(modules.values()))
    return diffusers_compat.needs_whole_tokens(hooks)


def _changed(path: str, module: nn.Module, built: set[tuple[str, type, str]]) -> str | None:
    """Describe how this module differs from those in `built`, or return None if it does not."""
    cls, processor = _kinds(module)
    in_lora = re.search(r"\.(base_layer|lora_\w+)(\.|$)", path) and cls.__module__ == "torch.nn.modules.conv"
    is_allowed = cls in _HARMLESS or cls.__module__ in _TOKENWISE_MODULES or cls.__name__ == "Linear4bit" or in_lora
    is_allowed = is_allowed or cls.__module__.startswith("seqpar.")
    if not is_allowed and (_generic_path(path), cls, processor) not in built:
        known = any(entry[:2] == (_generic_path(path), cls) for entry in built)
        return f"has a {processor.rpartition('.')[2]}" if known else f"is a {cls.__name__}"
    own = vars(module)
    if not all(origins.is_library(x) for x in (type(module).forward, own.get("forward", nn.Module.forward))):
        return "has a forward of its own"
    if "processor" in own and not origins.is_library(type(own["processor"]).__call__):
        return "has a processor whose code was replaced"
    offloading = diffusers_private.accelerate_hook(module)
    if offloading is not None and not all(map(origins.is_library, getattr(offloading, "hooks", [offloading]))):
        return "has a hook"
    if not all(_is_tokenwise(hook) for hooks in torch_private.hooks_of(module) for hook in hooks.values()):
        return "has a hook"
    if not all(map(_quantises_per_token, torch_private.own_parameters(module))):
        return "is quantised in a way that may look across tokens"
    return None


def _is_tokenwise(hook: Any) -> bool:
    return getattr(hook, "tokenwise", False) or origins.is_library(hook, _HOOKS)


def _quantises_per_token(weight: Any) -> bool:
    """Return False if the weight quantises activations with one scale per tensor, which depends on all tokens."""
    weight = getattr(weight, "_local_tensor", weight)  # under FSDP2
    kind = type(weight)
    if kind.__name__ in ("Float8Tensor", "Int8Tensor"):
        quantised = weight.act_quant_kwargs
        return quantised is None or type(quantised.granularity).__name__ == "PerRow"
    return f"{kind.__module__}.".startswith(("torch.", "bitsandbytes.", "diffusers.quantizers.gguf."))


@functools.lru_cache(maxsize=1024)
def _is_known(function: Any) -> bool:
    return origins.is_library(function, ("torch", "diffusers", "seqpar", *sys.stdlib_module_names))


def _patched(model: nn.Module) -> str | None:
    """Describe a global hook, or a replaced function that the model's code looks up by name, if there is one."""
    if F.scaled_dot_product_attention is not SDPA:
        return "scaled_dot_product_attention has been replaced"
    if not all(_is_tokenwise(hook) for hooks in torch_private.global_hooks() for hook in hooks.values()):
        return "every module has a hook"
    for name, value in vars(sys.modules[original_class(model).__module__]).items():
        function = isinstance(value, types.FunctionType | functools.partial)
        # Dynamo stores functions of its own under dunder names
        if function and not name.startswith("__") and not _is_known(value):
            return f"diffusers' {name} has been replaced"
    return None


def _in_training(modules: Mapping[str, nn.Module]) -> str | None:
    """Describe active dropout, or a trainable tensor that is not a parameter, if the model has either."""
    training = torch.is_grad_enabled()
    for path, module in modules.items():
        if module.training and isinstance(module, nn.Dropout) and module.p > 0:
            return f"{path} has active dropout"
        if training and any(type(x) is Tensor and x.requires_grad for x in vars(module).values()):
            return f"{path or 'it'} holds a tensor that is trained from outside"
    return None
