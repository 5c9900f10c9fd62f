"""Selects a run's operating point from predictions other than those that it is scored on."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from imgclf.data.dataset import SplitPlan
from imgclf.errors import UserError
from imgclf.scoring.operating_point import OperatingPoint, select_threshold
from imgclf.scoring.predictions import Predictions
from imgclf.settings import parse_threshold_rule


def validate_threshold_rule(rule: str | None, classes: Sequence[str], labels: np.ndarray, plan: SplitPlan) -> None:
    """Rejects `rule`, the value of scoring.threshold, before training if `plan` has no images to select it on."""
    if not rule or _parse_binary_rule(rule, classes)[0] == "fixed":
        return
    if not plan.folds and not len(plan.final.test):
        raise UserError(
            f"scoring.threshold={rule} would be scored on the images that select it; set split.test or split.folds."
        )
    fold_counts = np.array([np.bincount(labels[fold.test], minlength=2) for fold in plan.folds])
    class_counts = (
        fold_counts.sum(axis=0) - fold_counts if plan.folds else np.bincount(labels[plan.final.validation], None, 2)
    )
    if not class_counts.all():
        raise _create_missing_class_error(rule)


def select_operating_point(rule: str | None, predictions: Predictions, positive_class: str) -> dict[str, Any] | None:
    """Returns the `operating_point` entry of metrics.json, or None if `rule` is None.

    A criterion is applied to the validation rows. In cross-validation it is applied to all out-of-fold rows for the
    refitted model, and to the rows of the other folds for each fold.
    """
    if not rule:
        return None
    criterion, target = _parse_binary_rule(rule, predictions.classes)
    if criterion == "fixed":
        return create_fixed_operating_point(rule, predictions.classes)
    is_cross_validated, positive_index = predictions.folds is not None, predictions.classes.index(positive_class)
    selection_predictions = predictions.select_rows(
        np.flatnonzero(predictions.splits == ("test" if is_cross_validated else "validation"))
    )
    fold_count = 0 if selection_predictions.folds is None else int(selection_predictions.folds.max())
    if not (operating_point := _fit_thresholds(criterion, target, selection_predictions, positive_index, fold_count)):
        raise _create_missing_class_error(rule)
    if group_predictions := selection_predictions.aggregate_groups():
        group_operating_point = _fit_thresholds(criterion, target, group_predictions, positive_index, fold_count)
        operating_point = dataclasses.replace(operating_point, group_level=group_operating_point)
    selection_metadata = {
        "selected_on": "out_of_fold" if is_cross_validated else "validation",
        "n": len(selection_predictions.labels),
    }
    return {"rule": rule} | selection_metadata | operating_point.to_json()


def create_fixed_operating_point(rule: str, classes: Sequence[str]) -> dict[str, Any] | None:
    """Returns the `operating_point` entry of metrics.json if `rule` is a probability, and otherwise None."""
    criterion, threshold = _parse_binary_rule(rule, classes)
    return {"rule": rule, "selected_on": None, "n": 0, "threshold": threshold} if criterion == "fixed" else None


def _parse_binary_rule(rule: str, classes: Sequence[str]) -> tuple[str, float]:
    if len(classes) != 2:
        raise UserError(
            f"scoring.threshold={rule} requires 2 classes, and there are {len(classes):,}. Unset it, or train with "
            "2 classes in data.classes."
        )
    return parse_threshold_rule(rule)


def _fit_thresholds(
    criterion: str, target: float, predictions: Predictions, positive_index: int, fold_count: int
) -> OperatingPoint | None:
    """Returns the thresholds for `criterion`, or None if the `predictions` for any threshold lack a class."""
    scores, is_positive = predictions.probabilities[:, positive_index], predictions.labels == positive_index
    thresholds = []
    for fold in range(fold_count + 1):  # No row has fold 0, so its threshold uses all rows.
        mask = np.ones(len(scores), bool) if predictions.folds is None else predictions.folds != fold
        if is_positive[mask].all() or not is_positive[mask].any():
            return None
        thresholds.append(select_threshold(criterion, target, scores[mask], is_positive[mask]))
    return OperatingPoint(positive_index, thresholds[0], tuple(thresholds[1:]))


def _create_missing_class_error(rule: str) -> UserError:
    return UserError(
        f"scoring.threshold={rule} is selected on validation images or on the other folds, which must contain both "
        "classes. Train with a higher split.validation or with split.folds, or use a fixed threshold such as 0.5."
    )
