"""Ranking metrics: one-vs-rest ROC and precision–recall curves, and top-k accuracy."""

import numpy as np

_MAX_CURVE_POINTS = 200
_TOP_K_VALUES = (2, 3, 5)


def compute_curve_areas(scores: np.ndarray, is_positive: np.ndarray) -> dict[str, float | None]:
    """Returns the ROC AUC and average precision of `scores`, given the binary labels `is_positive`."""
    if not is_positive.any():
        return {"roc_auc": None, "average_precision": None}
    true_positives, false_positives = _count_positives(scores, is_positive)
    step_indices, precision = _compute_precision_steps(true_positives, false_positives)
    recall = true_positives / true_positives[-1]
    return {
        "roc_auc": float(np.trapezoid(recall, false_positives / false_positives[-1])) if false_positives[-1] else None,
        "average_precision": float(np.diff(true_positives)[step_indices] @ precision / true_positives[-1]),
    }


def compute_curves(scores: np.ndarray, is_positive: np.ndarray) -> dict[str, dict[str, list[float]]]:
    """Returns downsampled ROC and precision–recall curves. `is_positive` must contain both True and False."""
    true_positives, false_positives = _count_positives(scores, is_positive)
    step_indices, precision = _compute_precision_steps(true_positives, false_positives)
    recall = true_positives / true_positives[-1]
    # The precision–recall curve is a step function, so that its area equals the average precision.
    step_edges = np.column_stack([recall[step_indices], recall[step_indices + 1]]).ravel()
    return {
        "roc": downsample_curve(false_positive_rate=false_positives / false_positives[-1], true_positive_rate=recall),
        "precision_recall": downsample_curve(recall=step_edges, precision=precision.repeat(2)),
    }


def compute_top_k_accuracy(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Returns the fraction of `labels` among the k most probable classes, for each k below the class count."""
    class_indices = np.arange(probabilities.shape[1])
    label_probability = probabilities[np.arange(len(labels)), labels][:, None]
    # As in argmax, the lower class index ranks first in a tie.
    precedes_in_tie = (probabilities == label_probability) & (class_indices < labels[:, None])
    label_ranks = ((probabilities > label_probability) | precedes_in_tie).sum(axis=1)
    return {str(k): float((label_ranks < k).mean()) for k in _TOP_K_VALUES if k < len(class_indices)}


def downsample_curve(**axes: np.ndarray) -> dict[str, list[float]]:
    """Returns the coordinates in `axes` as lists of at most `_MAX_CURVE_POINTS`, evenly spaced by arc length."""
    points = np.column_stack(list(axes.values())).astype(float)
    if len(points) > _MAX_CURVE_POINTS:
        arc_lengths = np.append(0, np.abs(np.diff(points, axis=0)).sum(axis=1).cumsum())
        # Keeping both endpoints of each sampled segment preserves the corners of long steps.
        end_indices = np.searchsorted(arc_lengths, np.linspace(0, arc_lengths[-1], _MAX_CURVE_POINTS // 2))
        points = points[np.union1d(np.maximum(end_indices - 1, 0), end_indices)]
    return dict(zip(axes, points.round(5).T.tolist(), strict=True))


def _count_positives(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns true and false positive counts for descending thresholds: just above and at each positive's score."""
    thresholds = np.unique(scores[is_positive])[::-1]

    def count_accepted_samples(values: np.ndarray) -> np.ndarray:
        values = np.sort(values)
        rejected_counts = np.column_stack(
            [values.searchsorted(thresholds, "right"), values.searchsorted(thresholds, "left")]
        )
        return np.concatenate([[0], len(values) - rejected_counts.ravel(), [len(values)]])

    true_positives = count_accepted_samples(scores[is_positive])
    return true_positives, count_accepted_samples(scores) - true_positives


def _compute_precision_steps(true_positives: np.ndarray, false_positives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the threshold indices after which recall increases, and the precision after each increase."""
    step_indices = np.flatnonzero(np.diff(true_positives))
    return step_indices, true_positives[step_indices + 1] / (true_positives + false_positives)[step_indices + 1]
