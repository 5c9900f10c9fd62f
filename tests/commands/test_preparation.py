import numpy as np
import pytest

import imgclf
from imgclf.commands.preparation import MemoryData, prepare_run, resolve_image_size, scan_data
from imgclf.data.splits.planning import plan_splits
from tests import color_images, synthetic


@pytest.mark.parametrize(
    ("config_name", "overrides", "image_shape", "expected"),
    [
        ("default", {}, (480, 640), (196, 252)),
        ("default", {}, (64, 64), (98, 98)),
        ("default", {}, (8, 8), (56, 56)),
        ("default", {}, (20, 2000), (126, 392)),
        ("default", {"data.size": 100}, (64, 64), (100,)),
        ("default", {"model.name": "resnet50"}, (500, 500), (224, 224)),
        ("scratch", {}, (28, 28), (28, 28)),
        ("scratch", {}, (480, 640), (40, 56)),
    ],
)
def test_image_size_depends_on_median_shape_and_model(config_name, overrides, image_shape, expected):
    config = imgclf.load_config(config_name, overrides)
    images = [np.zeros(image_shape, np.uint8)] * 4 + [np.zeros((300, 10), np.uint8)]
    assert resolve_image_size(config, scan_data(config, MemoryData(images, list("ababa")))).data.size == expected


@pytest.mark.parametrize(
    ("overrides", "splits", "fold_count", "test_count"),
    [
        ({}, None, 5, 0),
        ({"split.folds": 3}, ["train", "val"] * 15, 3, 0),
        ({"split.test": 0.2}, None, 0, 0),
        ({}, ["train", "val"] * 15, 0, 15),
        ({}, ["train"] * 10 + ["val"] * 10 + ["test"] * 10, 0, 10),
    ],
)
def test_ensure_test_applies_only_without_test_set(overrides, splits, fold_count, test_count):
    config = imgclf.load_config("default", overrides | {"data.size": 8})
    catalog = scan_data(config, MemoryData(**synthetic.create_arrays(30), splits=splits))
    resolved_config, dataset = prepare_run(config, catalog, verbose=False)
    assert (resolved_config.split.folds, (dataset.predefined_splits == "test").sum()) == (fold_count, test_count)


def test_ensure_test_uses_predefined_fold_count(tmp_path):
    for fold_number in (1, 2, 3):
        color_images.write_dataset(tmp_path / f"fold_{fold_number}", images_per_class=2, seed=fold_number)
    config = imgclf.load_config("default", {"data.path": tmp_path, "data.size": 8})
    resolved_config, dataset = prepare_run(config, scan_data(config), verbose=False)
    split_plan = plan_splits(dataset, resolved_config)
    assert (resolved_config.split.folds, len(split_plan.folds), split_plan.notes) == (3, 3, ())


def test_scratch_config_trains_with_automatic_layers_and_epochs(tmp_path):
    run = imgclf.train("scratch", **synthetic.create_arrays(150), workdir=tmp_path, verbose=False)
    assert (run.config.data.size, run.config.model.filters, run.config.train.epochs) == ((8, 8), (32,), 100)
    assert run.metrics["test"]["accuracy"] > 0.7
