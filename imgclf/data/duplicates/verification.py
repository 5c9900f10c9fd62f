"""Full-resolution verification of candidate duplicates. Images are in mode L or RGB."""

import numpy as np
from PIL import Image

from imgclf.data.duplicates.alignment import refine_warps

# Maximum RMS intensity difference between blurred duplicates. The tolerance after alignment is lower, because
# alignment removes most of the difference between two photographs of a static subject.
_UNALIGNED_TOLERANCE, _ALIGNED_TOLERANCE = 1.5, 0.85
_PATCH_TOLERANCE = 0.4  # Rejects pairs with a local difference, such as a lesion or a defect.
_MIN_SUBPIXEL_SIDE = 128
_PATCH_SIDE = 6


def compute_unaligned_error(first: Image.Image, second: Image.Image, strict: bool) -> float:
    """Returns a value below 1 if `second` is a re-encoded or resized duplicate of `first`.

    Unless `strict`, the tolerance is doubled for unequal sizes, because resamplers differ by up to half a pixel.
    """
    size = min(first.width, second.width), min(first.height, second.height)
    resized = [image.resize(size, Image.Resampling.LANCZOS) for image in (first, second)]
    error = _compute_error(resized, _UNALIGNED_TOLERANCE, min_textured_fraction=0)
    return error if strict or first.size == second.size else error / 2


def compute_aligned_error(first: Image.Image, second: Image.Image, warp: np.ndarray) -> float:
    """Returns a value below 1 if `second` is a duplicate of `first`, shifted or cropped by approximately `warp`."""
    size = np.minimum(first.size, second.size)
    for side in sorted({int(np.clip(size.min(), 16, max_side)) for max_side in (96, 256)}):
        resized = np.array([image.convert("L").resize((side, side)) for image in (first, second)], np.float32)
        warp = refine_warps(resized[:1], resized[1:], warp[None], step_count=2)[0]
    shift, scale = warp[::-1, 0].astype(float), 1 + warp[::-1, 1].astype(float)
    # Small photographs of a static subject match after alignment too, but only a duplicate has integer crop offsets.
    is_integer_crop = _is_integer_crop(second, shift, scale) or _is_integer_crop(first, -shift / scale, 1 / scale)
    if size.min() < _MIN_SUBPIXEL_SIDE and not is_integer_crop:
        return np.inf
    # The (x, y) corners of the overlap, excluding the border where a shifted duplicate is padded.
    corners = np.clip((np.array([[-0.5], [0.5]]) - shift) / scale, -0.5, 0.5) + np.array([[0.03], [-0.03]])
    width, height = np.maximum(size * (corners[1] - corners[0]), 1).round().astype(int).tolist()
    crops = [
        image.resize((width, height), Image.Resampling.LANCZOS, tuple(((box + 0.5).clip(0, 1) * image.size).ravel()))
        for image, box in ((first, corners), (second, corners * scale + shift))
    ]
    # Texture is required, because any two drawings of a simple shape match after alignment.
    return _compute_error(crops, _ALIGNED_TOLERANCE, min_textured_fraction=0.4)


def _is_integer_crop(image: Image.Image, shift: np.ndarray, scale: np.ndarray) -> bool:
    """Returns whether `shift` and `scale` move the edges of `image` by integer pixel offsets, not all of them 0."""
    offsets = (shift + np.array([[-0.5], [0.5]]) * (scale - 1)) * image.size
    return bool(np.abs(offsets - offsets.round()).max() < 0.15 and offsets.round().any())


def _compute_error(images: list[Image.Image], tolerance: float, min_textured_fraction: float) -> float:
    """Returns the maximum of the global and the patch differences of two `images`, relative to their tolerances."""
    if min(images[0].size) < 12 or not _has_equal_colors(images):
        return np.inf
    first, second = (np.asarray(image.convert("L"), np.float32) for image in images)
    blurred, difference = _blur_image(first), _blur_image(first - second)
    gradients = _compute_patch_rms(np.hypot(*np.gradient(blurred)))
    if np.mean(gradients > 0.3) < min_textured_fraction:
        return np.inf
    # Compression error grows with the gradient magnitude; distinct low-contrast images have small differences.
    tolerance = min(tolerance * max(1, gradients.mean() / 10), blurred.std() / 10 + 1e-6)
    patch_errors = _compute_patch_rms(difference) / (gradients / 2 + 10)
    return float(max(np.sqrt(np.mean(difference**2)) / tolerance, patch_errors.max() / _PATCH_TOLERANCE))


def _has_equal_colors(images: list[Image.Image]) -> bool:
    """Compares the colors of two `images` at 1/16 resolution, because JPEG subsamples chroma."""
    if all(image.mode == "L" for image in images):
        return True
    first, second = (np.asarray(image.convert("RGB").reduce(16), int) for image in images)
    return bool(np.abs(first - second).max() <= 20)


def _blur_image(pixels: np.ndarray) -> np.ndarray:
    """Applies a 9×9 binomial filter (standard deviation 1.4 pixels) without padding."""
    for _ in range(8):
        pixels = pixels[1:] + pixels[:-1]
        pixels = pixels[:, 1:] + pixels[:, :-1]
    return pixels / 4**8


def _compute_patch_rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.asarray(Image.fromarray(values * values).reduce(_PATCH_SIDE)))
