import signal

import numpy as np
import pytest

import imgclf
from imgclf.host.cpu import get_core_count
from imgclf.runtime import execution
from imgclf.runtime.execution import PADDING
from imgclf.runtime.signals import InterruptFlag, TrainingInterrupt
from imgclf.training import input_pipeline
from imgclf.training.input_pipeline import create_input_pipeline
from tests import synthetic
from tests.training.small_model import (
    PARTITION,
    assert_variables_close,
    create_problem,
    fit_small_model,
    load_small_dataset,
)

FEEDS = ("resident", "tfdata")
LABEL_OFFSET = 100


@pytest.fixture(autouse=True)
def reduce_chunk_size(monkeypatch):
    """Divides each epoch into several chunks."""
    monkeypatch.setattr(input_pipeline, "_CHUNK_BYTES", 1600)


def create_indexed_problem(**overrides):
    """Each pixel equals its sample index, and each label equals the sample index plus LABEL_OFFSET."""
    inputs = np.arange(90, dtype=np.uint8).repeat(64).reshape(90, 8, 8, 1)
    return create_problem(synthetic.create_config(**overrides), inputs, np.arange(90) + LABEL_OFFSET, 190)


def test_each_epoch_is_new_permutation_of_training_indices():
    problem = create_indexed_problem(train__batch_size=8)
    first_batches, repeated_batches, second_batches = (
        problem.create_epoch_batches(epoch_index) for epoch_index in (0, 0, 1)
    )
    assert sorted(first_batches.ravel()) == sorted(second_batches.ravel()) == [PADDING] * 6 + list(PARTITION.train)
    assert (first_batches == repeated_batches).all()
    assert (first_batches != second_batches).any()


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize(("step", "accumulation"), [(0, 1), (4, 1), (8, 3), (23, 1)])
def test_pipeline_yields_seeded_batches_from_any_step(feed, step, accumulation):
    overrides = {"train__batch_size": 7, "train__epochs": 3, "train__accumulation": accumulation}
    problem = create_indexed_problem(data__feed=feed, **overrides)
    pipeline, pixels, labels = create_input_pipeline(problem), [], []
    assert pipeline.name == feed
    for samples, batches in pipeline.iterate_chunks(step):
        valid_mask = batches != PADDING
        pixels.append(np.where(valid_mask, np.asarray(samples.inputs, int)[batches, 0, 0, 0], PADDING))
        labels.append(np.where(valid_mask, np.asarray(samples.labels)[batches] - LABEL_OFFSET, PADDING))
    expected = np.vstack([problem.create_epoch_batches(epoch_index) for epoch_index in range(3)])[step:]
    np.testing.assert_array_equal(np.vstack(pixels), expected)
    np.testing.assert_array_equal(np.vstack(labels), expected)


def test_auto_feed_streams_only_when_dataset_exceeds_memory_limit(monkeypatch):
    assert create_input_pipeline(create_indexed_problem()).name == "resident"
    monkeypatch.setattr(execution, "get_device_memory_bytes", lambda: 90 * 64)
    assert create_input_pipeline(create_indexed_problem()).name == "tfdata"


@pytest.mark.skipif(get_core_count() == 1, reason="requires two cores")
def test_cpu_shards_share_one_input_buffer():
    config = synthetic.create_config(model__name="cnn", model__filters="8,4", train__batch_size=22)
    misaligned_inputs = np.zeros(90 * 64 + 1, np.uint8)[1:].reshape(90, 8, 8, 1)
    chunk = next(create_input_pipeline(create_problem(config, misaligned_inputs)).iterate_chunks(0))
    shards = chunk.samples.inputs.addressable_shards
    assert len({shard.data.unsafe_buffer_pointer() for shard in shards}) == 1 < len(shards)


def test_interrupted_epoch_resumes_with_different_feed(tmp_path):
    overrides = {"augment__rotation": 20, "model__dropout": 0.2, "train__batch_size": 8}
    interrupt, reported_epochs = InterruptFlag(), []

    def request_interrupt(completed_epochs, _):
        reported_epochs.append(completed_epochs)
        interrupt.signal_number = signal.SIGTERM

    for feed in FEEDS:
        config = synthetic.create_config(**overrides, data__feed=feed)
        with pytest.raises(TrainingInterrupt):
            fit_small_model(tmp_path / "resumed", config, interrupt=interrupt, report_progress=request_interrupt)
    assert reported_epochs == [1 / 7, 2 / 7]
    actual, _ = fit_small_model(tmp_path / "resumed", synthetic.create_config(**overrides, data__feed="tfdata"))
    expected, _ = fit_small_model(tmp_path / "uninterrupted", synthetic.create_config(**overrides))
    assert_variables_close(actual.variables, expected.variables, atol=1e-6)


def test_feeds_match_on_high_bit_depth_images(tmp_path):
    arrays = synthetic.create_arrays()
    arrays["images"] = arrays["images"].astype(np.uint16) * 13
    assert load_small_dataset(synthetic.create_config(), arrays).pixels.dtype != np.uint8
    resident_classifier, streamed_classifier = (
        fit_small_model(tmp_path / feed, synthetic.create_config(data__feed=feed), arrays=arrays)[0] for feed in FEEDS
    )
    assert_variables_close(streamed_classifier.variables, resident_classifier.variables, atol=1e-6)


def test_feeds_match_on_fruits_dataset(tmp_path, real_data):
    directory = real_data / "fruits-360"
    resident_run, streamed_run = (
        imgclf.train("fruits", {"data.path": directory, "data.feed": feed, "train.epochs": 2}, workdir=tmp_path / feed)
        for feed in FEEDS
    )
    image_paths = sorted((directory / "Test").glob("*/*"))[::10]
    assert image_paths
    np.testing.assert_allclose(streamed_run.predict(image_paths), resident_run.predict(image_paths), atol=1e-5)
