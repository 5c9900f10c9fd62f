"""Throughput measurements. Each excludes a warm-up, and synchronizes with the devices."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.inference.classifier import compile_inference_async, compute_outputs
from imgclf.models.network import Network, Variables
from imgclf.runtime.compilation import call_program
from imgclf.runtime.execution import PADDING, is_cpu_backend, plan_inference
from imgclf.runtime.mesh import DeviceMesh
from imgclf.training.input_pipeline import is_input_streamed
from imgclf.training.loop import Trainer
from imgclf.training.problem import TrainingData, TrainingProblem
from imgclf.training.step import TrainState, initialize_state, initialize_variables

_MEASUREMENT_COUNT = 5
_TRACED_CALL_COUNT = 3
_INFERENCE_CALL_COUNT = 4

type Rate = dict[str, float]  # The median, minimum and maximum of the measurements, per second.


def measure_rate(work_counts: Iterator[float], seconds: float) -> Rate:
    """Measures the sum of `work_counts` per second, for `seconds` in total after a warm-up."""
    next(work_counts)
    rates = []
    for _ in range(1 + _MEASUREMENT_COUNT):
        start_time, total = time.perf_counter(), next(work_counts)
        while time.perf_counter() - start_time < seconds / _MEASUREMENT_COUNT:
            total += next(work_counts)
        rates.append(total / (time.perf_counter() - start_time))
    return {"median": statistics.median(rates[1:]), "min": min(rates[1:]), "max": max(rates[1:])}


def measure_peak_flops(dtype: str, seconds: float) -> Rate:
    """Measures the FLOP/s of one device on a large matrix product."""
    matrix_size = 1024 if is_cpu_backend() else 8192
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size)).astype(dtype)
    products = (jnp.matmul(matrix, matrix).block_until_ready() for _ in itertools.count())
    return measure_rate((2 * matrix_size**3 for _ in products), seconds)


def count_flops_per_image(network: Network) -> float:
    """Returns XLA's FLOP count for a forward and backward pass."""

    def sum_logits(params: Any, variables: Variables, x: jax.Array) -> jax.Array:
        return network.apply_training(variables | {"params": params}, x, jnp.ones(1, bool), jax.random.key(0))[0].sum()

    shapes, x = network.variable_shapes, jax.ShapeDtypeStruct((1, *network.input_shape), np.float32)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # Other backends count only after compilation.
        costs: Any = jax.jit(jax.value_and_grad(sum_logits)).lower(shapes["params"], shapes, x).cost_analysis()
    return costs["flops"]


def measure_inference(network: Network, data: TrainingData, mesh: DeviceMesh, seconds: float) -> dict[str, Any]:
    """Measures the path from stored pixels to logits on the host."""
    variables = mesh.replicate_arrays(call_program(initialize_variables, network, np.int32(0)))
    start_time = time.perf_counter()
    compile_inference_async(network, data.scaling, data.inputs.dtype, mesh).result()
    compile_seconds, plan = time.perf_counter() - start_time, plan_inference(network, mesh)
    batch_size = mesh.device_count * plan.batch_size
    indices = np.resize(data.partition.train, _INFERENCE_CALL_COUNT * plan.batches_per_call * batch_size)
    arguments = network, variables, data.scaling, data.inputs.__getitem__, indices, mesh
    rate = measure_rate((len(compute_outputs(*arguments)) for _ in itertools.count()), seconds)
    return {"batch_size": batch_size, "compile_seconds": compile_seconds, "images_per_second": rate}


def measure_training(problem: TrainingProblem, seconds: float, trace_directory: Path | None) -> dict[str, Any]:
    """Measures the input pipeline, the step, and both together. `problem` must have epochs for all measurements."""
    start_time, plan = time.perf_counter(), problem.plan
    trainer = Trainer(problem)
    memory_analysis = trainer.program.result().memory_analysis()
    compile_seconds = time.perf_counter() - start_time

    def create_state() -> TrainState:
        variables = call_program(initialize_variables, problem.spec.network, np.int32(0))
        state = call_program(initialize_state, None, variables, problem.hyperparameters.optimizer, donate=True)
        return plan.mesh.replicate_arrays(state)

    with contextlib.closing(trainer.pipeline.iterate_chunks(0)) as chunks:
        image_counts = (int((jax.block_until_ready(chunk).batches != PADDING).sum()) for chunk in chunks)
        input_rate, chunk = measure_rate(image_counts, seconds), next(chunks)
    with contextlib.closing(trainer.iterate_states(create_state(), trainer.pipeline.iterate_chunks(0))) as states:
        total_rate = compute_rate = measure_rate(_count_trained_images(problem, states), seconds)
        if trace_directory:
            with jax.profiler.trace(trace_directory):
                for _ in range(_TRACED_CALL_COUNT):
                    next(states)
    if is_input_streamed(problem):
        states = trainer.iterate_states(create_state(), (chunk for _ in itertools.count()))
        compute_rate = measure_rate(_count_trained_images(problem, states), seconds)
    # CPU batch shards share one memory and one copy of the images.
    replica_count = plan.mesh.device_count if plan.shard_count > 1 else 1
    shared_bytes = (
        memory_analysis.argument_size_in_bytes
        + memory_analysis.output_size_in_bytes
        - 2 * memory_analysis.alias_size_in_bytes
    )
    return {
        "batch_size": plan.batch_size,
        "feed": trainer.pipeline.name,
        "compile_seconds": compile_seconds,
        "images_per_second": total_rate,
        "input_images_per_second": input_rate,
        "compute_images_per_second": compute_rate,
        "limit": "input" if input_rate["median"] < compute_rate["median"] else "compute",
        "step_bytes": shared_bytes
        + replica_count * (memory_analysis.alias_size_in_bytes + memory_analysis.temp_size_in_bytes),
    }


def _count_trained_images(problem: TrainingProblem, states: Iterator[tuple[TrainState, int]]) -> Iterator[int]:
    """Yields the image count of each call, without padding."""
    previous_total = 0
    for _, step in states:
        epoch_count, step_count = divmod(step, problem.steps_per_epoch)
        total = epoch_count * len(problem.data.partition.train) + step_count * problem.plan.batch_size
        yield total - previous_total
        previous_total = total
