"""The 95% confidence intervals of the summary metrics. Rows with equal cluster IDs are not independent."""

import numpy as np

from imgclf.scoring.estimates import Estimate, estimate_auc, estimate_class_mean
from imgclf.scoring.intervals import compute_class_rate_interval
from imgclf.scoring.predictions import Predictions

type Interval = list[float] | None


def estimate_metric(predictions: Predictions, metric: str, positive_class: str) -> Estimate | None:
    """Estimates one of `settings.COMPARISON_METRICS`. With more than two classes, "roc_auc" is the macro average."""
    labels, cluster_ids, classes = predictions.labels, predictions.unit_ids, predictions.classes
    if metric == "roc_auc":
        class_indices = [classes.index(positive_class)] if len(classes) == 2 else range(len(classes))
        return estimate_auc(predictions.probabilities, labels, cluster_ids, class_indices)
    if metric == "balanced_accuracy":
        return estimate_balanced_accuracy(predictions)
    return estimate_class_mean(predictions.predicted == labels, np.zeros_like(labels), cluster_ids)


def estimate_balanced_accuracy(predictions: Predictions) -> Estimate:
    return estimate_class_mean(predictions.predicted == predictions.labels, predictions.labels, predictions.unit_ids)


def compute_class_intervals(predictions: Predictions, class_index: int) -> dict[str, Interval]:
    """Returns the intervals of the one-vs-rest metrics of a class, keyed as in metrics.json."""
    cluster_ids = predictions.unit_ids
    is_positive, is_predicted = predictions.labels == class_index, predictions.predicted == class_index
    is_correct = is_positive == is_predicted
    denominators = {
        "sensitivity_ci": is_positive,
        "specificity_ci": ~is_positive,
        "positive_predictive_value_ci": is_predicted,
        "negative_predictive_value_ci": ~is_predicted,
        "f1_ci": is_positive | is_predicted,
    }
    intervals = {
        key: compute_class_rate_interval(is_correct[mask], cluster_ids[mask]) if mask.any() else None
        for key, mask in denominators.items()
    }
    if jaccard_bounds := intervals["f1_ci"]:  # F1 is an increasing function of a proportion, the Jaccard index.
        intervals["f1_ci"] = [2 * bound / (1 + bound) for bound in jaccard_bounds]
    auc = estimate_auc(predictions.probabilities, predictions.labels, cluster_ids, [class_index])
    balanced_estimate = estimate_class_mean(is_correct, is_positive, cluster_ids)
    return intervals | {
        "recall_ci": intervals["sensitivity_ci"],
        "precision_ci": intervals["positive_predictive_value_ci"],
        "roc_auc_ci": auc.compute_interval() if auc else None,
        "balanced_accuracy_ci": balanced_estimate.compute_interval() if auc else None,
    }


def compute_kappa_interval(predictions: Predictions) -> Interval:
    """Returns the delta-method interval of Cohen's kappa, which is rescaled from [-1, 1] to [0, 1] for `Estimate`."""
    labels, predicted, class_count = predictions.labels, predictions.predicted, len(predictions.classes)
    label_rates, predicted_rates = (
        np.bincount(class_indices_by_row, minlength=class_count) / len(class_indices_by_row)
        for class_indices_by_row in (labels, predicted)
    )
    chance_error = 1 - float(label_rates @ predicted_rates)
    if not chance_error:
        return None
    is_error = labels != predicted
    error_ratio = float(is_error.mean()) / chance_error  # 1 - kappa.
    derivatives = -(is_error + error_ratio * (label_rates[predicted] + predicted_rates[labels])) / chance_error
    estimate = _linearize_statistic(1 - error_ratio / 2, derivatives / 2, predictions)
    return [2 * bound - 1 for bound in estimate.compute_interval()]


def compute_macro_f1_interval(predictions: Predictions) -> Interval:
    """Returns the confidence interval of the macro F1 score of `predictions`, by the delta method."""
    labels, predicted, class_count = predictions.labels, predictions.predicted, len(predictions.classes)
    is_correct = labels == predicted
    totals = np.bincount(labels, minlength=class_count) + np.bincount(predicted, minlength=class_count)
    inverse_totals = 1 / np.maximum(totals, 1)
    f1_scores = 2 * np.bincount(labels, is_correct, class_count) * inverse_totals
    slopes = f1_scores * inverse_totals
    derivatives = 2 * is_correct * inverse_totals[labels] - slopes[labels] - slopes[predicted]
    derivatives *= len(labels) / np.count_nonzero(totals)
    return _linearize_statistic(float(f1_scores[totals > 0].mean()), derivatives, predictions).compute_interval()


def _linearize_statistic(value: float, derivatives: np.ndarray, predictions: Predictions) -> Estimate:
    """`derivatives` are those of the statistic with respect to each row's fraction of the sample."""
    labels, cluster_ids = predictions.labels, predictions.unit_ids
    influence = estimate_class_mean(derivatives, np.zeros_like(labels), cluster_ids).influence
    balanced_estimate = estimate_balanced_accuracy(predictions)
    return Estimate(
        value, influence, cluster_ids, balanced_estimate.min_size, balanced_estimate.prior_weight, balanced_estimate.dof
    )
