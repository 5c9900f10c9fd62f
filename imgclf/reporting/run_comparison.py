"""Writes the tables, figures and report of `compare` from its comparison.json, and formats its summary."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from markupsafe import Markup

from imgclf.formatting import UNDEFINED, format_count, format_p_value, format_table, join_lines, truncate_text
from imgclf.reporting import metric_text
from imgclf.reporting.charts import COLORS, Series
from imgclf.reporting.figures import render_roc_chart
from imgclf.reporting.report import write_page
from imgclf.reporting.table_formats import format_latex_table, format_markdown_table
from imgclf.reporting.terminal import format_output_paths, prefix_messages
from imgclf.runs.results import read_json
from imgclf.runs.tables import open_atomic_writer, write_table
from imgclf.settings import COMPARISON_METRICS

type Comparison = Mapping[str, Any]

_HEADINGS = ("Run", "Metric", "Value", "95% CI", "Difference", "95% CI", "p")
_CSV_COLUMNS = (
    *("level", "run", "metric", "value", "low", "high"),
    *("difference", "difference_low", "difference_high", "p_value", "unadjusted_p_value"),
)


def write_run_comparison(output_directory: Path) -> None:
    comparison = read_json(output_directory / "comparison.json")
    write_table(output_directory / "comparison.csv", _CSV_COLUMNS, _generate_csv_rows(comparison))
    levels = _get_levels(comparison)
    tables = {unit: (_format_rows(level), _format_caption(comparison, unit)) for unit, level in levels.items()}
    documents = {
        "md": [format_markdown_table(rows, [caption]) for rows, caption in tables.values()],
        "tex": [format_latex_table(rows, caption) for rows, caption in tables.values()],
    }
    for suffix, sections in documents.items():
        with open_atomic_writer(output_directory / f"comparison.{suffix}") as stream:
            stream.write("\n\n".join(sections) + "\n")
    figures = {f"roc_{unit}s": _render_roc_curves(level) for unit, level in levels.items() if level["runs"][0]["roc"]}
    context = {"comparison": comparison, "tables": tables, "max_curves": len(COLORS)}
    write_page(output_directory, "run_comparison.html", figures, **context)


def format_comparison_summary(comparison: Comparison, output_directory: Path) -> str:
    lines = []
    for unit, level in _get_levels(comparison).items():
        lines += [*format_table(_format_rows(level)), _format_caption(comparison, unit), ""]
    return join_lines(*lines, *prefix_messages("Note", comparison["notes"]), *format_output_paths(output_directory))


def _get_levels(comparison: Comparison) -> dict[str, Comparison]:
    """Returns the results by the unit that is classified."""
    return {"image": comparison} | ({"group": comparison["group_level"]} if "group_level" in comparison else {})


def _format_rows(level: Comparison) -> list[list[str]]:
    rows = [list(_HEADINGS)]
    for metric in COMPARISON_METRICS:
        for index, run in enumerate(level["runs"]):
            cells = [UNDEFINED if index else "baseline", UNDEFINED, UNDEFINED]
            if difference := run["differences"].get(metric):
                cells = [
                    *metric_text.format_difference_cells(metric, difference),
                    format_p_value(difference["p_value"]),
                ]
            value = metric_text.format_value(metric, run[metric])
            bounds = metric_text.format_bounds(metric, run[f"{metric}_ci"])
            rows.append([truncate_text(run["name"], 60), metric_text.get_metric_title(metric), value, bounds, *cells])
    return rows


def _format_caption(comparison: Comparison, unit: str) -> str:
    level, comparison_count = _get_levels(comparison)[unit], len(comparison["runs"]) - 1
    cluster_clause = f" in {format_count(level['clusters'], 'cluster')}" if level["clusters"] < level["n"] else ""
    aggregation_clause = ", each classified by the mean probability of its images" if unit == "group" else ""
    correction_note = f" Their CIs and p-values are corrected for {comparison_count:,} comparisons." * (
        comparison_count > 1
    )
    macro_average_note = " ROC AUC is the macro average." * (len(comparison["classes"]) > 2)
    return (
        f"{format_count(level['n'], f'shared test {unit}')}{cluster_clause}{aggregation_clause}. "
        "CI: confidence interval. Differences are paired, and in percentage points for the accuracies."
        f"{correction_note}{macro_average_note}"
    )


def _generate_csv_rows(comparison: Comparison) -> Iterator[list[Any]]:
    for unit, level in _get_levels(comparison).items():
        for run in level["runs"]:
            for metric in COMPARISON_METRICS:
                difference = run["differences"].get(metric, {})
                yield [
                    *(unit, run["name"], metric, run[metric], *(run[f"{metric}_ci"] or (None, None))),
                    *(difference.get("mean"), *(difference.get("interval") or (None, None))),
                    *(difference.get("p_value"), difference.get("unadjusted_p_value")),
                ]


def _render_roc_curves(level: Comparison) -> Markup:
    series = []
    for run, color in zip(level["runs"], COLORS, strict=False):
        name = f"{truncate_text(run['name'], 36)} (AUC {metric_text.format_value('roc_auc', run['roc_auc'])})"
        series.append(Series(name, run["roc"]["false_positive_rate"], run["roc"]["true_positive_rate"], color))
    return render_roc_chart("ROC curves", series)
