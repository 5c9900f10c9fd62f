"""Wrappers of a gradient function that split the batch as an `ExecutionPlan` specifies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from imgclf.models.cpu.barriers import optimization_barrier
from imgclf.models.network import Variables
from imgclf.runtime.execution import PADDING, ExecutionPlan
from imgclf.training.step import (
    Batch,
    GradientFunction,
    GradientResult,
    StepSpec,
    compute_gradients,
    get_mutable_collections,
    load_inputs,
)


def create_gradient_function(plan: ExecutionPlan) -> GradientFunction:
    """Returns a function that equals `compute_gradients` up to rounding."""
    if plan.shard_count > 1:
        function = _shard_gradients(_accumulate_gradients(compute_gradients), plan)
    else:
        # Each device gathers from its own samples; XLA partitions the remainder, so batch norm spans the devices.
        load_shards = plan.mesh.map_shards(load_inputs)
        function = _accumulate_gradients(functools.partial(compute_gradients, load_inputs=load_shards))

    def split_batch(
        spec: StepSpec, variables: Any, hyperparameters: Any, samples: Any, batch: Batch, sample_count: Any
    ) -> Any:
        positions = plan.batch_positions.T
        batch = jax.tree.map(lambda array: array[positions], batch)
        batch = batch._replace(indices=jnp.where(positions == PADDING, PADDING, batch.indices))
        return function(spec, variables, hyperparameters, samples, batch, sample_count)

    return split_batch


def _accumulate_gradients(function: GradientFunction) -> GradientFunction:
    """Sums `function` over axis 1 of the batch, which indexes microbatches."""

    def sum_batches(
        spec: StepSpec, variables: Any, hyperparameters: Any, samples: Any, batch: Batch, sample_count: Any
    ) -> Any:
        def apply_microbatch(microbatch_index: Any, collections: Variables) -> GradientResult:
            microbatch = jax.tree.map(lambda array: array[:, microbatch_index], batch)
            return function(spec, variables | collections, hyperparameters, samples, microbatch, sample_count)

        def add_microbatch(microbatch_index: jax.Array, total: GradientResult) -> GradientResult:
            result = apply_microbatch(microbatch_index, total.collections)
            gradients = jax.tree.map(jnp.add, total.gradients, result.gradients)
            return GradientResult(gradients, result.collections, total.metric_sums + result.metric_sums)

        if batch.indices.shape[1] == 1:
            return apply_microbatch(0, {})
        zeros = jax.tree.map(jnp.zeros_like, variables["params"])
        # The last batch of an epoch can have empty microbatches, whose batch statistics would be undefined.
        microbatch_count = jnp.sum(batch.indices[0] != PADDING)
        initial_total = GradientResult(zeros, get_mutable_collections(variables), jnp.zeros(2))
        return jax.lax.fori_loop(0, microbatch_count, add_microbatch, initial_total)

    return sum_batches


def _shard_gradients(function: GradientFunction, plan: ExecutionPlan) -> GradientFunction:
    """Sums `function` over shards of axis 0 of the batch: in parallel on a mesh, or else sequentially."""

    def sum_shards(
        spec: StepSpec, variables: Any, hyperparameters: Any, samples: Any, batch: Batch, sample_count: Any
    ) -> Any:
        def apply_shard(replicated_arguments: tuple, samples: Any, shard: Batch) -> GradientResult:
            # The barriers prevent fusion, which would make the parallel and sequential forms round differently.
            variables, hyperparameters, sample_count = replicated_arguments
            shard = optimization_barrier(shard)
            return optimization_barrier(function(spec, variables, hyperparameters, samples, shard, sample_count))

        replicated_arguments = variables, hyperparameters, sample_count
        if plan.mesh.device_count > 1:
            return optimization_barrier(
                plan.mesh.map_shards(apply_shard, reduce=True)(replicated_arguments, samples, batch)
            )
        shards = jax.tree.map(lambda array: array.reshape(plan.shard_count, -1, *array.shape[1:]), batch)
        jitted_function = jax.jit(lambda shard: apply_shard(replicated_arguments, samples, shard))
        zeros = jax.tree.map(jnp.zeros_like, jitted_function.eval_shape(jax.tree.map(lambda array: array[0], shards)))
        total, _ = jax.lax.scan(
            lambda total, shard: (jax.tree.map(jnp.add, total, jitted_function(shard)), None), zeros, shards
        )
        return optimization_barrier(total)

    return sum_shards
