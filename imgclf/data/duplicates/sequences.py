"""Detection of numbered files that are consecutive video frames."""

import re
from collections.abc import Sequence

import numpy as np

from imgclf.data.duplicates.signatures import compute_distances
from imgclf.data.splits.stratification import group_indices_by_value

_PREFIX_PATTERN = re.compile(r"(.*[/#])?[^\d/#]*(?=\d[^/#]*$)")
_MIN_SERIES_LENGTH = 12
_MIN_UNPOOLED_LENGTH = 60  # Shorter series are pooled by class for the significance test.
_MAX_SAMPLED_FRAMES = 300
_DISTANT_FRAME_COUNT = 8
_MIN_SEQUENCE_SCORE, _MIN_VIDEO_SCORE = 0.66, 0.88  # Thresholds on the mean of `_compute_order_scores`.


def assign_series_ids(paths: Sequence[str], labels: np.ndarray) -> np.ndarray:
    """Returns one id per class, directory and file name prefix before the first digit; -1 for names without a digit."""
    prefixes = map(_PREFIX_PATTERN.match, paths)
    keys = [prefix and (prefix[0], label) for prefix, label in zip(prefixes, labels.tolist(), strict=True)]
    series_ids: dict[tuple[str, int], int] = {}
    return np.array([series_ids.setdefault(key, len(series_ids)) if key else -1 for key in keys], int)


def detect_sequences(
    series_ids: np.ndarray, labels: np.ndarray, thumbnails: np.ndarray, is_original: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `series_ids` of ordered sequences, and of the subset that are continuous videos; -1 elsewhere.

    Only samples in the mask `is_original` are scored, because identical files are often adjacent too.
    """
    pools: dict[tuple[str, int], list[np.ndarray]] = {}
    for series in group_indices_by_value(np.where(is_original, series_ids, -1)):
        if len(series) >= _MIN_UNPOOLED_LENGTH:
            pools["series", series_ids[series[0]]] = [series]
        elif len(series) >= _MIN_SERIES_LENGTH:
            pools.setdefault(("class", labels[series[0]]), []).append(series)
    series_scores = np.zeros(series_ids.max() + 2)  # The last element is for id -1.
    for pool in pools.values():
        scores = np.concatenate([_compute_order_scores(series, thumbnails) for series in pool])
        if scores.mean() >= 0.5 + 1.3 / len(scores) ** 0.5:  # More than four standard errors above a random order.
            series_scores[[series_ids[series[0]] for series in pool]] = scores.mean()
    scores = series_scores[series_ids]
    return np.where(scores >= _MIN_SEQUENCE_SCORE, series_ids, -1), np.where(scores >= _MIN_VIDEO_SCORE, series_ids, -1)


def compute_adjacent_distances(thumbnails: np.ndarray, series_ids: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Returns, for both samples of each pair, the distance to the nearest adjacent file that is not in the pair."""
    order = np.argsort(series_ids, kind="stable")
    is_consecutive = (np.diff(series_ids[order]) == 0) & (series_ids[order[1:]] >= 0)
    previous_indices, next_indices = order[:-1][is_consecutive], order[1:][is_consecutive]
    adjacency = np.full((len(series_ids), 2), -1)
    adjacency[next_indices, 0], adjacency[previous_indices, 1] = previous_indices, next_indices
    adjacent_indices = adjacency[pairs]
    distances = compute_distances(thumbnails, pairs[..., None], adjacent_indices)
    return np.where((adjacent_indices < 0) | (adjacent_indices == pairs[:, ::-1, None]), np.inf, distances).min(axis=2)


def _compute_order_scores(series: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Returns, for evenly spaced files of `series`, the fraction of distant files that differ more than the next."""
    frame_indices = np.arange(0, len(series) - 1, -(-len(series) // _MAX_SAMPLED_FRAMES))[:, None]
    offsets = np.linspace(0.2 * len(series), 0.8 * len(series), _DISTANT_FRAME_COUNT).astype(int)
    targets = (frame_indices + np.append(1, offsets)) % len(series)
    distances = compute_distances(thumbnails, series[frame_indices], series[targets])
    return (distances[:, :1] < distances[:, 1:]).mean(axis=1)
