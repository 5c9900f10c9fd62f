"""Exact binomial confidence intervals and tests, with an effective sample size for clustered images."""

import math

import numpy as np
from scipy import special

from imgclf.data.dataset import Dataset
from imgclf.data.splits.stratification import group_indices_by_value

ALPHA = 0.05  # The significance level of all tests and confidence intervals.
_CLASS_RATE_PRIOR_WEIGHT = 0.4  # Set by the simulation in experiments/benchmarks/interval_coverage.py.


def compute_exact_interval(accuracy: float, sample_size: float, discreteness: float = 1) -> list[float]:
    """Returns the 95% Clopper–Pearson confidence interval of `accuracy`. `sample_size` may be fractional.

    A `discreteness` below 1 reduces the continuity correction, down to the Jeffreys interval at 0.
    """
    successes, failures = accuracy * sample_size, (1 - accuracy) * sample_size
    min_pseudocount, max_pseudocount = (1 - discreteness) / 2, (1 + discreteness) / 2
    lower = (
        float(special.betaincinv(successes + min_pseudocount, failures + max_pseudocount, ALPHA / 2))
        if successes
        else 0.0
    )
    upper = (
        float(special.betaincinv(successes + max_pseudocount, failures + min_pseudocount, 1 - ALPHA / 2))
        if failures
        else 1.0
    )
    return [lower, upper]


def compute_binomial_p_value(accuracy: float, sample_size: float, null_rate: float) -> float:
    """Returns the probability of at least `accuracy` in `sample_size` trials with success probability `null_rate`."""
    successes, failures = accuracy * sample_size, (1 - accuracy) * sample_size
    return float(special.betainc(successes, failures + 1, null_rate)) if successes else 1.0


def compute_independent_units(dataset: Dataset) -> np.ndarray:
    """Returns each image's sampling unit ID. A unit is a cluster, or about √n consecutive frames of n in a video."""
    segment_ids = np.arange(len(dataset.cluster_ids))
    for frame_indices in group_indices_by_value(dataset.sequence_ids):
        segment_length = math.isqrt(len(frame_indices))
        segment_ids[frame_indices] = frame_indices[np.arange(len(frame_indices)) // segment_length * segment_length]
    _, first_indices, cluster_indices = np.unique(dataset.cluster_ids, return_index=True, return_inverse=True)
    return segment_ids[first_indices][cluster_indices]


def estimate_proportion(successes: np.ndarray, cluster_ids: np.ndarray) -> tuple[list[float], float]:
    """Returns the 95% confidence interval of the mean of `successes`, from 0 to 1, and the effective sample size."""
    effective_size = compute_effective_size(*_count_successes_by_cluster(successes, cluster_ids))
    return compute_exact_interval(float(successes.mean()), effective_size), effective_size


def compute_class_rate_interval(successes: np.ndarray, cluster_ids: np.ndarray) -> list[float]:
    """Returns the 95% confidence interval of a rate such as sensitivity, whose denominator has few clusters.

    The full continuity correction would exceed the nominal coverage, so it decreases with the fraction of the
    variance that is between clusters. That fraction is 1 for independent images and for duplicates.
    """
    rate, (cluster_sizes, success_counts) = float(successes.mean()), _count_successes_by_cluster(successes, cluster_ids)
    within_variance = float((success_counts * (1 - success_counts / cluster_sizes)).sum()) / len(successes)
    discreteness = (1 - within_variance / (rate * (1 - rate))) ** 4 if within_variance else 1
    return compute_exact_interval(
        rate, compute_effective_size(cluster_sizes, success_counts, _CLASS_RATE_PRIOR_WEIGHT), discreteness
    )


def compute_effective_size(cluster_sizes: np.ndarray, correct_counts: np.ndarray, prior_weight: float = 1) -> float:
    """Returns the effective sample size (Korn and Graubard) from the jackknife variance of accuracy over clusters.

    Unlike a percentile bootstrap, the resulting interval keeps its coverage at 100% accuracy and with few clusters.
    """
    cluster_count = len(cluster_sizes)
    sample_count = int(cluster_sizes.sum())
    correct_count = float(correct_counts.sum())
    if cluster_count in (1, sample_count):
        return float(cluster_count)
    variance = (cluster_count - 1) * ((correct_count - correct_counts) / (sample_count - cluster_sizes)).var()
    # With few errors the measured design effect is unreliable, so it is averaged with the maximum design effect
    # (an intracluster correlation of 1), which has the weight of `prior_weight` errors.
    error_count = max(sample_count - correct_count, 0)
    weight = min(correct_count, error_count)
    measured_effect = variance * sample_count**3 / (correct_count * error_count) if weight else 0.0
    max_effect = (cluster_sizes**2).sum() / sample_count
    design_effect = (weight * measured_effect + prior_weight * max_effect) / (weight + prior_weight)
    t_correction = (special.stdtrit(sample_count - 1, ALPHA / 2) / special.stdtrit(cluster_count - 1, ALPHA / 2)) ** 2
    return float(max(sample_count / max(design_effect, 1) * t_correction, sample_count / max_effect))


def _count_successes_by_cluster(successes: np.ndarray, cluster_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cluster_indices = np.unique(cluster_ids, return_inverse=True)[1]
    return np.bincount(cluster_indices), np.bincount(cluster_indices, successes)
