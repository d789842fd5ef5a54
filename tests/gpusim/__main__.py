"""`python -m tests.gpusim ARGS` is `python ARGS` on simulated GPUs, in that process and in all that it starts."""

import os
import sys
from pathlib import Path

from tests.gpusim import native

if reason := native.unavailable_reason():
    sys.exit(reason)
native.build()
_HERE = Path(__file__).resolve().parent
_PATHS = [_HERE / "startup", _HERE.parents[1], os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in _PATHS if path)
os.environ.pop("TRITON_INTERPRET", None)  # Triton must believe in the GPU too
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
