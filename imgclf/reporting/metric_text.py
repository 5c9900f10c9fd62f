"""Formats metrics with their confidence intervals, for the terminal and the reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from imgclf.formatting import UNDEFINED, format_count, format_decimal, format_interval, format_percent, truncate_text
from imgclf.settings import parse_threshold_rule

type Scores = Mapping[str, Any]

METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "positive_predictive_value": "positive predictive value",
    "negative_predictive_value": "negative predictive value",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "kappa": "Cohen’s kappa",
}
_DECIMAL_METRICS = ("f1", "roc_auc", "kappa")


def get_metric_title(metric: str) -> str:
    return METRIC_NAMES[metric][0].upper() + METRIC_NAMES[metric][1:]


def is_percentage(metric: str) -> bool:
    return metric not in _DECIMAL_METRICS


def format_value(metric: str, value: float | None) -> str:
    return format_percent(value) if is_percentage(metric) else format_decimal(value)


def format_bounds(metric: str, bounds: Sequence[float] | None) -> str:
    if not bounds:
        return UNDEFINED
    return format_interval(bounds) if is_percentage(metric) else " to ".join(map(format_decimal, bounds))


def format_estimate(scores: Scores, metric: str) -> str:
    """Returns the value of `metric`, followed by its confidence interval if `scores` has one."""
    bounds = scores.get(f"{metric}_ci")
    return format_value(metric, scores[metric]) + (f" ({format_bounds(metric, bounds)})" if bounds else "")


def format_estimates(scores: Scores, *metrics: str) -> str:
    return ", ".join(f"{METRIC_NAMES[metric]} {format_estimate(scores, metric)}" for metric in metrics)


def format_difference(metric: str, difference: float) -> str:
    """Returns a signed difference, in percentage points if `metric` is a percentage."""
    text = f"{100 * difference:+.1f}" if is_percentage(metric) else f"{difference:+.3f}"
    return text.replace("-", "−") if difference else text[1:]


def format_difference_cells(metric: str, difference: Scores) -> list[str]:
    bounds = [format_difference(metric, bound) for bound in difference["interval"] or ()]
    return [format_difference(metric, difference["mean"]), " to ".join(bounds) or UNDEFINED]


def flatten_summary_metrics(scores: Scores) -> dict[str, Any]:
    """Returns the entries of `METRIC_NAMES` and their intervals: of the positive class, or else macro averages."""
    class_scores = scores["positive"] if len(scores["confusion"]) == 2 else scores["macro"]
    return {key: value for key, value in {**class_scores, **scores}.items() if key.removesuffix("_ci") in METRIC_NAMES}


def format_subgroup_rows(column: str, entries: Sequence[Scores], metrics: Sequence[str]) -> list[list[str]]:
    """Returns a header and one row per value of `column`, with those `metrics` that `entries` contain."""
    metrics = [metric for metric in metrics if metric in entries[0]]
    rows = [
        [truncate_text(entry["value"], 30) or "(empty)", f"{entry['n']:,}"]
        + [format_estimate(entry, metric) for metric in metrics]
        for entry in entries
    ]
    return [[truncate_text(column, 30), "Images", *map(get_metric_title, metrics)], *rows]


def describe_group_level(scores: Scores) -> str:
    """Returns the group count and aggregation method of `scores`, the `group_level` entry of a split."""
    omitted_count = scores["mixed_label_groups"]
    omission_clause = f", omitting {format_count(omitted_count, 'group')} with mixed labels" if omitted_count else ""
    return (
        f"{format_count(scores['n'], 'group')}, each classified by the mean probability of its images{omission_clause}"
    )


def describe_operating_point(metrics: Scores) -> str:
    """Returns the threshold in the contents of metrics.json and how it was selected, or "" if there is none."""
    if not (operating_point := metrics.get("operating_point")):
        return ""
    class_name = truncate_text(metrics["positive_class"], 40)
    text = f"“{class_name}” is predicted at a probability of {operating_point['threshold']:.4g}"
    text += " or more" + (
        f" ({operating_point['group_level']['threshold']:.4g} for a group)" if "group_level" in operating_point else ""
    )
    criterion, target = parse_threshold_rule(operating_point["rule"])
    if criterion == "fixed":
        return f"{text}, a fixed threshold."
    objective = (
        "the highest Youden’s index" if criterion == "youden" else f"a {criterion} of at least {100 * target:g}%"
    )
    source = "out-of-fold prediction" if operating_point["selected_on"] == "out_of_fold" else "validation image"
    text += f", selected for {objective} on the training run’s {format_count(operating_point['n'], source)}."
    if thresholds := operating_point.get("fold_thresholds"):
        text += (
            f" Each fold is scored at a threshold selected on the other folds ({min(thresholds):.4g} to "
            f"{max(thresholds):.4g})."
        )
    return text
