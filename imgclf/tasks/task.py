"""The interface of a classification task."""

from typing import Any, Protocol

import jax
import numpy as np

from imgclf.scoring.predictions import Predictions
from imgclf.tasks.multiclass import MulticlassTask


class Task(Protocol):
    """Interprets logits. Implementations are hashable, because a task is a static argument of compiled programs."""

    @property
    def class_count(self) -> int: ...

    def encode_targets(self, labels: Any) -> Any:
        """Returns a float32 vector of `class_count` values per sample, as a NumPy or JAX array like `labels`."""

    def compute_class_weights(self, labels: np.ndarray, balance: bool) -> np.ndarray:
        """Returns the loss weight of each class, with a mean of 1 over `labels`."""

    def compute_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the loss of each sample."""

    def predict_labels(self, scores: Any) -> Any:
        """Returns the labels for logits or probabilities."""

    def apply_activation(self, logits: jax.Array) -> jax.Array:
        """Returns probabilities inside a traced program."""

    def compute_probabilities(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        """Returns calibrated probabilities on the host."""

    def fit_calibration(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """Returns the temperature that fits these held-out samples."""

    def score_logits(self, logits: np.ndarray, labels: np.ndarray, prefix: str = "") -> dict[str, float]:
        """Returns the metrics of an epoch record, with `prefix` before each name."""

    def compute_metrics(self, predictions: Predictions, positive_class: str) -> dict[str, Any]:
        """Returns the entries of metrics.json for each split."""


def create_task(class_count: int) -> Task:
    return MulticlassTask(class_count)
