"""Read the start of a GGUF file, with the `gguf` package."""

import functools
import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

from .mapping import DTYPES, Entry

SUFFIX = ".gguf"
ARCHITECTURE = "general.architecture"
_OWN_SHAPE = "comfy.gguf.orig_shape."  # before the name of a tensor that was reshaped to be a whole number of blocks
_LONG_ARRAY = 1000


class GgufHeader(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    size: int  # in bytes


def block_sizes(dtype: str) -> tuple[int, int] | None:
    """The values and the bytes in one block of a quantised type, such as Q4_K, or None for any other dtype."""
    if dtype in DTYPES or not dtype.startswith(("Q", "IQ", "TQ", "MXFP", "NVFP")):
        return None
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]


def shape_in_bytes(dtype: str, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """A quantised tensor is handed over as bytes: a row for each of its rows, or one row if blocks span its rows."""
    if (sizes := block_sizes(dtype)) is None:
        return None
    block_values, block_bytes = sizes
    values = math.prod(shape)
    rows = shape[0] if len(shape) == 2 and shape[1] % block_values == 0 else 1
    return rows, values // rows // block_values * block_bytes


def read(path: Path) -> GgufHeader:
    """It raises ValueError if the file is damaged, and OSError if it cannot be opened."""
    stat = path.stat()
    return _read(path, stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(16)
def _read(path: Path, *version: int) -> GgufHeader:
    try:
        reader = _reader_class()(path)
    except (IndexError, KeyError, struct.error) as error:
        raise ValueError(f"its header cannot be read ({error})") from None
    if reader.byte_order != "I":
        raise ValueError("it was written for a machine with the other byte order")
    entries = {}
    for tensor in reader.tensors:
        own_shape = reader.get_field(_OWN_SHAPE + tensor.name)
        shape = tensor.shape.tolist()[::-1] if own_shape is None else own_shape.contents()
        start = int(tensor.data_offset)
        entries[tensor.name] = Entry(tensor.tensor_type.name, shape, start, start + int(tensor.n_bytes))
    architecture = reader.get_field(ARCHITECTURE)
    metadata = {} if architecture is None else {ARCHITECTURE: str(architecture.contents())}
    return GgufHeader(entries, metadata, int(reader.data_offset))


@functools.cache
def _reader_class() -> Any:
    import gguf

    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):
        """It steps over a text encoder's vocabulary, which is not used. The package takes 15 s to read UMT5's."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            data = memoryview(self.data)  # type: ignore[arg-type]
            kind, count = struct.unpack_from("<IQ", data, orig_offs) if raw_type == kinds.ARRAY else (0, 0)
            if count < _LONG_ARRAY or kind == kinds.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            size = 12
            if kind == kinds.STRING:
                for _ in range(count):
                    size += 8 + struct.unpack_from("<Q", data, orig_offs + size)[0]
            else:
                size += count * self.gguf_scalar_to_np[kinds(kind)]().itemsize  # type: ignore[call-arg]
            return size, [], [], [kinds.ARRAY]

    return Reader
