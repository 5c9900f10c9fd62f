from unittest import mock

import numpy as np
import pytest

import imgclf
from imgclf.estimators import from_scratch
from imgclf.estimators.dual_form import DualForm, is_dual_form_applicable
from imgclf.models.registry import build_network
from tests import synthetic
from tests.training.small_model import assert_variables_close, fit_small_model

SETTINGS = {
    "data__size": 24,
    "data__color": "rgb",
    "data__standardize": True,
    "optimizer__name": "sgd",
    "optimizer__learning_rate": 0.002,
    "optimizer__momentum": 0.8,
    "train__keep_best": True,
    "train__epochs": 30,
    "train__batch_size": 16,
}


@pytest.mark.parametrize("overrides", [{"model__dense": "16,8", "model__dropout": 0.2}, {"model__dense": ""}])
def test_dual_form_matches_primal_training(tmp_path, monkeypatch, overrides):
    config, dual_form_spy = synthetic.create_config(**SETTINGS | overrides), mock.Mock(wraps=DualForm)
    monkeypatch.setattr(from_scratch, "DualForm", dual_form_spy)
    dual_classifier, dual_history = fit_small_model(tmp_path / "dual", config)
    monkeypatch.setattr(from_scratch, "is_dual_form_applicable", lambda *_: False)
    primal_classifier, primal_history = fit_small_model(tmp_path / "primal", config)
    assert dual_form_spy.call_count == 1
    assert_variables_close(dual_classifier.variables, primal_classifier.variables, atol=2e-5)
    for key in ("loss", "validation_loss"):
        actual, expected = ([record[key] for record in history.records] for history in (dual_history, primal_history))
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"optimizer.name": "adam"}, False),
        ({"optimizer.weight_decay": 0.1}, False),
        ({"optimizer.clip_norm": 1}, False),
        ({"augment.zoom": 0.1}, False),
    ],
)
def test_dual_form_applies_only_when_exact(overrides, expected):
    config = imgclf.load_config("tongue", overrides)
    assert is_dual_form_applicable(config, build_network(config, 2, "matmul"), 256) == expected
