"""Computes the contents of metrics.json from predictions. docs/results.md defines each key."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from imgclf.scoring import calibration, confusion, intervals, metric_intervals, ranking
from imgclf.scoring.positive_class import resolve_positive_class
from imgclf.scoring.predictions import Predictions
from imgclf.scoring.roc_band import compute_roc_band
from imgclf.scoring.subgroups import score_subgroups

_MACRO_METRICS = ("precision", "recall", "f1", "roc_auc", "average_precision")
_MAX_CURVES = 6
_MAX_INTERVAL_CLASSES = 12  # With more classes, only the positive class has confidence intervals.
_MIN_PROBABILITY = 1e-15  # Keeps the log loss finite.


def compute_metrics(predictions: Predictions, positive_class: str = "") -> dict[str, dict[str, Any]]:
    """Returns the JSON-serializable metrics of each non-empty split."""
    positive_class = resolve_positive_class(predictions.classes, positive_class)
    return {
        split: _score_split(predictions.select_rows(indices), positive_class, has_subgroups=split != "train")
        for split, indices in predictions.get_split_indices().items()
    }


def get_primary_split(splits: Mapping[str, Any]) -> str:
    """Returns the key of `splits` whose accuracy is reported as the result of the run."""
    return next(split for split in ("test", "validation", "train") if split in splits)


def _score_split(predictions: Predictions, positive_class: str, has_subgroups: bool) -> dict[str, Any]:
    is_correct, scores = predictions.predicted == predictions.labels, _score_rows(predictions, positive_class)
    return {
        **scores,
        **({} if predictions.folds is None else _score_folds(is_correct, predictions.folds)),
        **calibration.compute_reliability(predictions.confidence, is_correct),
        **calibration.compute_coverage(predictions.confidence, is_correct),
        **_score_group_level(predictions, positive_class),
        **(
            {"subgroups": score_subgroups(predictions, positive_class)}
            if predictions.subgroups and has_subgroups
            else {}
        ),
        **({} if predictions.groups is None else _score_groups(is_correct, predictions.groups)),
    }


def _score_rows(predictions: Predictions, positive_class: str) -> dict[str, Any]:
    """Returns the metrics that apply to both images and groups."""
    classes, labels, probabilities = predictions.classes, predictions.labels, predictions.probabilities
    is_correct = predictions.predicted == labels
    matrix = confusion.compute_confusion_matrix(labels, predictions.predicted, len(classes))
    per_class: dict[str, dict[str, Any]] = {
        name: class_metrics
        | ranking.compute_curve_areas(np.ascontiguousarray(probabilities[:, class_index]), labels == class_index)
        for class_index, (name, class_metrics) in enumerate(
            zip(classes, confusion.compute_class_metrics(matrix), strict=True)
        )
    }
    for class_index, name in enumerate(classes):
        if len(classes) <= _MAX_INTERVAL_CLASSES or name == positive_class:
            per_class[name] = _interleave_intervals(
                per_class[name], metric_intervals.compute_class_intervals(predictions, class_index)
            )
    auc = metric_intervals.estimate_metric(predictions, "roc_auc", positive_class)
    macro = _interleave_intervals(
        {key: _compute_macro_average(per_class, key) for key in _MACRO_METRICS},
        {
            "f1_ci": metric_intervals.compute_macro_f1_interval(predictions),
            "roc_auc_ci": auc and auc.compute_interval(),
        },
    )
    accuracy, support = float(is_correct.mean()), matrix.sum(axis=1)
    accuracy_interval, effective_size = intervals.estimate_proportion(is_correct, predictions.unit_ids)
    baseline = float(support.max() / len(labels))
    return {
        "n": len(labels),
        "correct": int(is_correct.sum()),
        "accuracy": accuracy,
        "accuracy_ci": accuracy_interval,
        "effective_n": effective_size,
        "baseline": baseline,
        "baseline_class": classes[support.argmax()],
        "baseline_p_value": intervals.compute_binomial_p_value(accuracy, effective_size, baseline),
        "balanced_accuracy": macro["recall"],
        "balanced_accuracy_ci": metric_intervals.estimate_balanced_accuracy(predictions).compute_interval(),
        "loss": float(np.log(1 / predictions.label_probability.astype(np.float64).clip(_MIN_PROBABILITY, 1)).mean()),
        "kappa": confusion.compute_cohen_kappa(matrix),
        "kappa_ci": metric_intervals.compute_kappa_interval(predictions),
        "mcnemar_p_value": confusion.compute_mcnemar_p_value(matrix),
        "top_k_accuracy": ranking.compute_top_k_accuracy(probabilities, labels),
        "macro": macro,
        "positive": {"class": positive_class} | per_class[positive_class],
        "per_class": per_class,
        "confusion": matrix.tolist(),
        "curves": {
            classes[class_index]: ranking.compute_curves(probabilities[:, class_index], labels == class_index)
            for class_index in _select_curve_classes(per_class, positive_class)
        },
        **_score_roc_band(predictions, positive_class),
    }


def _score_roc_band(predictions: Predictions, positive_class: str) -> dict[str, Any]:
    if len(predictions.classes) != 2 or predictions.splits[0] == "train":
        return {}
    class_index = predictions.classes.index(positive_class)
    return {
        "roc_band": compute_roc_band(
            predictions.probabilities[:, class_index], predictions.labels == class_index, predictions.unit_ids
        )
    }


def _interleave_intervals(values: Mapping[str, Any], bounds: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the mappings, with each key `NAME_ci` of `bounds` after the key `NAME` of `values`."""
    merged = {**values, **bounds}
    return {key: merged[key] for name in values for key in (name, f"{name}_ci") if key in merged}


def _score_group_level(predictions: Predictions, positive_class: str) -> dict[str, Any]:
    if predictions.groups is None or not (group_predictions := predictions.aggregate_groups()):
        return {}
    mixed_count = len(set(predictions.groups.tolist()) - {""}) - len(group_predictions.labels)
    return {"group_level": {"mixed_label_groups": mixed_count} | _score_rows(group_predictions, positive_class)}


def _compute_macro_average(per_class: dict[str, dict[str, Any]], key: str) -> float | None:
    """As in scikit-learn, a class that has images and is never predicted counts with a precision of 0."""
    values = [
        class_metrics[key] or 0.0
        for class_metrics in per_class.values()
        if class_metrics[key] is not None or (key == "precision" and class_metrics["n"])
    ]
    return sum(values) / len(values) if values else None


def _select_curve_classes(per_class: dict[str, dict[str, Any]], positive_class: str) -> list[int]:
    """Returns class indices: the positive class of a binary task, otherwise those of lowest average precision."""
    candidates = sorted(
        (class_metrics["average_precision"], index)
        for index, (name, class_metrics) in enumerate(per_class.items())
        if class_metrics["roc_auc"] is not None and (len(per_class) > 2 or name == positive_class)
    )
    return sorted(index for _, index in candidates[:_MAX_CURVES])


def _score_groups(is_correct: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    has_group = groups != ""
    return {"per_group": _score_subsets("group", is_correct[has_group], groups[has_group])} if has_group.any() else {}


def _score_folds(is_correct: np.ndarray, folds: np.ndarray) -> dict[str, Any]:
    if not folds.any():
        return {}
    per_fold = _score_subsets("fold", is_correct, folds)
    accuracies = [fold["accuracy"] for fold in per_fold]
    std = float(np.std(accuracies, ddof=1)) if len(accuracies) > 1 else None
    summary = {"mean": float(np.mean(accuracies)), "std": std, "min": min(accuracies), "max": max(accuracies)}
    return {"fold_accuracy": summary, "per_fold": per_fold}


def _score_subsets(key_name: str, is_correct: np.ndarray, keys: np.ndarray) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in _count_predictions_by_key(is_correct, keys)), strict=True)
    return [
        {key_name: key, "n": sample_count, "accuracy": correct_count / sample_count}
        for key, sample_count, correct_count in rows
    ]


def _count_predictions_by_key(is_correct: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the unique `keys`, with the sample count and the count of correct predictions of each."""
    unique_keys, key_indices, sample_counts = np.unique(keys, return_inverse=True, return_counts=True)
    return unique_keys, sample_counts, np.bincount(key_indices, is_correct)
