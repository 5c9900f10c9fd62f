"""The vision transformer backbone of DINOv2."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from imgclf.models.backbones.backbone import Backbone, InputSizeRule

_EPSILON = 1e-6
_PUBLISHED_NAMES = {
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patches": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mix": "attention.output.dense",
    "scale1": "layer_scale1.lambda1",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
    "scale2": "layer_scale2.lambda1",
}


@dataclass(frozen=True)
class ViT(Backbone):
    width: int
    block_count: int
    head_count: int
    patch_size: int
    grid_size: int  # The side, in patches, of the published position embeddings.

    input_size_rule = InputSizeRule(max_upscale=1.5, min_side=56, max_side=224, side_multiple=14)
    uses_xla_convolution = False

    def create_stages(self, convolution_backend: str) -> list[nn.Module]:
        blocks = [_Block(self.head_count, name=f"block{block_index + 1}") for block_index in range(self.block_count)]
        return [_Stem(self, name="stem"), *blocks, _TokenPool(name="pool")]

    def reshape_activations_to_grid(self, activations: jax.Array, image_shape: tuple[int, ...]) -> jax.Array:
        return activations[:, 1:].reshape(len(activations), -(-image_shape[0] // self.patch_size), -1, self.width)

    def get_published_name(self, stage: str, layer: str) -> str:
        prefix = f"encoder.layer.{int(stage.removeprefix('block')) - 1}." if stage.startswith("block") else ""
        return prefix + _PUBLISHED_NAMES.get(layer, layer)


class _Stem(nn.Module):
    vit: ViT

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, patch_size, grid_size = self.vit.width, self.vit.patch_size, self.vit.grid_size
        row_count, column_count = (-(-side // patch_size) for side in x.shape[1:3])
        # Resizing to a multiple of `patch_size` keeps the border pixels that the published model crops.
        x = jax.image.resize(x, (x.shape[0], row_count * patch_size, column_count * patch_size, 3), "linear")
        x = x.reshape(-1, row_count, patch_size, column_count, patch_size, 3).transpose(0, 1, 3, 2, 4, 5)
        x = nn.DenseGeneral(width, axis=(-3, -2, -1), name="patches")(x)

        class_token = self.param("class_token", nn.initializers.zeros, (1, 1, width))
        positions = self.param("positions", nn.initializers.zeros, (1, 1 + grid_size**2, width))
        patch_positions = positions[0, 1:].reshape(grid_size, grid_size, width)
        resize_matrices = (_create_bicubic_matrix(grid_size, side) for side in (row_count, column_count))
        x += jnp.einsum("ri,cj,ijw->rcw", *resize_matrices, patch_positions)[None].astype(x.dtype)
        class_token = jnp.broadcast_to(class_token + positions[:, :1], (x.shape[0], 1, width))
        return jnp.concatenate([class_token, x.reshape(-1, row_count * column_count, width)], axis=1)


class _Block(nn.Module):
    head_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch_size, token_count, width = x.shape
        x = x.reshape(-1, width)
        y = nn.LayerNorm(_EPSILON, name="norm1")(x)
        query, key, value = (
            nn.Dense(width, name=name)(y).reshape(batch_size, token_count, self.head_count, -1).transpose(0, 2, 1, 3)
            for name in ("query", "key", "value")
        )
        scores = (query * query.shape[-1] ** -0.5) @ key.swapaxes(2, 3)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        # Normalizing after the matmul divides fewer values than a softmax does.
        y = (weights @ value) / weights.sum(-1, keepdims=True)
        y = nn.Dense(width, name="mix")(y.transpose(0, 2, 1, 3).reshape(-1, width))
        x += y * self.param("scale1", nn.initializers.ones, (width,))[None]

        y = nn.Dense(4 * width, name="widen")(nn.LayerNorm(_EPSILON, name="norm2")(x))
        y = nn.Dense(width, name="narrow")(y * (0.5 + 0.5 * jax.lax.erf(y * 0.5**0.5)))
        x += y * self.param("scale2", nn.initializers.ones, (width,))[None]
        return x.reshape(batch_size, token_count, width)


class _TokenPool(nn.Module):
    """Concatenates the class token and the mean of the patch tokens."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.LayerNorm(_EPSILON, name="norm")(x)
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], axis=1)


def _create_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns PyTorch's bicubic resizing of one axis as a matrix. JAX uses a different kernel and edge handling."""
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers) + np.arange(-1, 3)
    distance, a = abs(centers - taps), -0.75
    inner_weights = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer_weights = a * (((distance - 5) * distance + 8) * distance - 4)
    one_hot = np.eye(input_size)[taps.clip(0, input_size - 1).astype(int)]
    return np.einsum("nt,nto->no", np.where(distance <= 1, inner_weights, outer_weights), one_hot).astype(np.float32)
