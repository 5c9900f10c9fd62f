"""Reads the predictions of a finished run from its predictions.csv."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from imgclf.runs.directory import CorruptFileError
from imgclf.runs.results import read_json
from imgclf.runs.tables import read_table
from imgclf.scoring.operating_point import OperatingPoint
from imgclf.scoring.predictions import Predictions


def read_metrics(run_directory: Path) -> dict[str, Any]:
    path = run_directory / "metrics.json"
    try:
        return read_json(path)
    except (OSError, ValueError):
        raise CorruptFileError(path) from None


def read_predictions(run_directory: Path) -> Predictions:
    """Returns the rows with the run's operating point. Without a `group` column, files.csv supplies the groups."""
    metrics, path = read_metrics(run_directory), run_directory / "predictions.csv"
    class_indices = {name: index for index, name in enumerate(metrics["classes"])}
    records, probabilities = [], []
    try:
        for row in read_table(path):
            probabilities.append(np.array([row.pop(f"p_{name}") for name in class_indices], np.float32))
            records.append(dict(row.items()))  # A copy releases the memory of the removed columns.
        columns = {name: [record[name] for record in records] for name in records[0]}
        labels = np.array([class_indices[name] for name in columns["label"]])
        folds = np.array([int(fold or 0) for fold in columns["fold"]]) if "fold" in columns else None
        paths, splits = tuple(columns["path"]), np.array(columns["split"])
        cluster_ids = np.array(columns["cluster"], int) if "cluster" in columns else None
    except (OSError, ValueError, KeyError, IndexError):
        raise CorruptFileError(path) from None
    groups = _read_groups(run_directory, columns, metrics)
    if cluster_ids is None and groups is not None:
        cluster_ids = np.unique(np.where(groups == "", paths, groups), return_inverse=True)[1]
    return Predictions(
        tuple(class_indices),
        paths,
        splits,
        labels,
        np.stack(probabilities),
        folds,
        groups,
        cluster_ids,
        operating_point=OperatingPoint.from_metrics(metrics),
    )


def _read_groups(
    run_directory: Path, columns: Mapping[str, list[str]], metrics: Mapping[str, Any]
) -> np.ndarray | None:
    if "group" in columns:
        return np.array(columns["group"])
    if not any("per_group" in metrics[split] for split in set(columns["split"])):
        return None
    try:
        groups = {row["path"]: row["group"] for row in read_table(run_directory / "files.csv") if row["split"]}
        return np.array([groups[path] for path in columns["path"]])
    except (OSError, ValueError, KeyError):
        raise CorruptFileError(run_directory / "files.csv") from None
