"""Selects the table columns by which results are stratified, and scores each of their values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from imgclf.data.dataset import Dataset
from imgclf.errors import UserError, find_closest_match
from imgclf.formatting import format_list
from imgclf.scoring import confusion, metric_intervals
from imgclf.scoring.intervals import estimate_proportion
from imgclf.scoring.predictions import Predictions

_MAX_VALUES = 100
_MAX_DETECTED_VALUES = 8
_MAX_DETECTED_COLUMNS = 6


def select_subgroup_columns(dataset: Dataset, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the columns of `dataset.attributes` in `names`, the value of scoring.subgroups."""
    if not names:
        return _detect_columns(dataset)
    if [name.lower() for name in names] == ["none"]:
        return {}
    if not dataset.attributes:
        raise UserError(
            f"scoring.subgroups={','.join(names)} requires a table with those columns, and the data has none. Set "
            "data.path to the table, or clear the setting with --config.scoring.subgroups=."
        )
    headers = {header.casefold(): header for header in dataset.attributes} | {name: name for name in dataset.attributes}
    columns = {}
    for name in names:
        if (header := headers.get(name, headers.get(name.casefold()))) is None:
            raise UserError(
                f"scoring.subgroups: the table has no column {name!r}. Did you mean "
                f"{find_closest_match(name, dataset.attributes)!r}? It has {format_list(dataset.attributes, 20)}."
            )
        columns[header] = dataset.attributes[header]
        if (value_count := len(np.unique(columns[header]))) > _MAX_VALUES:
            raise UserError(
                f"scoring.subgroups: the column {header!r} has {value_count:,} values, and the limit is {_MAX_VALUES}. "
                "Add a column that bins them."
            )
    return columns


def score_subgroups(predictions: Predictions, positive_class: str) -> dict[str, list[dict[str, Any]]]:
    """Returns, for each column, the summary metrics of each of its values."""
    return {
        column: [
            {"value": value} | _score_rows(predictions.select_rows(np.flatnonzero(values == value)), positive_class)
            for value in np.unique(values).tolist()
        ]
        for column, values in predictions.subgroups.items()
    }


def _detect_columns(dataset: Dataset) -> dict[str, np.ndarray]:
    """Returns the first columns that have few values, and do not restate the label, the split or the group."""
    columns = {}
    for header, values in dataset.attributes.items():
        unique_values, first_indices, value_indices = np.unique(values, return_index=True, return_inverse=True)
        if not 2 <= len(unique_values) <= _MAX_DETECTED_VALUES:
            continue
        keys = [dataset.labels, *([] if dataset.groups is None else [dataset.groups])]
        keys += [dataset.predefined_splits] * bool((dataset.predefined_splits != "").any())
        determines_key = any((key == key[first_indices][value_indices]).all() for key in keys)
        label_value_pairs = np.unique(dataset.labels.astype(int) * len(unique_values) + value_indices)
        if not determines_key and len(label_value_pairs) > len(np.unique(dataset.labels)):
            columns[header] = values
    return dict(list(columns.items())[:_MAX_DETECTED_COLUMNS])


def _score_rows(predictions: Predictions, positive_class: str) -> dict[str, Any]:
    is_correct = predictions.predicted == predictions.labels
    scores: dict[str, Any] = {"n": len(is_correct), "accuracy": float(is_correct.mean())}
    scores["accuracy_ci"] = estimate_proportion(is_correct, predictions.unit_ids)[0]
    if len(predictions.classes) > 2:
        balanced_estimate = metric_intervals.estimate_balanced_accuracy(predictions)
        return scores | {
            "balanced_accuracy": balanced_estimate.value,
            "balanced_accuracy_ci": balanced_estimate.compute_interval(),
        }
    class_index = predictions.classes.index(positive_class)
    matrix = confusion.compute_confusion_matrix(predictions.labels, predictions.predicted, 2)
    auc = metric_intervals.estimate_metric(predictions, "roc_auc", positive_class)
    values = confusion.compute_class_metrics(matrix)[class_index] | {"roc_auc": auc and auc.value}
    intervals = metric_intervals.compute_class_intervals(predictions, class_index)
    for key in ("balanced_accuracy", "sensitivity", "specificity", "roc_auc"):
        scores |= {key: values[key], f"{key}_ci": intervals[f"{key}_ci"]}
    return scores
