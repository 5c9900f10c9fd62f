"""The MLP and the CNN: zero or more convolution blocks, followed by dense layers."""

import flax.linen as nn
import jax

from imgclf.models.layers import ACTIVATIONS, BlockModule, create_kernel_initializer, get_bias_initializer


class FeedForward(BlockModule):
    blocks: tuple[tuple[int, int, int, str, str, bool], ...]  # The first six fields of each `ConvBlock`.
    dense_widths: tuple[int, ...]
    dropout_rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.block_class.prepare_input(x) if self.blocks else x
        for layer_number, block_fields in enumerate(self.blocks, 1):
            x = self.block_class(*block_fields, self.activation, self.initializer, name=f"conv{layer_number}")(x, train)
        x = self.block_class.flatten_output(x) if self.blocks else x.reshape(x.shape[0], -1)
        for layer_number, width in enumerate(self.dense_widths, 1):
            x = ACTIVATIONS[self.activation](self.create_dense_layer(width, f"dense{layer_number}")(x))
            if self.dropout_rate:
                x = nn.Dropout(self.dropout_rate, deterministic=not train, name=f"dropout{layer_number}")(x)
        return self.create_dense_layer(self.class_count, "logits")(x)

    def create_dense_layer(self, width: int, name: str) -> nn.Module:
        kernel_init, bias_init = create_kernel_initializer(self.initializer), get_bias_initializer(self.initializer)
        return nn.Dense(width, kernel_init=kernel_init, bias_init=bias_init, name=name)

    def compute_activation_size(self, input_shape: tuple[int, ...]) -> float:
        if self.uses_xla_convolution or not self.blocks:
            return 0
        filters, _, stride, *_ = self.blocks[0]
        return input_shape[0] * input_shape[1] * filters / stride**2
