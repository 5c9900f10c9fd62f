import numpy as np
import pytest
from scipy import stats

from imgclf.scoring.roc_band import compute_roc_band


def generate_scores(rng, sample_count):
    is_positive = np.arange(sample_count) % 2 == 1
    return rng.normal(size=sample_count) + is_positive, is_positive


def test_band_covers_binormal_curve():
    rng, expected = np.random.default_rng(0), stats.norm.cdf(1 + stats.norm.ppf(0.2))
    bands = [compute_roc_band(*generate_scores(rng, 120), np.arange(120)) for _ in range(100)]
    assert 90 <= sum(band["lower"][20] <= expected <= band["upper"][20] for band in bands) <= 99


def test_band_width_matches_asymptotic_variance_for_large_sample():
    band = compute_roc_band(*generate_scores(np.random.default_rng(0), 20_000), np.arange(20_000))
    quantile = stats.norm.ppf(0.2)
    sensitivity, slope = stats.norm.cdf(1 + quantile), stats.norm.pdf(1 + quantile) / stats.norm.pdf(quantile)
    standard_error = np.sqrt((sensitivity * (1 - sensitivity) + slope**2 * 0.2 * 0.8) / 10_000)
    assert band["upper"][20] - band["lower"][20] == pytest.approx(2 * 1.96 * standard_error, rel=0.2)


def test_duplicates_do_not_narrow_band():
    columns = *generate_scores(np.random.default_rng(0), 40), np.arange(40)
    assert compute_roc_band(*(column.repeat(5) for column in columns)) == compute_roc_band(*columns)
