"""The base class of the procedures that fit a classifier."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from imgclf.config import is_linear_probe
from imgclf.data.dataset import Dataset, Partition, SplitPlan
from imgclf.errors import DivergenceError, OutOfMemoryError, UserError, is_memory_error
from imgclf.inference.classifier import Classifier
from imgclf.models.network import Network
from imgclf.models.registry import build_network
from imgclf.runtime.execution import select_convolution_backend
from imgclf.runtime.mesh import get_device_memory_bytes
from imgclf.tasks.task import create_task
from imgclf.training.optimizers import Optimizer
from imgclf.training.problem import TrainingProblem
from imgclf.training.session import TrainingCallbacks, TrainingHistory
from imgclf.training.step import initialize_state

_MAX_STEP_COUNT = 2**31 - 1


class VmappableTraining(NamedTuple):
    problem: TrainingProblem
    classifier: Classifier  # Without variables.


class Estimator(abc.ABC):
    """Fits classifiers for one resolved config."""

    def __init__(self, config: ConfigDict, class_count: int) -> None:
        self.config, self.task = config, create_task(class_count)
        self.network = build_network(config, class_count, select_convolution_backend())

    @abc.abstractmethod
    def describe_model(self) -> str:
        """Returns a sentence that states what will be trained."""

    @abc.abstractmethod
    def summarize_fit(self, history: TrainingHistory, fold_histories: Sequence[TrainingHistory]) -> dict[str, Any]:
        """Returns the entry `model` of metrics.json."""

    @property
    def fitted_parameter_count(self) -> int:
        return self.network.parameter_count

    @abc.abstractmethod
    def _fit_model(
        self, dataset: Dataset, partition: Partition, callbacks: TrainingCallbacks
    ) -> tuple[Classifier, TrainingHistory]: ...

    def fit_classifier(
        self, dataset: Dataset, partition: Partition, callbacks: TrainingCallbacks
    ) -> tuple[Classifier, TrainingHistory]:
        """Fits on `partition.train`, and validates on `partition.validation`. The test samples are not used."""
        with translate_memory_errors(self.config):
            classifier, history = self._fit_model(dataset, partition, callbacks)
        self.check_variables_finite(classifier, history)
        return classifier, history

    def check_variables_finite(self, classifier: Classifier, history: TrainingHistory) -> None:
        """Detects divergence in the last update, after which no loss was computed."""
        if not all(np.isfinite(np.vdot(leaf, leaf)) for leaf in map(np.asarray, jax.tree.leaves(classifier.variables))):
            raise DivergenceError(len(history.records), self.config.optimizer.learning_rate)

    def prepare_vmappable_training(self, dataset: Dataset, partition: Partition) -> VmappableTraining | None:
        """Returns `fit_classifier` as one compiled loop from random initialization, if it has that form."""
        return None

    def validate_config(self, split_plan: SplitPlan) -> None:
        """Rejects a config that cannot be trained, before anything is allocated or written."""
        config, sample_count = self.config, len(split_plan.final.train)
        for key in () if is_linear_probe(config) else ("train.patience", "train.keep_best"):
            if config[key] and not all(
                len(partition.validation) for partition in split_plan.folds or [split_plan.final]
            ):
                raise UserError(
                    f"{key}={config[key]} requires validation images, but the validation set is empty. "
                    f"Increase split.validation, or unset {key}."
                )
        steps_per_epoch = -(-sample_count // config.train.batch_size)
        if config.train.epochs * steps_per_epoch > _MAX_STEP_COUNT:
            raise UserError(
                f"train.epochs={config.train.epochs} overflows the int32 step counter at {steps_per_epoch:,} steps per "
                f"epoch; set train.epochs to at most {_MAX_STEP_COUNT // steps_per_epoch:,}."
            )
        required_bytes, device_bytes = self._estimate_state_bytes(sample_count), get_device_memory_bytes()
        if required_bytes > device_bytes:
            raise UserError(
                f"Training {self.network.parameter_count:,} parameters requires over {required_bytes / 1e9:,.0f} GB, "
                f"and the device has {device_bytes / 1e9:,.0f} GB. Lower data.size or model.dense, or add layers to "
                "model.filters."
            )

    def precompute_features(
        self, dataset: Dataset, partition: Partition, report_progress: Callable[[int, int], None]
    ) -> None:
        """Fills the caches that all folds share. `report_progress` receives the completed and total image counts."""
        return

    def select_trainable_layers(self, network: Network) -> Network | None:
        """Returns `network` with its untrained layers frozen, or None if this estimator takes no gradient steps."""
        return network

    def get_weights_fingerprint(self) -> str | None:
        """Identifies the initial weights, if the user's code or file determines them."""
        return self.network.init_fingerprint if self.config.model.module else None

    def estimate_trial_bytes(self, dataset: Dataset) -> float:
        """Estimates the memory of the training state and a batch's activations."""
        _, height, width, _ = dataset.pixels.shape
        activation_bytes = (
            32 * self.config.train.batch_size * height * width * max(self.config.model.filters, default=1)
        )
        return 16 * self.network.parameter_count + activation_bytes

    def list_benchmark_notes(self, sample_count: int) -> list[str]:
        """Returns the ways in which `bench` differs from `train`."""
        return []

    def _estimate_state_bytes(self, sample_count: int) -> int:
        """Counts the parameters, their gradient, the optimizer state and the copy for train.keep_best."""
        params = self.network.variable_shapes["params"]
        optimizer_state = jax.eval_shape(
            initialize_state, None, {"params": params}, Optimizer.from_config(self.config)
        ).optimizer_state
        copies = [params] * (2 + self.config.train.keep_best)
        return 4 * sum(leaf.size for leaf in jax.tree.leaves((copies, optimizer_state)))


@contextlib.contextmanager
def translate_memory_errors(config: ConfigDict) -> Iterator[None]:
    """Replaces XLA's allocation failure by an error that names the settings which reduce memory."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if not is_memory_error(error):
            raise
        suggestions = [
            f"raise train.accumulation (now {config.train.accumulation})",
            f"lower train.batch_size (now {config.train.batch_size}) or data.size",
            *["set train.precision=bfloat16"] * (config.train.precision != "bfloat16"),
            *["set data.feed=tfdata"] * (config.data.feed != "tfdata"),
        ]
        if is_linear_probe(config):
            suggestions = ["lower data.size"]
        raise OutOfMemoryError(
            f"The device ran out of memory. To reduce memory usage: {'; '.join(suggestions)}."
        ) from error
