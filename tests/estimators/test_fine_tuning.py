import jax
import numpy as np
import pytest

import imgclf
from imgclf.data.dataset import Partition
from imgclf.estimators import fine_tuning
from imgclf.estimators.features import CachedFeatureClassifier
from tests.estimators.rgb_arrays import ARRAYS, IMAGES, LABELS, SAMPLE_COUNT
from tests.models.tiny_backbones import install_tiny_backbone
from tests.training.small_model import assert_variables_close, fit_small_model

PARTITION = Partition(np.arange(48), np.arange(48, 64), np.arange(64, SAMPLE_COUNT))


def fit_pretrained_model(checkpoint_directory, settings):
    return fit_small_model(checkpoint_directory, imgclf.load_config("default", settings), PARTITION, ARRAYS)


@pytest.mark.parametrize(
    ("model_name", "block_count", "trained_layers"),
    [("dinov2_small", 1, {"block2", "pool"}), ("resnet18", 99, {"stem", "block1", "block2"})],
)
def test_first_step_updates_probe_by_layer_rate(model_name, block_count, trained_layers, monkeypatch, tmp_path):
    _, settings = install_tiny_backbone(monkeypatch, tmp_path / "weights", model_name)
    probe, probe_history = fit_pretrained_model(tmp_path / "probe", settings)
    initial_variables = jax.tree.map(np.array, probe.variables)
    settings |= {"finetune.blocks": block_count, "finetune.backbone_rate": 0.1, "optimizer.learning_rate": 0.01}
    settings |= {"optimizer.name": "adam", "optimizer.schedule": "constant", "train.label_smoothing": 0}
    classifier, history = fit_pretrained_model(
        tmp_path / "tuned", settings | {"train.epochs": 1, "train.batch_size": 48}
    )

    assert history.records[0]["loss"] == pytest.approx(probe_history.records[0]["loss"], rel=1e-3)
    max_updates = jax.tree.map(lambda before, after: abs(after - before).max(), initial_variables, classifier.variables)
    # The magnitude of Adam's first update equals the learning rate.
    expected = dict.fromkeys(initial_variables["params"], 0) | dict.fromkeys(trained_layers, 0.001) | {"logits": 0.01}
    actual = {layer: float(max(jax.tree.leaves(updates))) for layer, updates in max_updates["params"].items()}
    assert actual == pytest.approx(expected, rel=0.01)
    assert not any(jax.tree.leaves(max_updates.get("batch_stats")))
    assert_variables_close(probe.variables, initial_variables)
    # A copy of the pixels does not use the cached features.
    log_probabilities = jax.nn.log_softmax(classifier.compute_logits(IMAGES.copy(), PARTITION.validation))
    expected_loss = -log_probabilities[np.arange(16), LABELS[PARTITION.validation]].mean()
    assert history.records[0]["validation_loss"] == pytest.approx(float(expected_loss), rel=1e-3)


def test_cached_features_match_recomputed_features(monkeypatch, tmp_path):
    _, settings = install_tiny_backbone(monkeypatch, tmp_path / "weights", "resnet18")
    settings |= {"finetune.blocks": 1, "finetune.backbone_rate": 1, "train.epochs": 2, "optimizer.name": "sgd"}
    cached_classifier, _ = fit_pretrained_model(tmp_path / "cached", settings)
    monkeypatch.setattr(fine_tuning, "_MAX_FEATURE_BYTES", 0)
    recomputed_classifier, _ = fit_pretrained_model(tmp_path / "recomputed", settings)
    assert isinstance(cached_classifier, CachedFeatureClassifier)
    assert not isinstance(recomputed_classifier, CachedFeatureClassifier)
    assert_variables_close(cached_classifier.variables, recomputed_classifier.variables, atol=1e-5)
    indices = np.arange(SAMPLE_COUNT)
    expected = recomputed_classifier.compute_logits(IMAGES, indices)
    np.testing.assert_allclose(cached_classifier.compute_logits(cached_classifier.pixels, indices), expected, atol=1e-3)
