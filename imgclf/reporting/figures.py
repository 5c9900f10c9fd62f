"""Renders the figures of a report. Public functions return SVG documents keyed by file stem in figures/."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from imgclf.formatting import format_decimal, format_percent, truncate_text
from imgclf.reporting.charts import COLORS, GREY, Axis, Series, render_confusion_chart, render_line_chart
from imgclf.reporting.metric_text import format_estimate
from imgclf.scoring.intervals import compute_exact_interval

MAX_MATRIX_CLASSES = 50
_MAX_FOLD_CURVES = 10
_CHANNEL_COLORS = {"grey": "#4a5560", "red": COLORS[1], "green": COLORS[2], "blue": COLORS[0]}


def render_training_figures(history: Sequence[Mapping[str, str]], selected_epoch: int | None) -> dict[str, Markup]:
    """Renders loss and accuracy by epoch from the rows of history.csv. Cross-validation folds are translucent."""
    rows_by_fold = defaultdict(list)
    for row in history:
        rows_by_fold[row.get("fold", "")].append(row)
    final_rows = rows_by_fold.pop("", [])
    x_axis = Axis("Epoch", 0, max(int(row["epoch"]) for row in history), "integer")
    figures = {}
    for metric in ("loss", "accuracy"):
        series = []
        for rows in [*list(rows_by_fold.values())[:_MAX_FOLD_CURVES], final_rows]:
            for name, key, color in ("Training", metric, COLORS[0]), ("Validation", f"validation_{metric}", COLORS[1]):
                if any(row.get(key) for row in rows):
                    x, y = [int(row["epoch"]) for row in rows], [float(row.get(key) or "nan") for row in rows]
                    series.append(Series(name, x, y, color, "line" if rows is final_rows else "translucent"))
        values = [value for line in series for value in line.y if math.isfinite(value)]
        y_axis = _create_loss_axis(values) if metric == "loss" else _create_accuracy_axis(values)
        if selected_epoch and final_rows and selected_epoch < int(final_rows[-1]["epoch"]):
            y_range = [y_axis.ticks[0], y_axis.ticks[-1]]
            series.append(Series("Selected epoch", [selected_epoch] * 2, y_range, GREY, "dashed"))
        figures[metric] = render_line_chart(f"{metric.title()} by epoch", x_axis, y_axis, series)
    return figures


def render_result_figures(scores: Mapping[str, Any]) -> dict[str, Markup]:
    """Renders the figures for `scores`, the metrics of one split."""
    figures = {
        "confusion": _render_confusion_matrix(scores),
        "reliability": _render_reliability_diagram(scores["reliability"]),
        "coverage": _render_coverage_curve(scores["coverage"]),
    }
    if scores["curves"]:
        figures["roc"] = _render_class_roc(scores)
        series = _build_class_series(scores, "precision_recall", "average_precision", "AP")
        figures["precision_recall"] = render_line_chart("Precision–recall", Axis("Recall"), Axis("Precision"), series)
    if scores.get("group_level", {}).get("curves"):
        figures["roc_groups"] = _render_class_roc(scores["group_level"])
    if "per_fold" in scores:
        figures["folds"] = _render_fold_accuracies(scores)
    return figures


def render_roc_chart(title: str, series: Sequence[Series]) -> Markup:
    x_axis, y_axis = Axis("1 − specificity (false positive rate)"), Axis("Sensitivity (true positive rate)")
    return render_line_chart(title, x_axis, y_axis, [_build_diagonal("Chance"), *series], is_square=True)


def render_data_figures(data: Mapping[str, Any]) -> dict[str, Markup]:
    bin_edges = np.arange(0, 257, 4).repeat(2)[1:-1].tolist()
    series = []
    for channel in data["pixels"]["channels"]:
        counts = np.reshape(channel["histogram"], (64, 4)).sum(axis=1)
        fractions = (counts / counts.sum()).repeat(2).tolist()
        series.append(Series(channel["name"].title(), bin_edges, fractions, _CHANNEL_COLORS[channel["name"]]))
    y_axis = Axis("Fraction of pixels (bin width 4)", 0, max(max(line.y) for line in series), "percent")
    return {"pixels": render_line_chart("Intensity histogram", Axis("Intensity", kind="intensity"), y_axis, series)}


def _create_loss_axis(losses: Sequence[float]) -> Axis:
    max_loss = max(losses, default=1)
    # A linear scale would compress most of the curve if the maximum is far above the median.
    if losses and max_loss > 30 * np.median(losses) > 0:
        return Axis("Loss", max(min(losses), min(1e-4, max_loss / 1e4)), max_loss, "log")
    return Axis("Loss", 0, max_loss)


def _create_accuracy_axis(accuracies: Sequence[float]) -> Axis:
    return Axis("Accuracy", min([*accuracies, 0.95]), 1, "percent")


def _build_diagonal(name: str) -> Series:
    return Series(name, [0, 1], [0, 1], GREY, "dashed")


def _build_class_series(scores: Mapping[str, Any], curve_key: str, area_key: str, area_label: str) -> list[Series]:
    series = []
    for (name, curves), color in zip(scores["curves"].items(), COLORS, strict=False):
        x, y = curves[curve_key].values()
        area = format_decimal(scores["per_class"][name][area_key])
        series.append(Series(f"{truncate_text(name, 22)} ({area_label} {area})", x, y, color))
    return series


def _render_class_roc(scores: Mapping[str, Any]) -> Markup:
    series = _build_class_series(scores, "roc", "roc_auc", "AUC")
    if len(scores["per_class"]) > 2:
        return render_roc_chart("ROC curve", series)
    positive = scores["positive"]
    name = f"{truncate_text(positive['class'], 18)}: AUC {format_estimate(positive, 'roc_auc')}"
    series = [Series(name, series[0].x, series[0].y)]
    if band := scores.get("roc_band"):
        rates = band["false_positive_rate"]
        outline = rates + rates[::-1], band["lower"] + band["upper"][::-1]
        series.insert(0, Series("Pointwise 95% confidence band", *outline, style="band"))
    sensitivity, specificity = positive["sensitivity"], positive["specificity"]
    name = f"Sensitivity {format_percent(sensitivity)}, specificity {format_percent(specificity)}"
    return render_roc_chart(
        "ROC curve", [*series, Series(name, [1 - specificity], [sensitivity], COLORS[1], "markers")]
    )


def _render_confusion_matrix(scores: Mapping[str, Any]) -> Markup:
    counts, class_names = np.array(scores["confusion"]), list(scores["per_class"])
    error_counts = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_MATRIX_CLASSES])
    names, row_totals = [class_names[index] for index in indices], counts.sum(axis=1)[indices]
    return render_confusion_chart("Confusion matrix", names, counts[np.ix_(indices, indices)], row_totals)


def _render_reliability_diagram(bins: Mapping[str, Any]) -> Markup:
    series = [
        Series("", [confidence] * 2, compute_exact_interval(accuracy, bin_size), style="translucent")
        for confidence, accuracy, bin_size in zip(bins["confidence"], bins["accuracy"], bins["n"], strict=True)
    ]
    series.append(Series("Model", bins["confidence"], bins["accuracy"], style="line_markers"))
    x_axis, y_axis = Axis("Confidence", kind="percent"), Axis("Accuracy", kind="percent")
    return render_line_chart("Reliability", x_axis, y_axis, [*series, _build_diagonal("Perfect calibration")])


def _render_coverage_curve(curve: Mapping[str, Any]) -> Markup:
    x_axis = Axis("Fraction of images accepted, most confident first", kind="percent")
    series = [Series("", curve["coverage"], curve["accuracy"])]
    return render_line_chart("Accuracy against coverage", x_axis, _create_accuracy_axis(curve["accuracy"]), series)


def _render_fold_accuracies(scores: Mapping[str, Any]) -> Markup:
    fold_numbers, accuracies = ([fold[key] for fold in scores["per_fold"]] for key in ("fold", "accuracy"))
    x_axis = Axis("Fold", 1, fold_numbers[-1], "integer")
    series = [
        Series("", fold_numbers, accuracies, style="markers"),
        Series("All folds pooled", [x_axis.ticks[0], x_axis.ticks[-1]], [scores["accuracy"]] * 2, GREY, "dashed"),
    ]
    return render_line_chart("Accuracy by fold", x_axis, _create_accuracy_axis(accuracies), series)
