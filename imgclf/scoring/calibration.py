"""Temperature scaling and calibration metrics."""

from typing import Any

import numpy as np

from imgclf.scoring.ranking import downsample_curve

# With fewer correct or incorrect predictions, fitting often raises the test loss; see docs/results.md.
_MIN_OUTCOME_COUNT = 10
_MAX_TEMPERATURE = 20.0
_BIN_COUNT = 10
_CONFIDENCE_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def compute_softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Returns the float32 softmax of `logits / temperature` over the last axis."""
    scaled_logits = np.asarray(logits, np.float32) / np.float32(temperature)
    scaled_logits -= scaled_logits.max(axis=-1, keepdims=True)
    np.exp(scaled_logits, out=scaled_logits)
    scaled_logits /= scaled_logits.sum(axis=-1, keepdims=True)
    return scaled_logits


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the temperature that minimizes the log loss of held-out `logits`, or 1 if the sample is too small."""
    logits = np.asarray(logits, np.float32)
    error_count = (logits.argmax(axis=1) != labels).sum()
    if min(error_count, len(labels) - error_count) < _MIN_OUTCOME_COUNT:
        return 1.0
    margins = logits - logits[np.arange(len(labels)), labels][:, None]
    # The loss is convex in 1/temperature, and its derivative is the expected margin, so bisect on that sign.
    low, high = 1 / _MAX_TEMPERATURE, _MAX_TEMPERATURE
    while high / low > 1.001:
        midpoint = (low * high) ** 0.5
        is_overconfident = (compute_softmax(margins, midpoint) * margins).sum(dtype=np.float64) > 0
        low, high = (midpoint, high) if is_overconfident else (low, midpoint)
    return round((low * high) ** 0.5, 4)


def compute_reliability(confidence: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Returns the confidence and accuracy of each non-empty equal-width bin, and the expected calibration error."""
    bin_indices = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    _, bin_indices, bin_sizes = np.unique(bin_indices, return_inverse=True, return_counts=True)
    confidence_sums, correct_counts = np.bincount(bin_indices, confidence), np.bincount(bin_indices, is_correct)
    return {
        "mean_confidence": float(confidence_sums.sum() / len(confidence)),
        "calibration_error": float(np.abs(confidence_sums - correct_counts).sum() / len(confidence)),
        "reliability": {
            "n": bin_sizes.tolist(),
            "confidence": (confidence_sums / bin_sizes).tolist(),
            "accuracy": (correct_counts / bin_sizes).tolist(),
        },
    }


def compute_coverage(confidence: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
    """Returns the accuracy of predictions at or above a confidence threshold, at fixed thresholds and as a curve."""
    _, ranks, tie_counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    accepted_counts, correct_counts = tie_counts.cumsum(), np.bincount(ranks, is_correct).cumsum()
    curve = downsample_curve(coverage=accepted_counts / len(is_correct), accuracy=correct_counts / accepted_counts)
    thresholds = []
    for threshold in _CONFIDENCE_THRESHOLDS:
        is_accepted_correct = is_correct[confidence >= threshold]
        accuracy = float(is_accepted_correct.mean()) if len(is_accepted_correct) else None
        thresholds.append({"confidence": threshold, "n": len(is_accepted_correct), "accuracy": accuracy})
    return {"thresholds": thresholds, "coverage": curve}
