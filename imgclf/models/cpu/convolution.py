"""Convolution as matmuls on a CPU, by the fastest algorithm for the shape: Winograd, row gathers or im2col."""

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.models.cpu.barriers import optimization_barrier, reshape_array_unfused
from imgclf.models.cpu.pooling import apply_pooling, compute_window_max
from imgclf.models.cpu.sparse_matmul import Padding, gather_windows
from imgclf.models.cpu.winograd import apply_winograd_convolution

_MIN_CHANNEL_COUNT = 8  # With fewer channels, Winograd transforms and row gathers are slower.
_MAX_WINOGRAD_SIDE = 256  # The transforms' index tables grow with the image.
_MAX_GATHERED_PIXELS = 2**20  # The program stores one index per gathered pixel.
_MAX_BACKBONE_WINOGRAD_FILTERS = 256  # Wider layers have too few pixels to amortize the kernel transform.
_MAX_BACKBONE_GATHER_SIDE = 128  # Gathering 3×3 windows allocates nine times the input.


def apply_convolution(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, *, max_pool: bool = False, in_backbone: bool = False
) -> tuple[jax.Array, str]:
    """Convolves NHWC `x`, with 2×2 pooling if `max_pool`. Returns the result and its layout, "CHWN" or "HWNC".

    `in_backbone` selects the thresholds for wide pretrained layers, and always gives "HWNC".
    """
    (batch_size, height, width, channel_count), (kernel_size, *_, filter_count) = x.shape, kernel.shape
    windows_overlap, has_many_channels = kernel_size >= 2 * stride, channel_count >= _MIN_CHANNEL_COUNT
    max_side = max(height, width)
    use_winograd = windows_overlap and has_many_channels and max_side <= _MAX_WINOGRAD_SIDE
    use_gather = batch_size * height * width * (kernel_size / stride) ** 2 <= _MAX_GATHERED_PIXELS
    if in_backbone:
        use_winograd &= filter_count <= _MAX_BACKBONE_WINOGRAD_FILTERS
        use_gather = kernel_size == 1 or (has_many_channels and max_side <= _MAX_BACKBONE_GATHER_SIDE)

    layout = "HWNC"
    if use_winograd:
        y = apply_winograd_convolution(x, kernel, stride, padding, side_multiple=2 if max_pool else 1)
    elif max_pool and windows_overlap and not has_many_channels:
        # Pooling inside the matmul adds arithmetic, which is faster only for overlapping windows of few channels.
        return _apply_im2col_convolution(x, kernel, stride, padding, max_pool=True), "CHWN"
    elif use_gather:
        y = x.transpose(1, 2, 0, 3)
        y = gather_windows(y, np.arange(kernel_size), stride, padding) if kernel_size > 1 or stride > 1 else y
        y = (y.reshape(-1, y.shape[3]) @ kernel.reshape(-1, filter_count)).reshape(*y.shape[:3], filter_count)
    elif in_backbone:
        y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, ("NHWC", "HWIO", layout))
    else:
        y, layout = _apply_im2col_convolution(x, kernel, stride, padding, max_pool=False), "CHWN"
    return apply_pooling(y, "max", layout.index("H")) if max_pool else y, layout


def _apply_im2col_convolution(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, max_pool: bool
) -> jax.Array:
    """Convolves NHWC `x` by one matmul over its patches, with 2×2 max pooling if `max_pool`. Returns CHWN."""
    x = jnp.pad(x.transpose(3, 1, 2, 0), ((0, 0), *padding, (0, 0)))
    if not max_pool:
        return _multiply_patches(x, kernel, stride)
    # The four outputs of a pooling window are products of one enlarged patch with four shifted kernels.
    shifts = (0, stride), (stride, 0)
    kernels = [jnp.pad(kernel, (row_pad, column_pad, (0, 0), (0, 0))) for row_pad in shifts for column_pad in shifts]
    window_outputs = _multiply_patches(x, jnp.concatenate(kernels, -1), 2 * stride)
    pooled_output = compute_window_max(reshape_array_unfused(window_outputs, 1, 2, 1, 2, -1))
    return reshape_array_unfused(pooled_output, kernel.shape[-1], *window_outputs.shape[1:])


def _multiply_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves CHWN `x` without padding. With the batch axis last, each patch consists of contiguous slices."""
    (channel_count, height, width, batch_size), kernel_size = x.shape, len(kernel)
    row_count, column_count = (height - kernel_size) // stride + 1, (width - kernel_size) // stride + 1
    # A polyphase decomposition turns strided slices into contiguous ones.
    phase_row_count, phase_column_count = (side + (kernel_size - 1) // stride for side in (row_count, column_count))
    row_pad, column_pad = phase_row_count * stride - height, phase_column_count * stride - width
    padding = (0, 0, 0), (0, row_pad, 0), (0, column_pad, 0), (0, 0, 0)
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
    x = x.reshape(channel_count, phase_row_count, stride, phase_column_count, stride, batch_size)
    phases = x.transpose(2, 4, 0, 1, 3, 5)
    slices = [
        phases[
            i % stride, j % stride, :, i // stride : i // stride + row_count, j // stride : j // stride + column_count
        ]
        for i, j in np.ndindex(kernel_size, kernel_size)
    ]
    patches = jnp.concatenate(slices)
    # Without the barrier, XLA folds the transpose into the kernel's gradient, and that matmul is five times slower.
    weights = optimization_barrier(kernel.reshape(len(patches), -1).T)
    return (weights @ patches.reshape(len(patches), -1)).reshape(-1, row_count, column_count, batch_size)
