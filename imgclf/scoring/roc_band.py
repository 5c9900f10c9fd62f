"""A pointwise confidence band of a ROC curve, from a bootstrap of clusters."""

import numpy as np

from imgclf.scoring.intervals import ALPHA

_REPLICATE_COUNT = 500
_MAX_BLOCKS = 500  # Further clusters are merged at random. The merged blocks remain independent.
_MAX_THRESHOLDS = 500
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)


def compute_roc_band(scores: np.ndarray, is_positive: np.ndarray, cluster_ids: np.ndarray) -> dict[str, list] | None:
    """Returns the 95% percentile interval of the true positive rate at each of 101 false positive rates.

    Returns None if a class has fewer than 2 clusters, or if all bootstrap samples give the same curve.
    """
    rng, cluster_indices = np.random.default_rng(0), np.unique(cluster_ids, return_inverse=True)[1]
    cluster_count = int(cluster_indices.max()) + 1
    block_count = min(cluster_count, _MAX_BLOCKS)
    block_indices = rng.permutation(cluster_count)[cluster_indices] % block_count
    if min(len(np.unique(block_indices[mask])) for mask in (is_positive, ~is_positive)) < 2:
        return None
    thresholds = np.unique(np.sort(scores)[:: len(scores) // _MAX_THRESHOLDS + 1])
    # Bin 0 is empty, and starts each curve at the origin.
    bin_count, bin_indices = len(thresholds) + 1, len(thresholds) + 1 - thresholds.searchsorted(scores, "right")
    weights = rng.multinomial(block_count, np.full(block_count, 1 / block_count), _REPLICATE_COUNT).astype(np.float32)

    def count_accepted_samples(mask: np.ndarray) -> np.ndarray:
        counts = np.bincount((block_indices * bin_count + bin_indices)[mask], minlength=block_count * bin_count)
        return (weights @ counts.reshape(block_count, bin_count).astype(np.float32)).cumsum(axis=1, dtype=float)

    curves = [
        np.interp(_FALSE_POSITIVE_RATES, false_positives / false_positives[-1], true_positives / true_positives[-1])
        for true_positives, false_positives in zip(
            count_accepted_samples(is_positive), count_accepted_samples(~is_positive), strict=True
        )
        if true_positives[-1] and false_positives[-1]
    ]
    lower, upper = np.quantile(curves, [ALPHA / 2, 1 - ALPHA / 2], axis=0).round(4).tolist()
    if lower == upper:
        return None
    return {"false_positive_rate": _FALSE_POSITIVE_RATES.round(2).tolist(), "lower": lower, "upper": upper}
