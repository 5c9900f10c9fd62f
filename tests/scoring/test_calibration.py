import numpy as np
import pytest
from scipy import optimize, special
from sklearn.calibration import calibration_curve

from imgclf.scoring.calibration import compute_coverage, compute_reliability, compute_softmax, fit_temperature


def create_calibrated_logits(sample_count, class_count=5):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(sample_count, class_count))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def test_softmax_matches_scipy_on_extreme_logits():
    logits = np.array([[1000.0, 998.0, -1000.0], [0.0, 0.0, 0.0]], np.float32)
    np.testing.assert_allclose(compute_softmax(logits, 2.0), special.softmax(logits / 2, axis=1), atol=1e-7)
    assert logits[0, 0] == 1000


@pytest.mark.parametrize("scale", [0.3, 1, 4])
def test_temperature_minimizes_loss_and_recovers_scale(scale):
    logits, labels = create_calibrated_logits(3000)

    def compute_loss(temperature):
        return -special.log_softmax(scale * logits / temperature, axis=1)[np.arange(3000), labels].mean()

    temperature = fit_temperature(scale * logits, labels)
    assert temperature == pytest.approx(optimize.minimize_scalar(compute_loss, bounds=(0.05, 20)).x, rel=2e-3)
    assert temperature == pytest.approx(scale, rel=0.1)


def test_temperature_is_one_with_insufficient_samples():
    logits, labels = create_calibrated_logits(500)
    assert fit_temperature(4 * logits[:15], labels[:15]) == 1
    assert fit_temperature(4 * logits, logits.argmax(axis=1)) == 1
    assert fit_temperature(logits[:0], labels[:0]) == 1


def test_reliability_matches_scikit_learn():
    rng = np.random.default_rng(0)
    confidence = np.append(rng.uniform(0.3, 1, 999), 1.0)
    is_correct = rng.random(1000) < confidence**2
    actual = compute_reliability(confidence, is_correct)
    accuracy, mean_confidence = calibration_curve(is_correct, confidence, n_bins=10, strategy="uniform")
    assert actual["reliability"]["accuracy"] == pytest.approx(accuracy)
    assert actual["reliability"]["confidence"] == pytest.approx(mean_confidence)
    bin_sizes = np.histogram(confidence, 7, (0.3, 1))[0]
    assert actual["calibration_error"] == pytest.approx(np.average(abs(accuracy - mean_confidence), weights=bin_sizes))


def test_coverage_merges_tied_confidences():
    actual = compute_coverage(np.array([0.6, 1.0, 1.0, 0.9]), np.array([False, True, False, True]))
    assert actual["coverage"] == {"coverage": [0.5, 0.75, 1], "accuracy": [0.5, 0.66667, 0.5]}
    assert actual["thresholds"][3] == {"confidence": 0.9, "n": 3, "accuracy": pytest.approx(2 / 3)}
