"""The decision threshold of a binary classifier, and the rules that select it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class OperatingPoint:
    """A row is predicted as the class `positive_index` if the probability of that class is at least its threshold."""

    positive_index: int
    threshold: float  # For the saved model.
    fold_thresholds: tuple[float, ...] = ()  # For the out-of-fold rows of each fold.
    group_level: "OperatingPoint | None" = None  # For the mean probability of a group.

    @classmethod
    def from_metrics(cls, metrics: dict[str, Any]) -> Self | None:
        """Reads the contents of metrics.json. Returns None for a run that predicts the most probable class."""
        if not (record := metrics.get("operating_point")):
            return None
        positive_index = list(metrics["classes"]).index(metrics["positive_class"])
        group_record = record.get("group_level")
        group_level = group_record and cls.from_metrics(metrics | {"operating_point": group_record})
        return cls(positive_index, record["threshold"], tuple(record.get("fold_thresholds", ())), group_level)

    def to_json(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            **({"fold_thresholds": list(self.fold_thresholds)} if self.fold_thresholds else {}),
            **({"group_level": self.group_level.to_json()} if self.group_level else {}),
        }

    def predict_labels(self, probabilities: np.ndarray, folds: np.ndarray | None = None) -> np.ndarray:
        """Returns the class indices for `probabilities`. The comparison is in float32, as in an exported model."""
        thresholds = np.array([self.threshold, *self.fold_thresholds], np.float32)
        row_thresholds = thresholds[folds if folds is not None and self.fold_thresholds else 0]
        is_positive = probabilities[..., self.positive_index].astype(np.float32) >= row_thresholds
        return np.where(is_positive, self.positive_index, 1 - self.positive_index)


def select_threshold(criterion: str, target: float, scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns a threshold halfway between two adjacent `scores`. `is_positive` must contain both True and False.

    "sensitivity" and "specificity" reach at least `target`, and maximize the other rate. "youden" maximizes their sum.
    """
    values, value_indices = np.unique(scores.astype(np.float32), return_inverse=True)
    # Candidate i accepts values[i:], and the last candidate accepts nothing.
    false_negatives = np.append(0, np.bincount(value_indices, is_positive).cumsum())
    true_negatives = np.append(0, np.bincount(value_indices, ~is_positive).cumsum())
    sensitivity = (false_negatives[-1] - false_negatives) / false_negatives[-1]
    specificity = true_negatives / true_negatives[-1]
    is_feasible = {"sensitivity": sensitivity, "specificity": specificity}.get(criterion, np.ones(1)) >= target
    objectives = {"sensitivity": specificity, "specificity": sensitivity}
    objective = objectives.get(criterion, sensitivity + specificity)
    # The small second term breaks ties in favor of the constrained rate.
    candidate_index = int(np.where(is_feasible, objective + 1e-9 * (sensitivity + specificity), -1).argmax())
    if candidate_index == 0:
        return float(values[0] / 2)
    lower = values[candidate_index - 1]
    upper = values[candidate_index] if candidate_index < len(values) else np.float32(1)
    return float(max((lower + upper) / 2, np.nextafter(lower, np.float32(2))))
