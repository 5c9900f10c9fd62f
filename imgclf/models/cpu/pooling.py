"""2×2 pooling without `reduce_window`, whose gradient is slow on a CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.models.cpu.barriers import optimization_barrier, reshape_array_unfused


def apply_pooling(x: jax.Array, mode: str, height_axis: int) -> jax.Array:
    """Applies "max" or "average" pooling over `height_axis` and the next axis, dropping an odd last row or column."""
    leading_shape, (height, width, *trailing_shape) = x.shape[:height_axis], x.shape[height_axis:]
    row_count, column_count = height // 2, width // 2
    cropped_input = x[(*[slice(None)] * height_axis, slice(2 * row_count), slice(2 * column_count))]
    windows = reshape_array_unfused(cropped_input, -1, 2, column_count, 2, math.prod(trailing_shape))
    pooled_output = (
        compute_window_max(windows) if mode == "max" else sum(_get_corners(windows)) / jnp.asarray(4, x.dtype)
    )
    return reshape_array_unfused(pooled_output, *leading_shape, row_count, column_count, *trailing_shape)


@jax.custom_vjp
def compute_window_max(windows: jax.Array) -> jax.Array:
    """Reduces (a, 2, b, 2, c) to (a, b, c). As in `lax`, the first of equal maxima receives the whole gradient."""
    top_left, top_right, bottom_left, bottom_right = _get_corners(windows)
    return jnp.maximum(jnp.maximum(top_left, top_right), jnp.maximum(bottom_left, bottom_right))


def _get_corners(windows: jax.Array) -> list[jax.Array]:
    return [windows[:, row, :, column] for row in range(2) for column in range(2)]


def _compute_window_max_forward(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    (top_left, top_right, bottom_left, _), maximum = _get_corners(windows), compute_window_max(windows)
    argmax_bits = jnp.where(
        top_left == maximum, 1, jnp.where(top_right == maximum, 2, jnp.where(bottom_left == maximum, 4, 8))
    )
    return maximum, optimization_barrier(argmax_bits.astype(jnp.int8))


def _compute_window_max_backward(argmax_bits: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
    # The argmax is a bit mask, because XLA does not vectorize an index comparison for every shape.
    corner_indices = np.arange(4, dtype=np.int32).reshape(1, 2, 1, 2, 1)
    is_argmax = (argmax_bits[:, None, :, None].astype(jnp.int32) >> corner_indices) & 1
    return (is_argmax.astype(gradient.dtype) * gradient[:, None, :, None],)


compute_window_max.defvjp(_compute_window_max_forward, _compute_window_max_backward)
