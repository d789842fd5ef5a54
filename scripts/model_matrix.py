"""Wrap a small instance of every transformer class in the installed diffusers, and report how each runs.

A model is exact if, with all its parameters random, it matches one device within 1e-4, and no rank computes more than
1.25/ranks of the attention scores. Exits non-zero if any is wrong, or under 90% of those with softmax are exact.
"""

import argparse
import logging
import math
import sys
import warnings
from typing import Any

import diffusers
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import seqpar
from seqpar import launch
from seqpar.comm.agreement import share
from seqpar.models.verify import compare
from seqpar_kernels.errors import UsageError

if __package__:
    from . import model_zoo
else:
    import model_zoo

EXACT = ("whole-stack", "attention-only")


class CountScores(TorchDispatchMode):
    """Query-key pairs, whether a fused kernel or a plain softmax computes them."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.scores = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # flex attention compiles itself

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "flash_attention_for_cpu." in func.__name__ or "flex_attention" in func.__name__:
            self.scores += math.prod(args[0].shape[:3]) * args[1].shape[2]
        elif "baddbmm" in func.__name__:
            self.scores += math.prod(args[1].shape[:2]) * args[2].shape[2]
        elif "softmax" in func.__name__ and args[0].ndim > 3:
            self.scores += args[0].numel()
        return func(*args, **kwargs or {})


@torch.no_grad()
def judge(name: str, mesh: seqpar.Mesh, config: dict | None = None, **inputs: Any) -> tuple[str, str]:
    """(verdict, detail), the same on every rank."""
    try:
        model = model_zoo.build(name, **config or {})
        with CountScores() as alone:
            expected = model(**model_zoo.inputs(name, **inputs))
    except Exception as error:
        return "not tested", f"no small instance of it runs here, even unwrapped ({type(error).__name__})"
    handle = seqpar.parallelize(model, mesh)
    try:
        with CountScores() as spread:
            found = model(**model_zoo.inputs(name, **inputs))
    except ValueError as error:
        return "refused" if alone.scores else "no softmax", str(error).removeprefix(f"{name} ").split(". ")[0]
    report = compare(found, expected, {torch.float32})
    results = share(mesh.groups.sequence, [report.ok, report.max_abs_error, spread.scores / alone.scores])
    error, work = (max(result[column] for result in results) for column in (1, 2))
    detail = f"error {error:.0e}, {work:.2f} of the scores"
    if not all(result[0] for result in results):
        return "WRONG", detail
    return (handle._parts[0].last_mode if work <= 1.25 / mesh.size else "partly spread"), detail


def run(names: list[str], ulysses: int, ring: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    mesh = seqpar.init(ulysses, ring)
    say = print if mesh.rank == 0 else lambda *_, **__: None
    say(f"| diffusers {diffusers.__version__}, ulysses {ulysses} x ring {ring} | runs | detail |\n|---|---|---|")
    verdicts = []
    for name in names:
        verdict, detail = judge(name, mesh)
        verdicts.append(verdict)
        say(f"| {name} | {verdict} | {detail} |", flush=True)
    exact, softmax = sum(v in EXACT for v in verdicts), sum(v != "no softmax" for v in verdicts)
    say(f"\n{exact} of {softmax} are exact and spread; {verdicts.count('WRONG')} wrong", flush=True)
    if "WRONG" in verdicts or exact < 0.9 * softmax:
        raise UsageError("a model is wrong, or too few are exact")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="class names (default: all)")
    parser.add_argument("--ulysses", type=int, default=2)
    parser.add_argument("--ring", type=int, default=2)
    flags = parser.parse_args()
    try:
        job = (flags.names or model_zoo.classes(), flags.ulysses, flags.ring)
        launch.run(run, job, flags.ulysses * flags.ring, preload=["diffusers.models.transformers"])
    except (ValueError, launch.JobFailed) as failure:
        sys.exit(str(failure))
