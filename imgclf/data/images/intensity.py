"""Scaling of high-bit-depth values to intensities in [0, 255]."""

import numpy as np

# High-bit-depth values are stored unscaled until a range is fitted on the training images. The same array can contain
# 8-bit values (other images, padding, transparency), so `DecodedImage.bit_depth` is stored per value.
MIXED_DEPTH_DTYPE = np.dtype([("value", "<f4"), ("bit_depth", "u1")])


def _find_standard_range(low: float, high: float) -> tuple[float, float]:
    """Returns the narrowest standard range (0-1; 8, 12 or 16 bits) that contains `low` and `high`, else their span."""
    white_level = next((white_level for white_level in (1, 255, 4095, 65535) if low >= 0 and high <= white_level), None)
    return (low, high if high > low else low + max(1, abs(low))) if white_level is None else (0.0, float(white_level))


def fit_intensity_range(low: float, high: float) -> tuple[float, float]:
    """Returns the standard range if `low` to `high` covers at least half of it, else (low, high)."""
    black_level, white_level = _find_standard_range(low, high)
    return (black_level, white_level) if high == low or high - low >= (white_level - black_level) / 2 else (low, high)


def scale_intensities(values: np.ndarray, black_level: float, white_level: float) -> np.ndarray:
    """Maps [black_level, white_level] linearly to [0, 255], as clipped float32."""
    scale = np.float32(255 / (white_level - black_level))
    return np.clip((values - np.float32(black_level)) * scale, 0, 255, dtype=np.float32)


def invert_values(values: np.ndarray, bit_count: int) -> np.ndarray:
    """Reflects `values` within the range of a `bit_count`-bit integer, or within [0, 1] if they are floats."""
    return {"f": 1, "i": -1, "u": 2**bit_count - 1}[values.dtype.kind] - values


def pack_mixed_depth(values: np.ndarray, bit_depth: int = 0) -> np.ndarray:
    pixels = np.empty(values.shape, MIXED_DEPTH_DTYPE)
    pixels["value"], pixels["bit_depth"] = values, bit_depth
    return pixels


def narrow_values_to_uint8(values: np.ndarray, peak_threshold: int) -> np.ndarray:
    """Casts `values` to uint8 if they are integers in [0, 255] with a maximum greater than `peak_threshold`."""
    if values.dtype.kind in "if" and values.size and peak_threshold < values.max() <= 255 and values.min() >= 0:
        intensities = values.astype(np.uint8)
        return intensities if values.dtype.kind == "i" or np.array_equal(intensities, values) else values
    return values
