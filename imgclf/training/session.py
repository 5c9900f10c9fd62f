"""The host state of one model's training: its history, stopping rule and checkpoints."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from imgclf.errors import DivergenceError
from imgclf.models.network import Variables
from imgclf.runtime.checkpoints import CheckpointManager
from imgclf.runtime.compilation import call_program, compile_program_async
from imgclf.runtime.distributed import broadcast_arrays, broadcast_json, is_primary_process
from imgclf.runtime.signals import InterruptFlag
from imgclf.training.problem import TrainingProblem
from imgclf.training.step import TrainState, initialize_state

_STATE_KEYS = ("variables", "optimizer", "step", "sums", "learning_rate")  # The stored names of TrainState's fields.
_HISTORY_KEYS = ("history", "kept_epoch", "train_seconds", "compile_seconds")  # Those of TrainingHistory.


@dataclass
class TrainingHistory:
    records: list[dict[str, Any]] = field(default_factory=list)  # One per completed epoch.
    selected_epoch: int = 0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "TrainingHistory":
        return cls(*(record[key] for key in _HISTORY_KEYS))

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_HISTORY_KEYS, vars(self).values(), strict=True))

    @property
    def best_epoch(self) -> int:
        return min(self.records, key=lambda record: record["validation_loss"])["epoch"]


@dataclass(frozen=True)
class TrainingCallbacks:
    checkpoints: CheckpointManager
    interrupt: InterruptFlag = field(default_factory=InterruptFlag)
    report_progress: Callable[[float, TrainingHistory], None] = lambda completed_epochs, history: None
    last_epoch: int | None = None  # Ends training early without shortening the schedule.


class TrainingSession:
    """Starts from the latest checkpoint, or else from `initial_variables`, whose buffers are donated."""

    def __init__(self, problem: TrainingProblem, callbacks: TrainingCallbacks, initial_variables: Variables) -> None:
        self.problem, self.callbacks = problem, callbacks
        self.last_epoch = callbacks.last_epoch or problem.epoch_count
        best_variables = copy_variables(initial_variables) if problem.keep_best else None
        state = call_program(initialize_state, None, initial_variables, problem.hyperparameters.optimizer, donate=True)
        history = TrainingHistory().to_json()
        template = _serialize_arrays(state, best_variables)
        if is_primary_process() and (checkpoint := callbacks.checkpoints.restore_latest_checkpoint(template)):
            (fields, best_variables), history = checkpoint[0], checkpoint[1]["record"]
            state = TrainState(*(fields[key] for key in _STATE_KEYS))
        # The processes need no shared file system.
        self.state, self.best_variables = broadcast_arrays((state, best_variables))
        self.history = TrainingHistory.from_json(broadcast_json(history))
        self._checkpoint_time = time.perf_counter()
        self._start_time = self._checkpoint_time - self.history.train_seconds

    def is_finished(self) -> bool:
        epoch_count, stopping_epochs = len(self.history.records), self.problem.early_stopping_epochs
        if stopping_epochs and epoch_count and epoch_count - self.history.best_epoch >= stopping_epochs:
            return True
        return epoch_count >= self.last_epoch

    def record_epoch(
        self, metric_sums: Any, learning_rate: float, validation_metrics: dict[str, float], end_time: float
    ) -> None:
        loss, accuracy = (float(total) / len(self.problem.data.partition.train) for total in metric_sums)
        record = {"epoch": len(self.history.records) + 1, "loss": loss, "accuracy": accuracy}
        seconds = round(end_time - self._start_time, 4)
        self.history.records.append(record | {"learning_rate": learning_rate, **validation_metrics, "seconds": seconds})

    def report_step(self, step: int) -> None:
        self.history.train_seconds = time.perf_counter() - self._start_time
        self.callbacks.report_progress(step / self.problem.steps_per_epoch, self.history)

    def is_checkpoint_due(self) -> bool:
        return time.perf_counter() - self._checkpoint_time >= self.problem.checkpoint_seconds

    def save_checkpoint(self) -> None:
        if is_primary_process():
            arrays = _serialize_arrays(self.state, self.best_variables)
            self.callbacks.checkpoints.save_step(int(self.state.step), arrays, {"record": self.history.to_json()})
        self._checkpoint_time = time.perf_counter()

    def create_divergence_error(self) -> DivergenceError:
        return DivergenceError(len(self.history.records) + 1, self.problem.hyperparameters.optimizer.learning_rate)

    def finalize_result(self) -> tuple[Variables, TrainingHistory]:
        """Returns the variables of the selected epoch, and the history."""
        self.history.selected_epoch = self.history.best_epoch if self.problem.keep_best else len(self.history.records)
        self.history.train_seconds = time.perf_counter() - self._start_time
        return self.best_variables or self.state.variables, self.history


def compile_state_async(problem: TrainingProblem) -> TrainState:
    """Starts compiling the state's initializer, and returns the state's shapes."""
    arguments = problem.spec.network.variable_shapes, problem.hyperparameters.optimizer
    compile_program_async(initialize_state, None, *arguments, donate=True)
    return jax.eval_shape(initialize_state, None, *arguments)


def copy_variables(variables: Variables) -> Variables:
    """Returns a copy that stays valid after the original is donated."""
    return jax.device_put(variables, may_alias=False)


def _serialize_arrays(state: TrainState, best_variables: Variables | None) -> Any:
    return dict(zip(_STATE_KEYS, state, strict=True)), best_variables
