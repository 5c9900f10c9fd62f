"""Detects shortcuts: properties of the image files that predict the label without the image content."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from imgclf.data.dataset import Dataset
from imgclf.data.duplicates.thumbnails import unpack_thumbnails
from imgclf.scoring.estimates import estimate_class_mean
from imgclf.scoring.intervals import compute_independent_units

_FOLD_COUNT = 5
_MAX_IMAGES = 20_000
_MAX_CATEGORIES = 256
_BIN_COUNTS = (2, 4, 16)
# Limits for the balanced accuracy and its lower confidence bound, on a scale from chance (0) to perfect (1).
_MIN_SKILL_SCORE, _MIN_SKILL_BOUND = 0.5, 0.25


def detect_shortcuts(dataset: Dataset) -> list[dict[str, Any]]:
    """Returns the properties whose cross-validated balanced accuracy is far above chance, in descending order."""
    rng = np.random.default_rng(0)
    indices = np.sort(rng.permutation(len(dataset.labels))[:_MAX_IMAGES])
    labels = np.unique(dataset.labels[indices], return_inverse=True)[1]
    cluster_ids = np.unique(compute_independent_units(dataset)[indices], return_inverse=True)[1]
    if not labels.any() or cluster_ids.max() + 1 < _FOLD_COUNT:
        return []
    fold_ids = rng.permutation(cluster_ids.max() + 1)[cluster_ids] % _FOLD_COUNT
    chance, shortcuts = 1 / (labels.max() + 1), []
    row_weights = chance / np.bincount(labels)[labels]
    for name, features in _extract_properties(dataset, indices).items():
        outcomes = [_predict_out_of_fold_labels(keys, labels, fold_ids) == labels for keys in _generate_keys(features)]
        is_correct = max(outcomes, key=row_weights.dot, default=np.zeros(len(labels)))
        if row_weights @ is_correct < chance + _MIN_SKILL_SCORE * (1 - chance):
            continue
        estimate = estimate_class_mean(is_correct.astype(float), labels, cluster_ids)
        if (bounds := estimate.compute_interval())[0] >= chance + _MIN_SKILL_BOUND * (1 - chance):
            scores = {"balanced_accuracy": estimate.value, "balanced_accuracy_ci": bounds, "chance": float(chance)}
            shortcuts.append({"property": name} | scores)
    return sorted(shortcuts, key=lambda shortcut: -shortcut["balanced_accuracy"])


def _extract_properties(dataset: Dataset, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a matrix with one or two columns for each property."""
    if dataset.source_sizes is None or dataset.source_formats is None:
        return {}
    sizes, thumbnails = dataset.source_sizes[indices], unpack_thumbnails(dataset.thumbnails).coarse[indices]
    border = np.hstack([thumbnails[:, 0], thumbnails[:, -1], thumbnails[:, 1:-1, 0], thumbnails[:, 1:-1, -1]])
    return {
        "image_size": sizes,
        "aspect_ratio": sizes[:, :1] / sizes[:, 1:],
        "file_format": np.unique(dataset.source_formats[indices], return_inverse=True)[1][:, None],
        "border": np.column_stack([border.mean(axis=1), border.std(axis=1)]).round(),
    }


def _generate_keys(features: np.ndarray) -> Iterator[np.ndarray]:
    """Yields discretizations of the rows: by their most frequent values, then by quantile bins of each column."""
    if (features == features[0]).all():
        return
    ranks = [np.unique(column, return_inverse=True)[1] for column in features.T]
    _, keys, counts = np.unique(ranks[0] * len(features) + ranks[-1], return_inverse=True, return_counts=True)
    yield np.argsort(-counts, kind="stable").argsort()[keys].clip(max=_MAX_CATEGORIES)
    for bin_count in _BIN_COUNTS:
        quantiles = np.arange(1, bin_count) / bin_count
        bin_indices = [np.digitize(column, np.quantile(column, quantiles), right=True) for column in features.T]
        yield from bin_indices
        if len(bin_indices) > 1:
            yield bin_indices[0] * bin_count + bin_indices[1]


def _predict_out_of_fold_labels(keys: np.ndarray, labels: np.ndarray, fold_ids: np.ndarray) -> np.ndarray:
    """Predicts for each key the class in which it has the highest relative frequency in the other folds."""
    shape = _FOLD_COUNT, keys.max() + 1, labels.max() + 1
    counts = np.bincount(np.ravel_multi_index((fold_ids, keys, labels), shape), minlength=np.prod(shape)).reshape(shape)
    training_counts = counts.sum(axis=0) - counts
    frequencies = training_counts / training_counts.sum(axis=1, keepdims=True).clip(1)
    return frequencies.argmax(axis=2)[fold_ids, keys]
