"""A shallow residual network for small images, trained from scratch."""

import flax.linen as nn
import jax

from imgclf.models.layers import BlockModule, create_kernel_initializer

# Max-pooled residual sums are large. Scaling the logits lets the head use the convolutions' high learning rate.
_LOGIT_SCALE = 1 / 8


class Residual(BlockModule):
    """A stem of width `filters[0]`, then one stage per further width: 2× downsampling and a residual block."""

    filters: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def apply_block(x: jax.Array, filters: int, name: str, pool: str = "none") -> jax.Array:
            block = self.block_class(filters, 3, 1, "same", pool, True, self.activation, self.initializer, name=name)
            return block(x, train)

        x = apply_block(x, self.filters[0], "stem")
        for stage, filters in enumerate(self.filters[1:], 1):
            x = apply_block(x, filters, f"conv{stage}", "max")
            x += apply_block(apply_block(x, filters, f"conv{stage}a"), filters, f"conv{stage}b")
        head = nn.Dense(self.class_count, kernel_init=create_kernel_initializer(self.initializer), name="logits")
        return head(x.max((1, 2))) * _LOGIT_SCALE

    def compute_activation_size(self, input_shape: tuple[int, ...]) -> float:
        return 0 if self.uses_xla_convolution else input_shape[0] * input_shape[1] * self.filters[0]
