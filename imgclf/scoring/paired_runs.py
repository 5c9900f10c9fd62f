"""Paired differences between the predictions of fixed models on the same images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from imgclf.scoring import metric_intervals, ranking
from imgclf.scoring.comparison import Difference, create_difference
from imgclf.scoring.estimates import Estimate, compute_cluster_variance
from imgclf.scoring.intervals import estimate_proportion
from imgclf.scoring.predictions import Predictions
from imgclf.settings import COMPARISON_METRICS

_ROC_POINT_COUNT = 200


def compare_predictions(runs: Sequence[Predictions], positive_class: str) -> list[dict[str, Any]]:
    """Returns the metrics of each run, and their differences from those of the first. All runs have the same rows."""
    results: list[dict[str, Any]] = [{"differences": {}, "roc": _compute_roc(run, positive_class)} for run in runs]
    for metric in COMPARISON_METRICS:
        estimates = [metric_intervals.estimate_metric(run, metric, positive_class) for run in runs]
        for index, (result, estimate) in enumerate(zip(results, estimates, strict=True)):
            result |= {metric: estimate and estimate.value, f"{metric}_ci": estimate and estimate.compute_interval()}
            if index and estimate and estimates[0]:
                difference = _estimate_difference(estimate, estimates[0], metric, len(runs) - 1)
                result["differences"][metric] = vars(difference)
    for result, run in zip(results, runs, strict=True):
        result["accuracy_ci"] = estimate_proportion(run.predicted == run.labels, run.unit_ids)[0]
    return results


def _estimate_difference(estimate: Estimate, baseline: Estimate, metric: str, comparison_count: int) -> Difference:
    """For ROC AUC on independent rows, the variance is that of DeLong's paired test."""
    mean = estimate.value - baseline.value
    if baseline.min_size < 2:
        return Difference(mean)
    variance = compute_cluster_variance(estimate.influence - baseline.influence, baseline.cluster_ids)
    # Bonett and Price's adjustment adds one discordant pair per direction, which keeps the variance positive.
    if metric != "roc_auc" or not variance:
        variance += 2 / baseline.min_size**2
    return create_difference(mean, [(variance, baseline.dof)], comparison_count)


def _compute_roc(run: Predictions, positive_class: str) -> dict[str, list[float]] | None:
    """Returns the ROC curve of the positive class or, with more than two classes, the macro average of all curves."""
    labels = np.unique(run.labels)
    if len(labels) < 2:
        return None
    class_indices = [run.classes.index(positive_class)] if len(run.classes) == 2 else labels
    curves = [
        ranking.compute_curves(run.probabilities[:, index], run.labels == index)["roc"] for index in class_indices
    ]
    if len(curves) == 1:
        return curves[0]
    rates = np.linspace(0, 1, _ROC_POINT_COUNT - 1)
    recalls = [np.interp(rates, curve["false_positive_rate"], curve["true_positive_rate"]) for curve in curves]
    return ranking.downsample_curve(
        false_positive_rate=np.append(0, rates), true_positive_rate=np.append(0, np.mean(recalls, axis=0))
    )
