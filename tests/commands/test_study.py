"""Operating points, group-level results and comparisons in `train`, `predict`, `evaluate`, `export` and `compare`."""

import dataclasses
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import imgclf
from imgclf.commands import preparation
from imgclf.estimators.estimator import Estimator
from imgclf.main import main
from imgclf.runs.results import read_json, write_json
from imgclf.runs.tables import read_table

SETTINGS = {
    "model.name": "mlp",
    "model.dense": 8,
    "data.size": 8,
    "data.group_pattern": r"(subject\d+)",
    "train.epochs": 2,
    "split.folds": 3,
}


def write_subjects(directory, subject_ids):
    for subject_id in subject_ids:
        rng, label = np.random.default_rng(subject_id), ("benign", "malignant")[subject_id % 2]
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index in range(2):
            pixels = rng.integers(0, 200, (8, 8, 3), np.uint8) + np.uint8(30 * (subject_id % 2))
            Image.fromarray(pixels).save(directory / label / f"subject{subject_id}_{index}.png")
    return directory


def train_model(data_directory, workdir, **overrides):
    settings = SETTINGS | {"data.path": data_directory} | overrides
    return imgclf.train(imgclf.default_config(), settings, workdir=workdir)


def read_test_rows(directory):
    return [row for row in read_table(directory / "predictions.csv") if row["split"] == "test"]


def assert_threshold_applied(rows, threshold):
    assert [row["predicted"] == "malignant" for row in rows] == [float(row["p_malignant"]) >= threshold for row in rows]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_subjects(tmp_path_factory.mktemp("study"), range(30))


@pytest.fixture(scope="module")
def baseline_run(data_directory, tmp_path_factory):
    return train_model(data_directory, tmp_path_factory.mktemp("baseline"))


@pytest.fixture
def copied_run_directory(baseline_run, tmp_path, monkeypatch):
    """The directory of a copy of `baseline_run`. Any further training fails."""
    monkeypatch.setattr(Estimator, "fit_classifier", None)
    return shutil.copytree(baseline_run.folder, tmp_path / "copy")


@pytest.fixture
def threshold_run(data_directory, copied_run_directory):
    return train_model(data_directory, copied_run_directory, **{"scoring.threshold": "sensitivity:0.95"})


def test_run_has_group_level_metrics_and_group_column(baseline_run):
    assert baseline_run.metrics["positive_class"] == "malignant"
    assert baseline_run.metrics["test"]["group_level"]["n"] == 30
    assert all(f"/{row['group']}_" in row["path"] for row in read_test_rows(baseline_run.folder))
    assert 'id="groups"' in (baseline_run.folder / "report.html").read_text()


def test_threshold_change_rescores_and_archives_previous_results(baseline_run, threshold_run):
    for name in ("metrics.json", "predictions.csv", "report.html", "config.json"):
        assert (threshold_run.folder / "superseded/1" / name).read_bytes() == (baseline_run.folder / name).read_bytes()
    rows = read_test_rows(threshold_run.folder)
    expected_scores = [float(row["p_malignant"]) for row in read_test_rows(baseline_run.folder)]
    assert [float(row["p_malignant"]) for row in rows] == pytest.approx(expected_scores)
    for fold, threshold in enumerate(threshold_run.metrics["operating_point"]["fold_thresholds"], 1):
        assert_threshold_applied([row for row in rows if row["fold"] == str(fold)], threshold)
    assert threshold_run.metrics["test"]["confusion"] != baseline_run.metrics["test"]["confusion"]


def test_positive_class_change_swaps_sensitivity_and_specificity(baseline_run, data_directory, copied_run_directory):
    run = train_model(data_directory, copied_run_directory, **{"data.positive_class": "benign"})
    assert run.metrics["test"]["positive"]["sensitivity"] == baseline_run.metrics["test"]["positive"]["specificity"]


def test_stored_positive_class_is_retained(data_directory, copied_run_directory, tmp_path):
    write_json(
        copied_run_directory / "metrics.json",
        read_json(copied_run_directory / "metrics.json") | {"positive_class": "benign"},
    )
    run = train_model(data_directory, copied_run_directory, **{"scoring.threshold": 0.4})
    evaluation_directory = run.evaluate(
        write_subjects(tmp_path / "external", range(50, 54)), workdir=tmp_path / "evaluation"
    )
    assert (
        run.metrics["positive_class"] == read_json(evaluation_directory / "metrics.json")["positive_class"] == "benign"
    )


def test_predict_and_evaluate_use_stored_threshold(threshold_run, tmp_path):
    threshold, run_path = threshold_run.metrics["operating_point"]["threshold"], str(threshold_run.folder)
    external_directory = str(write_subjects(tmp_path / "external", range(50, 70)))
    assert main(["predict", run_path, external_directory, f"--output={tmp_path / 'output.csv'}"]) == 0
    rows = list(read_table(tmp_path / "output.csv"))
    assert_threshold_applied(rows, threshold)
    assert any(float(row["confidence"]) < 0.5 for row in rows)
    assert threshold_run.predict_classes([row["path"] for row in rows]) == [row["predicted"] for row in rows]
    assert_threshold_applied(
        read_test_rows(threshold_run.evaluate(external_directory, workdir=tmp_path / "stored")), threshold
    )
    assert main(["evaluate", run_path, external_directory, "--threshold=0.7", f"--workdir={tmp_path / 'fixed'}"]) == 0
    assert_threshold_applied(read_test_rows(tmp_path / "fixed"), 0.7)
    assert main(["evaluate", run_path, external_directory, "--threshold=0.6", f"--workdir={tmp_path / 'fixed'}"]) == 2


def test_export_stores_threshold(threshold_run, tmp_path):
    metadata = read_json(threshold_run.export(tmp_path / "export") / "model.json")
    assert metadata["positive_class"] == "malignant"
    assert metadata["threshold"] == threshold_run.metrics["operating_point"]["threshold"]


def test_saved_model_applies_threshold(threshold_run, data_directory, tmp_path):
    tf = pytest.importorskip("tensorflow")
    paths = sorted(data_directory.glob("*/*.png"))
    model = tf.saved_model.load(str(threshold_run.export(tmp_path / "export", "savedmodel")))
    outputs = model.serve(np.stack([np.asarray(Image.open(path), np.float32) for path in paths]))
    is_positive = outputs["probabilities"].numpy()[:, 1] >= threshold_run.metrics["operating_point"]["threshold"]
    assert ((outputs["predicted"].numpy() == b"malignant") == is_positive).all()
    assert (outputs["probabilities"].numpy().argmax(axis=1) != is_positive).any()


def test_evaluate_matches_training_groups_case_insensitively(baseline_run, tmp_path):
    external_directory = write_subjects(tmp_path / "external", range(50, 54))
    (external_directory / "benign/subject50_0.png").rename(external_directory / "benign/SUBJECT2_0.png")
    evaluation_directory = baseline_run.evaluate(
        external_directory, {"data.group_pattern": r"(?i)(subject\d+)"}, workdir=tmp_path / "test"
    )
    assert "groups of the same name: SUBJECT2." in read_json(evaluation_directory / "metrics.json")["notes"][0]


def test_compare_reports_paired_differences(baseline_run, threshold_run, tmp_path, capsys):
    arguments = ["compare", str(baseline_run.folder), str(threshold_run.folder)]
    assert main([*arguments, f"--workdir={tmp_path / 'comparison'}"]) == 0
    assert "60 shared test images in 30 clusters" in capsys.readouterr().out
    comparison = read_json(tmp_path / "comparison/comparison.json")
    scores = [run.metrics["test"] for run in (baseline_run, threshold_run)]
    for level_comparison, (baseline_scores, variant_scores) in (
        (comparison, scores),
        (comparison["group_level"], [entry["group_level"] for entry in scores]),
    ):
        differences = level_comparison["runs"][1]["differences"]
        assert differences["accuracy"]["mean"] == pytest.approx(
            variant_scores["accuracy"] - baseline_scores["accuracy"]
        )
        assert (differences["roc_auc"]["mean"], differences["roc_auc"]["p_value"]) == (0, 1)
        assert level_comparison["runs"][0]["accuracy_ci"] == pytest.approx(baseline_scores["accuracy_ci"])
        assert level_comparison["runs"][0]["roc_auc_ci"] == pytest.approx(baseline_scores["positive"]["roc_auc_ci"])
    for workdir in (threshold_run.folder, threshold_run.folder / "superseded/2", tmp_path):
        assert main([*arguments, f"--workdir={workdir}"]) == 2


def test_compare_rejects_runs_without_shared_images(baseline_run, tmp_path):
    evaluation_directory = baseline_run.evaluate(
        write_subjects(tmp_path / "external", range(50, 54)), workdir=tmp_path / "test"
    )
    with pytest.raises(imgclf.UserError, match="share no test image"):
        imgclf.compare(baseline_run, evaluation_directory, workdir=tmp_path / "comparison")


def test_sweep_on_auc_matches_intervals_of_train(baseline_run, data_directory, tmp_path):
    settings = SETTINGS | {"data.path": data_directory}
    result = imgclf.sweep(
        imgclf.default_config(), settings, vary={"train.epochs": [2, 1]}, metric="auc", workdir=tmp_path
    )
    (baseline, variant), expected = result.comparison["variants"], baseline_run.metrics["test"]
    for key in ("accuracy_ci", "balanced_accuracy_ci"):
        assert baseline[key] == pytest.approx(expected[key])
    assert baseline["roc_auc_ci"] == pytest.approx(expected["positive"]["roc_auc_ci"])
    assert variant["difference"]["mean"] == pytest.approx(variant["roc_auc"] - baseline["roc_auc"])
    folds = [[row for row in read_test_rows(baseline_run.folder) if row["fold"] == fold] for fold in "123"]
    fold_roc_aucs = [
        metrics.roc_auc_score([row["label"] for row in rows], [float(row["p_malignant"]) for row in rows])
        for rows in folds
    ]
    assert (
        f"{np.mean(fold_roc_aucs):.3f} ± {np.std(fold_roc_aucs, ddof=1):.3f}"
        in (tmp_path / "comparison.md").read_text()
    )


def test_table_columns_become_subgroups_in_train_and_evaluate(data_directory, tmp_path):
    paths = sorted(data_directory.glob("*/*.png"))
    rows = [f"{path},{path.parent.name},{'AB'[index // 2 % 2]}" for index, path in enumerate(paths)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,site", *rows]))
    run = train_model(tmp_path / "labels.csv", tmp_path / "run", **{"split.folds": 0, "split.test": 0.4})
    evaluation_directory = run.evaluate(
        tmp_path / "labels.csv", {"scoring.subgroups": "Site"}, workdir=tmp_path / "evaluation"
    )
    sites = {path.name: row[-1] for path, row in zip(paths, rows, strict=True)}
    test_sites = [sites[row["path"].rpartition("/")[2]] for row in read_test_rows(run.folder)]
    for directory in (run.folder, evaluation_directory):
        entries = read_json(directory / "metrics.json")["test"]["subgroups"]["site"]
        assert {entry["value"]: entry["n"] for entry in entries} == {site: test_sites.count(site) for site in "AB"}


def test_train_outputs_layout_subgroups_and_unlabelled_predictions(data_directory, tmp_path, monkeypatch, capsys):
    fields = {
        "layout": ("Labels: the column diagnosis.",),
        "attributes": {"site": np.array(["north", "south", "west"] * 20)},
        "unlabelled": (("test/0.png", next(data_directory.glob("*/*.png"))), ("test/1.png", tmp_path / "missing.png")),
    }
    load_dataset = preparation.load_dataset
    monkeypatch.setattr(
        preparation,
        "load_dataset",
        lambda *args, **kwargs: dataclasses.replace(load_dataset(*args, **kwargs), **fields),
    )
    run = train_model(data_directory, tmp_path / "run")
    assert capsys.readouterr().err.count(fields["layout"][0]) == 1
    rows = list(read_table(run.folder / "unlabelled_predictions.csv"))
    assert [(row["path"], bool(row["error"])) for row in rows] == [("test/0.png", False), ("test/1.png", True)]
    assert [entry["n"] for entry in run.metrics["test"]["subgroups"]["site"]] == [20] * 3
    page = (run.folder / "report.html").read_text()
    assert all(text in page for text in (fields["layout"][0], "unlabelled_predictions.csv", ">west<"))
