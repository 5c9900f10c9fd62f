import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from experiments.benchmarks.interval_coverage import Scenario, measure_coverage
from imgclf.data.dataset import Partition
from imgclf.scoring.comparison import PairedDesign
from imgclf.scoring.estimates import compute_cluster_variance, estimate_auc
from imgclf.scoring.metrics import compute_metrics
from imgclf.scoring.paired_runs import compare_predictions
from imgclf.scoring.predictions import Predictions

LABELS = np.repeat([0, 1], [180, 120])


def create_binary_predictions(seed=0, labels=LABELS, **fields):
    """The scores are rounded, so that they contain ties."""
    scores = special.expit(1.4 * (labels - 0.5) + np.random.default_rng(seed).normal(size=len(labels))).round(2)
    paths, splits = tuple(map(str, range(len(labels)))), np.full(len(labels), "test")
    return Predictions(("no", "yes"), paths, splits, labels, np.column_stack([1 - scores, scores]), **fields)


def compute_delong_covariance(*predictions):
    """Implements the definition of DeLong et al. (1988), over all pairs of a positive and a negative row."""
    scores = np.array([run_predictions.probabilities[:, 1] for run_predictions in predictions])
    kernel = (np.sign(scores[:, LABELS == 1, None] - scores[:, None, LABELS == 0]) + 1) / 2
    return np.cov(kernel.mean(axis=2)) / kernel.shape[1] + np.cov(kernel.mean(axis=1)) / kernel.shape[2]


def test_auc_variance_and_interval_match_delong():
    predictions = create_binary_predictions()
    estimate = estimate_auc(predictions.probabilities, LABELS, predictions.unit_ids, [1])
    auc = metrics.roc_auc_score(LABELS, predictions.probabilities[:, 1])
    variance = compute_delong_covariance(predictions)
    assert (estimate.value, compute_cluster_variance(estimate.influence, estimate.cluster_ids)) == pytest.approx(
        (auc, variance)
    )
    expected = special.expit(stats.norm.interval(0.95, special.logit(auc), variance**0.5 / auc / (1 - auc)))
    assert compute_metrics(predictions)["test"]["positive"]["roc_auc_ci"] == pytest.approx(expected, abs=1e-3)


def test_paired_auc_difference_matches_delong():
    runs = [create_binary_predictions(seed) for seed in (0, 1)]
    baseline, variant = compare_predictions(runs, "yes")
    standard_error = ([-1, 1] @ compute_delong_covariance(*runs) @ [-1, 1]) ** 0.5
    expected = stats.norm.interval(0.95, variant["roc_auc"] - baseline["roc_auc"], standard_error)
    assert variant["differences"]["roc_auc"]["interval"] == pytest.approx(expected, abs=5e-4)


def test_class_rates_of_independent_images_have_exact_binomial_intervals():
    scores = compute_metrics(create_binary_predictions())["test"]
    (true_negatives, false_positives), (false_negatives, true_positives) = scores["confusion"]
    for key, successes, failures in (
        ("sensitivity_ci", true_positives, false_negatives),
        ("specificity_ci", true_negatives, false_positives),
        ("positive_predictive_value_ci", true_positives, false_positives),
        ("negative_predictive_value_ci", true_negatives, false_negatives),
    ):
        assert scores["positive"][key] == pytest.approx(
            stats.binomtest(successes, successes + failures).proportion_ci()
        )


def test_multiclass_intervals_match_bootstrap():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 600, p=[0.5, 0.3, 0.2])
    probabilities = special.softmax(rng.normal(size=(600, 3)) + 1.5 * np.eye(3)[labels], axis=1)
    scores = compute_metrics(Predictions(tuple("abc"), ("",) * 600, np.full(600, "test"), labels, probabilities))[
        "test"
    ]
    predicted, samples = probabilities.argmax(axis=1), rng.integers(600, size=(200, 600))
    for actual, compute_statistic in (
        (
            scores["kappa_ci"],
            lambda row_indices: metrics.cohen_kappa_score(labels[row_indices], predicted[row_indices]),
        ),
        (
            scores["balanced_accuracy_ci"],
            lambda row_indices: metrics.balanced_accuracy_score(labels[row_indices], predicted[row_indices]),
        ),
        (
            scores["macro"]["f1_ci"],
            lambda row_indices: metrics.f1_score(labels[row_indices], predicted[row_indices], average="macro"),
        ),
        (
            scores["macro"]["roc_auc_ci"],
            lambda row_indices: metrics.roc_auc_score(
                labels[row_indices], probabilities[row_indices], multi_class="ovr"
            ),
        ),
    ):
        values = list(map(compute_statistic, samples))
        assert actual[1] - actual[0] == pytest.approx(3.92 * np.std(values), rel=0.15)
        assert np.mean(actual) == pytest.approx(np.mean(values), abs=0.01)


def test_duplicates_do_not_narrow_intervals():
    original = create_binary_predictions(cluster_ids=np.arange(len(LABELS)))
    expected, actual = (
        compute_metrics(original.select_rows(original.unit_ids.repeat(repeat_count)))["test"]
        for repeat_count in (1, 12)
    )
    for expected_scores, actual_scores in ((expected, actual), (expected["positive"], actual["positive"])):
        for key in (key for key in expected_scores if key.endswith("_ci")):
            assert actual_scores[key] == pytest.approx(expected_scores[key], abs=3e-3), key


def test_perfect_predictions_have_intervals_of_nonzero_width():
    labels = np.arange(20) % 2
    scores = compute_metrics(Predictions(("no", "yes"), ("",) * 20, np.full(20, "test"), labels, np.eye(2)[labels]))[
        "test"
    ]
    for key, bounds in (scores | scores["positive"]).items():
        assert not key.endswith("_ci") or 0.5 < bounds[0] < 0.9 < bounds[1] == 1, key


def test_auc_interval_is_continuous_near_one():
    labels, scores = np.repeat([0, 1], 30), np.linspace(0, 1, 60)
    scores[[29, 30]] = scores[[30, 29]]
    estimate = estimate_auc(np.column_stack([1 - scores, scores]), labels, np.arange(60), [1])
    assert estimate.compute_interval()[0] == pytest.approx(stats.binomtest(60, 60).proportion_ci().low, abs=0.01)


def test_constant_classifier_has_wide_balanced_accuracy_interval():
    labels, probabilities = np.arange(20) % 2, np.tile([0.9, 0.1], (20, 1))
    scores = compute_metrics(Predictions(("no", "yes"), ("",) * 20, np.full(20, "test"), labels, probabilities))["test"]
    assert scores["balanced_accuracy_ci"][1] >= (1 + stats.binomtest(0, 10).proportion_ci().high) / 2


def test_clustered_intervals_have_nominal_coverage():
    coverage = measure_coverage(Scenario(subject_count=30, correlation=0.5, auc=0.8), 400)
    assert {name: rate for name, rate in coverage.items() if not 0.93 <= rate <= 0.98} == {}


def test_sweep_and_run_give_equal_accuracy_intervals():
    predictions = create_binary_predictions(cluster_ids=np.arange(len(LABELS)) // 4)
    folds = np.split(np.arange(len(LABELS)), 5)
    partitions = [Partition(np.setdiff1d(np.arange(len(LABELS)), fold), fold[:0], fold) for fold in folds]
    _, interval = PairedDesign(partitions, predictions.cluster_ids).estimate_accuracy(
        np.split(predictions.predicted == LABELS, 5)
    )
    assert interval == pytest.approx(compute_metrics(predictions)["test"]["accuracy_ci"])


def test_group_level_averages_probabilities_and_omits_mixed_groups():
    groups = ((np.arange(len(LABELS)) + 1) // 3).astype(str)  # Group 60 contains both labels.
    predictions = create_binary_predictions(groups=groups, cluster_ids=groups)
    names = sorted(set(groups) - {"60"})
    labels = [LABELS[groups == name][0] for name in names]
    scores = np.array([predictions.probabilities[groups == name, 1].mean() for name in names])
    actual = compute_metrics(predictions)["test"]["group_level"]
    assert (actual["n"], actual["mixed_label_groups"]) == (100, 1)
    assert actual["confusion"] == metrics.confusion_matrix(labels, scores > 0.5).tolist()
    assert actual["positive"]["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-3)


def test_subgroups_are_scored_separately():
    sites = np.array(["north", "south", "south"] * 100)
    predictions = create_binary_predictions(subgroups={"site": sites})
    entries = compute_metrics(predictions)["test"]["subgroups"]["site"]
    assert [(entry["value"], entry["n"]) for entry in entries] == [("north", 100), ("south", 200)]
    for entry in entries:
        mask = sites == entry["value"]
        assert entry["sensitivity"] == pytest.approx(metrics.recall_score(LABELS[mask], predictions.predicted[mask]))
        assert entry["roc_auc"] == pytest.approx(
            metrics.roc_auc_score(LABELS[mask], predictions.probabilities[mask, 1])
        )
