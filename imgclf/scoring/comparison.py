"""Paired significance tests between variants that were evaluated on the same trials."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from imgclf.data.dataset import Partition
from imgclf.scoring.intervals import ALPHA, compute_effective_size, compute_exact_interval

TrialArrays = Sequence[np.ndarray]  # One array per trial, with one value per test or validation image.


@dataclass(frozen=True)
class Difference:
    """A difference in a metric. `interval` and `p_value` are Bonferroni-corrected; None means no variance estimate."""

    mean: float
    interval: list[float] | None = None
    p_value: float | None = None
    unadjusted_p_value: float | None = None


@dataclass(frozen=True)
class PairedDesign:
    """The trials common to all variants: one partition per seed and fold."""

    partitions: Sequence[Partition]
    cluster_ids: np.ndarray  # Images with equal IDs are not statistically independent.

    @functools.cached_property
    def split_ids(self) -> np.ndarray:
        """The split ID of each trial. Trials with the same test set have equal IDs."""
        keys = [np.sort(partition.test).tobytes() for partition in self.partitions]
        split_ids: dict[bytes, int] = {}
        return np.array([split_ids.setdefault(key, len(split_ids)) for key in keys])

    @functools.cached_property
    def cluster_count(self) -> int:
        return len(np.unique(self.cluster_ids[self._test_indices]))

    @functools.cached_property
    def _test_indices(self) -> np.ndarray:
        return np.concatenate([partition.test for partition in self.partitions])

    def estimate_accuracy(self, is_correct: TrialArrays) -> tuple[float, list[float]]:
        """Returns the accuracy pooled over all trials, and the 95% confidence interval that `train` would give."""
        pooled_scores = np.concatenate(is_correct)
        accuracy = float(pooled_scores.mean())
        unique_indices, inverse, test_counts = np.unique(self._test_indices, return_inverse=True, return_counts=True)
        cluster_indices = np.unique(self.cluster_ids[unique_indices], return_inverse=True)[1]
        # Averaging per image counts an image once, however many trials test it.
        correct_counts = np.bincount(cluster_indices, np.bincount(inverse, pooled_scores) / test_counts)
        effective_size = compute_effective_size(np.bincount(cluster_indices), correct_counts)
        return accuracy, compute_exact_interval(accuracy, effective_size)

    def estimate_difference(self, scores: TrialArrays, baseline: TrialArrays, comparison_count: int = 1) -> Difference:
        """Returns the mean of `scores` minus that of `baseline`, corrected for `comparison_count` tests.

        A score is an image's correctness for accuracy, and otherwise its pseudo-value of the metric.
        """
        deltas = [values.astype(float) - reference for values, reference in zip(scores, baseline, strict=True)]
        mean = float(np.concatenate(deltas).mean())
        # Bonett and Price's adjustment adds one discordant pair per direction, which keeps the variance positive.
        estimates = self._estimate_variances(deltas, added_variance=2 / len(np.unique(self._test_indices)) ** 2)
        return create_difference(mean, estimates, comparison_count)

    def select_variants(self, scores_by_variant: Sequence[TrialArrays]) -> np.ndarray:
        """Returns, for each trial, the index of the variant with the highest validation score on its split.

        The validation images of one fold are test images of other folds, so pooling folds would leak test data.
        """
        totals = [np.bincount(self.split_ids, list(map(np.sum, trials))) for trials in scores_by_variant]
        return np.argmax(np.round(totals, 6), axis=0)[self.split_ids]

    def _estimate_variances(self, values: TrialArrays, added_variance: float = 0) -> list[tuple[float, float]]:
        """Returns (variance, degrees of freedom) estimates for the mean of `values`. Callers use the worst case."""
        if len(values) < 2 or self.cluster_count < 2:
            return []
        pooled_scores, trial_indices = np.concatenate(values), np.repeat(np.arange(len(values)), list(map(len, values)))
        image_variance, image_dof = _compute_jackknife_variance(pooled_scores, self.cluster_ids[self._test_indices])
        image_variance += added_variance
        # Nadeau and Bengio's correction: overlapping training sets bias the variance between splits downward.
        test_ratio = len(pooled_scores) / sum(len(partition.train) for partition in self.partitions)
        if self.split_ids.max() == 0:
            # The seed variance on one test set excludes its sampling variance, so add them (Welch–Satterthwaite).
            seed_variance, seed_dof = _compute_jackknife_variance(pooled_scores, trial_indices)
            image_variance *= 1 + test_ratio
            variance = image_variance + seed_variance
            denominator = image_variance**2 / image_dof + seed_variance**2 / seed_dof
            return [(variance, variance**2 / denominator)] if denominator else []
        split_variance, split_dof = _compute_jackknife_variance(pooled_scores, self.split_ids[trial_indices])
        return [(split_variance * (1 + test_ratio * (split_dof + 1)), split_dof), (image_variance, image_dof)]


def create_difference(mean: float, variances: Sequence[tuple[float, float]], comparison_count: int) -> Difference:
    """Applies the most conservative of the t-tests given by the (variance, degrees of freedom) pairs `variances`."""
    if not (standard_errors := [(variance**0.5, dof) for variance, dof in variances if variance]):
        return Difference(mean)
    margin = max(
        float(-special.stdtrit(dof, ALPHA / 2 / comparison_count) * standard_error)
        for standard_error, dof in standard_errors
    )
    p_value = max(float(2 * special.stdtr(dof, -abs(mean) / standard_error)) for standard_error, dof in standard_errors)
    interval = [max(mean - margin, -1.0), min(mean + margin, 1.0)]
    return Difference(mean, interval, min(p_value * comparison_count, 1.0), p_value)


def _compute_jackknife_variance(values: np.ndarray, unit_ids: np.ndarray) -> tuple[float, int]:
    """Returns the variance of the mean of `values` and its degrees of freedom, for independent sampling units."""
    _, unit_indices, unit_sizes = np.unique(unit_ids, return_inverse=True, return_counts=True)
    unit_sums = np.bincount(unit_indices, values)
    leave_one_out_means = (unit_sums.sum() - unit_sums) / (len(values) - unit_sizes)
    return float((len(unit_sizes) - 1) * leave_one_out_means.var()), len(unit_sizes) - 1
