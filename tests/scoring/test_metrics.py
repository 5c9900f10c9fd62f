import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from imgclf.errors import UserError
from imgclf.scoring.metrics import compute_metrics, get_primary_split
from imgclf.scoring.predictions import Predictions

CARET_CLASS_METRICS = (
    "sensitivity",
    "specificity",
    "positive_predictive_value",
    "negative_predictive_value",
    "prevalence",
    "detection_rate",
    "detection_prevalence",
    "balanced_accuracy",
)


def create_predictions(labels, probabilities, splits=None, **fields):
    classes = tuple(f"c{index}" for index in range(probabilities.shape[1]))
    paths = tuple(map(str, range(len(labels))))
    return Predictions(classes, paths, np.array(splits or ["test"] * len(labels)), labels, probabilities, **fields)


def score_caret_table(table, positive="c0"):
    """Computes metrics from a confusion matrix in caret's layout: predicted classes as rows."""
    pairs = np.array([cell for cell, cell_count in np.ndenumerate(table) for _ in range(cell_count)])
    return compute_metrics(create_predictions(pairs[:, 1], np.eye(len(table))[pairs[:, 0]]), positive)["test"]


def create_random_probabilities(seed, sample_count, class_count, has_ties=False):
    rng = np.random.default_rng(seed)
    is_balanced = sample_count < 100  # Ensures that every class occurs in a small sample.
    labels = np.arange(sample_count) % class_count if is_balanced else rng.integers(class_count, size=sample_count)
    labels = rng.permutation(labels)
    logits = rng.normal(size=(sample_count, class_count)) + 1.5 * np.eye(class_count)[labels]
    weights = np.exp(logits.round() if has_ties else logits)
    return labels, weights / weights.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("table", "expected_overall", "expected_first_class"),
    [
        (
            [[8, 1], [2, 9]],
            [0.85, 0.6211, 0.9679, 0.5, 0.001288, 0.7, 1],
            [0.8, 0.9, 0.8889, 0.8182, 0.5, 0.4, 0.45, 0.85],
        ),
        (
            [[5, 1, 0], [1, 4, 1], [1, 1, 6]],
            [0.75, 0.509, 0.9134, 0.35, 0.0003106, 0.6241, 0.801252],
            [0.7143, 0.9231, 0.8333, 0.8571, 0.35, 0.25, 0.3, 0.8187],
        ),
        (
            [[231, 32], [27, 54]],
            [0.8285, 0.7844, 0.8668, 0.75, 0.0003097, 0.5336, 0.6025],
            [231 / 258, 54 / 86, 231 / 263, 54 / 81, 0.75, 231 / 344, 263 / 344, (231 / 258 + 54 / 86) / 2],
        ),
    ],
)
def test_metrics_match_published_caret_output(table, expected_overall, expected_first_class):
    actual = score_caret_table(table)
    statistics = [actual[key] for key in ("baseline", "baseline_p_value", "kappa", "mcnemar_p_value")]
    assert [actual["accuracy"], *actual["accuracy_ci"], *statistics] == pytest.approx(expected_overall, rel=5e-4)
    assert actual["positive"]["class"] == "c0"
    assert [actual["positive"][key] for key in CARET_CLASS_METRICS] == pytest.approx(expected_first_class, abs=5e-5)
    assert actual["confusion"] == np.transpose(table).tolist()


def test_positive_class_is_configurable_and_validated():
    actual = score_caret_table([[8, 1], [2, 9]], "c1")
    assert (actual["positive"]["class"], actual["positive"]["sensitivity"]) == ("c1", 0.9)
    assert list(actual["curves"]) == ["c1"]
    with pytest.raises(UserError, match="Did you mean 'c1'"):
        score_caret_table([[8, 1], [2, 9]], "C1")


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("sample_count", "class_count"), [(30, 2), (500, 2), (400, 7)])
def test_metrics_match_scikit_learn(sample_count, class_count, has_ties):
    labels, probabilities = create_random_probabilities(sample_count, sample_count, class_count, has_ties)
    actual, predicted = compute_metrics(create_predictions(labels, probabilities))["test"], probabilities.argmax(axis=1)
    assert actual["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert actual["loss"] == pytest.approx(metrics.log_loss(labels, probabilities))
    assert actual["kappa"] == pytest.approx(metrics.cohen_kappa_score(labels, predicted))
    correct_count = int(metrics.accuracy_score(labels, predicted, normalize=False))
    assert (actual["n"], actual["correct"]) == (sample_count, correct_count)
    assert actual["accuracy_ci"] == pytest.approx(list(stats.binomtest(correct_count, sample_count).proportion_ci()))
    one_hot = np.eye(class_count)[labels]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(labels, predicted, average=None)
    expected = {"precision": precision, "recall": recall, "f1": f1}
    expected["roc_auc"] = metrics.roc_auc_score(one_hot, probabilities, average=None)
    expected["average_precision"] = metrics.average_precision_score(one_hot, probabilities, average=None)
    for key, values in expected.items():
        assert [class_metrics[key] for class_metrics in actual["per_class"].values()] == pytest.approx(values)
        assert actual["macro"][key] == pytest.approx(values.mean())


def test_macro_precision_counts_unpredicted_class_as_zero():
    labels = np.repeat([0, 1], [90, 10])
    actual = compute_metrics(create_predictions(labels, np.tile([0.8, 0.1, 0.1], (100, 1))))["test"]
    expected = metrics.precision_score(labels, np.zeros(100), average="macro", zero_division=0)
    assert actual["macro"]["precision"] == expected == 0.45


def test_top_k_accuracy_matches_scikit_learn():
    labels, probabilities = create_random_probabilities(0, 300, 7)
    expected = {str(k): metrics.top_k_accuracy_score(labels, probabilities, k=k) for k in (2, 3, 5)}
    actual = compute_metrics(create_predictions(labels, probabilities))["test"]
    assert actual["top_k_accuracy"] == pytest.approx(expected)


def test_top_k_ties_rank_lower_class_index_first():
    labels = np.array([0, 0, 0, 0, 1, 1, 2, 3])
    actual = compute_metrics(create_predictions(labels, np.full((8, 4), 0.25)))["test"]
    assert (actual["accuracy"], actual["top_k_accuracy"]) == (4 / 8, {"2": 6 / 8, "3": 7 / 8})


@pytest.mark.parametrize(("sample_count", "has_ties"), [(40, False), (40, True), (20_000, False)])
def test_curves_are_downsampled_and_preserve_area(sample_count, has_ties):
    predictions = create_predictions(*create_random_probabilities(1, sample_count, 2, has_ties))
    actual = compute_metrics(predictions, "c0")["test"]
    for name, area in (("roc", "roc_auc"), ("precision_recall", "average_precision")):
        x, y = actual["curves"]["c0"][name].values()
        assert len(x) <= 200
        assert np.trapezoid(y, x) == pytest.approx(actual["positive"][area], abs=1e-3)


def test_undefined_metrics_are_none():
    actual = compute_metrics(create_predictions(np.array([0, 0, 1]), np.array([[1.0, 0, 0]] * 3)))["test"]
    never_predicted, absent = actual["per_class"]["c1"], actual["per_class"]["c2"]
    assert (never_predicted["precision"], never_predicted["recall"], never_predicted["f1"]) == (None, 0, 0)
    assert [absent[key] for key in ("recall", "precision", "f1", "roc_auc", "average_precision")] == [None] * 5
    assert (actual["mcnemar_p_value"], actual["balanced_accuracy"]) == (None, 0.5)
    json.dumps(actual, allow_nan=False)

    single_sample = compute_metrics(create_predictions(np.array([0]), np.array([[0.6, 0.4]])))["test"]
    assert (single_sample["kappa"], single_sample["macro"]["roc_auc"], single_sample["curves"]) == (None, None, {})
    assert single_sample["thresholds"][-1] == {"confidence": 0.99, "n": 0, "accuracy": None}
    json.dumps(single_sample, allow_nan=False)


def test_splits_and_folds_are_scored_separately():
    splits = ["test"] * 4 + ["train"] * 2 + ["holdout"]
    probabilities = np.eye(2)[[0, 0, 0, 1, 0, 0, 1]]
    actual = compute_metrics(
        create_predictions(np.zeros(7, int), probabilities, splits, folds=np.array([1, 1, 2, 2, 0, 0, 0]))
    )
    assert {split: scores["accuracy"] for split, scores in actual.items()} == {"train": 1, "test": 0.75, "holdout": 0}
    assert actual["test"]["per_fold"] == [{"fold": 1, "n": 2, "accuracy": 1}, {"fold": 2, "n": 2, "accuracy": 0.5}]
    assert actual["test"]["fold_accuracy"] == pytest.approx({"mean": 0.75, "std": 0.125**0.5, "min": 0.5, "max": 1})
    assert "per_fold" not in actual["train"]
    assert get_primary_split(actual) == "test"


def test_clustered_errors_widen_confidence_interval():
    labels, groups = np.arange(400) % 2, (np.arange(400) // 20).astype(str)
    probabilities = np.eye(2)[np.where(np.arange(400) < 100, 1 - labels, labels)]
    ungrouped = compute_metrics(create_predictions(labels, probabilities))["test"]
    grouped = compute_metrics(create_predictions(labels, probabilities, groups=groups, cluster_ids=groups))["test"]
    assert grouped["effective_n"] == pytest.approx(20, abs=1)
    assert np.diff(grouped["accuracy_ci"]) > 4 * np.diff(ungrouped["accuracy_ci"])
    assert grouped["baseline_p_value"] > 0.01 > ungrouped["baseline_p_value"]
    assert {entry["group"] for entry in grouped["per_group"] if entry["accuracy"] == 0} == set("01234")


def test_ungrouped_images_are_independent_and_not_listed():
    groups, cluster_ids = np.array(["a"] * 2 + [""] * 48), np.array([0, *range(49)])
    actual = compute_metrics(
        create_predictions(*create_random_probabilities(0, 50, 2), groups=groups, cluster_ids=cluster_ids)
    )["test"]
    assert [(entry["group"], entry["n"]) for entry in actual["per_group"]] == [("a", 2)]
    assert 45 < actual["effective_n"] < 50


def test_baseline_is_majority_class_of_labels():
    actual = score_caret_table([[2, 7], [1, 0]])
    assert (actual["baseline_class"], actual["baseline"]) == ("c1", 0.7)


def test_curves_cover_six_classes_of_lowest_average_precision():
    labels, probabilities = create_random_probabilities(0, 400, 9)
    average_precision = metrics.average_precision_score(np.eye(9)[labels], probabilities, average=None)
    actual = compute_metrics(create_predictions(labels, probabilities))["test"]
    assert list(actual["curves"]) == [f"c{index}" for index in sorted(average_precision.argsort()[:6])]
