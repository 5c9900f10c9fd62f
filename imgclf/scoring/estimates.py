"""Linearized statistics, whose variance is computed from the sum of the influence values of each cluster."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from imgclf.scoring.intervals import ALPHA, compute_exact_interval

_TOLERANCE = 1e-12
_AUC_ERROR_WEIGHT = 24  # Set by the simulation in experiments/benchmarks/interval_coverage.py.
_MIN_AUC_SIZE = 4  # A binary sample with a single cluster in one class has a `min_size` below this.


@dataclass(frozen=True)
class Estimate:
    """A statistic from 0 to 1."""

    value: float
    influence: np.ndarray  # Each row's contribution to the estimation error.
    cluster_ids: np.ndarray
    min_size: float  # The effective sample size if all rows of a cluster have the same outcome.
    prior_weight: float  # The weight of `min_size` against the measured variance, which is unreliable with few errors.
    dof: float

    @property
    def pseudo_values(self) -> np.ndarray:
        """One value per row, whose mean has the value and the variance of the statistic."""
        return self.value + len(self.influence) * (self.influence - self.influence.mean())

    def compute_interval(self) -> list[float]:
        """Returns the 95% confidence interval on the logit scale, or the exact interval at a value of 0 or 1."""
        value, unit_variance = self.value, self.value * (1 - self.value)
        if unit_variance < _TOLERANCE:
            return compute_exact_interval(round(value), self.min_size)
        variance = (1 - self.prior_weight) * compute_cluster_variance(self.influence, self.cluster_ids)
        variance += self.prior_weight * unit_variance / self.min_size
        margin = -special.stdtrit(self.dof, ALPHA / 2) * math.sqrt(variance) / unit_variance
        bounds = special.expit(special.logit(value) + np.array([-margin, margin]))
        # Near 0 and 1 the logit interval diverges, so the exact interval of the smallest effective size bounds it.
        min_size = min(self.min_size, unit_variance / variance)
        return bounds.clip(*compute_exact_interval(value, min_size)).tolist()


def compute_cluster_variance(influence: np.ndarray, cluster_ids: np.ndarray) -> float:
    return float((np.bincount(np.unique(cluster_ids, return_inverse=True)[1], influence) ** 2).sum())


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean of `estimates`, with their rows concatenated. Rows with equal cluster IDs remain dependent."""
    value, min_size, prior_weight, dof = np.mean(
        [(estimate.value, estimate.min_size, estimate.prior_weight, estimate.dof) for estimate in estimates], axis=0
    ).tolist()
    influence = np.concatenate([estimate.influence for estimate in estimates]) / len(estimates)
    cluster_ids = np.concatenate([estimate.cluster_ids for estimate in estimates])
    return Estimate(value, influence, cluster_ids, min_size, prior_weight, dof)


def estimate_class_mean(values: np.ndarray, labels: np.ndarray, cluster_ids: np.ndarray) -> Estimate:
    """Returns the unweighted mean of the class means of `values`: the balanced accuracy, if they mark correct rows."""
    class_indices = np.unique(labels, return_inverse=True)[1]
    cluster_indices = np.unique(cluster_ids, return_inverse=True)[1]
    class_sizes = np.bincount(class_indices)
    class_means, class_count = np.bincount(class_indices, values) / class_sizes, len(class_sizes)
    value, row_class_sizes = float(class_means.mean()), class_sizes[class_indices]
    cell_sizes = _count_equal_keys(cluster_indices * class_count + class_indices)
    # A class with a single cluster has no variance estimate, so it contributes its deviation from the other classes.
    is_single_cluster = cell_sizes == row_class_sizes
    deviations = values - np.where(is_single_cluster, value, class_means[class_indices])
    # Dividing by the size without the row's cluster removes the small-sample bias of the variance (CR2).
    other_sizes = np.where(is_single_cluster, row_class_sizes, row_class_sizes - cell_sizes)
    influence = deviations / np.sqrt(row_class_sizes * other_sizes) / class_count
    row_weights = 1 / (row_class_sizes * class_count)
    min_size = 1 / compute_cluster_variance(row_weights, cluster_indices)
    # A class with no errors, or only errors, has a measured variance of 0, however few rows it has.
    error_counts = class_sizes * np.minimum(class_means, 1 - class_means).clip(0)
    prior_weight = float(np.average(1 / (1 + class_count * error_counts), weights=1 / class_sizes))
    return Estimate(value, influence, cluster_ids, min_size, prior_weight, max(min_size - 1, 1))


def estimate_auc(
    probabilities: np.ndarray, labels: np.ndarray, cluster_ids: np.ndarray, class_indices: Sequence[int]
) -> Estimate | None:
    """Returns the mean one-vs-rest ROC AUC of those `class_indices` that have positive and negative rows.

    The variance is DeLong's for independent rows, and sums DeLong's placement values by cluster as Obuchowski's does.
    """
    cluster_indices = np.unique(cluster_ids, return_inverse=True)[1]
    cluster_sizes, class_sizes = np.bincount(cluster_indices), np.bincount(labels, minlength=probabilities.shape[1])
    class_indices = [index for index in class_indices if 0 < class_sizes[index] < len(labels)]
    if not class_indices:
        return None
    values, influence = [], np.zeros(len(labels))
    for class_index in class_indices:
        is_positive = labels == class_index
        placements = _compute_placements(np.ascontiguousarray(probabilities[:, class_index]), is_positive)
        values.append(float(placements[is_positive].mean()))
        positive_sizes = np.bincount(cluster_indices[is_positive], minlength=len(cluster_sizes))
        cluster_class_sizes = np.stack([cluster_sizes - positive_sizes, positive_sizes])
        class_totals = cluster_class_sizes.sum(axis=1, keepdims=True)
        scales = 1 / np.sqrt(class_totals * np.maximum(class_totals - cluster_class_sizes, 1))
        influence += (placements - values[-1]) * scales[is_positive.view(np.int8), cluster_indices]
    value, balanced_estimate = float(np.mean(values)), estimate_class_mean(np.ones(len(labels)), labels, cluster_ids)
    # With one cluster per class, the placement values have no variance within a class.
    has_variance = len(cluster_sizes) > np.count_nonzero(class_sizes) + 1 and balanced_estimate.min_size > _MIN_AUC_SIZE
    prior_weight = (
        1 / (1 + _AUC_ERROR_WEIGHT * balanced_estimate.min_size * min(value, 1 - value)) if has_variance else 1.0
    )
    return Estimate(
        value, influence / len(values), cluster_ids, balanced_estimate.min_size, prior_weight, balanced_estimate.dof
    )


def _compute_placements(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Returns, for each row, the fraction of the opposite class that is ranked correctly against it. Ties count ½."""
    order = scores.argsort()
    sorted_scores, is_sorted_positive = scores[order], is_positive[order]
    tie_indices = np.append(0, (sorted_scores[1:] != sorted_scores[:-1]).cumsum())
    positive_counts = np.bincount(tie_indices, is_sorted_positive)
    negative_counts = np.bincount(tie_indices) - positive_counts
    negatives_below = (negative_counts.cumsum() - negative_counts / 2) / negative_counts.sum()
    positives_above = 1 - (positive_counts.cumsum() - positive_counts / 2) / positive_counts.sum()
    placements = np.empty(len(scores))
    placements[order] = np.where(is_sorted_positive, negatives_below[tie_indices], positives_above[tie_indices])
    return placements


def _count_equal_keys(keys: np.ndarray) -> np.ndarray:
    _, key_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[key_indices]
