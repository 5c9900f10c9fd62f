"""Builds the result tables of a run, and writes them to tables/ as CSV and LaTeX."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from imgclf.formatting import truncate_text
from imgclf.reporting import metric_text
from imgclf.reporting.table_formats import format_latex_table
from imgclf.runs.tables import open_atomic_writer, write_table
from imgclf.scoring.metrics import get_primary_split

type Scores = Mapping[str, Any]

_MAX_TEXT_ROWS = 40  # A LaTeX table does not break across pages.
_CI_NOTE = "95% confidence intervals are in parentheses."


class ResultTable(NamedTuple):
    name: str
    caption: str
    text_rows: list[list[str]]  # The first row is the header.
    csv_rows: list[list[Any]]  # Likewise, with unformatted values.


def build_result_tables(metrics: Scores, split_titles: Mapping[str, str]) -> list[ResultTable]:
    split = get_primary_split(metrics)
    scores, images = metrics[split], f"{split_titles[split].lower()} images"
    tables = [_build_summary_table("results", metrics, split, images)]
    if "holdout" in metrics:
        tables.append(_build_summary_table("holdout", metrics, "holdout", "predefined test set"))
    if len(metrics["classes"]) > 2:
        entries = [((name,), class_scores) for name, class_scores in scores["per_class"].items()]
        class_metrics = ("sensitivity", "positive_predictive_value", "roc_auc")
        tables.append(_build_strata_table("classes", f"The {images} by class.", ["class"], entries, class_metrics))
    if subgroups := scores.get("subgroups"):
        strata = [((column, entry["value"]), entry) for column, values in subgroups.items() for entry in values]
        is_binary = len(metrics["classes"]) == 2
        names = ("sensitivity", "specificity", "roc_auc") if is_binary else ("accuracy", "balanced_accuracy")
        tables.append(
            _build_strata_table("subgroups", f"The {images} by subgroup.", ["column", "subgroup"], strata, names)
        )
    return tables


def write_result_tables(run_directory: Path, tables: Sequence[ResultTable]) -> None:
    directory = run_directory / "tables"
    directory.mkdir(exist_ok=True)
    for table in tables:
        write_table(directory / f"{table.name}.csv", table.csv_rows[0], table.csv_rows[1:])
        with open_atomic_writer(directory / f"{table.name}.tex") as stream:
            stream.write(format_latex_table(table.text_rows, table.caption) + "\n")


def _list_values(scores: Scores, metric: str) -> list[Any]:
    return [scores["n"], metric, scores[metric], *(scores.get(f"{metric}_ci") or (None, None))]


def _build_summary_table(name: str, metrics: Scores, split: str, title: str) -> ResultTable:
    levels = {"image": metrics[split], "group": metrics[split].get("group_level")}
    columns = {
        level: metric_text.flatten_summary_metrics(scores) | {"n": scores["n"]}
        for level, scores in levels.items()
        if scores
    }
    keys = [key for key in metric_text.METRIC_NAMES if key in columns["image"]]
    text_rows = [
        ["Metric", *(f"By {level}" for level in columns)],
        ["n", *(f"{scores['n']:,}" for scores in columns.values())],
    ]
    for key in keys:
        cells = [metric_text.format_estimate(scores, key) for scores in columns.values()]
        text_rows.append([metric_text.get_metric_title(key), *cells])
    csv_rows = [[split, level, *_list_values(scores, key)] for level, scores in columns.items() for key in keys]
    definition = "F1 and ROC AUC are macro averages."
    if len(metrics["classes"]) == 2:
        definition = f"The positive class is “{truncate_text(metrics['positive_class'], 40)}”."
    header = ["split", "level", "n", "metric", "value", "low", "high"]
    return ResultTable(name, f"Results on the {title}. {definition} {_CI_NOTE}", text_rows, [header, *csv_rows])


def _build_strata_table(
    name: str,
    caption: str,
    key_names: Sequence[str],
    strata: Sequence[tuple[tuple[str, ...], Scores]],
    metric_names: Sequence[str],
) -> ResultTable:
    text_rows = [[key_names[-1].title(), "n", *map(metric_text.get_metric_title, metric_names)]]
    for keys, scores in strata[:_MAX_TEXT_ROWS]:
        title = ": ".join(truncate_text(key, 30) or "(empty)" for key in keys)
        text_rows.append(
            [title, f"{scores['n']:,}", *(metric_text.format_estimate(scores, key) for key in metric_names)]
        )
    if len(strata) > _MAX_TEXT_ROWS:
        caption += f" These are the first {_MAX_TEXT_ROWS} of the {len(strata):,} rows in tables/{name}.csv."
    csv_rows = [[*keys, *_list_values(scores, key)] for keys, scores in strata for key in metric_names]
    header = [*key_names, "n", "metric", "value", "low", "high"]
    return ResultTable(name, f"{caption} {_CI_NOTE}", text_rows, [header, *csv_rows])
