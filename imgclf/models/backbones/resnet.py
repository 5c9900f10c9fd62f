"""The ResNet backbone, equivalent to timm's."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from imgclf.models.backbones.backbone import Backbone, InputSizeRule
from imgclf.models.cpu.barriers import optimization_barrier, reshape_array_unfused
from imgclf.models.cpu.convolution import apply_convolution
from imgclf.models.layers import BATCH_NORM_EPSILON, ConvolutionBackend

_PUBLISHED_NAMES = {"conv_shortcut": "downsample.0", "bn_shortcut": "downsample.1"}


@dataclass(frozen=True)
class ResNet(Backbone):
    depths: tuple[int, ...]  # The block count of each resolution level.
    bottleneck: bool
    width: int = 64

    input_size_rule = InputSizeRule(max_upscale=2, min_side=64, max_side=224, side_multiple=32)
    uses_xla_convolution = True  # In the stem, with either backend.

    @property
    def block_count(self) -> int:  # type: ignore[override]
        return sum(self.depths)

    def create_stages(self, convolution_backend: ConvolutionBackend) -> list[nn.Module]:
        use_matmul = convolution_backend == "matmul"
        blocks = [
            _Block(
                self.width << level, use_matmul, 2 if level and not index_in_level else 1, self.bottleneck, name=name
            )
            for name, (level, index_in_level) in self._get_block_positions().items()
        ]
        return [_Stem(self.width, use_matmul, name="stem"), *blocks, _GlobalPool(name="pool")]

    def reshape_activations_to_grid(self, activations: jax.Array, image_shape: tuple[int, ...]) -> jax.Array:
        return activations

    def get_published_name(self, stage: str, layer: str) -> str:
        if stage == "stem":
            return layer
        level, index_in_level = self._get_block_positions()[stage]
        return f"layer{level + 1}.{index_in_level}.{_PUBLISHED_NAMES.get(layer, layer)}"

    def _get_block_positions(self) -> dict[str, tuple[int, int]]:
        positions = [
            (level, index_in_level) for level, depth in enumerate(self.depths) for index_in_level in range(depth)
        ]
        return {f"block{block_index}": position for block_index, position in enumerate(positions, 1)}


class _FrozenBatchNorm(nn.Module):
    """Always uses the published statistics, because fine-tuning has too few images to estimate new ones."""

    use_matmul: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = x.shape[-1:]
        scale, bias = self.param("scale", nn.initializers.ones, shape), self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape).value
        gain = scale * jax.lax.rsqrt(self.variable("batch_stats", "var", jnp.ones, shape).value + BATCH_NORM_EPSILON)
        shift = bias - gain * mean
        if not self.use_matmul:
            return (x * gain + shift).astype(x.dtype)
        # The gradients of `gain` and `shift` are reductions, which are fast only over whole rows.
        gain, shift = (optimization_barrier(jnp.tile(vector, x.shape[2])) for vector in (gain, shift))
        return (reshape_array_unfused(x, -1, len(gain)) * gain + shift).astype(x.dtype).reshape(x.shape)


class _Stage(nn.Module):
    """Takes and returns NHWC. Intermediate arrays are HWNC if `use_matmul`."""

    width: int
    use_matmul: bool

    def apply_conv_norm(
        self, x: jax.Array, suffix: int | str, filters: int, kernel_size: int, stride: int
    ) -> jax.Array:
        options: dict[str, Any] = {"conv_general_dilated": _apply_hwnc_convolution} if self.use_matmul else {}
        kernel_shape, padding = (kernel_size, kernel_size), kernel_size // 2
        x = nn.Conv(filters, kernel_shape, stride, padding, use_bias=False, **options, name=f"conv{suffix}")(x)
        return _FrozenBatchNorm(self.use_matmul, name=f"bn{suffix}")(x)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.apply_layers(x.transpose(1, 2, 0, 3) if self.use_matmul else x)
        return x.transpose(2, 0, 1, 3) if self.use_matmul else x

    def apply_layers(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError


def _apply_hwnc_convolution(
    x: jax.Array, kernel: jax.Array, strides: tuple[int, int], padding: Any, **_: Any
) -> jax.Array:
    return apply_convolution(x.transpose(2, 0, 1, 3), kernel, strides[0], padding, in_backbone=True)[0]


class _Stem(_Stage):
    def apply_layers(self, x: jax.Array) -> jax.Array:
        x = nn.relu(self.apply_conv_norm(x, 1, self.width, 7, 2))
        # 3×3 max pooling by slices, because `reduce_window` is slow on a CPU. Zero padding is neutral after a ReLU.
        for axis in (0, 1) if self.use_matmul else (1, 2):
            x = jnp.pad(x, [(1, 1) if padded_axis == axis else (0, 0) for padded_axis in range(4)])
            leading_pixels, center_pixels, trailing_pixels = (
                jax.lax.slice_in_dim(x, offset, x.shape[axis] - 2 + offset, 2, axis) for offset in range(3)
            )
            x = jnp.maximum(jnp.maximum(leading_pixels, center_pixels), trailing_pixels)
        return x


class _Block(_Stage):
    stride: int
    bottleneck: bool

    def apply_layers(self, x: jax.Array) -> jax.Array:
        width, stride, y = self.width, self.stride, x
        bottleneck_layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        layer_specs = bottleneck_layers if self.bottleneck else [(width, 3, stride), (width, 3, 1)]
        for layer_number, layer_spec in enumerate(layer_specs, 1):
            y = self.apply_conv_norm(y if layer_number == 1 else nn.relu(y), layer_number, *layer_spec)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = self.apply_conv_norm(x, "_shortcut", y.shape[-1], 1, stride)
        return nn.relu(x + y)


class _GlobalPool(nn.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x.mean((1, 2))
