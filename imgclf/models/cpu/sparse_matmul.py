"""The product of a constant sparse matrix and a dense matrix, as a weighted sum of row gathers."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from imgclf.models.cpu.barriers import optimization_barrier, reshape_array_unfused

type Padding = Sequence[tuple[int, int]]

_ROW_GATHER = jax.lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))


def multiply_sparse_matrix(x: jax.Array, row_count: int, rows: NDArray, columns: NDArray, values: NDArray) -> jax.Array:
    """Returns `M @ x`, where M has `row_count` rows and `M[rows, columns] = values`. The three arrays broadcast."""
    rows, columns, values = (array.ravel() for array in np.broadcast_arrays(rows, columns, values))
    column_count = len(x)

    @jax.custom_vjp
    def compute_product(x: jax.Array) -> jax.Array:
        x, terms = optimization_barrier(x), []
        for indices, weights in zip(*_create_ellpack_arrays(row_count, rows, columns, values), strict=True):
            # `lax` operations trace several times faster than array indexing.
            gathered_rows = jax.lax.gather(x, indices[:, None], _ROW_GATHER, (1, x.shape[1]), mode="promise_in_bounds")
            terms.append(jax.lax.mul(gathered_rows, weights[:, None].astype(x.dtype)))
        return optimization_barrier(functools.reduce(jax.lax.add, terms))

    compute_product.defvjp(  # Multiplies by the transpose, because the default gradient is a slow scatter.
        lambda x: (compute_product(x), None),
        lambda _, gradient: (multiply_sparse_matrix(gradient, column_count, columns, rows, values),),
    )
    return compute_product(x)


def gather_windows(x: jax.Array, offsets: NDArray, stride: int, padding: Padding) -> jax.Array:
    """For each window of HWNC `x`, concatenates the pixels at row and column `offsets` along the channel axis."""
    pixel_indices = np.pad(create_index_grid(*x.shape[:3]), (*padding, (0, 0)), constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(pixel_indices, [offsets[-1] + 1] * 2, (0, 1))[::stride, ::stride]
    sources = windows[..., offsets[:, None], offsets].ravel()
    (targets,) = np.nonzero(sources >= 0)
    gathered_rows = multiply_sparse_matrix(
        reshape_array_unfused(x, -1, x.shape[3]), len(sources), targets, sources[targets], np.ones(1)
    )
    return reshape_array_unfused(gathered_rows, *windows.shape[:3], -1)


def create_index_grid(*shape: int) -> NDArray:
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def _create_ellpack_arrays(row_count: int, rows: NDArray, columns: NDArray, values: NDArray) -> tuple[NDArray, NDArray]:
    """Returns column indices and weights, where `[k, row]` is the k-th nonzero entry of `row`, or has weight 0."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    indices, weights = (np.zeros((ranks.max() + 1, row_count), dtype) for dtype in (np.int32, np.float32))
    indices[ranks, rows], weights[ranks, rows] = columns[order], values[order]
    return indices, weights
