"""Builds the network that a config specifies."""

import functools

from ml_collections import ConfigDict

from imgclf.config import PER_LAYER_SETTINGS, get_image_shape
from imgclf.errors import UserError
from imgclf.models.backbones.backbone import PretrainedClassifier
from imgclf.models.backbones.hub import BACKBONES
from imgclf.models.cpu.conv_block import FusedConvBlock
from imgclf.models.feedforward import FeedForward
from imgclf.models.layers import BundledModule, ConvBlock, ConvolutionBackend
from imgclf.models.network import Network
from imgclf.models.residual import Residual

_BLOCK_CLASSES = {"matmul": FusedConvBlock, "xla": ConvBlock}


def _build_feedforward(model_config: ConfigDict, class_count: int, backend: ConvolutionBackend) -> BundledModule:
    blocks = tuple(
        (filters, *(model_config[name][layer_index % len(model_config[name])] for name in PER_LAYER_SETTINGS))
        for layer_index, filters in enumerate(model_config.filters if model_config.name == "cnn" else ())
    )
    common_fields = class_count, model_config.activation, model_config.initializer, _BLOCK_CLASSES[backend]
    return FeedForward(*common_fields, blocks, model_config.dense, model_config.dropout)


def _build_residual(model_config: ConfigDict, class_count: int, backend: ConvolutionBackend) -> BundledModule:
    return Residual(
        class_count, model_config.activation, model_config.initializer, _BLOCK_CLASSES[backend], model_config.filters
    )


def _build_pretrained(model_config: ConfigDict, class_count: int, backend: ConvolutionBackend) -> BundledModule:
    return PretrainedClassifier(class_count, BACKBONES[model_config.name].backbone, backend)


MODEL_BUILDERS = {
    "cnn": _build_feedforward,
    "mlp": _build_feedforward,
    "residual": _build_residual,
    **dict.fromkeys(BACKBONES, _build_pretrained),
}
_get_cached_network = functools.lru_cache(maxsize=64)(Network)  # Each instance caches its traced shapes.


def build_network(config: ConfigDict, class_count: int, convolution_backend: ConvolutionBackend) -> Network:
    """Returns the network of `model.module` if that is set, and otherwise of `model.name`."""
    if config.model.module is None:
        module = MODEL_BUILDERS[config.model.name](config.model, class_count, convolution_backend)
        return _get_cached_network(module, get_image_shape(config))
    try:
        network = Network(config.model.module(class_count), get_image_shape(config))
        shape = network.compute_output_shape(batch_size=2)
    except Exception as error:
        raise UserError(
            f"model.module failed ({type(error).__name__}: {' '.join(str(error).split())}). It must take the class "
            "count and return a Linen module that is called as module(images) or module(images, train=...)."
        ) from error
    if shape != (2, class_count):
        raise UserError(f"model.module returns logits of shape {shape} for 2 images; expected (2, {class_count}).")
    return network
