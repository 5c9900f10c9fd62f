"""`compare`: paired differences between finished runs or evaluations, on the held-out images that they share."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from imgclf.config import get_source_or_default, load_config
from imgclf.data.duplicates.clusters import find_components
from imgclf.errors import UserError
from imgclf.formatting import format_list
from imgclf.hashing import compute_digest
from imgclf.reporting.run_comparison import write_run_comparison
from imgclf.runs.description import create_description, read_description
from imgclf.runs.directory import is_finished, lock_run_directory
from imgclf.runs.results import write_json
from imgclf.runs.stored_predictions import read_metrics, read_predictions
from imgclf.scoring.operating_point import OperatingPoint
from imgclf.scoring.paired_runs import compare_predictions
from imgclf.scoring.predictions import Predictions


@dataclass(frozen=True)
class RunComparison:
    directory: Path
    comparison: dict[str, Any]  # The contents of comparison.json.


def compare(*runs: Any, workdir: str | os.PathLike[str] | None = None) -> RunComparison:
    """Compares each of `runs` with the first. Each is a `Run`, or a directory from `train` or `evaluate`."""
    sources: Sequence[Any] = runs[0] if len(runs) == 1 and isinstance(runs[0], list | tuple) else runs
    directories = [Path(source if isinstance(source, str | os.PathLike) else source.folder) for source in sources]
    if len({directory.resolve() for directory in directories}) < max(2, len(directories)):
        raise UserError("compare requires at least 2 run directories, without duplicates.")
    fingerprints = [_read_finished_description(directory).get("data_fingerprint") for directory in directories]
    predictions = list(map(read_predictions, directories))
    paired_predictions = _pair_predictions(predictions, directories)
    positive_class, names = read_metrics(directories[0])["positive_class"], _create_names(directories)

    def compare_level(run_predictions: Sequence[Predictions]) -> dict[str, Any]:
        results = compare_predictions(run_predictions, positive_class)
        sample_counts = {"n": len(run_predictions[0].labels), "clusters": len(np.unique(run_predictions[0].unit_ids))}
        return sample_counts | {"runs": [{"name": name} | result for name, result in zip(names, results, strict=True)]}

    comparison = {
        "directories": list(map(str, directories)),
        "classes": list(paired_predictions[0].classes),
        "positive_class": positive_class,
        "notes": _list_notes(predictions, paired_predictions, names, has_same_data=len(set(fingerprints)) == 1),
    } | compare_level(paired_predictions)
    if group_predictions := [
        aggregated_predictions
        for run_predictions in paired_predictions
        if (aggregated_predictions := run_predictions.aggregate_groups())
    ]:
        comparison["group_level"] = compare_level(group_predictions)
    description = create_description("compare", None, load_config(get_source_or_default(None))) | {
        "name": directories[0].resolve().name,
        "command": shlex.join(["imgclf", "compare", *map(str, directories)]),
        "data_fingerprint": compute_digest([fingerprints, comparison]),
    }
    with lock_run_directory(workdir, description) as output_directory:
        write_json(output_directory / "comparison.json", comparison)
        write_run_comparison(output_directory)
    return RunComparison(output_directory, comparison)


def _read_finished_description(directory: Path) -> dict[str, Any]:
    description = read_description(directory)
    if description["kind"] not in ("train", "evaluate"):
        raise UserError(
            f"{directory} is from `{description['kind']}` and has no predictions.csv. Specify a directory from `train` "
            "or `evaluate`."
        )
    if not is_finished(directory):
        raise UserError(f"{directory} is unfinished; resume it first: {description['command']}")
    return description


def _create_names(directories: Sequence[Path]) -> list[str]:
    names = [directory.resolve().name for directory in directories]
    return names if len(set(names)) == len(names) else list(map(str, directories))


def _pair_predictions(predictions: Sequence[Predictions], directories: Sequence[Path]) -> list[Predictions]:
    """Returns the rows of the shared held-out images, with the same order, classes, groups and clusters in all runs."""
    for splits in (["test"], ["test", "holdout"]):
        indices_by_path = [
            {run.paths[row_index]: row_index for row_index in np.flatnonzero(np.isin(run.splits, splits)).tolist()}
            for run in predictions
        ]
        if paths := sorted(set(indices_by_path[0]).intersection(*indices_by_path)):
            break
    else:
        raise UserError(
            f"{format_list(map(str, directories))} share no test image. Train them on the same data with the same "
            "split.seed or with split.folds, or `evaluate` each on the same data and compare those directories."
        )
    classes, paired_predictions = predictions[0].classes, []
    for run, row_indices, directory in zip(predictions, indices_by_path, directories, strict=True):
        if set(run.classes) != set(classes):
            raise UserError(
                f"{directory} has the classes {format_list(run.classes)}, and {directories[0]} has "
                f"{format_list(classes)}; compare runs with the same classes."
            )
        paired_predictions.append(
            _reorder_classes(run.select_rows(np.array([row_indices[path] for path in paths])), classes)
        )
        if len(mismatches := np.flatnonzero(paired_predictions[-1].labels != paired_predictions[0].labels)):
            raise UserError(
                f"{paths[mismatches[0]]} has different labels in {directories[0]} and {directory}; `evaluate` both "
                "runs on the same data, and compare those directories."
            )
    groups = next(
        (run_predictions.groups for run_predictions in paired_predictions if run_predictions.groups is not None), None
    )
    cluster_ids = _merge_clusters(paired_predictions)
    return [
        dataclasses.replace(run_predictions, groups=groups, cluster_ids=cluster_ids)
        for run_predictions in paired_predictions
    ]


def _reorder_classes(predictions: Predictions, classes: tuple[str, ...]) -> Predictions:
    class_order = np.array([predictions.classes.index(name) for name in classes])
    new_indices = class_order.argsort()

    def remap_operating_point(operating_point: OperatingPoint | None) -> OperatingPoint | None:
        return operating_point and dataclasses.replace(
            operating_point,
            positive_index=int(new_indices[operating_point.positive_index]),
            group_level=remap_operating_point(operating_point.group_level),
        )

    return dataclasses.replace(
        predictions,
        classes=classes,
        labels=new_indices[predictions.labels],
        probabilities=predictions.probabilities[:, class_order],
        operating_point=remap_operating_point(predictions.operating_point),
    )


def _merge_clusters(paired_predictions: Sequence[Predictions]) -> np.ndarray:
    """Rows that are dependent in any run get the same cluster ID."""
    row_indices, pairs = np.arange(len(paired_predictions[0].labels)), []
    for predictions in paired_predictions:
        _, first_indices, cluster_indices = np.unique(predictions.unit_ids, return_index=True, return_inverse=True)
        pairs.append(np.column_stack([row_indices, first_indices[cluster_indices]]))
    return find_components(len(row_indices), np.concatenate(pairs))


def _list_notes(
    predictions: Sequence[Predictions],
    paired_predictions: Sequence[Predictions],
    names: Sequence[str],
    has_same_data: bool,
) -> list[str]:
    notes, shared_count = [], len(paired_predictions[0].labels)
    for name, run in zip(names, predictions, strict=True):
        if (held_out_count := int(np.isin(run.splits, ["test", "holdout"]).sum())) > shared_count:
            notes.append(f"Only {shared_count:,} of the {held_out_count:,} test images of “{name}” are compared.")
        if run.operating_point:
            notes.append(f"The accuracy and balanced accuracy of “{name}” use its decision threshold.")
    if not has_same_data:
        notes.append("The runs' datasets differ. Images are matched by path, so equal paths must be the same image.")
    return notes
