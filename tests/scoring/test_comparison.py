import types

import numpy as np
import pytest
from scipy import stats

from imgclf.data.dataset import Partition
from imgclf.scoring.comparison import PairedDesign
from imgclf.scoring.intervals import compute_independent_units

EMPTY = np.arange(0)
DESIGN_NAMES = ["single_split", "five_splits", "ten_folds", "reshuffled_folds", "fixed_folds"]


def create_folds(cluster_ids, fold_count, rng):
    fold_ids = (rng.permutation(cluster_ids.max() + 1) % fold_count)[cluster_ids]
    test_masks = [fold_ids == fold_id for fold_id in range(fold_count)]
    return [Partition(np.flatnonzero(~is_test), EMPTY, np.flatnonzero(is_test)) for is_test in test_masks]


def create_partitions(design_name, cluster_ids, rng):
    if design_name == "single_split":
        return create_folds(cluster_ids, 3, rng)[:1] * 5
    if design_name == "five_splits":
        return [create_folds(cluster_ids, 5, rng)[0] for _ in range(5)]
    if design_name == "fixed_folds":
        return create_folds(cluster_ids, 5, rng) * 4
    fold_count, repeat_count = {"ten_folds": (10, 1), "reshuffled_folds": (5, 4)}[design_name]
    return [fold for _ in range(repeat_count) for fold in create_folds(cluster_ids, fold_count, rng)]


def simulate_sweep(design_name, cluster_size, effect_size, rng, sample_count=600):
    """Simulates two nearest-mean classifiers on independent features, whose signals differ by `effect_size`.

    Training sets overlap between folds. Noise is added per cluster, per sample and per trial.
    """
    cluster_ids, labels = np.arange(sample_count) // cluster_size, rng.permutation(sample_count) % 2 * 2 - 1
    design, is_correct_by_variant = PairedDesign(create_partitions(design_name, cluster_ids, rng), cluster_ids), []
    for mean_signal in (0.3 + effect_size, 0.3):
        signal = mean_signal + 0.1 * rng.normal(size=(sample_count, 1))[cluster_ids]
        features = labels[:, None] * signal + rng.normal(size=(sample_count, 10))
        is_correct = []
        for partition in design.partitions:
            weights = labels[partition.train] @ features[partition.train] / len(partition.train)
            weights += 0.03 * rng.normal(size=10)
            is_correct.append(features[partition.test] @ weights * labels[partition.test] > 0)
        is_correct_by_variant.append(is_correct)
    return design, is_correct_by_variant


def compute_rejection_rate(design_name, cluster_size, effect_size, sweep_count):
    rng = np.random.default_rng(0)
    sweeps = (simulate_sweep(design_name, cluster_size, effect_size, rng) for _ in range(sweep_count))
    return np.mean([design.estimate_difference(*variants).p_value < 0.05 for design, variants in sweeps])


@pytest.mark.parametrize("cluster_size", [1, 20])
@pytest.mark.parametrize("design_name", DESIGN_NAMES)
def test_difference_controls_false_positive_rate(design_name, cluster_size):
    sweep_count = 200
    max_rate = stats.binom.ppf(0.95, sweep_count, 0.05) / sweep_count
    assert compute_rejection_rate(design_name, cluster_size, 0, sweep_count) <= max_rate


@pytest.mark.parametrize("design_name", DESIGN_NAMES)
def test_difference_detects_true_effect(design_name):
    assert compute_rejection_rate(design_name, 1, 0.3, 30) >= 0.8


def test_difference_has_fewer_false_positives_than_uncorrected_t_test():
    rng = np.random.default_rng(0)
    sweeps = [simulate_sweep("single_split", 20, 0, rng) for _ in range(100)]
    uncorrected_p_values = [stats.ttest_rel(*np.mean(variants, axis=2)).pvalue for _, variants in sweeps]
    corrected_p_values = [design.estimate_difference(*variants).p_value for design, variants in sweeps]
    assert np.mean(np.less(uncorrected_p_values, 0.05)) > 0.3
    assert np.mean(np.less(corrected_p_values, 0.05)) < 0.1


@pytest.fixture
def five_fold_results():
    rng = np.random.default_rng(1)
    design = PairedDesign(create_folds(np.arange(500), 5, rng), np.arange(500))
    return design, [rng.random(100) < rate for rate in (0.9, 0.8, 0.95, 0.85, 0.9)], list(rng.random((5, 100)) < 0.6)


def test_difference_matches_nadeau_bengio_t_test(five_fold_results):
    design, variant, baseline = five_fold_results
    deltas = np.mean(variant, axis=1) - np.mean(baseline, axis=1)
    standard_error = np.sqrt((1 / 5 + 100 / 400) * deltas.var(ddof=1))
    difference = design.estimate_difference(variant, baseline)
    assert difference.p_value == pytest.approx(2 * stats.t.sf(deltas.mean() / standard_error, 4))
    assert difference.interval == pytest.approx(stats.t.interval(0.95, 4, deltas.mean(), standard_error))


def test_bonferroni_correction_applies_to_p_value_and_interval(five_fold_results):
    design, variant, baseline = five_fold_results
    unadjusted_p_value = design.estimate_difference(variant, baseline).p_value
    differences = {
        comparison_count: design.estimate_difference(variant, baseline, comparison_count)
        for comparison_count in (1, 2, 5, 20, 100)
    }
    for comparison_count, difference in differences.items():
        assert difference.p_value == pytest.approx(min(1, unadjusted_p_value * comparison_count))
        assert (difference.interval[0] > 0) == (difference.p_value < 0.05)
    assert differences[1].p_value < 0.05 < differences[100].p_value


@pytest.mark.parametrize("seed_count", [1, 50])
def test_identical_trials_do_not_narrow_interval(seed_count):
    design = PairedDesign([Partition(np.arange(40, 400), EMPTY, np.arange(40))] * seed_count, np.arange(400))
    _, interval = design.estimate_accuracy([np.arange(40) > 0] * seed_count)
    assert interval == pytest.approx(stats.binomtest(39, 40).proportion_ci(), abs=0.02)


def test_identical_variants_have_nonzero_interval_width(five_fold_results):
    design, variant, _ = five_fold_results
    difference = design.estimate_difference(variant, variant)
    assert difference.p_value == 1
    assert difference.interval[0] < 0 < difference.interval[1]


@pytest.mark.parametrize(("seed_count", "cluster_ids"), [(1, np.arange(20)), (5, np.arange(20) // 10)])
def test_single_trial_or_cluster_has_no_p_value(seed_count, cluster_ids):
    design = PairedDesign([Partition(np.arange(10), EMPTY, np.arange(10, 20))] * seed_count, cluster_ids)
    difference = design.estimate_difference([np.ones(10, bool)] * seed_count, [np.zeros(10, bool)] * seed_count)
    assert (difference.mean, difference.interval, difference.p_value) == (1, None, None)


def test_variant_selection_pools_seeds_but_not_folds():
    design = PairedDesign(create_folds(np.arange(10), 2, np.random.default_rng(0)) * 2, np.arange(10))
    correct_counts = [[9, 4, 9, 6], [0, 7, 0, 5]]
    is_correct_by_variant = [
        [np.arange(9) < correct_count for correct_count in trial_counts] for trial_counts in correct_counts
    ]
    assert design.select_variants(is_correct_by_variant).tolist() == [0, 1, 0, 1]


def test_independent_units_merge_duplicates_and_video_segments():
    cluster_ids, sequence_ids = np.array([0, 0, *range(2, 12)]), np.array([-1] * 3 + [7] * 9)
    unit_ids = compute_independent_units(types.SimpleNamespace(cluster_ids=cluster_ids, sequence_ids=sequence_ids))
    assert np.unique(unit_ids, return_counts=True)[1].tolist() == [2, 1, 3, 3, 3]
