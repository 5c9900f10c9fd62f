"""Decodes files, PIL images and arrays. A file's decoder is selected by its content, not by its suffix."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from imgclf.data.images.conversion import convert_array
from imgclf.data.images.decoded import MAX_FILE_BYTES, DecodedImage, DecodeOptions, UnreadableImageError
from imgclf.data.images.dicom import decode_dicom, decode_dicom_frame, has_dicom_signature, parse_dicom
from imgclf.data.images.pillow_formats import FORMATS, convert_pillow_image, decode_pillow_format
from imgclf.data.images.tiff import decode_tiff, has_tiff_signature
from imgclf.errors import OutOfMemoryError

_HEADER_BYTES = 132


@dataclass(frozen=True)
class DicomFrame(os.PathLike[str]):
    """One frame of a multi-frame DICOM file."""

    path: Path
    index: int

    def __fspath__(self) -> str:
        return str(self.path)


ImageSource = Path | DicomFrame | Image.Image | np.ndarray


class ImageDecoder(NamedTuple):
    suffixes: str  # Separated by spaces. A file with one of them counts as an input even if it is corrupt.
    has_signature: Callable[[bytes], bool] | None  # Receives the first `_HEADER_BYTES`. None for the default decoder.
    decode_content: Callable[[bytes, DecodeOptions], DecodedImage]


# One entry per decoder. The first match takes precedence: the preamble of a DICOM file can be a TIFF header.
IMAGE_DECODERS = {
    "dicom": ImageDecoder("dcm dicom dic ima", has_dicom_signature, decode_dicom),
    "tiff": ImageDecoder("tif tiff", has_tiff_signature, decode_tiff),
    "pillow": ImageDecoder(
        "jpg jpeg jpe jfif png apng bmp dib gif webp avif pgm ppm pbm pnm pfm heic heif hif", None, decode_pillow_format
    ),
}
IMAGE_SUFFIXES = frozenset(suffix for decoder in IMAGE_DECODERS.values() for suffix in decoder.suffixes.split())


def decode_image(source: ImageSource, min_side: int | None = None, bands: tuple[int, ...] = ()) -> DecodedImage:
    """Decodes `source`; see `DecodeOptions` for the parameters. Raises UnreadableImageError or OutOfMemoryError."""
    try:
        if isinstance(source, np.ndarray):
            return convert_array(source)
        if isinstance(source, Path):
            return decode_bytes(read_file(source), min_side, bands)
        if isinstance(source, DicomFrame):
            return _call_decoder(_decode_frame, source)
        if getattr(source, "tile", None) and (filename := getattr(source, "filename", "")) and not source.tell():
            return decode_image(Path(filename), min_side, bands)  # Not loaded yet: decoded exactly as in training.
        return _call_decoder(convert_pillow_image, source)
    except MemoryError:
        raise create_memory_error(source) from None


def decode_bytes(content: bytes, min_side: int | None = None, bands: tuple[int, ...] = ()) -> DecodedImage:
    """Decodes the `content` of an image file; see `DecodeOptions` for the parameters."""
    if not content:
        raise UnreadableImageError("empty file")
    decoder = _select_decoder(content[:_HEADER_BYTES])
    return _call_decoder(decoder.decode_content, content, DecodeOptions(min_side, bands))


def read_file(path: Path) -> bytes:
    try:
        file_status = path.stat()
        if not stat.S_ISREG(file_status.st_mode):
            raise UnreadableImageError("not a regular file")
        if file_status.st_size > MAX_FILE_BYTES:
            raise UnreadableImageError(f"exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB per file")
        return path.read_bytes()
    except FileNotFoundError:
        raise UnreadableImageError("no such file") from None
    except OSError as error:
        raise UnreadableImageError(f"cannot be read ({error.strerror})") from error


def read_header(path: Path) -> bytes:
    """Returns the bytes that contain a format's signature, or no bytes if `path` is not a readable regular file."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEADER_BYTES)
    return b""


def has_image_content(path: Path) -> bool:
    """Returns whether the content of `path` is in a supported format, without decoding its pixels."""
    if _select_decoder(read_header(path)).has_signature:
        return path.name.upper() != "DICOMDIR"  # The index of a DICOM file set has the signature, but no pixels.
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Exception as error:  # Pillow's decoders raise many exception types.
        return isinstance(error, Image.DecompressionBombError)


def create_memory_error(source: ImageSource) -> OutOfMemoryError:
    """Returns a fatal error, because skipping `source` would make the dataset depend on the free memory."""
    name = os.fspath(source) if isinstance(source, os.PathLike) else "an in-memory image"
    return OutOfMemoryError(f"Out of memory while decoding {name}; downscale it, or provide more memory.")


def _select_decoder(header: bytes) -> ImageDecoder:
    for decoder in IMAGE_DECODERS.values():
        if decoder.has_signature and decoder.has_signature(header):
            return decoder
    return IMAGE_DECODERS["pillow"]


def _call_decoder(decoder: Callable[..., DecodedImage], *arguments: Any) -> DecodedImage:
    try:
        return decoder(*arguments)
    except (UnreadableImageError, MemoryError):
        raise
    except Exception as error:  # The decoding libraries raise many exception types on corrupt files.
        raise UnreadableImageError(f"truncated, corrupt or unsupported ({' '.join(str(error).split())})") from error


def _decode_frame(frame: DicomFrame) -> DecodedImage:
    file_status = frame.path.stat()
    dataset = _load_dicom_file(frame.path, (file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns))
    return decode_dicom_frame(dataset, frame.index)


@functools.lru_cache(maxsize=2)
def _load_dicom_file(path: Path, file_version: tuple[int, ...]) -> Any:
    """Cached by `path` and `file_version`, so that a file is not parsed again for each of its frames."""
    return parse_dicom(read_file(path))
