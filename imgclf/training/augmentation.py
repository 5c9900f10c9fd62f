"""Random affine and color augmentation of training images, computed on the device."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

_PAD_MODES = {"nearest": "edge", "reflect": "edge", "constant": "constant", "wrap": "wrap"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Augmentation:
    """The `augment` settings as a pytree with traced magnitudes, sampled uniformly per image as in Keras."""

    rotation: Any  # In radians.
    shear: Any  # In radians.
    shift: Any
    zoom: Any
    brightness: Any
    contrast: Any
    flip_horizontal: bool = field(metadata={"static": True})
    flip_vertical: bool = field(metadata={"static": True})
    fill: str = field(metadata={"static": True})
    has_warp: bool = field(metadata={"static": True})
    has_color: bool = field(metadata={"static": True})

    @classmethod
    def from_config(cls, config: ConfigDict) -> "Augmentation":
        augment = config.augment
        geometric_magnitudes = math.radians(augment.rotation), math.radians(augment.shear), augment.shift, augment.zoom
        color_magnitudes = augment.brightness, augment.contrast
        flips = augment.flip_horizontal, augment.flip_vertical
        magnitudes = map(np.float32, geometric_magnitudes + color_magnitudes)
        arguments: tuple = *magnitudes, *flips, augment.fill, any(geometric_magnitudes), any(color_magnitudes)
        return cls(*arguments)

    @property
    def is_active(self) -> bool:
        return self.has_warp or self.has_color or self.flip_horizontal or self.flip_vertical

    def __call__(self, key: jax.Array, images: jax.Array) -> jax.Array:
        """Augments NHWC `images`, with values in [0, 1], using parameters sampled with `key`."""
        return self.transform_images(self.sample_parameters(key, len(images)), images)

    def sample_parameters(self, key: jax.Array, image_count: int) -> jax.Array:
        """Returns a (10, `image_count`) array, uniform in [-1, 1): 8 affine parameters, brightness and contrast."""
        return jax.random.uniform(key, (10, image_count), minval=-1)

    def transform_images(self, parameters: jax.Array, images: jax.Array) -> jax.Array:
        """Augments NHWC `images`, with values in [0, 1], using `parameters` from `sample_parameters`."""
        if self.has_warp:
            images = warp_images(images, self.compute_matrices(parameters[:8], *images.shape[1:3]), self.fill)
        else:
            for axis, is_enabled in enumerate((self.flip_vertical, self.flip_horizontal), 1):
                if is_enabled:
                    images = jnp.where(parameters[5 + axis, :, None, None, None] < 0, jnp.flip(images, axis), images)
        if self.has_color:
            brightness, contrast = parameters[8:, :, None, None, None]
            color = images[..., :3]  # Excludes the alpha channel.
            mean = color.mean((1, 2, 3), keepdims=True)
            color = (mean + (color - mean) * (1 + contrast * self.contrast)) * (1 + brightness * self.brightness)
            images = jnp.concatenate([color.clip(0, 1), images[..., 3:]], axis=-1)
        return images

    def compute_matrices(self, parameters: jax.Array, height: int, width: int) -> jax.Array:
        """Returns rotation · shift · shear · zoom · flip for `parameters` in [-1, 1], as `warp_images` matrices."""
        angle, shear_angle = parameters[0] * self.rotation, parameters[1] * self.shear
        shift_y, shift_x = parameters[2] * (self.shift * height), parameters[3] * (self.shift * width)
        scale_y = (1 + parameters[4] * self.zoom) * jnp.where(self.flip_vertical & (parameters[6] < 0), -1, 1)
        scale_x = (1 + parameters[5] * self.zoom) * jnp.where(self.flip_horizontal & (parameters[7] < 0), -1, 1)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        y_coefficients = [cos * scale_y, -jnp.sin(angle + shear_angle) * scale_x, cos * shift_y - sin * shift_x]
        x_coefficients = [sin * scale_y, jnp.cos(angle + shear_angle) * scale_x, sin * shift_y + cos * shift_x]
        return jnp.array([y_coefficients, x_coefficients])


def warp_images(images: jax.Array, matrices: jax.Array, fill: str) -> jax.Array:
    """Applies bilinear affine warps. `matrices`, (2, 3, N), map centered output (y, x, 1) to input coordinates."""
    image_count, height, width, channel_count = images.shape
    # Without the barrier, XLA recomputes each matrix, including its trigonometric functions, for every pixel.
    matrices = jax.lax.optimization_barrier(matrices)[..., None, None]
    y = (np.arange(height, dtype=np.float32) - (height - 1) / 2)[None, :, None]
    x = (np.arange(width, dtype=np.float32) - (width - 1) / 2)[None, None, :]
    (top, y_fraction), (left, x_fraction) = (
        _split_coordinate(matrix[0] * y + matrix[1] * x + matrix[2] + (axis_size - 1) / 2, axis_size, fill)
        for matrix, axis_size in zip(matrices, (height, width), strict=True)
    )
    padded_pixels = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), _PAD_MODES[fill]).reshape(-1, channel_count)
    row_stride = width + 2
    top_left_indices = (jnp.arange(image_count, dtype=np.int32)[:, None, None] * (height + 2) + top) * row_stride + left
    # The barrier keeps the index arithmetic out of the scalar gather loop, so that XLA vectorizes it.
    top_left_indices = jax.lax.optimization_barrier(top_left_indices)

    def interpolate_row(left_indices: jax.Array) -> jax.Array:
        left_pixels, right_pixels = (
            padded_pixels.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for indices in (left_indices, left_indices + 1)
        )
        return left_pixels + (right_pixels - left_pixels) * x_fraction[..., None]

    top_pixels, bottom_pixels = interpolate_row(top_left_indices), interpolate_row(top_left_indices + row_stride)
    return top_pixels + (bottom_pixels - top_pixels) * y_fraction[..., None]


def _split_coordinate(coordinate: jax.Array, axis_size: int, fill: str) -> tuple[jax.Array, jax.Array]:
    """Returns the integer and fractional parts of `coordinate` on an axis padded by 1 pixel per side."""
    if fill == "wrap":
        coordinate = coordinate % axis_size
    elif fill == "reflect":
        coordinate = axis_size - 0.5 - abs((coordinate + 0.5) % (2 * axis_size) - axis_size)
    coordinate = (coordinate + 1).clip(0, axis_size + 1)
    pixel_index = jnp.minimum(jnp.floor(coordinate), axis_size)
    return pixel_index.astype(jnp.int32), coordinate - pixel_index
