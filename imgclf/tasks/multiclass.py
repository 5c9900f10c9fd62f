"""Classification with exactly one label per image."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from imgclf.scoring.calibration import compute_softmax, fit_temperature
from imgclf.scoring.predictions import Predictions


@dataclass(frozen=True)
class MulticlassTask:
    class_count: int

    def encode_targets(self, labels: Any) -> Any:
        return (labels[:, None] == np.arange(self.class_count, dtype=np.int32)[None]).astype(np.float32)

    def compute_class_weights(self, labels: np.ndarray, balance: bool) -> np.ndarray:
        class_counts = np.bincount(labels, minlength=self.class_count)
        weights = (
            len(labels) / np.count_nonzero(class_counts) / np.maximum(class_counts, 1)
            if balance
            else np.ones(len(class_counts))
        )
        return weights.astype(np.float32)

    def compute_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(logits, targets)

    def predict_labels(self, scores: Any) -> Any:
        return scores.argmax(1)

    def apply_activation(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits)

    def compute_probabilities(self, logits: np.ndarray, temperature: float) -> np.ndarray:
        return compute_softmax(logits, temperature)

    def fit_calibration(self, logits: np.ndarray, labels: np.ndarray) -> float:
        return fit_temperature(logits, labels)

    def score_logits(self, logits: np.ndarray, labels: np.ndarray, prefix: str = "") -> dict[str, float]:
        losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
        accuracy = (self.predict_labels(logits) == labels).mean()
        return {f"{prefix}loss": float(losses.mean(dtype=float)), f"{prefix}accuracy": float(accuracy)}

    def compute_metrics(self, predictions: Predictions, positive_class: str) -> dict[str, Any]:
        from imgclf.scoring.metrics import compute_metrics  # Imports SciPy, which `predict` does not need.

        return compute_metrics(predictions, positive_class)
