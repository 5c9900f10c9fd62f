"""`ConvBlock` computed with the CPU kernels, from the same variables."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from imgclf.models.cpu.barriers import optimization_barrier, reshape_array_unfused
from imgclf.models.cpu.convolution import apply_convolution
from imgclf.models.cpu.pooling import apply_pooling
from imgclf.models.layers import ACTIVATIONS, BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM, ConvBlock

_MONOTONIC_ACTIVATIONS = ("relu", "tanh", "sigmoid", "identity")


class FusedConvBlock(ConvBlock):
    uses_xla_convolution = False
    prepare_input = staticmethod(lambda x: optimization_barrier(x))
    # Equal to a reshape, through a batch-last layout that is faster to transpose to and to multiply.
    flatten_output = staticmethod(lambda x: optimization_barrier(x.transpose(1, 2, 3, 0)).reshape(-1, len(x)).T)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        kernel = self.create_kernel(x)
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], (self.stride,) * 2, self.padding.upper())
        # Monotonic operations commute with max pooling, and process a quarter of the values after it.
        pool_first = self.pool == "max" and self.activation in _MONOTONIC_ACTIVATIONS
        if self.batch_norm:
            norm = PooledBatchNorm(self.filters, name="norm")
            x, layout = apply_convolution(x, kernel * norm.get_scale_signs(), self.stride, padding)
            x = norm(x, layout, pool_first, train)
        else:
            x, layout = apply_convolution(x, kernel, self.stride, padding, max_pool=pool_first)
            x += self.create_bias().reshape([-1 if axis == "C" else 1 for axis in layout])
        x = ACTIVATIONS[self.activation](x)
        if self.pool != "none" and not pool_first:
            x = apply_pooling(x, self.pool, layout.index("H"))
        return optimization_barrier(x).transpose([layout.index(axis) for axis in "NHWC"])


class PooledBatchNorm(nn.Module):
    """`nn.BatchNorm` that pools before it normalizes. The input must already be multiplied by `get_scale_signs()`."""

    features: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.features)
        self.var = self.variable("batch_stats", "var", jnp.ones, self.features)

    def get_scale_signs(self) -> jax.Array:
        return jnp.where(self.scale < 0, -1, 1).astype(self.scale.dtype)  # A negative scale swaps max and min.

    def __call__(self, x: jax.Array, layout: str, max_pool: bool, train: bool, mask: Any = None) -> jax.Array:
        """`layout` is "CHWN" or "HWNC". The statistics exclude images whose `mask` is false."""
        height_axis, batch_size, channels_first = layout.index("H"), x.shape[layout.index("N")], layout[0] == "C"

        def flatten_pixels(x: jax.Array) -> jax.Array:  # Sums and broadcasts are fast only along one middle axis.
            return reshape_array_unfused(x, math.prod(x.shape[:height_axis]), -1, math.prod(x.shape[height_axis + 2 :]))

        def compute_channel_means(values: jax.Array) -> jax.Array:
            image_means = optimization_barrier(values.mean(1))
            image_means = image_means.T if channels_first else image_means.reshape(batch_size, -1)
            return optimization_barrier(image_means.mean(0, where=True if mask is None else mask.reshape(-1, 1)))

        def broadcast_channels(channel_values: jax.Array) -> jax.Array:
            image_values = jnp.broadcast_to(channel_values.astype(x.dtype), (batch_size, self.features))
            return optimization_barrier(image_values.T if channels_first else image_values.reshape(1, -1))[:, None]

        signs = self.get_scale_signs()
        if train:
            values = flatten_pixels(x).astype(jnp.float32)
            mean = compute_channel_means(values)
            var = jnp.maximum(compute_channel_means(values * values) - mean * mean, 0)
            if not self.is_initializing():
                self.mean.value = BATCH_NORM_MOMENTUM * self.mean.value + (1 - BATCH_NORM_MOMENTUM) * signs * mean
                self.var.value = BATCH_NORM_MOMENTUM * self.var.value + (1 - BATCH_NORM_MOMENTUM) * var
        else:
            mean, var = signs * self.mean.value, self.var.value
        x = apply_pooling(x, "max", height_axis) if max_pool else x
        gain = signs * self.scale * jax.lax.rsqrt(var + BATCH_NORM_EPSILON)
        normalized_output = flatten_pixels(x) * broadcast_channels(gain) + broadcast_channels(self.bias - gain * mean)
        return reshape_array_unfused(normalized_output, *x.shape)
