"""The interface of a pretrained backbone, and the classifier that consists of one and a linear head."""

from typing import NamedTuple, Protocol

import flax.linen as nn
import jax
import numpy as np

from imgclf.models.layers import BundledModule, ConvolutionBackend

HEAD_LAYER = "logits"


class InputSizeRule(NamedTuple):
    max_upscale: float
    min_side: int
    max_side: int
    side_multiple: int


class Backbone(Protocol):
    """A hashable architecture description. Its stages are a stem, `block_count` blocks, and pooling."""

    block_count: int
    input_size_rule: InputSizeRule
    uses_xla_convolution: bool
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # The defaults are ImageNet's channel statistics.
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def create_stages(self, convolution_backend: ConvolutionBackend) -> list[nn.Module]: ...

    def reshape_activations_to_grid(self, activations: jax.Array, image_shape: tuple[int, ...]) -> jax.Array:
        """Returns a block's output as NHWC."""

    def get_published_name(self, stage: str, layer: str) -> str:
        """Returns the name of a stage's `layer` in the published weights file."""


class PretrainedClassifier(BundledModule):
    """Runs the slice `[start:stop]` of the backbone's stages and the head. Images are gray or RGB, in [0, 1]."""

    backbone: Backbone
    convolution_backend: ConvolutionBackend
    start: int = 0
    stop: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.start:
            mean, std = np.array([self.backbone.mean, self.backbone.std], np.float32).reshape(2, 1, 1, 1, 3)
            x = ((x - mean) * (1 / std)).astype(x.dtype)
        stages = [*self.backbone.create_stages(self.convolution_backend), nn.Dense(self.class_count, name=HEAD_LAYER)]
        for stage in stages[self.start : self.stop]:
            x = stage(x)
        return x

    @property
    def uses_xla_convolution(self) -> bool:
        return self.backbone.uses_xla_convolution
