"""The names in ComfyUI that the node relies on. None is a promised interface, so all are looked for first."""

import pkgutil
from typing import Any

from seqpar_kernels.errors import UsageError

_WRAPPER_KINDS = ("OUTER_SAMPLE", "APPLY_MODEL", "DIFFUSION_MODEL")
_OF_A_PATCHER = (
    *("clone", "deepclone_multigpu", "get_clone_model_override", "pre_run", "cleanup"),
    *("add_wrapper_with_key", "remove_wrappers_with_key"),
)
_NAMES = {
    **{kind: f"comfy.patcher_extension:WrappersMP.{kind}" for kind in _WRAPPER_KINDS},
    **{name: f"comfy.model_patcher:ModelPatcher.{name}" for name in _OF_A_PATCHER},
    "ModelPatcher": "comfy.model_patcher:ModelPatcher",
    "WrapperExecutor": "comfy.patcher_extension:WrapperExecutor",
    "add_wrapper": "comfy.patcher_extension:add_wrapper_with_key",
    "load_models_gpu": "comfy.model_management:load_models_gpu",
    "estimate_memory": "comfy.sampler_helpers:estimate_memory",
    "attention_pytorch": "comfy.ldm.modules.attention:attention_pytorch",
    "ops": "comfy.ops:",
    "PromptServer": "server:PromptServer",
}


def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(_NAMES[name])
    except (ImportError, AttributeError):
        lacking = _NAMES[name].rstrip(":").replace(":", ".")
        raise UsageError(f"seqpar: this ComfyUI has no {lacking}; the node is written for ComfyUI 0.33") from None


def require_all() -> None:
    for name in _NAMES:
        find(name)


def refusal(reason: str) -> UsageError:
    return UsageError(f"seqpar cannot spread this model: {reason}. Remove that, or bypass the seqpar node")
