import numpy as np
import pytest

import imgclf
from imgclf.runs.tables import read_table
from tests import synthetic
from tests.run_tables import parse_probabilities, read_split_rows


@pytest.fixture(scope="module")
def cross_validated_run(tmp_path_factory):
    return synthetic.train_run(tmp_path_factory.mktemp("folds"), synthetic.create_config(split__folds=3))


def test_metrics_pool_one_out_of_fold_prediction_per_image(cross_validated_run):
    rows = read_split_rows(cross_validated_run.folder / "predictions.csv", "test")
    scores = cross_validated_run.metrics["test"]
    expected_folds = {row["path"]: row["fold"] for row in read_table(cross_validated_run.folder / "files.csv")}
    assert len(rows) == scores["n"] == 90
    assert {row["path"]: row["fold"] for row in rows} == expected_folds
    accuracies = [np.mean([row["label"] == row["predicted"] for row in rows if row["fold"] == fold]) for fold in "123"]
    assert scores["accuracy"] == pytest.approx(np.mean(accuracies))
    assert scores["fold_accuracy"]["std"] == pytest.approx(np.std(accuracies, ddof=1))


def test_predict_uses_model_refitted_on_all_images(cross_validated_run):
    rows = read_split_rows(cross_validated_run.folder / "predictions.csv", "train")
    assert len(rows) == 90
    actual = imgclf.load_run(cross_validated_run.folder).predict(synthetic.create_arrays()["images"])
    np.testing.assert_allclose(actual, parse_probabilities(rows, cross_validated_run.classes), atol=1e-6)


def test_random_labels_give_chance_test_accuracy(tmp_path):
    labels = np.random.default_rng(1).permutation(90) % 3
    config = synthetic.create_config(split__folds=3, train__epochs=60, data__standardize=True)
    metrics = synthetic.train_run(tmp_path, config, labels=labels).metrics
    assert metrics["train"]["accuracy"] > 0.9
    assert metrics["test"]["accuracy"] < 0.5


def test_leave_one_group_out_excludes_user_defined_test_split(tmp_path):
    groups, splits = np.arange(90) // 18, np.where(np.arange(90) < 72, "train", "test")
    config = synthetic.create_config(split__leave_one_group_out=True)
    run = synthetic.train_run(tmp_path, config, groups=groups, splits=splits)
    group_folds = {(row["group"], row["fold"]) for row in read_table(tmp_path / "files.csv")}
    assert group_folds == {("0", "1"), ("1", "2"), ("2", "3"), ("3", "4"), ("4", "")}
    assert [run.metrics[split]["n"] for split in ("train", "test", "holdout")] == [72, 72, 18]
