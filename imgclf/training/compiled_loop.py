"""The accelerator training loop: many epochs per call, with validation and early stopping on the device.

Several models of equal structure are trained by one `vmap` of the same program.
"""

import functools
import operator
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from imgclf.errors import DivergenceError
from imgclf.inference.classifier import compile_inference_async
from imgclf.models.network import Variables
from imgclf.runtime.compilation import compile_program_async
from imgclf.runtime.execution import PADDING, ExecutionPlan, plan_inference
from imgclf.runtime.signals import TrainingInterrupt
from imgclf.training.gradients import create_gradient_function
from imgclf.training.input_pipeline import ResidentPipeline
from imgclf.training.problem import TrainingProblem
from imgclf.training.session import TrainingCallbacks, TrainingHistory, TrainingSession, compile_state_async
from imgclf.training.step import Hyperparameters, Samples, StepSpec, TrainState, apply_train_step

_SECONDS_PER_CALL = 0.5
_MAX_INDEX_COUNT = 2**22  # Of the batch indices that one call transfers.


class LoopState(NamedTuple):
    train_state: TrainState
    best_variables: Variables | None
    best_loss: Any
    best_epoch: Any
    epoch: Any  # The count of completed epochs.


class LoopInputs(NamedTuple):
    hyperparameters: Hyperparameters
    validation_batches: Any
    last_epoch: Any
    early_stopping_epochs: Any


def apply_epochs(
    spec: StepSpec,
    plan: ExecutionPlan,
    state: LoopState,
    inputs: LoopInputs,
    batches: jax.Array,
    samples: Samples,
    epoch_count: jax.Array,
) -> tuple[LoopState, jax.Array]:
    """Trains on up to `epoch_count` epochs of `batches`, and skips the steps that contain only PADDING.

    Returns a row per epoch: the two metric sums, the learning rate, and the validation loss and accuracy.
    """
    first_epoch, gradient_function = state.epoch, create_gradient_function(plan)

    def apply_step(state: TrainState, indices: jax.Array) -> tuple[TrainState, None]:
        next_train_state = apply_train_step(spec, state, inputs.hyperparameters, samples, indices, gradient_function)
        return _select_tree(indices[0] != PADDING, next_train_state, state), None

    def apply_epoch(carry: tuple[LoopState, jax.Array]) -> tuple[LoopState, jax.Array]:
        state, records = carry
        train_state, _ = jax.lax.scan(apply_step, state.train_state, batches[state.epoch - first_epoch])
        loss, accuracy = _validate_variables(spec, train_state.variables, inputs, samples)
        record = jnp.array([*train_state.metric_sums, train_state.learning_rate, loss, accuracy])
        best_variables, best_loss, best_epoch = _select_tree(
            loss < state.best_loss,
            (state.best_variables and train_state.variables, loss, state.epoch + 1),
            (state.best_variables, state.best_loss, state.best_epoch),
        )
        train_state = train_state._replace(metric_sums=jnp.zeros(2))
        next_state = LoopState(train_state, best_variables, best_loss, best_epoch, state.epoch + 1)
        return next_state, records.at[state.epoch - first_epoch].set(record)

    def is_running(carry: tuple[LoopState, jax.Array]) -> jax.Array:
        state, stopping_epochs = carry[0], inputs.early_stopping_epochs
        is_improving = (stopping_epochs == 0) | (state.epoch - state.best_epoch < stopping_epochs)
        return is_improving & (state.epoch < jnp.minimum(inputs.last_epoch, first_epoch + epoch_count))

    return jax.lax.while_loop(is_running, apply_epoch, (state, jnp.zeros((len(batches), 5))))


def _validate_variables(spec: StepSpec, variables: Variables, inputs: LoopInputs, samples: Samples) -> jax.Array:
    """Returns the mean loss and the accuracy, or zeros if there are no validation samples."""

    def score_batch(indices: jax.Array) -> jax.Array:
        labels, x = samples.labels[indices], inputs.hyperparameters.scaling(samples.inputs[indices])
        logits = spec.network.compute_logits(variables, x).astype(jnp.float32)
        losses = spec.task.compute_loss(logits, spec.task.encode_targets(labels))
        return jnp.stack([losses, spec.task.predict_labels(logits) == labels]).sum(1, where=(indices != PADDING)[None])

    if not inputs.validation_batches.size:
        return jnp.zeros(2)
    return jax.lax.map(score_batch, inputs.validation_batches).sum(0) / jnp.sum(inputs.validation_batches != PADDING)


def _select_tree(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def apply_model_epochs(
    static_arguments: tuple[StepSpec, ExecutionPlan], *arguments: Any
) -> tuple[LoopState, jax.Array]:
    """Applies `apply_epochs` over a leading model axis, which a single model does not have."""
    function = functools.partial(apply_epochs, *static_arguments)
    return (jax.vmap(function, (0, 0, 0, None, None)) if arguments[0].epoch.ndim else function)(*arguments)


def get_program_key(problem: TrainingProblem) -> Hashable:
    """Problems with equal keys and equal `data.inputs` can share a `CompiledTrainer`."""
    structure = jax.tree.structure(problem.hyperparameters)
    return problem.spec, problem.plan, structure, problem.keep_best, len(problem.data.partition.validation) > 0


class CompiledTrainer:
    """Trains one model per problem on one device. The constructor starts compiling the program."""

    def __init__(self, *problems: TrainingProblem) -> None:
        self.problems, (problem, *_) = problems, problems
        self._samples, plan = ResidentPipeline(problem).samples, problem.plan
        epoch_shape = max(problem.steps_per_epoch for problem in problems), plan.batch_size
        max_epoch_count = min(
            max(_MAX_INDEX_COUNT // (len(problems) * epoch_shape[0] * epoch_shape[1]), 1), plan.epochs_per_call
        )
        self._batches_shape = len(problems), max_epoch_count, *epoch_shape
        state_shapes = compile_state_async(problem)
        best_shapes = state_shapes.variables if problem.keep_best else None
        state = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(self._add_model_axis(leaf.shape), leaf.dtype),
            LoopState(state_shapes, best_shapes, np.float32(0), np.int32(0), np.int32(0)),
        )
        batches = jax.ShapeDtypeStruct(self._add_model_axis(self._batches_shape[1:]), np.int32)
        arguments = state, self._create_inputs([0] * len(problems)), batches, self._samples, np.int32(0)
        self.program = compile_program_async(
            apply_model_epochs, (problem.spec, plan), *arguments, donate=True, deterministic=plan.deterministic
        )

    def wait_for_compilation(self) -> None:
        """Waits for the training program and the inference program."""
        network, data = self.problems[0].spec.network, self.problems[0].data
        compile_inference_async(network, data.scaling, data.inputs.dtype).result()
        self.program.result()

    def train_model(
        self, initial_variables: Variables, callbacks: TrainingCallbacks
    ) -> tuple[Variables, TrainingHistory]:
        session = TrainingSession(self.problems[0], callbacks, initial_variables)
        for error in self.train_sessions([session]).values():
            raise error
        return session.finalize_result()

    def train_sessions(self, sessions: Sequence[TrainingSession]) -> dict[int, DivergenceError]:
        """Trains until every session has finished or diverged, and returns the errors by session index."""
        errors: dict[int, DivergenceError] = {}
        state = jax.device_put(self._stack_trees([_create_loop_state(session) for session in sessions]))
        inputs = jax.device_put(self._create_inputs([session.last_epoch for session in sessions]))
        step_indices, epoch_count = [int(session.state.step) for session in sessions], 1
        batches, step_indices = self._create_batches(step_indices, epoch_count)
        next_epoch_count, interrupt = 1, sessions[0].callbacks.interrupt
        unsaved_indices: set[int] = set()  # Includes the sessions that finished after the latest checkpoint.
        while active_indices := [
            session_index
            for session_index, session in enumerate(sessions)
            if session_index not in errors and not session.is_finished()
        ]:
            start_time = time.perf_counter()
            state, records = self.program.result()(state, inputs, batches, self._samples, np.int32(epoch_count))
            batches, step_indices = self._create_batches(step_indices, next_epoch_count)  # Overlaps with the call.
            records = np.asarray(records).reshape(len(sessions), -1, 5)[:, :epoch_count]
            seconds_per_epoch, epoch_count = (time.perf_counter() - start_time) / epoch_count, next_epoch_count
            next_epoch_count = int(np.clip(_SECONDS_PER_CALL / seconds_per_epoch, 1, self._batches_shape[1]))
            for session_index in active_indices:
                session = sessions[session_index]
                if error := _record_epochs(session, records[session_index], start_time, seconds_per_epoch):
                    errors[session_index] = error
            signal_number = interrupt.signal_number
            unsaved_indices = unsaved_indices.union(active_indices).difference(errors)
            if signal_number or all(sessions[session_index].is_checkpoint_due() for session_index in unsaved_indices):
                self._update_sessions(sessions, state)
                while unsaved_indices:
                    sessions[unsaved_indices.pop()].save_checkpoint()
            if signal_number:
                raise TrainingInterrupt(signal_number)
        self._update_sessions(sessions, state)
        return errors

    def _create_inputs(self, last_epochs: Sequence[int]) -> LoopInputs:
        sample_count = max(len(problem.data.partition.validation) for problem in self.problems)
        problem = self.problems[0]
        batch_count = -(-sample_count // max(plan_inference(problem.spec.network).batch_size, problem.plan.batch_size))
        batches_shape = batch_count, -(-sample_count // max(batch_count, 1))
        inputs = []
        for problem, last_epoch in zip(self.problems, last_epochs, strict=True):
            validation_batches, indices = np.full(batches_shape, PADDING, np.int32), problem.data.partition.validation
            validation_batches.flat[: len(indices)] = indices
            limits = np.int32(last_epoch), np.int32(problem.early_stopping_epochs)
            inputs.append(LoopInputs(problem.hyperparameters, validation_batches, *limits))
        return self._stack_trees(inputs)

    def _create_batches(self, step_indices: Sequence[int], epoch_count: int) -> tuple[np.ndarray, list[int]]:
        """Returns each model's batches for `epoch_count` epochs from `step_indices`, and the next step indices."""
        batches, next_step_indices = np.full(self._batches_shape, PADDING, np.int32), []
        for problem, step, model_batches in zip(self.problems, step_indices, batches, strict=True):
            first_epoch, completed_steps = divmod(step, problem.steps_per_epoch)
            for epoch_offset in range(min(epoch_count, problem.epoch_count - first_epoch)):
                epoch_batches = problem.create_epoch_batches(first_epoch + epoch_offset)
                model_batches[epoch_offset, : problem.steps_per_epoch] = epoch_batches
            model_batches[0, :completed_steps] = PADDING
            next_step_indices.append((first_epoch + epoch_count) * problem.steps_per_epoch)
        return batches.reshape(self._add_model_axis(batches.shape[1:])), next_step_indices

    def _update_sessions(self, sessions: Sequence[TrainingSession], state: LoopState) -> None:
        if len(sessions) == 1:
            sessions[0].state, sessions[0].best_variables = state[:2]
            return
        arrays = jax.device_get(state[:2])  # Slicing on the host compiles nothing.
        for session_index, session in enumerate(sessions):
            session.state, session.best_variables = jax.tree.map(operator.itemgetter((session_index, ...)), arrays)

    def _stack_trees(self, trees: Sequence[Any]) -> Any:
        return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(trees))

    def _add_model_axis(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if len(self.problems) == 1 else (len(self.problems), *shape)


def _create_loop_state(session: TrainingSession) -> LoopState:
    state, records = session.state, session.history.records
    if int(state.step) % session.problem.steps_per_epoch == 0:
        state = state._replace(metric_sums=np.zeros(2, np.float32))
    losses = [np.inf, *(record.get("validation_loss", 0) for record in records)]
    best_loss = np.float32(min(losses))
    # The host loop records float64 losses. Rounding up makes the device and the session select the same best epoch.
    if float(best_loss) < min(losses):
        best_loss = np.nextafter(best_loss, np.float32(np.inf))
    return LoopState(state, session.best_variables, best_loss, np.int32(np.argmin(losses)), np.int32(len(records)))


def _record_epochs(
    session: TrainingSession, records: np.ndarray, start_time: float, seconds_per_epoch: float
) -> DivergenceError | None:
    has_validation = len(session.problem.data.partition.validation) > 0
    for epoch_count, (*metric_sums, learning_rate, loss, accuracy) in enumerate(records.tolist(), 1):
        if session.is_finished():
            break
        if not np.isfinite(metric_sums[0] + loss):
            return session.create_divergence_error()
        validation_metrics = {"validation_loss": loss, "validation_accuracy": accuracy} if has_validation else {}
        session.record_epoch(
            metric_sums, learning_rate, validation_metrics, start_time + epoch_count * seconds_per_epoch
        )
    session.report_step(len(session.history.records) * session.problem.steps_per_epoch)
    return None
