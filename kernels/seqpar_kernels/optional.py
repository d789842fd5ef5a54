"""Import a library that may be missing or broken."""

import importlib
import sys
from types import ModuleType

_failures: dict[str, str] = {}  # a failed import can take seconds, and `auto` asks on every call


def require(name: str) -> ModuleType:
    """The module, or an ImportError that tells a missing library from one that is installed but broken."""
    if name in sys.modules or name not in _failures:
        try:
            return importlib.import_module(name)
        except Exception as error:  # a wrong ABI surfaces as ImportError, OSError or RuntimeError
            missing = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            _failures[name] = f"{name} is " + (
                "not installed" if missing else f"installed but does not import: {error}"
            )
    raise ImportError(_failures[name])
