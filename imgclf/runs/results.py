"""Writes the JSON and CSV files of a run directory."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from imgclf.data.dataset import Dataset, SplitPlan
from imgclf.runs.tables import open_atomic_writer, write_table
from imgclf.scoring.operating_point import OperatingPoint
from imgclf.scoring.predictions import Predictions

_METRIC_COLUMNS = ("loss", "accuracy", "validation_loss", "validation_accuracy")
_HISTORY_COLUMNS = ("fold", "epoch", *_METRIC_COLUMNS, "learning_rate", "penalty", "seconds")
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=lambda array: array.tolist())


def write_json(path: Path, value: Any) -> None:
    with open_atomic_writer(path) as stream:
        stream.write(_format_json(value, "\n") + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def get_split_names(dataset: Dataset, plan: SplitPlan) -> np.ndarray:
    """Returns the split name of each image in `plan.final`, or "" for an unassigned image."""
    splits = np.full(len(dataset.paths), "", object)
    for split in ("train", "validation", "test"):
        splits[np.asarray(getattr(plan.final, split), int)] = split
    return splits


def write_files(run_directory: Path, dataset: Dataset, plan: SplitPlan) -> None:
    """Writes files.csv, with one row per used or skipped input. `fold` is the fold whose test set has the image."""
    folds = np.full(len(dataset.paths), None, object)
    for fold_number, partition in enumerate(plan.folds, 1):
        folds[partition.test] = fold_number
    labels = [dataset.classes[label] for label in dataset.labels.tolist()]
    groups = [""] * len(dataset.paths) if dataset.groups is None else dataset.groups.tolist()
    rows = zip(dataset.paths, labels, groups, get_split_names(dataset, plan), folds, strict=True)
    used_rows = ((*row, "used", "") for row in rows)
    skipped_rows = (
        (entry.path, entry.label, entry.group, "", "", "skipped", entry.reason) for entry in dataset.skipped
    )
    header = ("path", "label", "group", "split", "fold", "status", "reason")
    write_table(run_directory / "files.csv", header, itertools.chain(used_rows, skipped_rows))


def write_history(run_directory: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes history.csv, with one row per epoch. Fold 0, the refitted model, is written as an empty cell."""
    header = [column for column in _HISTORY_COLUMNS if any(column in row for row in rows)]
    output_rows = ({**row, "fold": row.get("fold") or None} for row in rows)
    write_table(run_directory / "history.csv", header, ([row.get(column) for column in header] for row in output_rows))


def write_predictions(run_directory: Path, predictions: Predictions) -> None:
    classes, optional_columns = predictions.classes, {}
    if predictions.folds is not None:
        optional_columns["fold"] = [fold or None for fold in predictions.folds.tolist()]
    if predictions.groups is not None:
        optional_columns["group"] = predictions.groups.tolist()
    if predictions.cluster_ids is not None and len(np.unique(predictions.cluster_ids)) < len(set(predictions.paths)):
        optional_columns["cluster"] = predictions.cluster_ids.tolist()
    header = ["path", "split", "label", *_get_prediction_columns(classes), *optional_columns]
    columns = [
        predictions.paths,
        np.asarray(predictions.splits).tolist(),
        [classes[label] for label in predictions.labels.tolist()],
        [classes[predicted] for predicted in predictions.predicted.tolist()],
        predictions.confidence.tolist(),
        predictions.probabilities,
        *optional_columns.values(),
    ]
    write_table(run_directory / "predictions.csv", header, zip(*columns, strict=True))


def stream_predictions(
    output_path: Path | None,
    classes: Sequence[str],
    results: Iterable[tuple[str, np.ndarray | str]],
    operating_point: OperatingPoint | None = None,
) -> int:
    """Writes the output of `predict` to `output_path`, or to standard output if it is None. Returns the error count.

    Each item of `results` is an image path with either its class probabilities or an error message.
    """
    error_count = 0

    def generate_rows() -> Iterator[Sequence[Any]]:
        nonlocal error_count
        for path, result in results:
            if isinstance(result, str):
                error_count += 1
                yield path, None, None, *[None] * len(classes), result
            else:
                class_index = int(operating_point.predict_labels(result) if operating_point else result.argmax())
                yield path, classes[class_index], result[class_index], result, None

    write_table(output_path, ["path", *_get_prediction_columns(classes), "error"], generate_rows())
    return error_count


def _get_prediction_columns(classes: Sequence[str]) -> list[str]:
    return ["predicted", "confidence", *(f"p_{name}" for name in classes)]


def _format_json(value: Any, line_prefix: str) -> str:
    """Returns indented JSON with each flat list on one line, so that a matrix has one line per row."""
    item_prefix = line_prefix + "  "
    if isinstance(value, dict) and value:
        items = (f"{_JSON_ENCODER.encode(str(key))}: {_format_json(item, item_prefix)}" for key, item in value.items())
        return "{" + item_prefix + f",{item_prefix}".join(items) + line_prefix + "}"
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict | list | tuple):
        return "[" + item_prefix + f",{item_prefix}".join(map(_JSON_ENCODER.encode, value)) + line_prefix + "]"
    return _JSON_ENCODER.encode(value)
