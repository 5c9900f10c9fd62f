import numpy as np
import pytest
from scipy import stats

from imgclf.scoring.intervals import compute_binomial_p_value, compute_effective_size, compute_exact_interval


@pytest.mark.parametrize(("successes", "sample_size"), [(0, 1), (1, 1), (0, 20), (7, 20), (20, 20), (99_000, 100_000)])
def test_interval_and_p_value_match_scipy_binomial_test(successes, sample_size):
    accuracy, expected_interval = successes / sample_size, stats.binomtest(successes, sample_size).proportion_ci()
    assert compute_exact_interval(accuracy, sample_size) == pytest.approx(list(expected_interval))
    for null_rate in (0.3, 1.0):
        expected_p_value = stats.binom.sf(successes - 1, sample_size, null_rate)
        assert compute_binomial_p_value(accuracy, sample_size, null_rate) == pytest.approx(expected_p_value)


@pytest.mark.parametrize("cluster_count", [3, 10, 40])
@pytest.mark.parametrize(("accuracy", "correlation"), [(0.7, 0.001), (0.7, 0.5), (0.95, 0.1)])
def test_clustered_interval_has_nominal_coverage(cluster_count, accuracy, correlation):
    rng, concentration = np.random.default_rng(0), 1 / correlation - 1
    is_covered = []
    for _ in range(400):
        cluster_sizes = rng.integers(5, 60, cluster_count)
        rates = rng.beta(accuracy * concentration, (1 - accuracy) * concentration, cluster_count)
        correct_counts = rng.binomial(cluster_sizes, rates)
        effective_size = compute_effective_size(cluster_sizes, correct_counts)
        low, high = compute_exact_interval(correct_counts.sum() / cluster_sizes.sum(), effective_size)
        is_covered.append(low <= accuracy <= high)
    assert np.mean(is_covered) > 0.92


def test_effective_size_is_near_sample_count_without_correlation():
    cluster_sizes = np.full(500, 20)
    assert (
        8_500 < compute_effective_size(cluster_sizes, np.random.default_rng(0).binomial(cluster_sizes, 0.8)) <= 10_000
    )


def test_effective_size_equals_cluster_count_at_perfect_accuracy():
    assert compute_effective_size(np.full(8, 50), np.full(8, 50)) == 8


def test_effective_size_of_single_cluster_is_one():
    assert compute_effective_size(np.array([50]), np.array([40])) == 1
