"""The training step, as pure functions. gradients.py distributes its gradient over microbatches and devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from imgclf.inference.classifier import InputScaling
from imgclf.models.network import Network, Variables
from imgclf.runtime.execution import PADDING
from imgclf.tasks.task import Task
from imgclf.training.augmentation import Augmentation
from imgclf.training.optimizers import Optimizer

_WEIGHT_COLLECTIONS = ("params", "frozen")


@dataclass(frozen=True)
class StepSpec:
    """The static arguments of a step."""

    network: Network
    task: Task
    compute_dtype: str


class Hyperparameters(NamedTuple):
    """The traced arguments of a step. Trials that differ only in these values share one compiled program."""

    seed: Any
    step_count: Any
    optimizer: Optimizer
    augmentation: Augmentation
    scaling: InputScaling
    class_weights: Any
    label_smoothing: tuple[Any, Any] | None  # The scale and offset that are applied to the targets.


class TrainState(NamedTuple):
    variables: Variables
    optimizer_state: Any
    step: Any
    metric_sums: Any  # The loss and the count of correct predictions, summed over the current epoch.
    learning_rate: Any  # Of the latest step.


class Samples(NamedTuple):
    """The device arrays that batch indices refer to."""

    inputs: Any
    labels: Any


class Batch(NamedTuple):
    indices: jax.Array
    augmentation_parameters: jax.Array
    dropout_keys: jax.Array


class GradientResult(NamedTuple):
    gradients: Any
    collections: Variables  # The updated mutable collections, such as batch_stats.
    metric_sums: jax.Array


type GradientFunction = Callable[[StepSpec, Variables, Hyperparameters, Samples, Batch, jax.Array], GradientResult]


def load_inputs(hyperparameters: Hyperparameters, samples: Samples, indices: Any, parameters: Any) -> Samples:
    """Gathers, augments and standardizes the samples at `indices`."""
    inputs = hyperparameters.scaling.normalize_values(samples.inputs[indices])
    inputs = hyperparameters.augmentation.transform_images(parameters.T, inputs)
    return Samples(hyperparameters.scaling.standardize_values(inputs), samples.labels[indices])


def compute_gradients(
    spec: StepSpec,
    variables: Variables,
    hyperparameters: Hyperparameters,
    samples: Samples,
    batch: Batch,
    sample_count: jax.Array,
    load_inputs: Callable[..., Samples] = load_inputs,
) -> GradientResult:
    """Returns the gradient of the loss, summed over `batch` and divided by `sample_count`."""
    valid_mask = batch.indices != PADDING
    indices = jnp.where(valid_mask, batch.indices, batch.indices[0])
    inputs, labels = load_inputs(hyperparameters, samples, indices, batch.augmentation_parameters)
    targets = spec.task.encode_targets(labels)
    if hyperparameters.label_smoothing:
        scale, offset = hyperparameters.label_smoothing
        targets = scale * targets + offset

    def compute_mean_loss(params: Any) -> tuple[jax.Array, tuple[Variables, jax.Array]]:
        weights = {name: variables[name] for name in _WEIGHT_COLLECTIONS if name in variables} | {"params": params}
        weights, x = jax.tree.map(lambda leaf: leaf.astype(spec.compute_dtype), (weights, inputs))
        logits, collections = spec.network.apply_training(variables | weights, x, valid_mask, batch.dropout_keys)
        logits = logits.astype(jnp.float32)
        losses = spec.task.compute_loss(logits, targets) * hyperparameters.class_weights[labels]
        loss_sum = jnp.sum(losses, where=valid_mask)
        correct_count = jnp.sum(spec.task.predict_labels(logits) == labels, where=valid_mask, dtype=jnp.float32)
        return loss_sum / sample_count, (get_mutable_collections(collections), jnp.stack([loss_sum, correct_count]))

    gradients, auxiliary = jax.grad(compute_mean_loss, has_aux=True)(variables["params"])
    return GradientResult(gradients, *auxiliary)


def apply_train_step(
    spec: StepSpec,
    state: TrainState,
    hyperparameters: Hyperparameters,
    samples: Samples,
    indices: jax.Array,
    gradient_function: GradientFunction = compute_gradients,
) -> TrainState:
    # The complement of the step keeps these keys distinct from those of the initializers.
    augmentation_key, dropout_key = jax.random.split(
        jax.random.fold_in(jax.random.key(hyperparameters.seed), ~state.step)
    )
    parameters = hyperparameters.augmentation.sample_parameters(augmentation_key, len(indices)).T
    batch = Batch(indices, parameters, jax.random.split(dropout_key, len(indices)))
    sample_count = jnp.sum(indices != PADDING, dtype=jnp.float32)
    result = gradient_function(spec, state.variables, hyperparameters, samples, batch, sample_count)

    params, optimizer = state.variables["params"], hyperparameters.optimizer
    learning_rate = optimizer.compute_learning_rate(state.step / hyperparameters.step_count)
    transformation = optimizer.create_transformation(learning_rate, state.step)
    updates, optimizer_state = transformation.update(result.gradients, state.optimizer_state, params)
    variables = state.variables | result.collections | {"params": optax.apply_updates(params, updates)}
    return TrainState(variables, optimizer_state, state.step + 1, state.metric_sums + result.metric_sums, learning_rate)


def initialize_variables(network: Network, seed: jax.Array) -> Variables:
    return network.init_variables(jax.random.key(seed))


def initialize_state(_: None, variables: Variables, optimizer: Optimizer) -> TrainState:
    optimizer_state = optimizer.create_transformation(0.0).init(variables["params"])
    return TrainState(variables, optimizer_state, jnp.int32(0), jnp.zeros(2), jnp.float32(0))


def get_mutable_collections(variables: Variables) -> Variables:
    return {name: collection for name, collection in variables.items() if name not in _WEIGHT_COLLECTIONS}
