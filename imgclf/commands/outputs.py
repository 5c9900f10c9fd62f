"""Scores a classifier's predictions and writes the result files, for `train` and `evaluate`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from imgclf.data.dataset import Dataset, SplitPlan
from imgclf.inference.classifier import Classifier
from imgclf.inference.prediction import predict_images
from imgclf.inference.saliency import compute_saliency_maps
from imgclf.runs.details import write_details
from imgclf.runs.results import stream_predictions, write_predictions
from imgclf.scoring.decisions import select_operating_point
from imgclf.scoring.intervals import compute_independent_units
from imgclf.scoring.operating_point import OperatingPoint
from imgclf.scoring.predictions import Predictions
from imgclf.scoring.shortcuts import detect_shortcuts


class SplitPredictions(NamedTuple):
    split: str
    indices: np.ndarray
    probabilities: np.ndarray
    fold: int = 0


class ScoringOptions(NamedTuple):
    positive_class: str
    subgroups: dict[str, np.ndarray]  # Columns of `Dataset.attributes`.
    threshold_rule: str | None = None
    operating_point: dict[str, Any] | None = None  # The entry of metrics.json, if it is already selected.


def predict_split(classifier: Classifier, dataset: Dataset, split: str, indices: np.ndarray) -> SplitPredictions:
    logits = classifier.compute_logits(dataset.pixels, indices)
    return SplitPredictions(split, indices, classifier.task.compute_probabilities(logits, classifier.temperature))


def write_outputs(
    directory: Path,
    dataset: Dataset,
    split_plan: SplitPlan,
    classifier: Classifier,
    splits: Sequence[SplitPredictions],
    options: ScoringOptions,
    **details: Any,
) -> dict[str, Any]:
    """Writes the predictions and details/, and returns the entries of metrics.json that depend on `options`."""
    sample_indices = np.concatenate([split.indices for split in splits]).astype(int)
    split_sizes = [len(split.indices) for split in splits]
    predictions = Predictions(
        classes=dataset.classes,
        paths=tuple(dataset.paths[index] for index in sample_indices),
        splits=np.repeat([split.split for split in splits], split_sizes),
        labels=dataset.labels[sample_indices],
        probabilities=np.concatenate([split.probabilities for split in splits]),
        folds=np.repeat([split.fold for split in splits], split_sizes) if split_plan.folds else None,
        groups=None if dataset.groups is None else dataset.groups[sample_indices],
        cluster_ids=compute_independent_units(dataset)[sample_indices],
        subgroups={column: values[sample_indices] for column, values in options.subgroups.items()},
    )
    positive_class = options.positive_class
    metrics: dict[str, Any] = {"classes": dataset.classes, "positive_class": positive_class}
    metrics["shortcuts"] = detect_shortcuts(dataset)
    if operating_point_entry := options.operating_point or select_operating_point(
        options.threshold_rule, predictions, positive_class
    ):
        metrics["operating_point"] = operating_point_entry
    predictions = dataclasses.replace(predictions, operating_point=OperatingPoint.from_metrics(metrics))
    if dataset.unlabelled:
        results, output_path = predict_images(classifier, dataset.unlabelled), directory / "unlabelled_predictions.csv"
        error_count = stream_predictions(output_path, dataset.classes, results, predictions.operating_point)
        metrics["unlabelled"] = {"n": len(dataset.unlabelled), "unreadable": error_count}
    write_predictions(directory, predictions)
    compute_intensities = classifier.preprocessing.compute_intensities

    def compute_saliency(row_indices: np.ndarray) -> np.ndarray:
        intensities = compute_intensities(dataset.pixels[sample_indices[row_indices]])
        return compute_saliency_maps(
            classifier, intensities, predictions.predicted[row_indices], predictions.labels[row_indices]
        )

    # The refitted model did not make the out-of-fold errors, so its saliency maps would not explain them.
    details |= {"predictions": predictions, "compute_saliency": None if split_plan.folds else compute_saliency}
    write_details(directory, dataset, split_plan, compute_intensities, **details)
    return metrics | classifier.task.compute_metrics(predictions, positive_class)
