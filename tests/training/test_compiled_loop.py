"""The accelerator loop, run on a CPU and compared with the host loop."""

import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

import imgclf
from imgclf.data.dataset import Partition
from imgclf.runtime import execution
from imgclf.runtime.signals import InterruptFlag, TrainingInterrupt
from imgclf.training.compiled_loop import CompiledTrainer
from imgclf.training.session import TrainingSession
from tests.models.custom_modules import ConvolutionalModule
from tests.models.tiny_backbones import install_tiny_backbone
from tests.synthetic import create_arrays, create_config
from tests.training.small_model import PARTITION, assert_variables_close, fit_small_model

EARLY_STOPPING = {"train__epochs": 40, "train__patience": 3, "train__keep_best": True, "train__batch_size": 16}
REGULARIZATION = {"model__dropout": 0.2, "augment__flip_horizontal": True, "optimizer__schedule": "cosine"}
RANDOM_LABELS = create_arrays() | {"labels": np.random.default_rng(0).integers(0, 3, 90)}


def enable_compiled_loop(monkeypatch):
    """Returns a list that receives the model count of each compiled loop."""
    model_counts, train_sessions = [], CompiledTrainer.train_sessions
    monkeypatch.setattr(execution, "prefers_compiled_loop", lambda: True)
    monkeypatch.setattr(execution, "get_core_count", lambda: 1)
    monkeypatch.setattr(
        CompiledTrainer,
        "train_sessions",
        lambda self, sessions: model_counts.append(len(sessions)) or train_sessions(self, sessions),
    )
    return model_counts


def assert_same_training(actual, expected):
    assert_variables_close(actual[0].variables, expected[0].variables, atol=1e-5)
    assert actual[1].selected_epoch == expected[1].selected_epoch
    for record, expected_record in zip(actual[1].records, expected[1].records, strict=True):
        assert record | {"seconds": 0} == pytest.approx(expected_record | {"seconds": 0}, abs=1e-5)


def read_trial_logits(result):
    trials = [trial for variant in result.comparison["variants"] for trial in variant["trials"] if "file" in trial]
    return np.concatenate([np.load(result.folder / trial["file"])["test_logits"] for trial in trials])


@pytest.mark.parametrize("interrupted_loop", [None, "host", "compiled"])
def test_compiled_loop_matches_host_loop(tmp_path, monkeypatch, interrupted_loop):
    config, interrupt = create_config(**EARLY_STOPPING, **REGULARIZATION), InterruptFlag(signal.SIGTERM)
    expected = fit_small_model(tmp_path, config, arrays=RANDOM_LABELS)
    assert 1 < expected[1].selected_epoch == len(expected[1].records) - 3
    if interrupted_loop == "compiled":
        enable_compiled_loop(monkeypatch)
    if interrupted_loop:
        with pytest.raises(TrainingInterrupt):
            fit_small_model(tmp_path, config, arrays=RANDOM_LABELS, interrupt=interrupt)
        assert [path.name for path in tmp_path.iterdir()] == ["1" if interrupted_loop == "host" else "4"]
    model_counts = enable_compiled_loop(monkeypatch)
    assert_same_training(fit_small_model(tmp_path, config, arrays=RANDOM_LABELS), expected)
    assert model_counts == [1]


def test_vmapped_trials_match_single_trials_when_others_diverge(tmp_path, monkeypatch):
    # The three folds have 48 or 49 training images, and so 3 or 4 steps per epoch.
    config = create_config(**EARLY_STOPPING, split__folds=3, split__validation=0.2, optimizer__name="sgd")
    options = {"vary": {"optimizer.learning_rate": [0.1, 1e30, 0.5]}, **create_arrays(91)}
    expected = imgclf.sweep(config, **options, workdir=tmp_path / "host")
    model_counts = enable_compiled_loop(monkeypatch)
    actual = imgclf.sweep(config, **options, workdir=tmp_path / "vmapped")
    assert model_counts == [9]
    assert [variant["failed"] for variant in actual.comparison["variants"]] == [0, 3, 0]
    np.testing.assert_allclose(read_trial_logits(actual), read_trial_logits(expected), atol=1e-4)


@pytest.mark.parametrize("case", ["no_validation", "frozen_layers"])
def test_compiled_loop_matches_host_loop_for_other_variable_collections(tmp_path, monkeypatch, case):
    overrides, partition = {"model.module": ConvolutionalModule, "train.accumulation": 2}, PARTITION
    if case == "no_validation":
        partition = Partition(PARTITION.train, np.arange(0), PARTITION.test)
    else:
        overrides = install_tiny_backbone(monkeypatch, tmp_path / "weights", "dinov2_small")[1]
        overrides |= {"finetune.blocks": 1, "augment.flip_horizontal": True, "train.keep_best": True}
    config = create_config(**overrides, optimizer__name="sgd", optimizer__learning_rate=0.001)
    expected = fit_small_model(tmp_path / "host", config, partition, last_epoch=3)
    model_counts = enable_compiled_loop(monkeypatch)
    assert_same_training(fit_small_model(tmp_path / "compiled", config, partition, last_epoch=3), expected)
    assert model_counts == [1]


def test_resumed_loop_compares_validation_losses_in_float64(tmp_path, monkeypatch):
    enable_compiled_loop(monkeypatch)
    config = create_config(**EARLY_STOPPING, optimizer__name="sgd", optimizer__learning_rate=1e-12)  # A constant loss.
    save_checkpoint = TrainingSession.save_checkpoint

    def save_float64_checkpoint(session):
        session.history.records[0]["validation_loss"] += 1e-12
        save_checkpoint(session)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingSession, "save_checkpoint", save_float64_checkpoint)
        with pytest.raises(TrainingInterrupt):
            fit_small_model(tmp_path, config, interrupt=InterruptFlag(signal.SIGTERM))
    _, history = fit_small_model(tmp_path, config)
    assert (history.selected_epoch, len(history.records)) == (2, 5)


@pytest.mark.parametrize(
    ("error", "expected_counts"),
    [(jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED"), [2, 2]), (NotImplementedError("batching rule"), [1] * 4)],
    ids=["out_of_memory", "unsupported_vmap"],
)
def test_failed_group_is_released_and_retried_in_subgroups(tmp_path, monkeypatch, error, expected_counts):
    model_counts, trainer_references = enable_compiled_loop(monkeypatch), []
    train_sessions = CompiledTrainer.train_sessions

    def fail_large_group(trainer, sessions):
        if len(sessions) > 2:
            trainer_references.append(weakref.ref(trainer))
            raise error
        assert trainer_references[0]() is None
        return train_sessions(trainer, sessions)

    monkeypatch.setattr(CompiledTrainer, "train_sessions", fail_large_group)
    result = imgclf.sweep(create_config(), vary={"train.epochs": [1, 2]}, seeds=2, **create_arrays(), workdir=tmp_path)
    assert model_counts == expected_counts
    assert [variant["failed"] for variant in result.comparison["variants"]] == [0, 0]


def test_interrupt_saves_finished_trials_of_group(tmp_path, monkeypatch):
    enable_compiled_loop(monkeypatch)
    report_step = TrainingSession.report_step

    def interrupt_second_epoch(session, step):
        report_step(session, step)
        session.callbacks.interrupt.signal_number = signal.SIGTERM if len(session.history.records) > 1 else 0

    monkeypatch.setattr(TrainingSession, "report_step", interrupt_second_epoch)
    with pytest.raises(TrainingInterrupt):
        imgclf.sweep(create_config(), vary={"train.epochs": [1, 9]}, seeds=1, **create_arrays(), workdir=tmp_path)
    assert len(list(tmp_path.glob("trials/*/[0-9]*"))) == 2


def run_long_sweep(directory):
    config = create_config(train__epochs=600, train__checkpoint_seconds=0, optimizer__learning_rate=1e-4)
    return imgclf.sweep(config, vary={"model.activation": ["tanh"]}, seeds=2, **create_arrays(), workdir=directory)


def test_vmapped_trials_resume_from_different_epochs_after_sigkill(tmp_path, monkeypatch):
    program = f"""
import pytest
from tests.training.test_compiled_loop import enable_compiled_loop, run_long_sweep
enable_compiled_loop(pytest.MonkeyPatch())
run_long_sweep({str(tmp_path / "resumed")!r})
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2]) as process:
        while len(list(tmp_path.glob("resumed/trials/*/2"))) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    shutil.rmtree(next(tmp_path.glob("resumed/trials/*/[0-9]*")).parent)  # This trial restarts from epoch 0.
    model_counts = enable_compiled_loop(monkeypatch)
    actual, expected = run_long_sweep(tmp_path / "resumed"), run_long_sweep(tmp_path / "uninterrupted")
    assert model_counts == [2, 2]
    np.testing.assert_array_equal(read_trial_logits(actual), read_trial_logits(expected))
