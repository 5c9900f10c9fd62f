import shlex

import numpy as np
import pytest
from PIL import Image

import imgclf
from imgclf.config import create_config
from imgclf.runs.results import read_json
from imgclf.runs.tables import read_table
from tests import color_images
from tests.run_tables import read_split_rows


def read_split_paths(directory, split):
    return {row["path"] for row in read_split_rows(directory / "files.csv", split)}


def test_evaluate_matches_classes_by_name_and_excludes_training_images(color_run, color_directory, tmp_path):
    data_directory = color_images.write_dataset(tmp_path / "new", ("green", "amber"), images_per_class=5, seed=1)
    class_directory = (data_directory / "green").rename(data_directory / "Green")
    training_path = min(path for path in read_split_paths(color_run.folder, "train") if path.startswith("green/"))
    Image.open(color_directory / training_path).save(class_directory / "renamed.bmp")
    output_directory = color_run.evaluate(data_directory, workdir=tmp_path / "output", verbose=False)

    metrics, rows = read_json(output_directory / "metrics.json"), read_table(output_directory / "files.csv")
    class_index = color_run.classes.index("green")
    predicted = color_run.predict(sorted(class_directory.glob("*.png"))).argmax(axis=1)
    assert metrics["test"]["n"] == 5
    assert metrics["test"]["confusion"][class_index] == np.bincount(predicted, minlength=3).tolist()
    skip_reasons = {row["path"]: row["reason"] for row in rows if row["status"] == "skipped"}
    assert training_path in skip_reasons.pop("Green/renamed.bmp")
    assert list(skip_reasons.values()) == ["its class is not one of the model's"] * 5
    assert "amber" in metrics["notes"][0]


def test_evaluate_on_training_dataset_scores_only_test_split(color_run, color_directory, tmp_path):
    assert read_split_paths(color_run.folder, "validation")
    output_directory = color_run.evaluate(color_directory, workdir=tmp_path, verbose=False)
    assert read_split_paths(output_directory, "test") == read_split_paths(color_run.folder, "test")
    assert "no record" not in str(read_json(output_directory / "metrics.json")["notes"])


def test_evaluate_rejects_invalid_classes_settings_and_workdir(color_run, color_directory, tmp_path):
    with pytest.raises(imgclf.UserError, match="none of the model's"):
        color_run.evaluate(color_images.write_dataset(tmp_path / "new", classes=("cat",), seed=1), verbose=False)
    with pytest.raises(imgclf.UserError, match=r"data\.size was fixed by training"):
        color_run.evaluate(color_directory, {"data.size": 20}, verbose=False)
    with pytest.raises(imgclf.UserError, match="contains another run"):
        color_run.evaluate(color_directory, workdir=color_run.folder, verbose=False)


def test_evaluate_reports_shared_groups_and_inherited_settings(tmp_path):
    overrides = color_images.SETTINGS | {
        "data.path": color_images.write_dataset(tmp_path / "data", images_per_class=5),
        "data.group_pattern": r"-(\d)",
    }
    config = create_config({"data.label_column": "kind"})
    run = imgclf.train(config, overrides, workdir=tmp_path / "run", verbose=False)
    training_groups = sorted({row["group"] for row in read_split_rows(run.folder / "files.csv", "train")})
    data_directory = color_images.write_dataset(tmp_path / "new", images_per_class=5, seed=1)
    output_directory = run.evaluate(data_directory, workdir=tmp_path / "output", verbose=False)
    notes = read_json(output_directory / "metrics.json")["notes"]
    assert f"groups of the same name: {', '.join(training_groups)}." in notes[0]
    (tmp_path / "new.csv").write_text("file,label\nnew/green/1-0.png,green\n")
    with pytest.raises(imgclf.UserError, match=r"no column kind.* --config\.data\.label_column= clears"):
        run.evaluate(tmp_path / "new.csv", verbose=False)


def test_evaluate_selects_class_level_from_model_classes(color_run, tmp_path):
    data_directory = tmp_path / "new"
    for seed, site in enumerate(("north", "south"), 1):
        color_images.write_dataset(data_directory / site, images_per_class=2, seed=seed)
    output_directory = color_run.evaluate(data_directory, workdir=tmp_path / "output", verbose=False)

    rows = read_split_rows(output_directory / "predictions.csv", "test")
    assert len(rows) == 12
    assert [row["label"] for row in rows] == [row["path"].split("/")[1] for row in rows]
    description = read_json(output_directory / "config.json")
    assert description["config"]["data"]["classes"] == []
    assert shlex.split(description["command"]) == ["imgclf", "evaluate", str(color_run.folder), str(data_directory)]
