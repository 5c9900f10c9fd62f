"""Device-resident and tf.data input pipelines. Both yield the same batches, starting from any step."""

import functools
import math
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from imgclf.data.tensorflow_import import import_tensorflow
from imgclf.runtime.distributed import compute_global_max
from imgclf.runtime.execution import PADDING
from imgclf.training.problem import TrainingProblem
from imgclf.training.step import Samples

_CHUNK_BYTES = 2**24
_READER_COUNT = 4
_PREFETCH_CHUNK_COUNT = 2


class BatchChunk(NamedTuple):
    """Consecutive steps of one epoch. Each row of `batches` holds indices into a device's shard of `samples`."""

    samples: Samples
    batches: np.ndarray


class InputPipeline(Protocol):
    name: str  # The value of data.feed.
    shard_size: int  # The sample count of a chunk on each device.

    def iterate_chunks(self, step: int) -> Generator[BatchChunk]:
        """Yields the batches from `step` to the end of the last epoch."""


class ResidentPipeline:
    """Every device stores all samples, so only indices are transferred."""

    name = "resident"

    def __init__(self, problem: TrainingProblem) -> None:
        self._problem, mesh = problem, problem.plan.mesh
        inputs, labels = np.asarray(problem.data.inputs), problem.data.labels.astype(np.int32)
        if problem.plan.shard_count > 1:
            # CPU devices alias a buffer with JAX's alignment, and copy any other.
            inputs = np.asarray(jax.device_put(inputs))
        self.shard_size = len(labels)
        self.samples = Samples(*(mesh.assemble_array([array] * len(mesh.local_indices)) for array in (inputs, labels)))

    def iterate_chunks(self, step: int) -> Generator[BatchChunk]:
        first_epoch, skipped_steps = divmod(step, self._problem.steps_per_epoch)
        for epoch_index in range(first_epoch, self._problem.epoch_count):
            yield BatchChunk(self.samples, self._problem.create_epoch_batches(epoch_index)[skipped_steps:])
            skipped_steps = 0


class StreamingPipeline:
    """tf.data prefetches chunks in parallel. A process reads only the samples of its own devices."""

    name = "tfdata"

    def __init__(self, problem: TrainingProblem) -> None:
        self._problem, self._tf, plan = problem, import_tensorflow(), problem.plan
        self._create_epoch_batches = functools.lru_cache(2)(problem.create_epoch_batches)
        # The batch positions of each device, and the offset of each position on its device.
        self._positions = np.array([shard.ravel() for shard in np.hsplit(plan.batch_positions, plan.mesh.device_count)])
        device_batch_size, valid_mask = self._positions.shape[1], self._positions != PADDING
        self._offsets = np.empty(plan.batch_size, int)
        self._offsets[self._positions[valid_mask]] = np.nonzero(valid_mask)[1]
        self._chunk_steps = min(
            max(_CHUNK_BYTES // (device_batch_size * _get_sample_bytes(problem)), 1), problem.steps_per_epoch
        )
        self.shard_size = self._chunk_steps * device_batch_size

    def iterate_chunks(self, step: int) -> Generator[BatchChunk]:
        tf, problem = self._tf, self._problem
        chunks_per_epoch = -(-problem.steps_per_epoch // self._chunk_steps)
        epoch_index, epoch_step = divmod(step, problem.steps_per_epoch)
        first_chunk, skipped_steps = divmod(epoch_step, self._chunk_steps)
        dtypes = (tf.as_dtype(problem.data.inputs.dtype), tf.int32, tf.int32)

        @tf.autograph.experimental.do_not_convert
        def read_chunk(chunk_index: Any) -> Any:
            arguments = chunk_index // chunks_per_epoch, chunk_index % chunks_per_epoch
            return tf.numpy_function(self._read_chunk, arguments, dtypes, stateful=False)

        indices = tf.data.Dataset.range(
            epoch_index * chunks_per_epoch + first_chunk, problem.epoch_count * chunks_per_epoch
        )
        chunks = indices.map(read_chunk, num_parallel_calls=_READER_COUNT, deterministic=True)
        for *arrays, batches in chunks.prefetch(_PREFETCH_CHUNK_COUNT).as_numpy_iterator():
            yield BatchChunk(Samples(*map(problem.plan.mesh.assemble_array, arrays)), batches[skipped_steps:])
            skipped_steps = 0

    def _read_chunk(self, epoch_index: int, chunk_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the inputs and labels of each local device, and the batches as indices into them."""
        batches = self._create_epoch_batches(int(epoch_index))[chunk_index * self._chunk_steps :][: self._chunk_steps]
        data, local_positions = self._problem.data, self._positions[self._problem.plan.mesh.local_indices]
        inputs = np.zeros((len(local_positions), self.shard_size, *data.inputs.shape[1:]), data.inputs.dtype)
        labels = np.zeros((len(local_positions), self.shard_size), np.int32)
        for device_index, positions in enumerate(local_positions):
            indices = np.where(positions == PADDING, PADDING, batches[:, positions])
            indices = np.where(indices == PADDING, batches[:, :1], indices).ravel()
            inputs[device_index, : len(indices)] = data.inputs[indices]
            labels[device_index, : len(indices)] = data.labels[indices]
        shard_indices = local_positions.shape[1] * np.arange(len(batches))[:, None] + self._offsets
        return inputs, labels, np.where(batches == PADDING, PADDING, shard_indices).astype(np.int32)


def is_input_streamed(problem: TrainingProblem) -> bool:
    if problem.input_mode != "auto":
        return problem.input_mode == StreamingPipeline.name
    dataset_bytes = len(problem.data.labels) * _get_sample_bytes(problem)
    return bool(compute_global_max(dataset_bytes > problem.plan.max_resident_bytes))


def create_input_pipeline(problem: TrainingProblem) -> InputPipeline:
    return StreamingPipeline(problem) if is_input_streamed(problem) else ResidentPipeline(problem)


def _get_sample_bytes(problem: TrainingProblem) -> int:
    return math.prod(problem.data.inputs.shape[1:]) * problem.data.inputs.dtype.itemsize
