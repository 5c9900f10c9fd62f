"""Confusion matrix statistics, as defined by R's caret. Rows are true classes; undefined values are None."""

import numpy as np
from scipy import special


def compute_confusion_matrix(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    cell_indices = labels.astype(np.int64) * class_count + predicted
    return np.bincount(cell_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_cohen_kappa(confusion: np.ndarray) -> float | None:
    sample_count = int(confusion.sum())
    chance_agreement = int(confusion.sum(axis=0) @ confusion.sum(axis=1))
    return _compute_ratio(sample_count * int(confusion.trace()) - chance_agreement, sample_count**2 - chance_agreement)


def compute_mcnemar_p_value(confusion: np.ndarray) -> float | None:
    """Tests `confusion` for symmetry. Returns None if any pair of classes has no errors in either direction."""
    upper_indices = np.triu_indices(len(confusion), 1)
    upper, lower = confusion[upper_indices], confusion.T[upper_indices]
    if not len(upper) or not (upper + lower).all():
        return None
    difference = np.abs(upper - lower)
    if len(confusion) == 2:
        difference = np.maximum(difference - 1, 0)  # Continuity correction.
    return float(special.chdtrc(len(difference), (difference**2 / (upper + lower)).sum()))


def compute_class_metrics(confusion: np.ndarray) -> list[dict[str, float | None]]:
    """Returns the one-vs-rest metrics of each class."""
    counts = np.column_stack([confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)])
    sample_count = int(confusion.sum())
    return [_compute_binary_metrics(sample_count, *class_counts) for class_counts in counts.tolist()]


def _compute_binary_metrics(
    sample_count: int, true_positives: int, support: int, predicted_count: int
) -> dict[str, float | None]:
    true_negatives = sample_count - support - predicted_count + true_positives
    recall, precision = _compute_ratio(true_positives, support), _compute_ratio(true_positives, predicted_count)
    specificity = _compute_ratio(true_negatives, sample_count - support)
    return {
        "n": support,
        "precision": precision,
        "recall": recall,
        "f1": _compute_ratio(2 * true_positives, support + predicted_count),
        "sensitivity": recall,
        "specificity": specificity,
        "positive_predictive_value": precision,
        "negative_predictive_value": _compute_ratio(true_negatives, sample_count - predicted_count),
        "prevalence": support / sample_count,
        "detection_rate": true_positives / sample_count,
        "detection_prevalence": predicted_count / sample_count,
        "balanced_accuracy": None if recall is None or specificity is None else (recall + specificity) / 2,
    }


def _compute_ratio(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
