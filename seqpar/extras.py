"""Say which of seqpar's extras a feature needs, and which system, before an import fails."""

import importlib.util
import sys

from seqpar_kernels.errors import UsageError

_VIDEO = ("diffusers", "transformers", "accelerate", "av", "PIL", "psutil", "pydantic", "safetensors", "yaml")
_EXTRAS = {
    "video": _VIDEO,
    "ray": ("ray",),
    "int8": ("comfy_kitchen",),
    "serve": (*_VIDEO, "fastapi", "uvicorn", "python_multipart", "prometheus_client"),
}


def refuse_windows(feature: str) -> None:
    if sys.platform == "win32":
        raise UsageError(f"{feature} needs Linux or WSL2, since Windows has neither NCCL nor POSIX processes")


def require_extra(extra: str) -> None:
    if missing := [name for name in _EXTRAS[extra] if importlib.util.find_spec(name) is None]:
        raise UsageError(f"this needs {', '.join(missing)}: install seqpar with its `{extra}` extra")
