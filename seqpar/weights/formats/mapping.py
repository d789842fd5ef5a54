"""A weights file's tensors, each in a memory mapping of its own bytes.

The safetensors library maps a whole file for all of its tensors. Linux refuses a mapping that is larger than the
host's memory, and keeps its pages resident until the last tensor is gone. Python's `mmap` can map a part of a file, but
holds a file descriptor for each mapping, and an expert has more tensors than a process may have descriptors.
"""

import ctypes
import functools
import json
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from seqpar_kernels.errors import UsageError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_MAP_FAILED = ctypes.c_void_p(-1).value
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


class Entry(NamedTuple):
    """Where one tensor lies in its file."""

    dtype: str
    shape: list[int]
    start: int
    end: int


@functools.cache
def _libc() -> ctypes.CDLL:
    """It is loaded at first use, because Windows has none."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc


def safetensors_entries(path: Path) -> dict[str, Entry]:
    with path.open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        data_start = file.tell()
    header.pop("__metadata__", None)
    return {
        key: Entry(x["dtype"], x["shape"], data_start + x["data_offsets"][0], data_start + x["data_offsets"][1])
        for key, x in header.items()
    }


def map_tensors(path: Path, entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    """The tensors of a file whose header has been checked. A write to a tensor does not reach the file."""
    tensors = {}
    with path.open("rb") as file:
        for key, (dtype_name, shape, start, end) in entries.items():
            if (dtype := DTYPES.get(dtype_name)) is None:
                raise UsageError(f"{path}: {key} has the dtype {dtype_name}, which is not read")
            if start == end:
                tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
                continue
            try:
                data = _map_bytes(file.fileno(), start, end)
            except OSError as error:
                raise UsageError(f"{path}: {key} cannot be mapped into the host's memory: {error.strerror}") from None
            aligned = data.clone() if start % dtype.itemsize else data  # the format does not promise alignment
            tensors[key] = aligned.view(dtype).view(shape)
    return tensors


def _map_bytes(descriptor: int, start: int, end: int) -> Tensor:
    """The mapping ends when the last tensor that views it is gone."""
    first_page = start - start % mmap.PAGESIZE
    size = end - first_page
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, first_page)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, _libc().munmap, address, size).atexit = False  # other threads may read it until the end
    return torch.frombuffer(buffer, dtype=torch.uint8, offset=start - first_page)
