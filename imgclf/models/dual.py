"""An MLP whose first kernel is parameterized as W₀ + XᵀA, where X is the training images and only A is trained."""

from dataclasses import fields

import flax.linen as nn
import jax
import jax.numpy as jnp

from imgclf.models.feedforward import FeedForward
from imgclf.models.network import Network


class _DualDense(nn.Module):
    """Takes the concatenation of x·W₀, x·Xᵀ and the one-hot index of x in X (all zero if x is not in X)."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        initial_product, (similarities, one_hot) = x[:, : self.width], jnp.split(x[:, self.width :], 2, axis=1)
        coefficients = self.param("kernel", nn.initializers.zeros, (one_hot.shape[1], self.width))
        detached_coefficients = jax.lax.stop_gradient(coefficients)
        # The last term is zero, but routes each image's gradient δ to its row of A, which equals updating W by xᵀδ.
        product = (
            initial_product + similarities @ detached_coefficients + one_hot @ (coefficients - detached_coefficients)
        )
        return product + self.param("bias", nn.initializers.zeros, (self.width,))


class _DualFeedForward(FeedForward):
    def create_dense_layer(self, width: int, name: str) -> nn.Module:
        is_first = name == "dense1" or not self.dense_widths
        return _DualDense(width, name=name) if is_first else super().create_dense_layer(width, name)


def get_dual_layer_name(network: Network) -> str | None:
    """Returns the name of the first dense layer if `network` is a bundled MLP, and otherwise None."""
    if type(network.module) is not FeedForward or network.module.blocks:
        return None
    return "dense1" if network.module.dense_widths else "logits"


def create_dual_network(network: Network, input_shape: tuple[int, ...]) -> Network:
    field_values = {field.name: getattr(network.module, field.name) for field in fields(network.module)}
    return Network(_DualFeedForward(**field_values), input_shape)
