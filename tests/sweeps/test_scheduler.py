import os
import subprocess
import sys

import pytest

from imgclf.errors import DivergenceError
from imgclf.estimators.estimator import Estimator
from imgclf.sweeps import scheduler
from tests import synthetic
from tests.run_tables import read_split_rows
from tests.sweeps.synthetic_sweep import LEARNING_RATES, run_sweep


def train_folds(run_directory, **overrides):
    """Returns the out-of-fold rows of predictions.csv."""
    synthetic.train_run(run_directory, synthetic.create_config(split__folds=3, **overrides))
    return read_split_rows(run_directory / "predictions.csv", "test")


@pytest.fixture(scope="module")
def expected_rows(tmp_path_factory):
    return train_folds(tmp_path_factory.mktemp("folds"))


@pytest.mark.parametrize("worker_count", [1, 3])
def test_worker_count_does_not_affect_predictions(expected_rows, tmp_path, monkeypatch, worker_count):
    monkeypatch.setattr(scheduler, "plan_worker_devices", lambda _: [None] * worker_count)
    assert train_folds(tmp_path) == expected_rows


@pytest.mark.parametrize(("worker_count", "expected_seconds"), [(1, 6), (2, 3), (4, 2)])
def test_trial_seconds_are_divided_by_concurrency(tmp_path, monkeypatch, worker_count, expected_seconds):
    fit_classifier = Estimator.fit_classifier

    def fit_classifier_with_fixed_duration(*args):
        classifier, history = fit_classifier(*args)
        history.train_seconds = 6
        return classifier, history

    monkeypatch.setattr(Estimator, "fit_classifier", fit_classifier_with_fixed_duration)
    monkeypatch.setattr(scheduler, "plan_worker_devices", lambda _: [None] * worker_count)
    result = run_sweep(tmp_path, synthetic.create_config(), vary=LEARNING_RATES, seeds=1)
    assert [variant["seconds"] for variant in result.comparison["variants"]] == [expected_seconds] * 3


def test_folds_use_all_devices_and_match_single_device(expected_rows, tmp_path, pytestconfig):
    script = f"""
import jax
from imgclf.sweeps.trials import Trial
from tests import synthetic
save_result, used_devices = Trial.save_result, set()
def record_devices(trial, classifier, history):
    used_devices.update(jax.tree.leaves(classifier.variables)[0].devices())
    save_result(trial, classifier, history)
Trial.save_result = record_devices
synthetic.train_run({str(tmp_path)!r}, synthetic.create_config(split__folds=3))
assert len(used_devices) == 2, used_devices
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, cwd=pytestconfig.rootpath)
    actual_rows = read_split_rows(tmp_path / "predictions.csv", "test")
    assert [row["predicted"] for row in actual_rows] == [row["predicted"] for row in expected_rows]


def test_failed_fold_raises_original_error(tmp_path, fitted_configs):
    with pytest.raises(DivergenceError, match="non-finite"):
        train_folds(tmp_path, optimizer__name="sgd", optimizer__learning_rate=1e30)
    # Folds have derived seeds, and the refit has seed 0.
    assert fitted_configs
    assert all(config.seed != 0 for config in fitted_configs)
