"""Selects the misclassified images and likely label errors that the report shows."""

import numpy as np

from imgclf.scoring.metrics import get_primary_split
from imgclf.scoring.predictions import Predictions

_MAX_ERRORS = 12
_MAX_LABEL_ERRORS_PER_SPLIT = 6
_MIN_PROBABILITY_RATIO = 10


def find_confident_errors(predictions: Predictions) -> np.ndarray:
    """Returns the row indices of the most confident errors in the primary split, or none if that split is "train"."""
    split_indices = predictions.get_split_indices()
    split = get_primary_split(split_indices)
    indices = split_indices[split]
    indices = indices[(predictions.predicted[indices] != predictions.labels[indices]) & (split != "train")]
    # Confidence rounds to 1 before the label probability underflows, so the label probability breaks ties.
    return indices[np.lexsort((predictions.label_probability[indices], -predictions.confidence[indices]))][:_MAX_ERRORS]


def find_likely_label_errors(predictions: Predictions) -> np.ndarray:
    """Returns row indices where confidence exceeds 0.5 and is `_MIN_PROBABILITY_RATIO` times the label probability."""
    split_indices = predictions.get_split_indices()
    if predictions.folds is not None:
        split_indices.pop("train", None)  # The out-of-fold rows cover the same images without overfitting.
    confidence, label_probability = predictions.confidence, predictions.label_probability
    is_candidate = (confidence > 0.5) & (confidence >= _MIN_PROBABILITY_RATIO * label_probability)
    candidates = (indices[is_candidate[indices]] for indices in split_indices.values())
    ranked_indices = (indices[label_probability[indices].argsort(kind="stable")] for indices in candidates)
    return np.concatenate([indices[:_MAX_LABEL_ERRORS_PER_SPLIT] for indices in ranked_indices])
