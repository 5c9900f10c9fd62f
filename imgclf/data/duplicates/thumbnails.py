"""The packed per-image record from which duplicates are detected."""

from typing import NamedTuple

import numpy as np
from PIL import Image

COARSE_SIDE, FINE_SIDE = 32, 64
_MIN_RADIUS, _MAX_RADIUS = 0.33, 0.47  # A rotation by 45° on an enlarged canvas leaves a radius of 0.35.
_FINE_END = COARSE_SIDE**2 + FINE_SIDE**2


class Thumbnails(NamedTuple):
    """Grayscale images stretched to squares, at two resolutions."""

    coarse: np.ndarray
    fine: np.ndarray
    extents: np.ndarray  # The (width, height) of each source image, in units of its shorter side.
    min_sides: np.ndarray  # The shorter side of each source image, in pixels.
    radii: np.ndarray  # Of a central disk without the padding of a rotation, in units of the shorter side.


def create_thumbnail(image: Image.Image) -> np.ndarray:
    """Returns the bytes of both resolutions, the size and the unpadded radius of an L or RGB image."""
    grayscale, content = image.convert("L"), b""
    for side in (COARSE_SIDE, FINE_SIDE):
        # Bilinear upsampling would blur a small image more than its larger duplicates.
        method = Image.Resampling.BILINEAR if min(image.size) > side else Image.Resampling.BICUBIC
        content += grayscale.resize((side, side), method, reducing_gap=4).tobytes()
    fine = np.frombuffer(content, np.uint8, offset=COARSE_SIDE**2).reshape(FINE_SIDE, FINE_SIDE)
    content += np.array([*image.size, _measure_unpadded_radius(fine, image.size)], "<f4").tobytes()
    return np.frombuffer(content, np.uint8)


def unpack_thumbnails(packed: np.ndarray) -> Thumbnails:
    """Returns views of the stacked results of `create_thumbnail`."""
    geometry = packed[:, _FINE_END:].copy().view("<f4")
    sizes = geometry[:, :2]
    return Thumbnails(
        packed[:, : COARSE_SIDE**2].reshape(-1, COARSE_SIDE, COARSE_SIDE),
        packed[:, COARSE_SIDE**2 : _FINE_END].reshape(-1, FINE_SIDE, FINE_SIDE),
        sizes / sizes.min(axis=1, keepdims=True),
        sizes.min(axis=1).astype(int),
        geometry[:, 2],
    )


def _measure_unpadded_radius(pixels: np.ndarray, size: tuple[int, int]) -> float:
    """Returns the distance from the center to the nearest pixel with the intensity of all four corners."""
    corners = pixels[:: FINE_SIDE - 1, :: FINE_SIDE - 1].ravel().tolist()
    if max(corners) - min(corners) > 3:
        return _MAX_RADIUS
    offsets = (np.argwhere((pixels >= min(corners) - 2) & (pixels <= max(corners) + 2)) + 0.5) / FINE_SIDE - 0.5
    distances = np.hypot(*(offsets[:, ::-1] * size).T) / min(size)
    return float(np.clip(distances[distances > _MIN_RADIUS].min() - 0.035, _MIN_RADIUS, _MAX_RADIUS))
