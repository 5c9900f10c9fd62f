"""The host training loop: compiled runs of steps within an epoch, with validation and checkpoints between them."""

import contextlib
import math
import time
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from imgclf.inference.classifier import compile_inference_async, compute_outputs
from imgclf.models.network import Variables
from imgclf.runtime.compilation import compile_program_async
from imgclf.runtime.distributed import compute_global_max
from imgclf.runtime.execution import ExecutionPlan
from imgclf.runtime.signals import TrainingInterrupt
from imgclf.training.compiled_loop import CompiledTrainer
from imgclf.training.gradients import create_gradient_function
from imgclf.training.input_pipeline import BatchChunk, create_input_pipeline, is_input_streamed
from imgclf.training.problem import TrainingProblem
from imgclf.training.session import (
    TrainingCallbacks,
    TrainingHistory,
    TrainingSession,
    compile_state_async,
    copy_variables,
)
from imgclf.training.step import Hyperparameters, Samples, StepSpec, TrainState, apply_train_step

# Amortizes the overhead of a call, and keeps progress and interrupts responsive. It does not affect results.
_SECONDS_PER_CALL = 0.25


def apply_train_steps(
    static_arguments: tuple[StepSpec, ExecutionPlan],
    state: TrainState,
    hyperparameters: Hyperparameters,
    samples: Samples,
    batches: jax.Array,
    step_count: jax.Array,
) -> TrainState:
    """Trains on the first `step_count` rows of `batches`."""
    spec, plan = static_arguments

    def apply_step(step_index: Any, state: TrainState) -> TrainState:
        return apply_train_step(
            spec, state, hyperparameters, samples, batches[step_index], create_gradient_function(plan)
        )

    state = apply_step(0, state) if len(batches) == 1 else jax.lax.fori_loop(0, step_count, apply_step, state)
    return plan.mesh.constrain_replicated_sharding(state)


class Trainer:
    """Trains one model. The constructor starts compiling the training program."""

    def __init__(self, problem: TrainingProblem) -> None:
        self.problem, self.pipeline = problem, create_input_pipeline(problem)
        plan, inputs, shard_size = problem.plan, problem.data.inputs, self.pipeline.shard_size
        self._hyperparameters = plan.mesh.replicate_arrays(problem.hyperparameters)
        self._batches = np.zeros((plan.steps_per_call, plan.batch_size), np.int32)
        self._steps_per_call = 1
        samples = Samples(
            jax.ShapeDtypeStruct((shard_size, *inputs.shape[1:]), inputs.dtype),
            jax.ShapeDtypeStruct((shard_size,), np.int32),
        )
        self.program = compile_program_async(
            apply_train_steps,
            (problem.spec, plan),
            plan.mesh.get_global_shapes(compile_state_async(problem)),
            self._hyperparameters,
            plan.mesh.get_global_shapes(samples, sharded=True),
            self._batches,
            np.int32(0),
            donate=True,
            deterministic=plan.deterministic,
        )

    def wait_for_compilation(self) -> None:
        """Waits for the training program, and for the inference programs on one device and on the validation mesh."""
        network, data = self.problem.spec.network, self.problem.data
        meshes = [None, self.problem.plan.mesh] if len(data.partition.validation) else [None]
        programs = [compile_inference_async(network, data.scaling, data.inputs.dtype, mesh) for mesh in meshes]
        for program in (*programs, self.program):
            program.result()

    def train_model(
        self, initial_variables: Variables, callbacks: TrainingCallbacks
    ) -> tuple[Variables, TrainingHistory]:
        """Trains from the latest checkpoint, or else from `initial_variables`, whose buffers are donated."""
        session, mesh = TrainingSession(self.problem, callbacks, initial_variables), self.problem.plan.mesh
        chunks = self.pipeline.iterate_chunks(int(session.state.step))
        with contextlib.closing(self.iterate_states(mesh.replicate_arrays(session.state), chunks)) as states:
            while not session.is_finished():
                state, step = next(states)
                session.state = mesh.get_local_replica(state)
                metric_sums = np.asarray(state.metric_sums)
                if not math.isfinite(metric_sums[0]):
                    raise session.create_divergence_error()
                if step % self.problem.steps_per_epoch == 0:
                    validation_metrics = self._validate_model(session, state)
                    session.record_epoch(
                        metric_sums, float(state.learning_rate), validation_metrics, time.perf_counter()
                    )
                    if self.problem.keep_best and session.history.best_epoch == len(session.history.records):
                        session.best_variables = copy_variables(session.state.variables)
                session.report_step(step)
                signal_number = compute_global_max(callbacks.interrupt.signal_number)
                if signal_number or session.is_checkpoint_due():
                    session.save_checkpoint()
                if signal_number:
                    raise TrainingInterrupt(signal_number)
        return session.finalize_result()

    def iterate_states(self, state: TrainState, chunks: Generator[BatchChunk]) -> Generator[tuple[TrainState, int]]:
        """Yields the state and its step after each device call. The next call donates that state's buffers."""
        program, step = self.program.result(), int(state.step)
        with contextlib.closing(chunks):
            chunk = next(chunks, None)
            while chunk:
                if step % self.problem.steps_per_epoch == 0:
                    state = state._replace(metric_sums=np.zeros(2, np.float32))
                step_count = min(compute_global_max(self._steps_per_call), len(chunk.batches))
                self._batches[:step_count], remaining_batches = chunk.batches[:step_count], chunk.batches[step_count:]
                start_time = time.perf_counter()
                state = program(state, self._hyperparameters, chunk.samples, self._batches, np.int32(step_count))
                # The transfer of the next chunk overlaps with the call.
                chunk = chunk._replace(batches=remaining_batches) if len(remaining_batches) else next(chunks, None)
                state.metric_sums.block_until_ready()
                seconds_per_step = (time.perf_counter() - start_time) / step_count
                self._steps_per_call = int(min(max(_SECONDS_PER_CALL / seconds_per_step, 1), len(self._batches)))
                step += step_count
                yield state, step

    def _validate_model(self, session: TrainingSession, state: TrainState) -> dict[str, float]:
        spec, data, mesh = self.problem.spec, self.problem.data, self.problem.plan.mesh
        if not len(indices := data.partition.validation):
            return {}
        logits = compute_outputs(spec.network, state.variables, data.scaling, data.inputs.__getitem__, indices, mesh)
        if not np.isfinite(logits).all():
            raise session.create_divergence_error()
        return spec.task.score_logits(logits, data.labels[indices], "validation_")


def uses_compiled_loop(problem: TrainingProblem) -> bool:
    return problem.plan.epochs_per_call > 0 and not is_input_streamed(problem)


def create_trainer(problem: TrainingProblem) -> Trainer | CompiledTrainer:
    return CompiledTrainer(problem) if uses_compiled_loop(problem) else Trainer(problem)
