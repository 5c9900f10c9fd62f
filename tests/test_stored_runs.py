"""Directories written by released versions can be loaded and resumed, and reproduce their predictions."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import imgclf
from imgclf.reporting.report import write_report
from imgclf.runs.description import FORMAT_VERSION
from imgclf.runs.results import read_json, write_json
from imgclf.runs.tables import read_table
from imgclf.settings import SETTINGS
from imgclf.training.session import TrainingSession
from scripts import store_run
from tests.models.tiny_backbones import install_tiny_backbone


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def unpack_stored_directories(request, tmp_path, monkeypatch):
    shutil.unpack_archive(store_run.FIXTURE_DIRECTORY / f"format_{request.param}_all.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("dinov2_small", "resnet18"):
        install_tiny_backbone(monkeypatch, Path(name), name)


@pytest.fixture
def register_extra_setting(monkeypatch):
    """Simulates a later version that has one more setting."""
    monkeypatch.setitem(SETTINGS, "train.added", dataclasses.replace(SETTINGS["train.epochs"], default=0))


def read_probabilities(directory, splits=("train", "validation", "test")):
    rows = [row for row in read_table(Path(directory, "predictions.csv")) if row["split"] in splits]
    return {row["path"]: [float(value) for key, value in row.items() if key.startswith("p_")] for row in rows}


def assert_same_probabilities(actual, expected):
    assert list(actual) == list(expected)
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), atol=1e-4)


def run_sweep(name, **overrides):
    settings = store_run.SWEEP_SETTINGS[name] | overrides
    return imgclf.sweep(imgclf.default_config(), settings, workdir=name, **store_run.SWEEP_OPTIONS)


def read_trial_files(name):
    return sorted(path.read_bytes() for path in Path(name, "trials").glob("*.npz"))


@pytest.mark.parametrize("name", store_run.RUN_SETTINGS)
def test_stored_run_reproduces_predictions_and_report(name):
    run, expected = imgclf.load_run(name), read_probabilities(name, ("train",))
    assert len(set(map(tuple, expected.values()))) >= 15
    actual = run.predict([Path("images", path) for path in expected])
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-5)
    Path(name, "report.html").unlink()
    write_report(Path(name))
    assert f"{run.metrics['test']['accuracy']:.1%}" in Path(name, "report.html").read_text()


@pytest.mark.usefixtures("register_extra_setting")
@pytest.mark.parametrize("name", store_run.INTERRUPTED_SETTINGS)
def test_stored_checkpoint_resumes_to_stored_result(name, monkeypatch):
    steps, report_step = [], TrainingSession.report_step
    monkeypatch.setattr(
        TrainingSession, "report_step", lambda self, step: steps.append(step) or report_step(self, step)
    )
    (checkpoint,) = Path(name, "checkpoints", "unfinished", "model").iterdir()
    store_run.train_model(store_run.INTERRUPTED_SETTINGS[name], name)
    assert steps[0] > int(checkpoint.name) > 1
    assert_same_probabilities(read_probabilities(name), read_probabilities(f"{name}_finished"))


@pytest.mark.usefixtures("register_extra_setting")
def test_stored_run_is_reused_only_with_default_of_added_setting():
    report = Path("run", "report.html").read_bytes()
    store_run.train_model(store_run.CNN_SETTINGS, "run")
    assert Path("run", "report.html").read_bytes() == report
    with pytest.raises(imgclf.UserError, match=r"train\.added differs \(stored: 0, requested: 1\)"):
        store_run.train_model(store_run.CNN_SETTINGS | {"train.added": 1}, "run")


def test_stored_evaluation_opens_and_repeats():
    expected = read_probabilities("evaluation")
    write_report(Path("evaluation"))
    directory = imgclf.load_run("run").evaluate("new_images", workdir="repeated", verbose=False)
    assert 12 <= len(expected) < 18
    assert_same_probabilities(read_probabilities(directory), expected)


@pytest.mark.usefixtures("register_extra_setting")
@pytest.mark.parametrize("name", store_run.SWEEP_SETTINGS)
def test_stored_sweep_reuses_all_trials(name):
    trial_files, expected = read_trial_files(name), read_json(Path(name, "comparison.json"))
    actual = run_sweep(name).comparison
    assert len(trial_files) == 4
    assert read_trial_files(name) == trial_files
    assert [variant["accuracy"] for variant in actual["variants"]] == [
        variant["accuracy"] for variant in expected["variants"]
    ]


@pytest.mark.usefixtures("register_extra_setting")
def test_added_setting_distinguishes_trials():
    variants = {"default": {}, "changed": {"train.added": 1}}
    experiment = imgclf.Experiment(
        imgclf.default_config(), store_run.SWEEP_SETTINGS["sweep"], variants=variants, seeds=2
    )
    imgclf.sweep(experiment, workdir="sweep", verbose=False)
    assert len(read_trial_files("sweep")) == 6


def test_stored_out_of_memory_failure_is_retried():
    path = next(Path("sweep", "trials").glob("*.npz"))
    path.unlink()
    write_json(path.with_suffix(".failed.json"), {"error": "The device ran out of memory.", "would_recur": True})
    assert [variant["failed"] for variant in run_sweep("sweep").comparison["variants"]] == [0, 0]


def test_run_without_validation_signatures_opens_and_warns():
    shutil.unpack_archive(store_run.FIXTURE_DIRECTORY / "format_1.zip", "first")
    run, expected = imgclf.load_run("first/run"), read_probabilities("first/run")
    actual = run.predict([Path("first", "images", path) for path in expected])
    np.testing.assert_allclose(actual, list(expected.values()), atol=1e-5)
    directory = run.evaluate("first/images", workdir="repeated", verbose=False)
    held_out_paths = [row["path"] for row in read_table(run.folder / "files.csv") if row["split"] != "train"]
    assert sorted(read_probabilities(directory)) == sorted(held_out_paths)
    assert "no record of its validation images" in (directory / "report.html").read_text()
