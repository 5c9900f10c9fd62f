"""`evaluate`: scores a finished run on other labelled data."""

import dataclasses
import os
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imgclf.applicability import reject_unused_settings
from imgclf.commands.outputs import ScoringOptions, predict_split, write_outputs
from imgclf.commands.preparation import detect_data_traits, load_catalog, mark_used_columns
from imgclf.config import create_config, flatten_config
from imgclf.data.dataset import Dataset, Partition, SkippedInput, SplitPlan
from imgclf.data.labels import normalize_group_name
from imgclf.data.sources.catalog import Catalog, get_natural_sort_key
from imgclf.data.sources.registry import TABLE_SETTINGS, read_catalog
from imgclf.errors import UserError
from imgclf.estimators.registry import create_estimator
from imgclf.formatting import format_list
from imgclf.inference.classifier import Classifier
from imgclf.reporting.report import write_report
from imgclf.reporting.terminal import format_data_summary
from imgclf.runs.description import create_description, read_description
from imgclf.runs.directory import CorruptFileError, lock_run_directory
from imgclf.runs.model_store import MODEL_PATH, find_fitted_images, load_classifier
from imgclf.runs.results import write_files, write_json
from imgclf.runs.stored_predictions import read_metrics, read_predictions
from imgclf.runs.tables import read_table
from imgclf.runtime.checkpoints import read_checkpoint_record
from imgclf.scoring.decisions import create_fixed_operating_point, select_operating_point
from imgclf.scoring.positive_class import resolve_positive_class
from imgclf.scoring.subgroups import select_subgroup_columns
from imgclf.settings import SETTINGS

_FIXED_SETTINGS = ("data.size", "data.color", "data.resize", "data.standardize", "data.classes")
_READER_SETTINGS = ("data.label_pattern", *TABLE_SETTINGS)


def evaluate_run(
    run_directory: Path,
    config: ConfigDict,
    classifier: Classifier,
    data_path: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    workdir: str | os.PathLike[str] | None,
    verbose: bool,
) -> Path:
    start_time = time.perf_counter()
    # data.labels_path applies only to the training data.
    data_settings = {"data.path": data_path, "data.labels_path": "", "data.hint": ""}
    config = create_config(flatten_config(config) | data_settings | dict(overrides))
    for key in (key for key in overrides if not key.startswith(("data.", "scoring.")) or key in _FIXED_SETTINGS):
        raise UserError(
            f"{key} was fixed by training; evaluate accepts only the settings for reading data and scoring."
        )
    stored_metrics = read_metrics(run_directory) if (run_directory / "metrics.json").exists() else {}
    positive_class, operating_point = _resolve_decision_rule(
        run_directory, stored_metrics, config, classifier.classes, overrides
    )
    # data.classes selects the directory level of the classes. It is part of the run identity, so `config` is unchanged.
    reader_config = create_config(flatten_config(config) | {"data.classes": config.data.classes or classifier.classes})
    catalog, dataset = _read_dataset(reader_config, overrides, verbose)
    reject_unused_settings(list(overrides), [config], detect_data_traits(config, catalog, dataset))
    fitted_paths, signature_count = find_fitted_images(run_directory, dataset)
    dataset = _select_test_samples(dataset, classifier.classes, fitted_paths, data_path)
    overlap_notes = _list_overlap_notes(run_directory, dataset, signature_count)
    dataset = dataclasses.replace(dataset, notes=(*overlap_notes, *dataset.notes))
    split_plan = SplitPlan(Partition(np.arange(0), np.arange(0), np.arange(len(dataset.labels))))
    # A subgroup column that is inherited from the run need not be in this data.
    columns = config.scoring.subgroups
    if "scoring.subgroups" not in overrides:
        available_columns = {"none", *map(str.casefold, dataset.attributes)}
        columns = [column for column in columns if column.casefold() in available_columns]
    options = ScoringOptions(positive_class, select_subgroup_columns(dataset, columns), None, operating_point)
    dataset = mark_used_columns(dataset, catalog, options.subgroups)
    load_seconds = time.perf_counter() - start_time

    run_description = read_description(run_directory)
    flags = [f"--config.{key}={SETTINGS[key].format_value(config[key])}" for key in overrides]
    description = create_description("evaluate", None, config, run_description["config"]["model"]["module"]) | {
        "name": run_description["name"],
        "command": shlex.join(["imgclf", "evaluate", str(run_directory), os.fspath(data_path), *flags]),
        "data_fingerprint": dataset.fingerprint,
        "evaluated_run": str(run_directory),
        "evaluated_checksum": read_checkpoint_record(run_directory / MODEL_PATH)["checksum"],
    }
    with lock_run_directory(workdir, description) as directory:
        if verbose:
            print(format_data_summary(dataset, split_plan), file=sys.stderr)
        write_files(directory, dataset, split_plan)
        splits = [predict_split(classifier, dataset, "test", split_plan.final.test)]
        split_metrics = write_outputs(directory, dataset, split_plan, classifier, splits, options)
        metrics = {
            "parameters": classifier.network.parameter_count,
            "model": _read_model_summary(run_directory, stored_metrics, config, len(classifier.classes)),
            "temperature": classifier.temperature,
            "notes": dataset.notes,
            "seconds": {"load": round(load_seconds, 3), "total": round(time.perf_counter() - start_time, 3)},
        }
        write_json(directory / "metrics.json", metrics | split_metrics)
        write_report(directory)
    return directory


def _read_model_summary(
    run_directory: Path, stored_metrics: Mapping[str, Any], config: ConfigDict, class_count: int
) -> dict[str, Any]:
    """Returns the run's entry `model` of metrics.json, without the values of its folds."""
    if "model" not in stored_metrics:
        return create_estimator(config, class_count).summarize_fit(load_classifier(run_directory, config)[1], [])
    return {key: value for key, value in stored_metrics["model"].items() if not key.startswith("fold_")}


def _resolve_decision_rule(
    run_directory: Path,
    stored_metrics: Mapping[str, Any],
    config: ConfigDict,
    classes: tuple[str, ...],
    overrides: Mapping[str, Any],
) -> tuple[str, dict[str, Any] | None]:
    """Returns the positive class and the operating point. A threshold is never selected on the evaluated images."""
    rule, positive_class = config.scoring.threshold, resolve_positive_class(classes, config.data.positive_class)
    if "data.positive_class" not in overrides:
        positive_class = stored_metrics.get("positive_class", positive_class)
    if not rule:
        return positive_class, None
    operating_point = stored_metrics.get("operating_point")
    if not operating_point or (operating_point["rule"], stored_metrics["positive_class"]) != (rule, positive_class):
        operating_point = create_fixed_operating_point(rule, classes)
        operating_point = operating_point or select_operating_point(
            rule, read_predictions(run_directory), positive_class
        )
    return positive_class, operating_point and {
        key: value for key, value in operating_point.items() if key != "fold_thresholds"
    }


def _read_dataset(config: ConfigDict, overrides: Mapping[str, Any], verbose: bool) -> tuple[Catalog, Dataset]:
    """Loads `config.data.path`. A UserError lists the inherited reader settings that are not in `overrides`."""
    try:
        catalog = read_catalog(config)
        return catalog, load_catalog(config, catalog, verbose, is_training=False)
    except UserError as error:
        if not (inherited_keys := [key for key in _READER_SETTINGS if config[key] and key not in overrides]):
            raise
        flags = " ".join(f"--config.{key}=" for key in inherited_keys)
        raise UserError(f"{error} The run's settings for reading data still apply; {flags} clears them.") from None


def _list_overlap_notes(run_directory: Path, dataset: Dataset, signature_count: int) -> list[str]:
    """Returns notes on possible overlap with the run's data that signatures cannot detect."""
    if not (path := run_directory / "files.csv").is_file():
        return []
    try:
        rows = [(row["split"], row["group"]) for row in read_table(path)]
    except (KeyError, ValueError):  # A spreadsheet program may have saved it in another dialect.
        if dataset.groups is None:
            return []
        raise CorruptFileError(path) from None
    notes, groups = [], set() if dataset.groups is None else set(dataset.groups.tolist()) - {""}
    # These images are not excluded, because two studies may use the same ids for different subjects.
    training_keys = set(map(normalize_group_name, {group for split, group in rows if split == "train" and group}))
    shared_groups = [group for group in groups if normalize_group_name(group) in training_keys]
    if shared_groups := sorted(shared_groups, key=get_natural_sort_key):
        notes.append(
            f"The model was trained on groups of the same name: {format_list(shared_groups)}. If they are the same "
            "subjects, this score overestimates the accuracy on new subjects."
        )
    if sum(split in ("train", "validation") for split, _ in rows) > signature_count:
        notes.append("This run stored no record of its validation images. If any are in this data, they were scored.")
    return notes


def _select_test_samples(
    dataset: Dataset, classes: tuple[str, ...], fitted_paths: Mapping[int, str], data_path: object
) -> Dataset:
    """Relabels `dataset` by the model's `classes`, and excludes other classes and the images in `fitted_paths`."""
    class_indices = {name.casefold(): index for index, name in enumerate(classes)}
    class_indices |= {name: index for index, name in enumerate(classes)}
    label_map = [class_indices.get(name, class_indices.get(name.casefold(), -1)) for name in dataset.classes]
    labels = np.array(label_map, np.int32)[dataset.labels]
    unknown_classes = [name for name, index in zip(dataset.classes, label_map, strict=True) if index < 0]
    if len(unknown_classes) == len(dataset.classes):
        raise UserError(
            f"The classes in {data_path} ({format_list(unknown_classes)}) match none of the model's "
            f"({format_list(classes)}); rename them, or use `predict`."
        )
    exclusion_reasons = {
        index: f"the model was trained or validated on it, as {path}" for index, path in fitted_paths.items()
    }
    exclusion_reasons |= dict.fromkeys(np.flatnonzero(labels < 0).tolist(), "its class is not one of the model's")
    sample_indices = np.setdiff1d(np.arange(len(labels)), list(exclusion_reasons))
    if not len(sample_indices):
        raise UserError(
            f"The model was trained or validated on every image of its classes in {data_path}; use new images."
        )
    notes = []
    if unknown_classes:
        notes.append(f"Excluded classes that the model does not have: {format_list(unknown_classes, 10)}.")
    if fitted_paths:
        notes.append(
            f"Excluded {len(fitted_paths):,} of {len(labels):,} images that the model was trained or validated on."
        )
    groups = dataset.groups
    skipped = tuple(
        SkippedInput(
            dataset.paths[index],
            dataset.classes[dataset.labels[index]],
            "" if groups is None else groups[index],
            reason,
        )
        for index, reason in sorted(exclusion_reasons.items())
    )
    array_fields = ["predefined_splits", "pixels", "thumbnails", "cluster_ids", "sequence_ids"]
    array_fields += ["source_sizes", "source_formats"]
    return dataclasses.replace(
        dataset,
        **{name: getattr(dataset, name)[sample_indices] for name in array_fields if exclusion_reasons},
        classes=classes,
        paths=tuple(dataset.paths[index] for index in sample_indices),
        labels=labels[sample_indices],
        groups=None if groups is None else groups[sample_indices],
        attributes={column: values[sample_indices] for column, values in dataset.attributes.items()},
        skipped=dataset.skipped + skipped,
        notes=(*notes, *dataset.notes),
    )
