"""Builds native.cpp once for each version of it and of torch, and loads it. Nothing here imports torch."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.machinery
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.gpusim import settings

TORCH_VERSION = "2.13"  # the simulator stands on torch's private interfaces
CACHE = Path(tempfile.gettempdir()) / f"seqpar-gpusim-{os.getuid()}"
_SOURCE = Path(__file__).with_suffix(".cpp")


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent


def _compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def unavailable_reason():
    """Why the simulator cannot run here, or None if it can."""
    version = importlib.metadata.version("torch")
    if not version.startswith(f"{TORCH_VERSION}."):
        return f"the simulated GPU is written for torch {TORCH_VERSION}, and this is {version}"
    if not (_torch_folder() / "lib/libtorch_cpu.so").exists():
        return "the simulated GPU needs Linux"
    if (_torch_folder() / "lib/libtorch_cuda.so").exists():
        return "the simulated GPU needs a CPU build of torch, and this is a CUDA build"
    if not _compiler():
        return "the simulated GPU needs a C++ compiler, and none was found (CXX names one)"
    return None


def build():
    """The library's path. Of several processes that ask at once, one compiles and the others wait for it."""
    torch = _torch_folder()
    key = hashlib.sha256(_SOURCE.read_bytes() + bytes(torch) + (torch / "version.py").read_bytes()).hexdigest()
    path = CACHE / f"native-{key[:16]}.so"
    CACHE.mkdir(mode=0o700, exist_ok=True)
    if CACHE.stat().st_uid != os.getuid():
        raise PermissionError(f"{CACHE} belongs to another user, so its code is not loaded; set TMPDIR")
    if path.exists():
        return path
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            unfinished = path.with_suffix(".unfinished")
            compiling = ["-std=c++20", "-fPIC", "-shared", "-isystem", torch / "include"]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([_compiler(), *compiling, _SOURCE, *linking, "-o", unfinished], check=True)
            unfinished.rename(path)
    return path


@functools.cache
def load():
    """The loaded library. The first call must come before torch is imported, which looks for CUDA only once."""
    library = ctypes.PyDLL(str(build()))
    for name in ("device", "stream", "allocated", "peak"):
        getattr(library, f"sim_{name}").restype = ctypes.c_int64
    library.sim_pop_message.restype = ctypes.c_bool
    library.sim_start.argtypes = library.sim_set_capacity.argtypes = [ctypes.c_int64] * 2
    library.sim_swap_storages.argtypes = [ctypes.c_void_p] * 2
    library.sim_start(settings.GPUS, settings.BYTES)
    return library
