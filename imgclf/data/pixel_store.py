"""Decodes catalog entries into cached arrays and detects leakage, in parallel and in bounded memory."""

import contextlib
import functools
import hashlib
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import PIL
import pillow_heif
from PIL import Image

from imgclf.data import cache
from imgclf.data.duplicates.leakage import LeakageReport, detect_leakage
from imgclf.data.duplicates.thumbnails import create_thumbnail
from imgclf.data.images.decoded import UnreadableImageError
from imgclf.data.images.decoding import (
    DicomFrame,
    ImageSource,
    create_memory_error,
    decode_bytes,
    decode_image,
    read_file,
)
from imgclf.data.images.intensity import MIXED_DEPTH_DTYPE, pack_mixed_depth
from imgclf.data.images.parallel import map_items_in_parallel
from imgclf.data.images.resizing import Geometry
from imgclf.data.sources.catalog import Entry
from imgclf.errors import UserError
from imgclf.formatting import format_list

MAX_DECODED_BYTES = 256 * 2**30
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # Of FAT, the coarsest among common file systems.

ProgressCallback = Callable[[int, int], None]  # Receives the completed and total image counts.


class DecodeResult(NamedTuple):
    """The error, or else the content digest and metadata, of one entry."""

    error: str = ""
    digest: str = ""
    size: str = ""
    mode: str = ""
    format: str = ""
    page_count: int = 0
    unused_band_count: int = 0
    has_high_bit_depth: bool = False  # True for bit depths above 8.


class DecodedImages(NamedTuple):
    """`results` has one item per entry; the arrays have one row per entry index in `used_indices`."""

    results: list[DecodeResult]
    exclusions: dict[int, str]
    used_indices: list[int]
    pixels: np.ndarray
    thumbnails: np.ndarray
    cluster_ids: np.ndarray
    sequence_ids: np.ndarray
    reported_pairs: list[dict[str, Any]]
    notes: list[str]


class _DecodeRequest(NamedTuple):
    entries: Sequence[Entry]
    cache_keys: list[str]
    classes: Sequence[str]
    geometry: Geometry
    detects_leakage: bool
    report_progress: ProgressCallback | None


class _DecodedRow(NamedTuple):
    result: DecodeResult
    pixels: bytes = b""
    thumbnail: bytes = b""
    is_cacheable: bool = True  # False after an I/O error, which may be transient.


def decode_entries(
    entries: Sequence[Entry],
    classes: Sequence[str],
    geometry: Geometry,
    data_path: str,
    *,
    detects_leakage: bool,
    report_progress: ProgressCallback | None = None,
) -> DecodedImages:
    """Decodes `entries`, reusing the unchanged images cached for `data_path`.

    Unless `detects_leakage`, duplicates share a cluster ID but are not excluded.
    """
    if len(entries) * math.prod(geometry.shape) > MAX_DECODED_BYTES:
        raise UserError(
            f"{len(entries):,} images of shape {geometry.shape} exceed the limit of {MAX_DECODED_BYTES // 2**30} GiB "
            "of pixels; lower data.size."
        )
    cache_keys = [_compute_cache_key(entry.source) for entry in entries]
    prefix = _compute_digest(repr((_compute_code_version(), geometry, data_path)).encode())
    annotations = [(entry.path, entry.label, entry.group, entry.split) for entry in entries]
    name = f"{prefix}-{_compute_digest(json.dumps([annotations, cache_keys, classes, detects_leakage]).encode())}"
    request = _DecodeRequest(entries, cache_keys, classes, geometry, detects_leakage, report_progress)
    metadata, arrays = cache.load_entry(name) or _create_cache_entry(request, name, cache.load_latest_entry(prefix))
    return DecodedImages(
        results=[DecodeResult(*result) for result in metadata["results"]],
        exclusions=dict(metadata["exclusions"]),
        used_indices=metadata["used_indices"],
        reported_pairs=metadata["reported_pairs"],
        notes=metadata["notes"],
        cluster_ids=np.array(metadata["cluster_ids"], int),
        sequence_ids=np.array(metadata["sequence_ids"], int),
        **arrays,
    )


def _create_cache_entry(
    request: _DecodeRequest, name: str, previous_entry: cache.CacheEntry | None
) -> cache.CacheEntry:
    # If the cache disk is full, the second attempt uses the system's temporary directory.
    for directory in dict.fromkeys([cache.get_writable_directory(), None]):
        try:
            with (
                tempfile.TemporaryFile(buffering=2**20, dir=directory) as pixel_file,
                tempfile.TemporaryFile(buffering=2**20, dir=directory) as thumbnail_file,
            ):
                # Rows are buffered on disk, because the exclusions and the dtype depend on all of them.
                results, is_cacheable = [], True
                for row in _iterate_rows(request, previous_entry):
                    results.append(row.result)
                    is_cacheable &= row.is_cacheable
                    pixel_file.write(row.pixels)
                    thumbnail_file.write(row.thumbnail)
                metadata, arrays = _select_rows(request, results, pixel_file, thumbnail_file)
                return cache.store_entry(directory, name if is_cacheable else None, metadata, arrays)
        except OSError as error:
            reason = error.strerror
    raise UserError(f"Cannot write the decoded images ({reason}); set IMGCLF_CACHE to a directory with free space.")


def _select_rows(
    request: _DecodeRequest, results: list[DecodeResult], pixel_file: IO[bytes], thumbnail_file: IO[bytes]
) -> tuple[dict[str, Any], dict[str, Iterator[np.ndarray]]]:
    """Returns the cache metadata, and iterators over the buffered rows that leakage detection does not exclude."""
    readable_indices = [entry_index for entry_index, result in enumerate(results) if not result.error]
    thumbnail_file.flush()
    shape = len(readable_indices), *np.shape(create_thumbnail(Image.new("RGB", (1, 1))))
    thumbnails = (
        np.asarray(np.memmap(thumbnail_file, np.uint8, "r", shape=shape)) if readable_indices else np.empty(shape)
    )
    readable_entries = [request.entries[entry_index] for entry_index in readable_indices]
    report = _create_leakage_report(request, readable_entries, thumbnails)
    used_row_indices = [row_index for row_index in range(len(readable_indices)) if row_index not in report.exclusions]
    has_high_bit_depth = any(results[readable_indices[row_index]].has_high_bit_depth for row_index in used_row_indices)

    def iterate_pixels() -> Iterator[np.ndarray]:
        pixel_file.seek(0)
        for row_index, entry_index in enumerate(readable_indices):
            dtype = MIXED_DEPTH_DTYPE if results[entry_index].has_high_bit_depth else np.dtype(np.uint8)
            content = pixel_file.read(math.prod(request.geometry.shape) * dtype.itemsize)
            pixels = np.frombuffer(content, dtype).reshape(request.geometry.shape)
            if row_index not in report.exclusions:
                yield pack_mixed_depth(pixels) if has_high_bit_depth and dtype == np.uint8 else pixels

    metadata = {
        "cache_keys": request.cache_keys,
        "results": results,
        "used_indices": [readable_indices[row_index] for row_index in used_row_indices],
        "exclusions": [(readable_indices[row_index], reason) for row_index, reason in report.exclusions.items()],
        "cluster_ids": report.cluster_ids[used_row_indices].tolist(),
        "sequence_ids": report.sequence_ids[used_row_indices].tolist(),
        "reported_pairs": report.reported_pairs,
        "notes": _describe_unused_bands(request.entries, results) + report.notes,
    }
    used_thumbnails = (thumbnails[row_index] for row_index in used_row_indices)
    return metadata, {"pixels": iterate_pixels(), "thumbnails": used_thumbnails}


def _describe_unused_bands(entries: Sequence[Entry], results: list[DecodeResult]) -> list[str]:
    paths = [entry.path for entry, result in zip(entries, results, strict=True) if result.unused_band_count]
    note = f"A second or fourth band that is not alpha is not used (data.bands selects bands): {format_list(paths)}."
    return [note] if paths else []


def _create_leakage_report(request: _DecodeRequest, entries: list[Entry], thumbnails: np.ndarray) -> LeakageReport:
    if not entries:
        return LeakageReport({}, np.empty(0, int), np.empty(0, int), [], [])

    def load_image(entry_index: int) -> Image.Image:
        source = entries[entry_index].source
        assert source is not None
        try:
            return decode_image(source, bands=request.geometry.bands).composited
        except UnreadableImageError as error:
            raise UserError(
                f"{entries[entry_index].path} changed while it was being loaded ({error}); try again."
            ) from None

    return detect_leakage(entries, request.classes, thumbnails, load_image, exclude=request.detects_leakage)


def _iterate_rows(request: _DecodeRequest, previous_entry: cache.CacheEntry | None) -> Iterator[_DecodedRow]:
    """Yields one row per entry: from `previous_entry` if it contains the cache key, otherwise newly decoded."""
    metadata, arrays = previous_entry or ({"used_indices": []}, {})
    cached_rows = {
        metadata["cache_keys"][entry_index]: (row_index, entry_index)
        for row_index, entry_index in enumerate(metadata["used_indices"])
    }
    sources = zip((entry.source for entry in request.entries), request.cache_keys, strict=True)
    uncached_sources = [(source, cache_key) for source, cache_key in sources if cache_key not in cached_rows]
    decode_row = functools.partial(_decode_row, request.geometry)
    decoded_rows = map_items_in_parallel(decode_row, uncached_sources, math.prod(request.geometry.shape))
    with contextlib.closing(decoded_rows):
        for completed_count, cache_key in enumerate(request.cache_keys, 1):
            if cache_key in cached_rows:
                row_index, entry_index = cached_rows[cache_key]
                result, pixels = DecodeResult(*metadata["results"][entry_index]), arrays["pixels"][row_index]
                if pixels.dtype == MIXED_DEPTH_DTYPE and not result.has_high_bit_depth:
                    pixels = pixels["value"].astype(np.uint8)
                yield _DecodedRow(result, pixels.tobytes(), arrays["thumbnails"][row_index].tobytes())
            else:
                yield next(decoded_rows)
            if request.report_progress:
                request.report_progress(completed_count, len(request.entries))


def _decode_row(geometry: Geometry, source_and_key: tuple[ImageSource | None, str]) -> _DecodedRow:
    source, digest = source_and_key  # The cache key of an in-memory image is its content digest.
    assert source is not None
    try:
        if isinstance(source, Path):
            content = read_file(source)
            image = decode_bytes(content, geometry.min_decoded_side, geometry.bands)
            digest = _compute_digest(content)
        else:
            image = decode_image(source, geometry.min_decoded_side, geometry.bands)
        if isinstance(source, DicomFrame):
            values = image.composited if image.raw_values is None else image.raw_values
            digest = _compute_digest(values.tobytes())
        pixels, thumbnail = geometry.resize_image(image), create_thumbnail(image.composited)
    except MemoryError:
        raise create_memory_error(source) from None
    except UnreadableImageError as error:
        return _DecodedRow(DecodeResult(str(error)), is_cacheable=not getattr(error.__cause__, "errno", None))
    result = DecodeResult("", digest, *image.metadata, image.raw_values is not None)
    return _DecodedRow(result, pixels.tobytes(), thumbnail.tobytes())


def _compute_cache_key(source: ImageSource | None) -> str:
    """Returns a string that changes whenever `source` changes."""
    assert source is not None
    if isinstance(source, np.ndarray):
        return _compute_digest(f"{source.dtype.str}{source.shape}".encode() + source.tobytes())
    if isinstance(source, DicomFrame):
        return f"{_compute_cache_key(source.path)}#{source.index}"
    try:
        if isinstance(source, Image.Image):
            metadata, *planes, _ = decode_image(source)
            # Dataset fingerprints depend on this exact text, so it does not use the repr of ImageMetadata.
            header = "Origin(size={!r}, mode={!r}, format={!r}, pages={!r})".format(*metadata)
            digests = [repr(_compute_cache_key(np.asarray(plane))) for plane in planes if plane is not None]
            return _compute_digest(f"[{', '.join([header, *digests])}]".encode())
        file_status = source.stat()  # st_ctime_ns detects edits that restore the modification time.
        cache_key = (
            f"{file_status.st_ino} {file_status.st_size} {file_status.st_mtime_ns} {file_status.st_ctime_ns} {source}"
        )
        # A recently modified file can change again without a change in its timestamps, so its content is hashed.
        age_ns = time.time_ns() - max(file_status.st_mtime_ns, file_status.st_ctime_ns)
        is_recent = abs(age_ns) < _TIMESTAMP_RESOLUTION_NS
        return cache_key + _compute_digest(read_file(source)) if is_recent else cache_key
    except (OSError, UnreadableImageError) as error:
        return f"{error} {source}"


@functools.cache
def _compute_code_version(package_directory: Path = Path(__file__).parent) -> str:
    """Returns a string that changes with any source file under `package_directory`, and with the decoder versions."""
    code = b"".join(path.read_bytes() for path in sorted(package_directory.rglob("*.py")))
    return f"{_compute_digest(code)} {PIL.__version__} {pillow_heif.__version__}"


def _compute_digest(content: bytes) -> str:
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()[:24]
