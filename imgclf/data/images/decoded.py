"""The arguments, result, error and limits that all image decoders share."""

import contextlib
import threading
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

MAX_PIXELS = 120_000_000
MAX_FILE_BYTES = 2**31
PIXEL_LIMIT_REASON = f"exceeds the limit of {MAX_PIXELS:,} pixels"
_MAX_CONCURRENT_PIXELS = 25_000_000  # Larger images are decoded under `_large_image_lock`, to bound memory use.

_NO_LOCK = contextlib.nullcontext()
_large_image_lock = threading.Lock()


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message is the reason, without the file name."""


class DecodeOptions(NamedTuple):
    min_side: int | None = None  # If set, a large JPEG may be downscaled, with both sides at least `min_side`.
    bands: tuple[int, ...] = ()  # The one-based bands to read from a TIFF file.


class ImageMetadata(NamedTuple):
    size: str
    mode: str
    format: str
    page_count: int = 1
    unused_band_count: int = 0  # Bands that are neither color nor alpha, unless `DecodeOptions.bands` is set.


class DecodedImage(NamedTuple):
    metadata: ImageMetadata
    composited: Image.Image  # L or RGB, on white. For a high bit depth, an 8-bit rendering for duplicate detection.
    alpha: Image.Image | None = None
    raw_values: np.ndarray | None = None  # Float32 (height, width, 1 or 3), for bit depths above 8.
    bit_depth: int = 0  # White in `raw_values` is nominally 2**bit_depth - 1; 0 if they are intensities in [0, 255].


def limit_decoded_pixels(pixel_count: int) -> contextlib.AbstractContextManager[Any]:
    """Rejects a `pixel_count` above `MAX_PIXELS`, and serializes the decoding of large images across threads."""
    if pixel_count > MAX_PIXELS:
        raise UnreadableImageError(PIXEL_LIMIT_REASON)
    return _large_image_lock if pixel_count > _MAX_CONCURRENT_PIXELS else _NO_LOCK
