"""Access to libraries and private torch operators that may be missing or broken."""

import importlib
import sys
from types import ModuleType

import torch

# Failed imports are remembered, because one can take seconds and `auto` asks on every call.
_failures: dict[str, str] = {}


def require(name: str) -> ModuleType:
    """Import the module, or raise an ImportError that says whether it is missing or installed but broken."""
    if name in sys.modules or name not in _failures:
        try:
            return importlib.import_module(name)
        except Exception as error:  # a wrong ABI surfaces as ImportError, OSError or RuntimeError
            missing = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            _failures[name] = f"{name} is " + (
                "not installed" if missing else f"installed but does not import: {error}"
            )
    raise ImportError(_failures[name])


def missing_operator(*names: str) -> str | None:
    """Return a message if this release of torch lacks one of these private aten operators, and None otherwise."""
    for name in names:
        if not hasattr(torch.ops.aten, name):
            return f"it needs the private operator aten.{name}, which torch {torch.__version__} does not have"
    return None
