"""Winograd convolution: for a k×k kernel, (k+3)² instead of 16k² multiplications per 4×4 tile and channel pair."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.models.cpu.barriers import reshape_array_unfused
from imgclf.models.cpu.sparse_matmul import Padding, create_index_grid, gather_windows, multiply_sparse_matrix

_TILE_SIZE = 4
# Toom-Cook evaluation points, with a float32 error near 5e-6. Further points would increase the error.
_EVALUATION_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_MAX_KERNEL_SIZE = len(_EVALUATION_POINTS) + 2 - _TILE_SIZE


def apply_winograd_convolution(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, side_multiple: int
) -> jax.Array:
    """Convolves NHWC `x`. Returns HWNC, with the height and width cropped to a multiple of `side_multiple`."""
    if stride > 1 or len(kernel) > _MAX_KERNEL_SIZE:
        return apply_winograd_convolution(
            *_fold_blocks_into_channels(x, kernel, stride, padding), 1, [(0, 0)] * 2, side_multiple
        )
    (batch_size, height, width, channel_count), (kernel_size, *_, filter_count) = x.shape, kernel.shape
    input_tile_size = _TILE_SIZE + kernel_size - 1
    output_height = (height + sum(padding[0]) - kernel_size + 1) // side_multiple * side_multiple
    output_width = (width + sum(padding[1]) - kernel_size + 1) // side_multiple * side_multiple
    row_forward, row_inverse = _create_transforms(kernel_size, height, padding[0][0], output_height)
    column_forward, column_inverse = _create_transforms(kernel_size, width, padding[1][0], output_width)
    # Indices of the transformed values, ordered so that all tiles of one evaluation point are contiguous.
    point_row_count, point_column_count = len(row_forward), len(column_forward)
    point_indices = create_index_grid(
        input_tile_size, input_tile_size, point_row_count // input_tile_size, point_column_count // input_tile_size
    )
    point_indices = point_indices.transpose(0, 2, 1, 3).reshape(point_row_count, point_column_count)

    x = reshape_array_unfused(x.transpose(1, 2, 0, 3), height * width, batch_size * channel_count)
    x = _apply_transform(
        row_forward, create_index_grid(height, width).T, create_index_grid(point_row_count, width).T, x
    )
    x = _apply_transform(column_forward, create_index_grid(point_row_count, width), point_indices, x)
    vandermonde = _create_vandermonde_matrix(kernel_size, kernel_size)
    kernel_transform = np.kron(vandermonde, vandermonde).astype(np.float32).astype(kernel.dtype)
    weights = kernel_transform @ kernel.reshape(kernel_size**2, -1)
    weights = weights.reshape(input_tile_size**2, channel_count, filter_count)
    y = reshape_array_unfused(
        reshape_array_unfused(x, input_tile_size**2, -1, channel_count) @ weights,
        point_indices.size,
        batch_size * filter_count,
    )
    y = _apply_transform(column_inverse, point_indices, create_index_grid(point_row_count, output_width), y)
    y = _apply_transform(
        row_inverse,
        create_index_grid(point_row_count, output_width).T,
        create_index_grid(output_height, output_width).T,
        y,
    )
    return reshape_array_unfused(y, output_height, output_width, batch_size, filter_count)


def _fold_blocks_into_channels(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding
) -> tuple[jax.Array, jax.Array]:
    """Moves kernel blocks and stride phases into channels, giving an unpadded, stride-1, small-kernel convolution."""
    block_count = -(-len(kernel) // (stride * _MAX_KERNEL_SIZE))
    block_size = -(-len(kernel) // (stride * block_count))
    kernel_pad, axis_shape = block_count * block_size * stride - len(kernel), (block_count, block_size, stride)
    kernel = jnp.pad(kernel, ((0, kernel_pad), (0, kernel_pad), (0, 0), (0, 0))).reshape(*axis_shape, *axis_shape, -1)
    channel_count = (block_count * stride) ** 2 * x.shape[3]
    kernel = kernel.transpose(1, 4, 0, 2, 3, 5, 6).reshape(block_size, block_size, channel_count, -1)
    padding = [(start_pad_size, end_pad_size + kernel_pad) for start_pad_size, end_pad_size in padding]
    x = gather_windows(x.transpose(1, 2, 0, 3), create_index_grid(*axis_shape)[:, 0].ravel(), stride, padding)
    return x.transpose(2, 0, 1, 3), kernel


def _apply_transform(matrix: np.ndarray, sources: np.ndarray, targets: np.ndarray, x: jax.Array) -> jax.Array:
    """Returns `y` with `y[targets[i]] = matrix @ x[sources[i]]`, for a sparse `matrix`."""
    rows, columns = np.nonzero(matrix)
    return multiply_sparse_matrix(x, targets.size, targets[:, rows], sources[:, columns], matrix[rows, columns])


def _create_vandermonde_matrix(kernel_size: int, term_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at the points for `kernel_size`, and at infinity."""
    finite_rows = np.vander(np.array(_EVALUATION_POINTS[: _TILE_SIZE + kernel_size - 2]), term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


@functools.cache
def _create_transforms(kernel_size: int, input_size: int, start_pad: int, output_size: int) -> tuple[np.ndarray, ...]:
    """Returns the input and output transforms of all tiles along one axis, without the columns for zero padding."""
    input_tile_size, tile_count = _TILE_SIZE + kernel_size - 1, -(-output_size // _TILE_SIZE)
    padded_size = max(tile_count * _TILE_SIZE + kernel_size - 1, start_pad + input_size)
    input_transform = np.zeros((input_tile_size, tile_count, padded_size), np.float32)
    output_transform = np.zeros((tile_count * _TILE_SIZE, input_tile_size, tile_count), np.float32)
    for tile_index, start in enumerate(range(0, output_size, _TILE_SIZE)):
        tile_transform = np.linalg.inv(_create_vandermonde_matrix(kernel_size, input_tile_size)).T.round(12)
        input_transform[:, tile_index, start : start + input_tile_size] = tile_transform
        vandermonde = _create_vandermonde_matrix(kernel_size, _TILE_SIZE)
        output_transform[start : start + _TILE_SIZE, :, tile_index] = vandermonde.T
    input_transform = input_transform[..., start_pad : start_pad + input_size]
    return input_transform.reshape(-1, input_size), output_transform[:output_size].reshape(output_size, -1)
