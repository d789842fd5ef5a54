"""Write files so that a power cut leaves each whole or absent, and know a result by its contents."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes, partial: Path | None = None) -> None:
    """`partial` is the file's name until it is whole. By default that is a hidden name in the same folder."""
    partial = partial or path.with_name(f".{path.name.lstrip('.')[:200]}.{secrets.token_hex(4)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def files_of(result: Path) -> list[Path]:
    """A result is one file, or a folder of frames. A file manager may leave hidden files among those."""
    if not result.is_dir():
        return [result]
    return sorted(path for path in result.iterdir() if path.is_file() and not path.name.startswith("."))


def size_of(result: Path) -> int:
    return sum(path.stat().st_size for path in files_of(result))


def digest_of(result: Path) -> str:
    digest = hashlib.sha256()
    for path in files_of(result):
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()
