"""Follow a small instance of every transformer class in the installed diffusers, and report how each runs.

A model is exact if, with all its parameters random, it matches one device within 1e-4. It is spread if no rank does
more than 1.25/ranks of the linear work, nor of the attention work. Built-in plans are off unless `--plans` is given.
Exits non-zero if any is wrong, or under three quarters are exact and spread.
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
from seqpar.comm.agreement import all_gather_json
from seqpar.models.sharded.tensor import ShardedTensor
from seqpar.models.verify import compare
from seqpar_kernels.errors import UsageError

if __package__:
    from . import model_zoo
else:
    import model_zoo

SPREAD = ("whole-stack", "followed")


class CountWork(TorchDispatchMode):
    """The multiplications that this rank really does, beneath any sharded tensor."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.linear = self.attention = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # flex attention compiles itself

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if ShardedTensor in types:
            return NotImplemented
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        if "flash_attention_for_cpu" in name or name == "flex_attention":
            q, k = args[1:3] if "backward" in name else args[:2]
            self.attention += (5 if "backward" in name else 2) * q.numel() * k.shape[2]
        elif name in ("mm", "addmm"):
            self.linear += result.numel() * args[-1].shape[0]
        elif name == "convolution":
            self.linear += result.numel() * math.prod(args[1].shape[1:])
        elif name in ("bmm", "baddbmm") and args[-1].stride(0) == 0:  # one weight for the whole batch
            self.linear += result.numel() * args[-1].shape[1]
        elif name in ("bmm", "baddbmm"):
            self.attention += result.numel() * args[-1].shape[1]
        return result

    def shares_of(self, alone: "CountWork") -> list[float]:
        return [self.linear / max(alone.linear, 1), self.attention / max(alone.attention, 1)]


@torch.no_grad()
def judge(name: str, mesh: seqpar.Mesh, follow: bool | None = True) -> tuple[str, str]:
    """(verdict, detail), the same on every rank."""
    try:
        model = model_zoo.build(name)
        with CountWork() as alone:
            expected = model(**model_zoo.inputs(name))
    except Exception as error:
        return "not tested", f"no small instance of it runs here, even unwrapped ({type(error).__name__})"
    handle = seqpar.parallelize(model, mesh, follow=follow)
    try:
        with CountWork() as spread:
            found = model(**model_zoo.inputs(name))
    except UsageError as error:
        return "refused", str(error).removeprefix(f"{name} ").split(". ")[0]
    report = compare(found, expected, {torch.float32})
    results = all_gather_json(mesh.groups.sequence, [report.ok, report.max_abs_error, *spread.shares_of(alone)])
    error, linear, attention = (max(result[column] for result in results) for column in (1, 2, 3))
    detail = f"error {error:.0e}; linear {linear:.2f}, attention {attention:.2f}"
    if not all(result[0] for result in results):
        return "WRONG", detail
    return (
        handle._components[0].last_mode.name if max(linear, attention) <= 1.25 / mesh.size else "partly spread"
    ), detail


def run(names: list[str], ulysses: int, ring: int, plans: bool) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    mesh = seqpar.init(ulysses, ring)
    say = print if mesh.rank == 0 else lambda *_, **__: None
    say(f"| diffusers {diffusers.__version__}, ulysses {ulysses} x ring {ring} | runs | detail |\n|---|---|---|")
    verdicts = []
    for name in names:
        verdict, detail = judge(name, mesh, None if plans else True)
        verdicts.append(verdict)
        say(f"| {name} | {verdict} | {detail} |", flush=True)
    spread, partly = sum(v in SPREAD for v in verdicts), verdicts.count("partly spread")
    totals = f"{spread} of {len(names)} are exact and spread; {partly} exact and partly spread"
    say(f"\n{totals}; {verdicts.count('WRONG')} wrong", flush=True)
    if "WRONG" in verdicts or spread < 0.75 * len(names):
        raise UsageError("a model is wrong, or too few are spread")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="class names (default: all)")
    parser.add_argument("--ulysses", type=int, default=2)
    parser.add_argument("--ring", type=int, default=2)
    parser.add_argument("--plans", action="store_true", help="use the built-in plans, as parallelize does by default")
    flags = parser.parse_args()
    try:
        job = (flags.names or model_zoo.classes(), flags.ulysses, flags.ring, flags.plans)
        launch.run(run, job, flags.ulysses * flags.ring, preload=["diffusers.models.transformers"])
    except (ValueError, launch.JobFailed) as failure:
        sys.exit(str(failure))
