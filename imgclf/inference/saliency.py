"""Saliency maps: the image regions that increase the predicted class's logit relative to the label's."""

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.inference.classifier import Classifier, InputScaling
from imgclf.models.network import Network, Variables
from imgclf.runtime.compilation import call_program
from imgclf.runtime.execution import plan_inference

_MAX_BATCHED_PARAMETER_COUNT = 2**26  # For a batch of several images, XLA makes a transposed copy of the parameters.
_MAX_BATCH_SIZE = 12
_LAST_BLOCK_STAGE = -3
_BLUR_FRACTION = 1 / 16  # The standard deviation of the blur, as a fraction of the side.


def compute_saliency_maps(
    classifier: Classifier, intensities: np.ndarray, predicted: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Returns non-negative maps of shape (image_count, height, width).

    A map is the blurred gradient × (input - mean color): the first-order effect of replacing a region by the mean.
    The gradient through a whole backbone is mostly noise, so for a backbone the input is that of the last block.
    """
    network, image_count = classifier.network, len(intensities)
    is_large = network.parameter_count > _MAX_BATCHED_PARAMETER_COUNT
    batch_size = 1 if is_large else min(plan_inference(network).batch_size, _MAX_BATCH_SIZE)
    contrasts = classifier.task.encode_targets(predicted) - classifier.task.encode_targets(labels)
    arguments = network, classifier.variables, classifier.scaling
    attributions = np.concatenate(
        [
            call_program(_compute_attributions, *arguments, intensities[indices], contrasts[indices])
            for indices in np.resize(np.arange(image_count), (-(-image_count // batch_size), batch_size))
        ]
    )[:image_count]
    _, height, width = attributions.shape
    return np.maximum(_create_blur_matrix(height) @ attributions @ _create_blur_matrix(width), 0)


def _compute_attributions(
    network: Network, variables: Variables, scaling: InputScaling, intensities: jax.Array, contrasts: jax.Array
) -> jax.Array:
    x, backbone, image_shape = scaling(intensities), network.backbone, network.input_shape
    if backbone:
        x = network.get_stages_before(_LAST_BLOCK_STAGE).compute_logits(variables, x)
        network = network.get_stages_from(_LAST_BLOCK_STAGE)
    gradient = jax.grad(lambda x: jnp.sum(network.compute_logits(variables, x) * contrasts))(x)
    if backbone:
        x, gradient = (backbone.reshape_activations_to_grid(array, image_shape) for array in (x, gradient))
    return jnp.sum(gradient * (x - x.mean((1, 2), keepdims=True)), axis=-1)


def _create_blur_matrix(axis_size: int) -> np.ndarray:
    positions = np.arange(axis_size, dtype=np.float32)
    return np.exp(-0.5 * ((positions[:, None] - positions) / (_BLUR_FRACTION * axis_size)) ** 2)
