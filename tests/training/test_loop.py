import shutil
import signal

import numpy as np
import pytest
from scipy.special import softmax

from imgclf.errors import DivergenceError
from imgclf.runtime.signals import InterruptFlag, TrainingInterrupt
from tests import synthetic
from tests.training.small_model import PARTITION, assert_variables_close, fit_small_model, get_untimed_records


def test_held_out_images_do_not_affect_training_and_are_not_augmented(tmp_path):
    config = synthetic.create_config(augment__rotation=20, data__standardize=True)
    arrays, modified_arrays = synthetic.create_arrays(), synthetic.create_arrays()
    modified_arrays["images"][50:] = modified_arrays["images"][50:, ::-1] // 2
    classifier, history = fit_small_model(tmp_path / "original", config)
    modified_classifier, _ = fit_small_model(tmp_path / "modified", config, arrays=modified_arrays)
    assert_variables_close(modified_classifier.variables, classifier.variables)
    probabilities = softmax(classifier.compute_logits(arrays["images"][..., None], PARTITION.validation), axis=1)
    expected_loss = -np.log(probabilities[np.arange(20), arrays["labels"][PARTITION.validation]]).mean()
    assert history.records[-1]["validation_loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_early_stopping_restores_best_validation_epoch(tmp_path):
    arrays = synthetic.create_arrays() | {"labels": np.random.default_rng(0).integers(0, 3, 90)}
    config = synthetic.create_config(train__epochs=200, train__patience=3, train__keep_best=True)
    actual, history = fit_small_model(tmp_path / "early_stopping", config, arrays=arrays)
    best_epoch = np.argmin([record["validation_loss"] for record in history.records]) + 1
    assert (history.selected_epoch, len(history.records)) == (best_epoch, best_epoch + 3)
    expected, _ = fit_small_model(tmp_path / "fixed", synthetic.create_config(train__epochs=best_epoch), arrays=arrays)
    assert_variables_close(actual.variables, expected.variables)


def test_divergence_error_names_epoch_and_setting(tmp_path):
    config = synthetic.create_config(optimizer__name="sgd", optimizer__learning_rate=1e30, model__activation="identity")
    with pytest.raises(DivergenceError, match=r"epoch 1\. Lower optimizer\.learning_rate"):
        fit_small_model(tmp_path, config)


@pytest.mark.parametrize("is_latest_corrupt", [False, True])
def test_resumed_training_matches_uninterrupted_training(tmp_path, is_latest_corrupt):
    overrides = {"model__dropout": 0.2, "augment__shift": 0.1, "optimizer__schedule": "cosine"}
    config = synthetic.create_config(**overrides, train__keep_best=True, train__batch_size=8)
    expected, expected_history = fit_small_model(tmp_path / "uninterrupted", config)
    checkpoint_directory, reported_epochs = tmp_path / "resumed", []

    def train_until_epoch(interrupt_epoch):
        interrupt = InterruptFlag()

        def report_progress(completed_epochs, _):
            reported_epochs.append(completed_epochs)
            interrupt.signal_number = signal.SIGTERM if completed_epochs >= interrupt_epoch else 0

        return fit_small_model(checkpoint_directory, config, interrupt=interrupt, report_progress=report_progress)

    for interrupt_epoch in (0.01, 2):
        with pytest.raises(TrainingInterrupt):
            train_until_epoch(interrupt_epoch)
    assert reported_epochs[0] == 1 / 7
    if is_latest_corrupt:
        shutil.rmtree(max(checkpoint_directory.iterdir(), key=lambda path: int(path.name)) / "arrays")
    reported_epochs.clear()
    actual, actual_history = train_until_epoch(99)
    # The first call takes one step after the restored checkpoint, which is at step 1 or 14.
    assert reported_epochs[0] == (2 if is_latest_corrupt else 15) / 7
    assert_variables_close(actual.variables, expected.variables)
    assert get_untimed_records(actual_history) == get_untimed_records(expected_history)
