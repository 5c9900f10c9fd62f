"""Linear probes and their feature cache, through the public commands."""

import json
import shlex
import shutil

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import imgclf
from imgclf.data.dataset import Partition
from imgclf.estimators import features
from imgclf.estimators.registry import create_estimator
from imgclf.main import main
from tests.estimators.rgb_arrays import ARRAYS, IMAGES, LABELS, SAMPLE_COUNT
from tests.models.tiny_backbones import install_tiny_backbone
from tests.run_tables import read_split_rows
from tests.training.small_model import load_small_dataset


@pytest.fixture
def vit_settings(monkeypatch, tmp_path):
    return install_tiny_backbone(monkeypatch, tmp_path / "weights", "dinov2_small")[1]


@pytest.fixture
def extraction_counts(monkeypatch):
    """The image count of each forward pass that starts from pixels."""
    image_counts, compute_outputs = [], features.compute_outputs

    def record_count(network, variables, scaling, load_inputs, indices):
        if network.input_shape == IMAGES.shape[1:]:
            image_counts.append(len(indices))
        return compute_outputs(network, variables, scaling, load_inputs, indices)

    monkeypatch.setattr(features, "compute_outputs", record_count)
    return image_counts


def train_probe(settings, workdir, **arrays):
    return imgclf.train(None, settings, **ARRAYS | arrays, workdir=workdir, verbose=False)


def write_class_directories(directory):
    for index, image in enumerate(IMAGES):
        path = directory / "ab"[LABELS[index]] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return str(directory)


def test_cross_validation_extracts_features_once_and_caches_on_disk(vit_settings, extraction_counts, tmp_path):
    run = train_probe(vit_settings, tmp_path / "first")
    assert (run.config.split.folds, run.metrics["test"]["n"], sum(extraction_counts)) == (5, SAMPLE_COUNT, SAMPLE_COUNT)
    assert run.metrics["test"]["accuracy"] > 0.75
    features._memory_cache.clear()
    assert train_probe(vit_settings, tmp_path / "second").metrics["test"] == run.metrics["test"]
    assert sum(extraction_counts) == SAMPLE_COUNT


def test_sweep_extracts_features_once(vit_settings, extraction_counts, tmp_path):
    experiment = imgclf.Experiment(settings=vit_settings, vary={"train.balance_classes": [False, True]}, folds=2)
    result = imgclf.sweep(experiment, **ARRAYS, workdir=tmp_path / "sweep", verbose=False)
    assert [variant["failed"] for variant in result.comparison["variants"]] == [0, 0]
    assert sum(extraction_counts) == SAMPLE_COUNT


def test_extraction_resumes_and_detects_changed_inputs(vit_settings, extraction_counts, monkeypatch, tmp_path):
    config = imgclf.load_config("default", vit_settings)
    partition = Partition(np.arange(SAMPLE_COUNT), np.arange(0), np.arange(0))

    def extract_features(images, report_progress=lambda *_: None):
        extraction_counts.clear()
        dataset = load_small_dataset(config, ARRAYS | {"images": images})
        create_estimator(config, 2).precompute_features(dataset, partition, report_progress)
        return extraction_counts

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        extract_features(IMAGES, raise_interrupt)
    assert extract_features(IMAGES) == [16]
    assert extract_features(np.concatenate([255 - IMAGES[:1], IMAGES[1:]])) == [64]
    install_tiny_backbone(monkeypatch, tmp_path / "weights", "dinov2_small", seed=1)
    assert extract_features(IMAGES) == [64, 16]


def test_validation_split_used_as_test_set_does_not_affect_model(vit_settings, tmp_path):
    splits, inverted_labels = ["train"] * 50 + ["val"] * 30, np.r_[LABELS[:50], 1 - LABELS[50:]]
    original_run = train_probe(vit_settings, tmp_path / "original", splits=splits)
    inverted_run = train_probe(vit_settings, tmp_path / "inverted", splits=splits, labels=inverted_labels)
    assert original_run.metrics["test"]["n"] == 30
    assert original_run.metrics["test"]["correct"] + inverted_run.metrics["test"]["correct"] == 30
    np.testing.assert_array_equal(original_run.predict(IMAGES), inverted_run.predict(IMAGES))
    examples = json.loads((inverted_run.folder / "details" / "examples.json").read_text())
    assert examples["mistakes"][0]["heat_map"]


@pytest.mark.parametrize("model_name", ["dinov2_small", "resnet18"])
def test_run_predicts_evaluates_and_exports_without_weights_file(model_name, monkeypatch, tmp_path):
    _, settings = install_tiny_backbone(monkeypatch, tmp_path / "weights", model_name)
    train_probe(settings, tmp_path / "run", images=IMAGES[:40], labels=np.array(["a", "b"])[LABELS[:40]])
    shutil.rmtree(tmp_path / "weights")
    run = imgclf.load_run(tmp_path / "run")
    expected = [float(row["p_a"]) for row in read_split_rows(run.folder / "predictions.csv", "train")]
    np.testing.assert_allclose(run.predict(IMAGES[:40])[:, 0], expected, atol=1e-4)
    directory = run.evaluate(write_class_directories(tmp_path / "data"), workdir=tmp_path / "evaluation", verbose=False)
    assert json.loads((directory / "metrics.json").read_text())["test"]["n"] == 40
    assert (run.export(tmp_path / "export") / "model.stablehlo").exists()


def test_stored_command_reproduces_default_config(vit_settings, tmp_path, capsys):
    flags = [f"--config.{key}={value}" for key, value in vit_settings.items() if key != "data.size"]
    assert main([write_class_directories(tmp_path / "data"), *flags, f"--workdir={tmp_path / 'first'}"]) == 0
    assert "linear probe on pretrained dinov2_small at 56×56" in capsys.readouterr().err
    description = json.loads((tmp_path / "first" / "config.json").read_text())
    assert main([*shlex.split(description["command"])[1:], f"--workdir={tmp_path / 'second'}"]) == 0
    assert json.loads((tmp_path / "second" / "config.json").read_text())["config"] == description["config"]


def test_failed_download_suggests_scratch_config(vit_settings, monkeypatch, tmp_path):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(imgclf.UserError, match=r"\(ConnectionError\).*--config=scratch"):
        train_probe(vit_settings | {"model.weights": ""}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"augment.flip_horizontal": True}, "flip_horizontal=True has no effect"),
        ({"data.standardize": True}, "requires data.standardize=false"),
        ({"data.color": "rgba"}, "data.color=rgb or grey"),
        ({"model.name": "cnn", "finetune.blocks": 1}, "finetune.blocks requires a pretrained"),
    ],
)
def test_unsupported_setting_raises_user_error(overrides, message, vit_settings, tmp_path):
    with pytest.raises(imgclf.UserError, match=message):
        train_probe(vit_settings | overrides, tmp_path / "run")
