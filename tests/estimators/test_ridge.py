import types

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

from imgclf.estimators.ridge import PENALTIES, fit_ridge_head, solve_ridge_path
from imgclf.tasks.task import create_task


def generate_features(sample_count, feature_count=40, class_count=3, separation=0.3):
    """Returns unit Gaussian features and their labels. `separation` is the standard deviation of the class means."""
    generator, labels = np.random.default_rng(0), np.arange(sample_count) % class_count
    noise = generator.normal(size=(sample_count, feature_count))
    class_means = separation * generator.normal(size=(class_count, feature_count))
    return (noise + class_means[labels]).astype(np.float32), labels


def fit_head(features, labels, indices, cluster_ids=None, balance=False):
    class_count = int(labels.max()) + 1
    dataset = types.SimpleNamespace(
        labels=labels,
        classes=range(class_count),
        cluster_ids=np.arange(len(labels)) if cluster_ids is None else cluster_ids,
        sequence_ids=np.full(len(labels), -1),
    )
    return fit_ridge_head(features, dataset, indices, create_task(class_count), balance=balance, seed=0)


def compute_probabilities(head, features):
    return softmax(features @ head.kernel + head.bias, axis=1)


@pytest.mark.parametrize("sample_count", [15, 200])
def test_ridge_path_matches_scikit_learn(sample_count):
    x, labels = generate_features(sample_count)
    x = x * np.geomspace(0.1, 10, 40, dtype=np.float32) + 5
    targets, weights = np.eye(3, dtype=np.float32)[labels], np.linspace(0.5, 2, sample_count, dtype=np.float32)
    variance = np.cov(x.T, aweights=weights, ddof=0).diagonal()
    standardized = x / np.sqrt(variance + 0.01 * variance.mean())
    for penalty, kernel, bias in zip(PENALTIES, *solve_ridge_path(x, targets, weights), strict=True):
        expected = Ridge(40 * penalty).fit(standardized, targets, weights).predict(standardized)
        np.testing.assert_allclose(x @ kernel + bias, expected, atol=1e-3)


def test_confidence_matches_held_out_accuracy():
    features, labels = generate_features(6000)
    probabilities = compute_probabilities(fit_head(features, labels, np.arange(600)), features[600:])
    accuracy = (probabilities.argmax(1) == labels[600:]).mean()
    assert 0.7 < accuracy < 0.95
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.04)


def test_head_ignores_samples_outside_indices():
    features, labels = generate_features(90)
    expected = fit_head(features, labels, np.arange(60)).kernel
    features[60:], labels[60:] = np.nan, 0
    np.testing.assert_array_equal(fit_head(features, labels, np.arange(60)).kernel, expected)


def test_cluster_ids_prevent_overconfidence_from_duplicates():
    features, labels = generate_features(360, feature_count=200, separation=0)
    duplicated_indices = np.repeat(np.arange(60), 2)

    def compute_confidence(cluster_ids):
        head = fit_head(features[duplicated_indices], labels[duplicated_indices], np.arange(120), cluster_ids)
        return compute_probabilities(head, features[60:]).max(1).mean()

    assert compute_confidence(duplicated_indices) < 0.45 < compute_confidence(None)


def test_class_balancing_increases_minority_recall():
    features, labels = generate_features(3000, class_count=2, separation=0.2)
    indices = np.r_[0:1000:2, 1:80:2]
    heads = [fit_head(features, labels, indices, balance=balance) for balance in (False, True)]
    unbalanced_recall, balanced_recall = (
        compute_probabilities(head, features[1001::2]).argmax(1).mean() for head in heads
    )
    assert balanced_recall > unbalanced_recall + 0.2


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1], [0, 2, 2, 0]])
def test_head_fits_minimal_training_set(labels):
    features, labels = generate_features(len(labels))[0], np.array(labels)
    features[:, 0] = 1
    features += 3 * labels[:, None]
    head = fit_head(features, labels, np.arange(len(labels)))
    np.testing.assert_array_equal(compute_probabilities(head, features).argmax(1), labels)
