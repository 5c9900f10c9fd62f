"""The decoder for the formats that Pillow reads, and for in-memory PIL images."""

import io
import warnings

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from imgclf.data.images.color_profiles import convert_values_to_srgb
from imgclf.data.images.conversion import convert_8_bit_image, convert_high_bit_depth, orient_image
from imgclf.data.images.decoded import (
    MAX_PIXELS,
    PIXEL_LIMIT_REASON,
    DecodedImage,
    DecodeOptions,
    ImageMetadata,
    UnreadableImageError,
    limit_decoded_pixels,
)

# Pillow's other plugins are disabled, because some run external programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "HEIF", "TIFF", "WEBP", "AVIF")
_MAX_UNSCALED_PIXELS = 1_000_000

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow's warnings on corrupt metadata and large images omit the file name; MAX_PIXELS replaces its size check.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode_pillow_format(content: bytes, options: DecodeOptions) -> DecodedImage:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(PIXEL_LIMIT_REASON) from None
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(PIXEL_LIMIT_REASON)
    # The additional frames of an MPO file are previews and depth maps, not pages.
    original_size, page_count = image.size, 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if options.min_side and image.width * image.height > _MAX_UNSCALED_PIXELS:
        image.draft(None, (options.min_side, options.min_side))
    if image.format in ("JPEG", "MPO"):
        image.decodermaxblock = len(content)  # libjpeg uses a slower code path near the end of each block.
    with limit_decoded_pixels(image.width * image.height):
        raw_mode = _get_png_raw_mode(image) if image.format == "PNG" else ""
        low_bytes = _decode_low_bytes(content) if raw_mode in ("RGB;16B", "RGBA;16B") else None
        # Pillow scales the pixels of a 2-bit or 4-bit grayscale PNG to 8 bits, but not its transparency key.
        if "transparency" in image.info and (max_value := {"L;2": 3, "L;4": 15}.get(raw_mode)):
            image.info["transparency"] = (image.info["transparency"] & max_value) * (255 // max_value)
        unrotated_size, file_format = image.size, image.format or ""
        upright_image = _apply_exif_orientation(image)
        image_size = original_size if upright_image.size == unrotated_size else original_size[::-1]
        return _convert_upright_image(upright_image, file_format, image_size, page_count, low_bytes)


def convert_pillow_image(image: Image.Image) -> DecodedImage:
    """Converts an in-memory `image` without modifying it."""
    upright_image = _apply_exif_orientation(image)
    return _convert_upright_image(upright_image, image.format or "image", upright_image.size)


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, does not serialize the other tags, which fails if one has the wrong type."""
    image.load()
    try:
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises many exception types on corrupt EXIF data, which image viewers ignore.
        return image
    return orient_image(image, orientation)


def _get_png_raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args or ""  # A tuple if the image is interlaced.
    return arguments if isinstance(arguments, str) else arguments[0]


def _decode_low_bytes(content: bytes) -> np.ndarray:
    """Returns the low bytes of a 16-bit color PNG, which Pillow discards, by decoding in the opposite byte order."""
    image = Image.open(io.BytesIO(content), formats=["PNG"])
    raw_mode = f"{image.mode};16L"
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(_apply_exif_orientation(image))


def _convert_upright_image(
    image: Image.Image,
    file_format: str,
    image_size: tuple[int, ...],
    page_count: int = 1,
    low_bytes: np.ndarray | None = None,
) -> DecodedImage:
    width, height = image_size
    if not width * height:
        raise UnreadableImageError("zero width or height")
    mode = image.mode if low_bytes is None else f"{image.mode};16"
    metadata = ImageMetadata(f"{width}×{height}", mode, file_format, page_count)
    if low_bytes is None and not image.mode.startswith(("I", "F")):
        return convert_8_bit_image(image, metadata)
    values = np.atleast_3d(np.asarray(image))
    if low_bytes is not None:
        values = values.astype(np.uint16) << 8 | low_bytes
    if "transparency" in image.info:
        values = np.dstack([values, (values != image.info["transparency"]).any(axis=-1) * 65535])
    if ";16" in mode:
        values = convert_values_to_srgb(values, image.info.get("icc_profile"))
    return convert_high_bit_depth(values, metadata, bit_depth=1 if mode == "F" else 16)
