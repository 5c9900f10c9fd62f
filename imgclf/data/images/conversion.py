"""Conversion of PIL images and arrays to `DecodedImage`, with color profile and transparency applied."""

import numpy as np
from PIL import Image

from imgclf.data.images.color_profiles import convert_image_to_srgb
from imgclf.data.images.decoded import DecodedImage, ImageMetadata, UnreadableImageError
from imgclf.data.images.intensity import fit_intensity_range, scale_intensities

# The transposition that makes an image upright, by the value of its EXIF or TIFF orientation tag.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


def orient_values(values: np.ndarray, orientation: int) -> np.ndarray:
    """The equivalent of `orient_image` for `values` of shape (height, width, channels)."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def convert_array(array: np.ndarray) -> DecodedImage:
    """Converts an in-memory `array`, in channels-first or channels-last order."""
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_valid_shape = array.size and array.ndim >= 2 and array.shape[2:] in ((), (2,), (3,), (4,))
    if array.dtype.kind not in "buif" or not has_valid_shape:
        raise UnreadableImageError(
            f"expected numbers of shape (height, width) or (height, width, 1 to 4), not {array.dtype} {array.shape}"
        )
    size_text = f"{array.shape[1]}×{array.shape[0]}"
    if array.dtype in (np.uint8, np.bool_):
        image = Image.fromarray(array)
        return convert_8_bit_image(image, ImageMetadata(size_text, image.mode, "array"))
    # NumPy arithmetic promotes 8-bit images to wider types, so only a 16-bit integer type implies its own range.
    is_16_bit = array.dtype.kind in "ui" and array.itemsize == 2
    bit_depth = 16 if is_16_bit or (max_value := array.max()) >= 256 else 8 if max_value > 1 else 1
    return convert_high_bit_depth(np.atleast_3d(array), ImageMetadata(size_text, array.dtype.name, "array"), bit_depth)


def convert_8_bit_image(image: Image.Image, metadata: ImageMetadata) -> DecodedImage:
    """Applies the ICC profile of `image`, and composites it on white."""
    image = convert_image_to_srgb(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
        # An all-zero alpha channel is treated as opaque, because some encoders write it as padding.
        if alpha.getextrema() not in ((0, 0), (255, 255)):
            background = Image.new("RGB", image.size, "white")
            background.paste(image, mask=alpha)
            return DecodedImage(metadata, background if mode == "RGB" else background.convert(mode), alpha)
    return DecodedImage(metadata, image if image.mode == mode else image.convert(mode))


def convert_high_bit_depth(values: np.ndarray, metadata: ImageMetadata, bit_depth: int) -> DecodedImage:
    """Converts `values` of shape (height, width, 1 to 4). See `DecodedImage` for `bit_depth`."""
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise UnreadableImageError("contains NaN or infinite values")
    if values.shape[2] in (2, 4):
        if values[..., -1].min() < values[..., -1].max():
            # White is undefined until the intensity range is fitted, so a transparent image is reduced to 8 bits.
            return convert_8_bit_image(_render_8_bit_image(values, 0, 2**bit_depth - 1), metadata)
        values = values[..., :-1]
    black_level, white_level = fit_intensity_range(float(values.min()), float(values.max())) if bit_depth else (0, 255)
    return DecodedImage(metadata, _render_8_bit_image(values, black_level, white_level), None, values, bit_depth)


def create_image(intensities: np.ndarray) -> Image.Image:
    """Returns the image of uint8 `intensities` of shape (height, width, 1 to 4)."""
    return Image.fromarray(intensities[..., 0] if intensities.shape[2] == 1 else intensities)


def _render_8_bit_image(values: np.ndarray, black_level: float, white_level: float) -> Image.Image:
    return create_image(scale_intensities(values, black_level, white_level).round().astype(np.uint8))
