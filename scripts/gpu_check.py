"""Check and time seqpar on one GPU, in sections that can run alone, and write the results as JSON.

All the sections start together, since most of their time is compiling. Those that measure then wait for the checks to
end, and take the GPU in turn. With no GPU it does the same at small sizes, in Triton's interpreter and over gloo;
those times mean nothing.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]

# Each names a function in scripts/gpu, and its arguments. A check returns its results. A measurement is a generator:
# it warms up, yields, and then measures and yields its results.
CHECKS = {
    "contract": ("suite", "contract"),
    "schedulers": ("nccl", "launch", "schedulers"),
    "training": ("nccl", "launch", "training"),
    "generate": ("nccl", "generate"),
    "requests": ("requests", "requests"),
}
MEASUREMENTS = {
    "kernels": ("attention", "kernels"),
    "pointer_loads": ("attention", "pointer_loads"),
    "ring": ("attention", "ring"),
    "patterns": ("attention", "patterns"),
    "int8": ("int8", "int8"),
    "block4": ("wan", "block", 4),
    "block8": ("wan", "block", 8),
    "linears": ("linears", "linears"),
    "vae": ("vae", "vae"),
    "stages": ("stages", "stages"),
    "streaming": ("wan", "streaming"),
}


def run_section(name: str, folder: Path) -> None:
    module, function, *args = (CHECKS | MEASUREMENTS)[name]
    try:
        from triton.runtime import Autotuner

        # The sections share the GPU while they warm up, so the tiles that they choose must not be kept on disk.
        Autotuner.check_disk_cache = lambda _, key, configs, tune: tune()
        result = getattr(importlib.import_module(f"scripts.gpu.{module}"), function)(*args)
        if name in MEASUREMENTS:
            next(result)
            (folder / f"{name}.ready").touch()
            sys.stdin.readline()  # our turn
            result = next(result)
        result = {"ok": True} | result
    except Exception:  # a GPU is scarce: the other sections go on
        result = {"ok": False, "error": traceback.format_exc()[-3000:]}
    (folder / f"{name}.json").write_text(json.dumps(result))


def run_all(names: list[str], folder: Path) -> dict[str, Any]:
    paths = os.pathsep.join(filter(None, (str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH"))))
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "cwd": ROOT, "env": os.environ | {"PYTHONPATH": paths}}
    jobs = {name: subprocess.Popen([sys.executable, __file__, name, "--inside", folder], **options) for name in names}
    start, results = time.perf_counter(), {}
    while any(job.poll() is None and not (folder / f"{name}.ready").exists() for name, job in jobs.items()):
        time.sleep(0.2)
    for name, job in jobs.items():
        job.communicate(b"\n")
        path = folder / f"{name}.json"
        results[name] = json.loads(path.read_text()) if path.exists() else {"ok": False, "exit code": job.returncode}
        print(f"{name}, after {time.perf_counter() - start:.0f} s:", json.dumps(results[name], indent=1), flush=True)
    return results | {"seconds": round(time.perf_counter() - start)}


def main() -> int:
    known = [*CHECKS, *MEASUREMENTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(known)} (default: all but requests)")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.sections) - set(known):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(known)}")
    if flags.inside:
        run_section(flags.sections[0], flags.inside)
        return 0
    names = flags.sections or [name for name in known if name != "requests"]  # it takes 50 GB of the GPU by itself
    with tempfile.TemporaryDirectory() as folder:
        results = run_all(names, Path(folder))
    import torch

    sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]
    from seqpar.comm.distributed import describe_nccl

    machine = {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "torch": torch.__version__,
        "NCCL": describe_nccl(),
    }
    flags.output.write_text(json.dumps(machine | results, indent=1))
    return 0 if all(results[name]["ok"] for name in names) else 1


if __name__ == "__main__":
    sys.exit(main())
