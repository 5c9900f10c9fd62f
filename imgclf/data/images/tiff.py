"""The TIFF decoder: tifffile for high-bit-depth, planar and multi-band images, and Pillow for the others."""

import io
import logging
from typing import TYPE_CHECKING

import numpy as np

from imgclf.data.images.color_profiles import convert_values_to_srgb
from imgclf.data.images.conversion import convert_8_bit_image, convert_high_bit_depth, create_image, orient_values
from imgclf.data.images.decoded import (
    MAX_FILE_BYTES,
    DecodedImage,
    DecodeOptions,
    ImageMetadata,
    UnreadableImageError,
    limit_decoded_pixels,
)
from imgclf.data.images.intensity import invert_values
from imgclf.data.images.pillow_formats import decode_pillow_format

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_MAX_DEFAULT_BANDS = 4
_MAX_TRAILING_BANDS = 16
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2  # Values of the PhotometricInterpretation tag.
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2  # Values of the ExtraSamples tag.
_PILLOW_COMPRESSIONS = (1, 5, 6, 7, 8, 32773, 32946)  # None, LZW, JPEG, Deflate and PackBits.
# Pillow's mode names, by data type and channel count.
_MODES = {("uint8", 1): "L", ("uint8", 2): "LA", ("uint8", 3): "RGB", ("uint8", 4): "RGBA", ("float32", 1): "F"}
_MODES |= {("uint16", 1): "I;16", ("uint16", 3): "RGB;16", ("uint16", 4): "RGBA;16"}
_MODES |= {(dtype, 1): "I" for dtype in ("int16", "int32", "uint32")}

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Its messages on corrupt tags omit the file name.


def has_tiff_signature(header: bytes) -> bool:
    return header.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def decode_tiff(content: bytes, options: DecodeOptions) -> DecodedImage:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        if not file.pages:
            raise UnreadableImageError("truncated or corrupt (no TIFF page)")
        page = file.pages.first
        has_bands_in_pages = _has_bands_in_pages(file, options)
        if not has_bands_in_pages and _requires_pillow(page, options):
            return decode_pillow_format(content, options)
        with limit_decoded_pixels(page.imagewidth * page.imagelength):
            values = _read_bands(file, has_bands_in_pages)
            return _convert_bands(values, page, options.bands, 1 if has_bands_in_pages else len(file.pages))


def _has_bands_in_pages(file: "TiffFile", options: DecodeOptions) -> bool:
    """Returns whether the bands of one image span several pages."""
    if file.pages.first.samplesperpixel > 1 or not file.pages.is_multipage:
        return False
    if file.is_shaped:  # tifffile writes a (height, width, bands) array as one page per row, except for RGB(A).
        *leading_sizes, last_size = file.series[0].shape
        if len(leading_sizes) == 2 and last_size <= _MAX_TRAILING_BANDS and last_size < min(leading_sizes):
            return True
    has_channel_axis = (file.is_imagej or file.is_ome) and "C" in file.series[0].axes
    return bool(options.bands) or (has_channel_axis and file.series[0].sizes["C"] > _MAX_DEFAULT_BANDS)


def _requires_pillow(page: "TiffPage", options: DecodeOptions) -> bool:
    """Returns whether `page` needs a color conversion, or is an interleaved 8-bit image."""
    if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
        return not (options.bands and page.compression == 7)  # tifffile converts JPEG-compressed YCbCr to RGB.
    if page.bitspersample < 8:
        return True
    is_interleaved_uint8 = page.dtype == np.uint8 and page.planarconfig == 1
    has_only_color = page.samplesperpixel == (3 if page.photometric == _RGB else 1)
    return is_interleaved_uint8 and has_only_color and page.compression in _PILLOW_COMPRESSIONS and not options.bands


def _read_bands(file: "TiffFile", has_bands_in_pages: bool) -> np.ndarray:
    """Returns the first image as an array of shape (height, width, bands)."""
    source = file.series[0] if has_bands_in_pages else file.pages.first
    if source.nbytes > MAX_FILE_BYTES:
        raise UnreadableImageError(f"exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB of uncompressed pixels")
    if source.dtype is None or source.dtype.kind not in "uif" or not source.size:
        raise UnreadableImageError(f"unsupported TIFF data ({source.dtype} of shape {source.shape})")
    values, axes = source.asarray(maxworkers=1), source.axes
    if has_bands_in_pages and values.ndim == 3 and values.shape[2] <= min(_MAX_TRAILING_BANDS, *values.shape[:2]):
        return values
    band_axis = next((axis for axis in ("S", "C") if axis in axes), axes[0] if has_bands_in_pages else "")
    values = values[tuple(slice(None) if axis in ("Y", "X", band_axis) else 0 for axis in axes)]
    if values.ndim == 2:
        return values[..., np.newaxis]
    return values if axes[-1] == band_axis else np.moveaxis(values, 0, -1)


def _select_bands(band_count: int, page: "TiffPage", bands: tuple[int, ...]) -> list[int]:
    """Returns the indices of the one or three color bands, followed by that of a declared alpha band."""
    if bands:
        if max(bands) > band_count:
            raise UnreadableImageError(f"data.bands selects band {max(bands)}, but the band count is {band_count}")
        return [band - 1 for band in bands]
    if band_count > _MAX_DEFAULT_BANDS:
        raise UnreadableImageError(f"has {band_count} bands; select one or three, as in --config.data.bands=4,3,2")
    has_alpha = band_count > 1 and page.extrasamples[-1:] in ((_ASSOCIATED_ALPHA,), (_UNASSOCIATED_ALPHA,))
    return ([0, 1, 2] if band_count - has_alpha >= 3 else [0]) + [band_count - 1] * has_alpha


def _convert_bands(values: np.ndarray, page: "TiffPage", bands: tuple[int, ...], page_count: int) -> DecodedImage:
    band_indices = _select_bands(values.shape[2], page, bands)
    unused_band_count = 0 if bands else values.shape[2] - len(band_indices)
    values = orient_values(values[..., band_indices], page.tags.valueof("Orientation", 1))
    height, width, channel_count = values.shape
    bit_depth = 1 if values.dtype.kind == "f" else min(page.bitspersample, 16)
    colors = values[..., : 1 if channel_count < 3 else 3]  # A view, so that assignments modify `values`.
    if channel_count in (2, 4) and page.extrasamples[-1] == _ASSOCIATED_ALPHA:
        alpha, white_level = values[..., -1:].astype(np.float64), 2**bit_depth - 1
        straight_colors = np.divide(colors * float(white_level), alpha, out=np.zeros(colors.shape), where=alpha > 0)
        colors[:] = straight_colors.clip(0, white_level)
    if page.photometric == _MIN_IS_WHITE:
        colors[:] = invert_values(colors, page.bitspersample)
    mode = _MODES.get((values.dtype.name, channel_count), values.dtype.name)
    metadata = ImageMetadata(f"{width}×{height}", mode, "TIFF", page_count, unused_band_count)
    profile = None if bands else page.iccprofile
    if values.dtype == np.uint8:
        image = create_image(values)
        image.info["icc_profile"] = profile
        return convert_8_bit_image(image, metadata)
    if values.dtype == np.uint16 and bit_depth == 16:
        values = convert_values_to_srgb(values, profile)
    return convert_high_bit_depth(values, metadata, bit_depth)
