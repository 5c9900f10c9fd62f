"""Building blocks of the bundled architectures: their base classes, convolution block and initializers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from imgclf.errors import UserError

type ConvolutionBackend = Literal["matmul", "xla"]  # The kernels in `models.cpu`, or XLA's convolution.

BATCH_NORM_MOMENTUM = 0.9
BATCH_NORM_EPSILON = 1e-5
ACTIVATIONS = {name: getattr(jax.nn, name) for name in ("relu", "tanh", "sigmoid", "identity", "gelu")}
_POOLING_FUNCTIONS = {"max": nn.max_pool, "average": nn.avg_pool}
_MAX_CHUNK_SIZE = 2**18  # JAX's initializers allocate several times the kernel's size, so kernels are filled in chunks.


class BundledModule(nn.Module):
    """A module whose hashable fields determine its computation, so `Network` need not lower it to inspect it."""

    class_count: int

    @property
    def uses_xla_convolution(self) -> bool:
        raise NotImplementedError

    def compute_activation_size(self, input_shape: tuple[int, ...]) -> float:
        return 0


class ConvBlock(nn.Module):
    """Convolution, optional batch norm, activation and optional 2×2 pooling. Takes and returns NHWC."""

    filters: int
    kernel_size: int
    stride: int
    padding: str
    pool: str
    batch_norm: bool
    activation: str
    initializer: str

    uses_xla_convolution = True
    # Applied before the first block and after the last one.
    prepare_input = staticmethod(lambda x: x)
    flatten_output = staticmethod(lambda x: x.reshape(x.shape[0], -1))

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        layouts, strides = ("NHWC", "HWIO", "NHWC"), (self.stride, self.stride)
        x = jax.lax.conv_general_dilated(x, self.create_kernel(x), strides, self.padding.upper(), None, None, layouts)
        if self.batch_norm:
            x = nn.BatchNorm(not train, momentum=BATCH_NORM_MOMENTUM, epsilon=BATCH_NORM_EPSILON, name="norm")(x)
        else:
            x += self.create_bias()
        x = ACTIVATIONS[self.activation](x)
        return x if self.pool == "none" else _POOLING_FUNCTIONS[self.pool](x, (2, 2), (2, 2))

    def create_kernel(self, x: jax.Array) -> jax.Array:
        """Returns the kernel parameter for the input `x`. Raises `UserError` if the output would be empty."""
        _, height, width, channel_count = x.shape
        output_side = (min(height, width) - (self.kernel_size if self.padding == "valid" else 1)) // self.stride + 1
        if output_side < (1 if self.pool == "none" else 2):
            raise UserError(
                f"The {height}×{width} input of layer {self.name} is too small for model.kernel={self.kernel_size} "
                f"and model.pool={self.pool}. Increase data.size, or use fewer layers in model.filters."
            )
        shape = (self.kernel_size, self.kernel_size, channel_count, self.filters)
        return self.param("kernel", create_kernel_initializer(self.initializer), shape)

    def create_bias(self) -> jax.Array:
        return self.param("bias", get_bias_initializer(self.initializer), (self.filters,))


class BlockModule(BundledModule):
    """A bundled module that builds its convolution layers from `block_class`."""

    activation: str
    initializer: str
    block_class: type[ConvBlock]

    @property
    def uses_xla_convolution(self) -> bool:
        return self.block_class.uses_xla_convolution


def create_kernel_initializer(name: str) -> Callable[..., jax.Array]:
    def init_kernel(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
        fan_in, fan_out = math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
        scale = {
            "glorot_uniform": math.sqrt(6 / (fan_in + fan_out)),
            "uniform": 0.01,
            "he_normal": math.sqrt(2 / fan_in),
            "lecun_normal": math.sqrt(1 / fan_in),
            "normal": 0.05,
        }[name]
        sample_values: Callable = partial(jax.random.uniform, minval=-1) if "uniform" in name else jax.random.normal
        chunk_row_count = min(fan_in, max(1, _MAX_CHUNK_SIZE // shape[-1]))

        def fill_chunk(chunk_index: jax.Array, kernel: jax.Array) -> jax.Array:
            chunk = scale * sample_values(jax.random.fold_in(key, chunk_index), (chunk_row_count, shape[-1]), dtype)
            return jax.lax.dynamic_update_slice(kernel, chunk, (chunk_index * chunk_row_count, 0))

        chunk_count = math.ceil(fan_in / chunk_row_count)
        return jax.lax.fori_loop(0, chunk_count, fill_chunk, jnp.zeros((fan_in, shape[-1]), dtype)).reshape(shape)

    return init_kernel


def get_bias_initializer(name: str) -> Callable[..., jax.Array]:
    return jax.nn.initializers.normal(0.05) if name == "normal" else jax.nn.initializers.zeros
