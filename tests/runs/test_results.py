import json

import numpy as np
import pytest

from imgclf.runs.results import stream_predictions, write_files, write_history, write_json, write_predictions
from imgclf.runs.tables import read_table
from tests.runs.fake_results import create_dataset, create_plan, create_predictions


def test_json_round_trips_with_one_line_per_matrix_row(tmp_path):
    value = {"é\udce9": {"empty": {}, "none": None}, "matrix": [[1, 2], [3, 4]], "rows": [{"a": []}]}
    write_json(tmp_path / "a.json", value | {"numpy": [np.int64(1), np.arange(2)]})
    text = (tmp_path / "a.json").read_text(encoding="utf-8")
    assert json.loads(text) == value | {"numpy": [1, [0, 1]]}
    assert "    [1, 2],\n    [3, 4]\n" in text


def test_json_rejects_nan(tmp_path):
    with pytest.raises(ValueError, match="JSON"):
        write_json(tmp_path / "a.json", {"loss": float("nan")})
    assert not list(tmp_path.iterdir())


def test_files_csv_lists_used_and_skipped_inputs(tmp_path):
    write_files(tmp_path, create_dataset(sample_count=5, has_groups=True, skipped_count=1), create_plan(5))
    assert (tmp_path / "files.csv").read_text().splitlines() == [
        "path,label,group,split,fold,status,reason",
        "cat/0.png,cat,dog0,train,,used,",
        "dog/1.png,dog,dog0,train,,used,",
        "cat/2.png,cat,dog0,train,,used,",
        "dog/3.png,dog,dog0,validation,,used,",
        "cat/4.png,cat,dog0,test,,used,",
        "cat/corrupt0.png,cat,,,,skipped,not an image",
    ]


def test_files_csv_records_fold_of_training_images(tmp_path):
    write_files(tmp_path, create_dataset(sample_count=5), create_plan(5, fold_count=2))
    rows = [row["split"] + row["fold"] for row in read_table(tmp_path / "files.csv")]
    assert rows == ["train1", "train1", "train2", "train2", "test"]


def test_history_csv_has_empty_fold_and_validation_for_refit(tmp_path):
    refit = {"epoch": 1, "loss": 0.5, "fold": 0}
    write_history(tmp_path, [refit | {"fold": 1, "validation_loss": 0.75}, refit])
    assert (tmp_path / "history.csv").read_text() == "fold,epoch,loss,validation_loss\n1,1,0.5,0.75\n,1,0.5,\n"
    write_history(tmp_path, [{"loss": 0.5, "epoch": 1}])
    assert (tmp_path / "history.csv").read_text() == "epoch,loss\n1,0.5\n"


@pytest.mark.parametrize("fold_count", [0, 3])
def test_predictions_csv_preserves_small_probabilities(tmp_path, fold_count):
    predictions = create_predictions(create_dataset(("=a", "b,c")), create_plan(120, fold_count))
    write_predictions(tmp_path, predictions)
    rows = list(read_table(tmp_path / "predictions.csv"))
    columns = ["path", "split", "label", "predicted", "confidence", "p_=a", "p_b,c"]
    assert list(rows[0]) == ([*columns, "fold"] if fold_count else columns)
    probabilities = np.array([[row["p_=a"], row["p_b,c"]] for row in rows], float)
    np.testing.assert_allclose(probabilities, predictions.probabilities, rtol=1e-7)
    for row, label in zip(rows, predictions.labels, strict=True):
        assert row["path"].startswith(row["label"])
        assert row["label"] == predictions.classes[label]
        assert row["confidence"] == row["p_" + row["predicted"]]
        assert float(row["confidence"]) >= 0.5
        assert bool(row.get("fold")) == (fold_count > 0 and row["split"] == "test")


def test_stream_predictions_writes_error_row_and_continues(capsys):
    results = [("corrupt.png", "not an image"), ("@valid.png", np.array([0.25, 0.75], np.float32))]
    assert stream_predictions(None, ("a", "b"), iter(results)) == 1
    assert capsys.readouterr().out.splitlines() == [
        "path,predicted,confidence,p_a,p_b,error",
        "corrupt.png,,,,,not an image",
        "'@valid.png,b,0.75,0.25,0.75,",
    ]
