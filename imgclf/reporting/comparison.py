"""Writes the tables, figures and report of a sweep from its comparison.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from imgclf.formatting import truncate_text
from imgclf.reporting import comparison_text, metric_text
from imgclf.reporting.charts import COLORS, GREY, Axis, Series, render_interval_chart, render_line_chart
from imgclf.reporting.report import write_page
from imgclf.runs.details import select_spaced_indices
from imgclf.runs.results import read_json
from imgclf.runs.tables import open_atomic_writer, write_table

_MAX_CHART_VARIANTS = 30
_MAX_TRIAL_MARKERS = 60
_TRIAL_COLUMNS = ("seed", "fold", "n", "accuracy", "validation_accuracy", "seconds", "file", "error")


def write_comparison(sweep_directory: Path) -> None:
    comparison = read_json(sweep_directory / "comparison.json")
    variants, metric = comparison["variants"], comparison_text.get_metric(comparison)
    rows = [_flatten_variant(variant, metric) for variant in variants]
    write_table(sweep_directory / "comparison.csv", list(rows[0]), (list(row.values()) for row in rows))
    columns = list(dict.fromkeys([*_TRIAL_COLUMNS, metric, f"validation_{metric}"]))
    trials = ([variant["name"], *map(trial.get, columns)] for variant in variants for trial in variant["trials"])
    write_table(sweep_directory / "trials.csv", ["variant", *columns], trials)
    for suffix, format_output in (("md", comparison_text.format_markdown), ("tex", comparison_text.format_latex)):
        with open_atomic_writer(sweep_directory / f"comparison.{suffix}") as stream:
            stream.write(format_output(comparison) + "\n")
    for stale_path in sweep_directory.glob("figures/*.svg"):
        stale_path.unlink()
    write_page(
        sweep_directory,
        "comparison.html",
        _render_figures(variants, metric),
        comparison=comparison,
        comparison_text=comparison_text,
        max_chart_variants=_MAX_CHART_VARIANTS,
        max_curves=len(COLORS),
    )


def _flatten_variant(variant: Mapping[str, Any], metric: str) -> dict[str, Any]:
    difference = variant["difference"] or {}
    accuracy_low, accuracy_high = variant["accuracy_ci"] or (None, None)
    difference_low, difference_high = difference.get("interval") or (None, None)
    return {
        "variant": variant["name"],
        "accuracy": variant["accuracy"],
        "accuracy_low": accuracy_low,
        "accuracy_high": accuracy_high,
        "difference": difference.get("mean"),
        "difference_low": difference_low,
        "difference_high": difference_high,
        **{key: difference.get(key) for key in ("p_value", "unadjusted_p_value")},
        **{key: variant[key] for key in ("balanced_accuracy", "validation_accuracy", "parameters", "failed")},
        "trials": len(variant["trials"]),
        "seconds": variant["seconds"],
        "metric": metric,
        **{key: variant.get(key) for key in ("mean", "std", "roc_auc")},
        **{
            f"{key}_{side}": bound
            for key in ("balanced_accuracy", "roc_auc")
            for side, bound in zip(("low", "high"), variant.get(f"{key}_ci") or (None, None), strict=True)
        },
    }


def _render_figures(variants: Sequence[Mapping[str, Any]], metric: str) -> dict[str, Markup]:
    variants = [variant for variant in variants if not variant["failed"]][:_MAX_CHART_VARIANTS]
    if not variants:
        return {}
    is_percentage, rows = metric_text.is_percentage(metric), [_build_score_row(variant, metric) for variant in variants]
    title = metric_text.get_metric_title(metric)
    figures = {metric: render_interval_chart(title, rows, "percent" if is_percentage else "number")}
    if any(variant["difference"] for variant in variants):
        rows = [_build_difference_row(variant, variants[0], metric) for variant in variants]
        title = "Difference from baseline" + " (percentage points)" * is_percentage
        figures["difference"] = render_interval_chart(title, rows, "number")
    for key, title in {"loss": "Training loss", "validation_accuracy": "Validation accuracy"}.items():
        series = [
            Series(truncate_text(variant["name"], 48), variant["curves"]["epoch"], variant["curves"][key], color)
            for variant, color in zip(variants, COLORS, strict=False)
            if len(variant["curves"].get(key, ())) > 1
        ]
        if series:
            values = [value for line in series for value in line.y]
            x_axis = Axis("Epoch", 0, max(line.x[-1] for line in series), "integer")
            y_axis = Axis(title, 0, max(values)) if key == "loss" else Axis(title, min(*values, 0.99), 1, "percent")
            figures[key] = render_line_chart(title, x_axis, y_axis, series)
    return figures


def _build_score_row(variant: Mapping[str, Any], metric: str) -> dict[str, Any]:
    values = [trial[metric] for trial in variant["trials"] if trial[metric] is not None]
    return _build_row(variant["name"], COLORS[0], variant[metric], variant[f"{metric}_ci"], values)


def _build_difference_row(variant: Mapping[str, Any], baseline: Mapping[str, Any], metric: str) -> dict[str, Any]:
    if variant is baseline:
        return _build_row(variant["name"], GREY, 0, [], [])
    scale = 100 if metric_text.is_percentage(metric) else 1
    difference, trial_pairs = variant["difference"], zip(variant["trials"], baseline["trials"], strict=True)
    deltas = [
        scale * (trial[metric] - baseline_trial[metric])
        for trial, baseline_trial in trial_pairs
        if trial[metric] is not None
    ]
    bounds = [scale * bound for bound in difference["interval"] or ()]
    color = COLORS[difference["mean"] < 0] if comparison_text.is_significant(variant) else GREY
    return _build_row(variant["name"], color, scale * difference["mean"], bounds, deltas)


def _build_row(name: str, color: str, mean: float, bounds: list[float], values: list[float]) -> dict[str, Any]:
    trial_values = [sorted(values)[index] for index in select_spaced_indices(len(values), _MAX_TRIAL_MARKERS)]
    return {"name": name, "color": color, "mean": mean, "bounds": bounds, "trial_values": trial_values}
