"""Trains a very wide first layer without updating its kernel at every step.

SGD, with or without momentum, adds only linear combinations of the training images X to the first kernel, so
W = W₀ + XᵀA exactly. A step then needs only X·W₀ and X·Xᵀ, which are computed once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from imgclf.data.dataset import Partition
from imgclf.inference.classifier import IDENTITY_SCALING, InputScaling
from imgclf.models.dual import create_dual_network, get_dual_layer_name
from imgclf.models.network import Network, Variables
from imgclf.runtime.compilation import call_program
from imgclf.training.augmentation import Augmentation
from imgclf.training.problem import TrainingData

_MAX_SAMPLE_COUNT = 8192  # X·Xᵀ is quadratic in the sample count.


def is_dual_form_applicable(config: ConfigDict, network: Network, sample_count: int) -> bool:
    """Returns whether the dual form is exact for `config`, and needs less than half the arithmetic."""
    layer_name, optimizer = get_dual_layer_name(network), config.optimizer
    if layer_name is None or Augmentation.from_config(config).is_active or config.train.precision != "float32":
        return False
    if optimizer.name != "sgd" or optimizer.weight_decay or optimizer.clip_norm or sample_count > _MAX_SAMPLE_COUNT:
        return False
    input_size, width = network.variable_shapes["params"][layer_name]["kernel"].shape
    primal_cost = config.train.epochs * 2 * input_size * width
    dual_cost = input_size * (2 * width + sample_count) + config.train.epochs * 3 * sample_count * width
    return dual_cost < primal_cost / 2


class DualForm:
    """The network, data and initial variables of an MLP's dual problem."""

    def __init__(self, network: Network, initial_variables: Variables, data: TrainingData) -> None:
        self._layer_name, self._scaling = str(get_dual_layer_name(network)), data.scaling
        self._kernel = initial_variables["params"][self._layer_name]["kernel"]
        indices = np.concatenate([data.partition.train, data.partition.validation])
        train_count = len(data.partition.train)
        self._images = jax.device_put(data.inputs[indices])
        products = call_program(_compute_products, train_count, self._kernel, self._images, self._scaling)
        inputs = np.hstack([*products, np.eye(len(indices), train_count, dtype=np.float32)])
        partition = Partition(np.arange(train_count), np.arange(train_count, len(indices)), np.arange(0))
        coefficients = jax.device_put(np.zeros((train_count, self._kernel.shape[1]), np.float32))

        self.network = create_dual_network(network, inputs.shape[1:])
        self.data = TrainingData(inputs, data.labels[indices], IDENTITY_SCALING, partition)
        self.initial_variables = self._replace_kernel(initial_variables, coefficients)

    def recover_variables(self, dual_variables: Variables) -> Variables:
        """Returns the MLP's variables. Donates the initial kernel, to avoid a second copy."""
        coefficients = dual_variables["params"][self._layer_name]["kernel"]
        kernel = call_program(
            _update_kernel, None, self._kernel, coefficients, self._images, self._scaling, donate=True
        )
        return self._replace_kernel(dual_variables, kernel.block_until_ready())

    def _replace_kernel(self, variables: Variables, kernel: jax.Array) -> Variables:
        params = variables["params"]
        return {"params": params | {self._layer_name: params[self._layer_name] | {"kernel": kernel}}}


def _slice_row(
    row_index: jax.Array, kernel: jax.Array, images: jax.Array, scaling: InputScaling
) -> tuple[jax.Array, ...]:
    """Returns one pixel row of every image, and its slice of `kernel`. Iterating over rows avoids materializing X."""
    x = scaling(images[:, row_index]).reshape(len(images), -1)
    return x, jax.lax.dynamic_slice_in_dim(kernel, row_index * x.shape[1], x.shape[1])


def _compute_products(train_count: int, kernel: jax.Array, images: jax.Array, scaling: InputScaling) -> tuple:
    def add_row(row_index: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, weights = _slice_row(row_index, kernel, images, scaling)
        return sums[0] + x @ weights, sums[1] + x @ x[:train_count].T

    zeros = jnp.zeros((len(images), kernel.shape[1])), jnp.zeros((len(images), train_count))
    return jax.lax.fori_loop(0, images.shape[1], add_row, zeros)


def _update_kernel(
    _: None, kernel: jax.Array, coefficients: jax.Array, images: jax.Array, scaling: InputScaling
) -> jax.Array:
    def add_row(row_index: jax.Array, kernel: jax.Array) -> jax.Array:
        x, weights = _slice_row(row_index, kernel, images, scaling)
        weights += x[: len(coefficients)].T @ coefficients
        return jax.lax.dynamic_update_slice_in_dim(kernel, weights, row_index * x.shape[1], 0)

    return jax.lax.fori_loop(0, images.shape[1], add_row, kernel)
