"""Conversion from an embedded ICC profile to sRGB. As in image viewers, a corrupt or mismatched profile is ignored."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

_MAX_SRGB_DEVIATION = 3  # Mean absolute difference on `_create_test_pattern`, in 8-bit intensities.


def convert_image_to_srgb(image: Image.Image) -> Image.Image:
    """Applies the ICC profile of the 8-bit `image`, and preserves its transparency."""
    profile = image.info.get("icc_profile")
    mode = {"L": "L", "LA": "L", "P": "RGB", "PA": "RGB", "RGB": "RGB", "RGBA": "RGB", "CMYK": "CMYK"}.get(image.mode)
    if not isinstance(profile, bytes) or mode is None or not (transform := _build_srgb_transform(profile, mode)):
        return image
    if image.has_transparency_data:
        image = image.convert(f"{mode}A")
    converted_image = transform.apply(image if image.mode == mode else image.convert(mode))
    converted_image = converted_image.convert("L") if mode == "L" else converted_image
    if image.has_transparency_data:
        converted_image.putalpha(image.getchannel("A"))
    return converted_image


def convert_values_to_srgb(values: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Applies `profile` to 16-bit `values` of shape (height, width, 1 to 4). An alpha channel is not changed."""
    color_channel_count, mode = (1, "L") if values.shape[2] < 3 else (3, "RGB")
    if not isinstance(profile, bytes) or not _build_srgb_transform(profile, mode):
        return values
    import imagecodecs  # ImageCms transforms only 8-bit color.

    colors = np.ascontiguousarray(values[..., 0] if color_channel_count == 1 else values[..., :3], np.uint16)
    target = imagecodecs.cms_profile("sgray" if color_channel_count == 1 else "srgb")
    converted_colors = imagecodecs.cms_transform(colors, profile, target, planar=False)
    return np.dstack([converted_colors, values[..., color_channel_count:]])


@functools.lru_cache(maxsize=8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns None if `profile` is sRGB, is corrupt, or describes a color space other than `mode`."""
    try:
        source, target = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)  # Thread-safe.
        if "sRGB" not in ImageCms.getProfileDescription(source):
            return transform
    except (ImageCms.PyCMSError, OSError):
        return None
    # The description is not sufficient: "Linear sRGB" has the primaries of sRGB, but not its transfer function.
    pattern = _create_test_pattern().convert(mode)
    deviation = np.abs(np.asarray(transform.apply(pattern), int) - np.asarray(pattern.convert("RGB"))).mean()
    return transform if deviation > _MAX_SRGB_DEVIATION else None


def _create_test_pattern() -> Image.Image:
    return Image.fromarray(np.array([list(itertools.product(range(32, 256, 48), repeat=3))], np.uint8))
