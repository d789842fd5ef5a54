"""What the simulator has found in this process, and where in the program."""

import collections
import contextlib
import os
import sys
from pathlib import Path

import torch

findings = collections.Counter()
launches = collections.Counter()  # by the name of the operator, Triton kernel or collective

_FOLDERS = [f"{Path(file).parent}/" for file in (__file__, torch.__file__)]
_NOT_THE_PROGRAM = (*_FOLDERS, contextlib.__file__)


def call_site(depth=2):
    """The innermost lines of the program, outside torch and the simulator."""
    lines, frame = [], sys._getframe(1)
    while frame and len(lines) < depth:
        if not frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return ", called from ".join(lines) or "a backward pass"


def add(finding):
    """Print a finding the first time that it is made, and add it to the file that GPUSIM_REPORT names."""
    findings[finding] += 1
    if findings[finding] == 1:
        line = f"gpusim, rank {os.environ.get('RANK', 0)}: {finding}"
        print(line, file=sys.stderr, flush=True)
        if path := os.environ.get("GPUSIM_REPORT"):
            with open(path, "a") as file:
                print(line, file=file)
