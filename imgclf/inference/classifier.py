"""A trained classifier, and batched computation of logits."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.data.preprocessing import Preprocessing
from imgclf.models.network import Network, Variables
from imgclf.runtime.compilation import call_program, compile_program_async
from imgclf.runtime.execution import InferencePlan, plan_inference
from imgclf.runtime.mesh import DeviceMesh
from imgclf.tasks.task import Task


class InputScaling(NamedTuple):
    """Maps stored values to network inputs. Augmentation is applied between the two stages."""

    max_value: Any
    mean: Any
    std: Any

    @classmethod
    def from_preprocessing(cls, preprocessing: Preprocessing) -> "InputScaling":
        return cls(np.float32(255), np.array(preprocessing.mean, np.float32), np.array(preprocessing.std, np.float32))

    def normalize_values(self, values: jax.Array) -> jax.Array:
        return values.astype(jnp.float32) * (1 / self.max_value)

    def standardize_values(self, values: jax.Array) -> jax.Array:
        return (values - self.mean) * (1 / self.std)

    def __call__(self, values: jax.Array) -> jax.Array:
        return self.standardize_values(self.normalize_values(values))


IDENTITY_SCALING = InputScaling(np.float32(1), np.zeros(1, np.float32), np.ones(1, np.float32))


@dataclass(frozen=True)
class Classifier:
    network: Network
    variables: Variables
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    task: Task
    temperature: float = 1.0

    @property
    def scaling(self) -> InputScaling:
        return InputScaling.from_preprocessing(self.preprocessing)

    def compute_logits(self, pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Returns the uncalibrated logits of `pixels[indices]`, where `pixels` is `Dataset.pixels`."""
        if not len(indices):
            return np.zeros((0, len(self.classes)), np.float32)

        def load_inputs(batch_indices: np.ndarray) -> np.ndarray:
            return self.preprocessing.compute_intensities(pixels[batch_indices])

        return compute_outputs(self.network, self.variables, self.scaling, load_inputs, indices)

    def compute_probabilities(self, intensities: np.ndarray) -> np.ndarray:
        """Returns the calibrated probabilities of NHWC images with values from 0 to 255."""
        indices = np.arange(len(intensities))
        logits = compute_outputs(self.network, self.variables, self.scaling, intensities.__getitem__, indices)
        return self.task.compute_probabilities(logits, self.temperature)


def compute_outputs(
    network: Network,
    variables: Variables,
    scaling: InputScaling,
    load_inputs: Callable[[np.ndarray], np.ndarray],
    indices: np.ndarray,
    mesh: DeviceMesh | None = None,
) -> np.ndarray:
    """Applies `network` to `load_inputs(indices)`. `indices` is not empty, and `variables` is replicated on `mesh`."""
    plan = plan_inference(network, mesh)
    batch_shape = (plan.mesh.device_count, plan.batch_size)
    batches = np.resize(indices, (-(-len(indices) // math.prod(batch_shape)), *batch_shape))

    def load_shard(shard_indices: np.ndarray) -> np.ndarray:
        inputs = load_inputs(shard_indices.ravel()).reshape(*shard_indices.shape, *network.input_shape)
        is_full = len(inputs) == plan.batches_per_call
        return inputs if is_full else np.resize(inputs, (plan.batches_per_call, *inputs.shape[1:]))

    outputs: list[Any] = []
    for start_index in range(0, len(batches), plan.batches_per_call):
        chunk = batches[start_index : start_index + plan.batches_per_call]
        inputs = plan.mesh.assemble_array(
            [load_shard(chunk[:, device_index]) for device_index in plan.mesh.local_indices]
        )
        outputs.append(call_program(apply_batches, (network, plan), variables, scaling, inputs, np.int32(len(chunk))))
        if len(outputs) > 2:  # Two pending calls saturate the device, and bound the memory of queued inputs.
            outputs[-3].block_until_ready()
    output_shape = outputs[0].shape[2:]
    chunk_shape = (plan.mesh.device_count, plan.batches_per_call, plan.batch_size, *output_shape)
    chunks = [np.asarray(output).reshape(chunk_shape).swapaxes(0, 1) for output in outputs]
    return np.concatenate(chunks).reshape(-1, *output_shape)[: len(indices)]


def compile_inference_async(
    network: Network, scaling: InputScaling, dtype: np.dtype, mesh: DeviceMesh | None = None
) -> Future:
    """Starts compiling the program that `compute_outputs` calls for inputs of `dtype`."""
    plan = plan_inference(network, mesh)
    shape = plan.batches_per_call, plan.batch_size, *network.input_shape
    batches = plan.mesh.get_global_shapes(jax.ShapeDtypeStruct(shape, dtype), sharded=True)
    variables, scaling, batch_count = plan.mesh.get_global_shapes((network.variable_shapes, scaling, np.int32(0)))
    return compile_program_async(apply_batches, (network, plan), variables, scaling, batches, batch_count)


def apply_batches(
    static_arguments: tuple[Network, InferencePlan],
    variables: Variables,
    scaling: InputScaling,
    batches: Any,
    batch_count: Any,
) -> jax.Array:
    """Applies the network to the first `batch_count` of each device's `batches`."""
    network, plan = static_arguments

    def apply_shard(replicated_arguments: tuple[Variables, InputScaling, jax.Array], batches: jax.Array) -> jax.Array:
        variables, scaling, batch_count = replicated_arguments
        apply_batch = jax.jit(lambda inputs: network.compute_logits(variables, scaling(inputs)))
        if len(batches) == 1:
            return apply_batch(batches[0])[None]
        output = apply_batch.eval_shape(batches[0])
        zeros = jnp.zeros((len(batches), *output.shape), output.dtype)
        return jax.lax.fori_loop(
            0,
            batch_count,
            lambda batch_index, outputs: outputs.at[batch_index].set(apply_batch(batches[batch_index])),
            zeros,
        )

    with jax.default_matmul_precision(plan.matmul_precision):
        outputs = plan.mesh.map_shards(apply_shard)((variables, scaling, batch_count), batches)
    return plan.mesh.constrain_replicated_sharding(outputs)
