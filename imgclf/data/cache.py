"""A disk cache of arrays, with one checksummed file per entry and least-recently-used eviction.

Files are renamed atomically when complete and readers keep them mapped, so concurrent processes need no locks.
"""

import contextlib
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from imgclf.data.mapped import limit_resident_memory
from imgclf.errors import UserError
from imgclf.host.cache_directory import get_cache_directory

_FOOTER = struct.Struct("<QI")  # Offset of the JSON index, and CRC-32 of all bytes before the footer.
_BLOCK_BYTES = 2**22
_DEFAULT_MAX_GB = 20


class CacheEntry(NamedTuple):
    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]  # Memory-mapped, read-only.


def get_writable_directory() -> Path | None:
    """Creates and returns the cache directory, or returns None if it is not writable."""
    directory = get_cache_directory("pixels")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private, because it contains the user's images.
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return None
    return directory


def load_entry(name: str) -> CacheEntry | None:
    """Returns the entry stored as `name`, or None if it is missing or corrupt."""
    path = get_cache_directory("pixels") / name
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        index_end = file.seek(-_FOOTER.size, os.SEEK_END)
        index_start, checksum = _FOOTER.unpack(file.read())
        if _compute_checksum(file, index_end) == checksum:
            with contextlib.suppress(OSError):
                os.utime(path)
            return _map_entry(file, index_start, index_end)
    return None


def load_latest_entry(prefix: str) -> CacheEntry | None:
    """Returns the most recently used entry whose name starts with `prefix`."""
    files = _list_files_by_recency(get_cache_directory("pixels"))
    return next((load_entry(path.name) for path, _ in files if path.name.startswith(prefix)), None)


def store_entry(
    directory: Path | None, name: str | None, metadata: dict[str, Any], arrays: Mapping[str, Iterable[np.ndarray]]
) -> CacheEntry:
    """Writes `arrays` row by row and maps them. If `directory` or `name` is None, the file is temporary."""
    max_bytes = _get_max_bytes()
    descriptor, temporary_path = tempfile.mkstemp(dir=directory, prefix="temporary-")
    try:
        with os.fdopen(descriptor, "w+b", buffering=_BLOCK_BYTES) as file:
            layouts = {key: _write_rows(file, rows) for key, rows in arrays.items()}
            index_start = file.tell()
            index_end = index_start + file.write(json.dumps([metadata, layouts]).encode())
            file.write(_FOOTER.pack(index_start, _compute_checksum(file, index_end)))
            entry = _map_entry(file, index_start, index_end)
        if directory and name and index_end < max_bytes:
            with contextlib.suppress(OSError):
                Path(temporary_path).replace(directory / name)
    finally:
        with contextlib.suppress(OSError):
            Path(temporary_path).unlink()
    total_bytes = 0
    for path, file_status in _list_files_by_recency(directory) if directory else ():
        total_bytes += file_status.st_size
        if total_bytes > max_bytes:
            with contextlib.suppress(OSError):
                path.unlink()
    return entry


def _get_max_bytes() -> float:
    setting = os.environ.get("IMGCLF_CACHE_GB") or _DEFAULT_MAX_GB
    try:
        return float(setting) * 1e9
    except ValueError:
        raise UserError(f"IMGCLF_CACHE_GB must be a number of gigabytes, not {setting!r}.") from None


def _write_rows(file: IO[bytes], rows: Iterable[np.ndarray]) -> tuple[int, tuple[int, ...], Any]:
    """Appends `rows` to `file`, and returns the offset, shape and dtype description of the resulting array."""
    offset, row_count, row = file.tell(), 0, np.empty(0, np.uint8)
    for row in rows:
        file.write(row.tobytes())
        row_count += 1
    return offset, (row_count, *row.shape), np.lib.format.dtype_to_descr(row.dtype)


def _map_entry(file: IO[bytes], index_start: int, index_end: int) -> CacheEntry:
    file.seek(index_start)
    metadata, layouts = json.loads(file.read(index_end - index_start))
    arrays = {
        key: limit_resident_memory(np.memmap(file, np.lib.format.descr_to_dtype(dtype), "r", offset, tuple(shape)))
        for key, (offset, shape, dtype) in layouts.items()
    }
    return CacheEntry(metadata, arrays)


def _compute_checksum(file: IO[bytes], byte_count: int) -> int:
    file.seek(0)
    checksum = 0
    while block := file.read(min(_BLOCK_BYTES, byte_count - file.tell())):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _list_files_by_recency(directory: Path) -> list[tuple[Path, os.stat_result]]:
    files = []
    for path in directory.glob("*"):
        with contextlib.suppress(OSError):  # Another process may have evicted the file.
            files.append((path, path.stat()))
    return sorted(files, key=lambda item: -item[1].st_mtime_ns)
