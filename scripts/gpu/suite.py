"""The kernels' tests, on the GPU."""

import re
import subprocess
import sys
from typing import Any

from . import GPU


def contract() -> dict[str, Any]:
    """In several processes, since compiling Triton's variants is most of the time and uses one core each."""
    files = ["tests/backends/test_contract.py", "tests/backends/test_triton_ops.py"]
    chosen = ["-n", "8", "-k", "not triton- or triton-bfloat16"] if GPU else ["-k", "float16 and prefill"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", *files, *chosen]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    failures = re.findall(r"^(?:FAILED|ERROR|E ) .*", done.stdout, re.MULTILINE)
    return {"ok": not done.returncode, "summary": done.stdout.strip().rpartition("\n")[2], "failures": failures}
