"""Resizing of decoded images to the model's input shape."""

from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from imgclf.config import get_image_shape
from imgclf.data.images.decoded import DecodedImage
from imgclf.data.images.intensity import pack_mixed_depth
from imgclf.errors import UserError

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, which Pillow uses for 8-bit images.
_MIN_DECODED_SIDE = 128  # Required for duplicate detection.


@dataclass(frozen=True)
class Geometry:
    """The model's input shape, the resize mode ("stretch", "crop" or "pad"), and the bands to read from TIFF files."""

    shape: tuple[int, int, int]
    resize: str
    bands: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: ConfigDict) -> "Geometry":
        bands = tuple(config.data.bands)
        if len(bands) not in (0, 1, 3):
            raise UserError(f"data.bands lists {len(bands)} bands; list one for grayscale, or three as in 4,3,2.")
        return cls(get_image_shape(config), config.data.resize, bands)

    @property
    def min_decoded_side(self) -> int:
        return max(*self.shape[:2], _MIN_DECODED_SIDE)

    def resize_image(self, decoded_image: DecodedImage) -> np.ndarray:
        """Returns an array of `shape`: uint8, or `MIXED_DEPTH_DTYPE` for a high-bit-depth image."""
        color_channel_count, image = min(self.shape[2], 3), decoded_image.composited
        pixels = np.zeros(self.shape, np.uint8 if decoded_image.raw_values is None else np.float32)
        source_box, target_slices = self._get_regions(*image.size)
        target = pixels[target_slices]

        def resample_image(source: Image.Image) -> np.ndarray:
            if source.size != (target_size := target.shape[1::-1]):
                source = source.resize(target_size, Image.Resampling.BILINEAR, source_box, reducing_gap=3)
            return np.atleast_3d(np.asarray(source))

        if decoded_image.raw_values is not None:
            planes = np.moveaxis(decoded_image.raw_values, -1, 0)
            values = np.dstack([resample_image(Image.fromarray(plane)) for plane in planes])
            if values.shape[2] > color_channel_count:
                values = (values * _LUMA_WEIGHTS).sum(-1, keepdims=True)
            target[..., :color_channel_count] = values
            pixels = pack_mixed_depth(pixels)
            pixels["bit_depth"][*target_slices, :color_channel_count] = decoded_image.bit_depth
            return pixels
        if color_channel_count == 1 and image.mode != "L":
            image = image.convert("L")
        target[..., :color_channel_count] = resample_image(image)
        if self.shape[2] == 4 and decoded_image.alpha is not None:
            target[..., 3:] = 255 - resample_image(decoded_image.alpha)
        return pixels

    def _get_regions(self, width: int, height: int) -> tuple[tuple[float, float, float, float], tuple[slice, slice]]:
        """Returns the source box in an image of `width` and `height`, and the target row and column slices."""
        row_count, column_count = self.shape[:2]
        left = top = 0.0
        if self.resize == "crop":
            scale = min(width / column_count, height / row_count)
            left, top = max(0, (width - column_count * scale) / 2), max(0, (height - row_count * scale) / 2)
        elif self.resize == "pad":
            scale = max(width / column_count, height / row_count)
            row_count, column_count = max(1, round(height / scale)), max(1, round(width / scale))
        y, x = (self.shape[0] - row_count) // 2, (self.shape[1] - column_count) // 2
        return (left, top, width - left, height - top), (slice(y, y + row_count), slice(x, x + column_count))
