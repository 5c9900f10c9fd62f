"""Writes report.html, methods.md, tables/ and figures/, using only the files of a run directory."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from imgclf.config import create_config, flatten_config
from imgclf.reporting.diagnostics import (
    collect_data_warnings,
    collect_output_notes,
    collect_result_warnings,
    collect_shortcut_warnings,
    get_accuracy_title,
)
from imgclf.reporting.figures import (
    MAX_MATRIX_CLASSES,
    render_data_figures,
    render_result_figures,
    render_training_figures,
)
from imgclf.reporting.methods import write_methods
from imgclf.reporting.model_text import describe_fitting, is_probe_result
from imgclf.reporting.rendering import render_template
from imgclf.reporting.result_tables import build_result_tables, write_result_tables
from imgclf.runs.details import MAX_REPORT_CLASSES, read_details
from imgclf.runs.results import read_json
from imgclf.runs.tables import open_atomic_writer, read_table
from imgclf.scoring.metrics import get_primary_split
from imgclf.scoring.predictions import SPLITS

_MAX_CONFUSED_PAIRS = 10
_MAX_UNSORTED_CLASSES = 12  # A longer table of classes is sorted by ascending F1 score.


def write_report(run_directory: Path) -> None:
    """Writes the report of `train` or `evaluate`."""
    metrics, data = read_json(run_directory / "metrics.json"), read_details(run_directory, "data")
    split = get_primary_split(metrics)
    scores = metrics[split]
    figures = render_result_figures(scores) | render_data_figures(data)
    if (history_path := run_directory / "history.csv").exists() and not is_probe_result(metrics):
        figures |= render_training_figures(list(read_table(history_path)), metrics["epochs"]["kept"])
    class_rows = list(scores["per_class"].items())
    if is_sorted_by_f1 := len(class_rows) > _MAX_UNSORTED_CLASSES:
        class_rows.sort(key=lambda row: (not row[1]["n"], row[1]["f1"] or 0))
    description, split_titles = read_json(run_directory / "config.json"), _get_split_titles(metrics)
    config = create_config(flatten_config(description["config"]) | {"model.module": None})
    shortcuts, warnings = collect_shortcut_warnings(metrics.get("shortcuts", ())), collect_result_warnings(metrics)
    notes, tables = [*collect_output_notes(metrics), *metrics["notes"]], build_result_tables(metrics, split_titles)
    write_result_tables(run_directory, tables)
    if "exclusions" in data:  # Earlier versions did not record the exclusions or the origin of the splits.
        write_methods(run_directory, description, config, metrics, data, tables, [*shortcuts, *warnings, *notes])
    write_page(
        run_directory,
        "report.html",
        figures,
        data=data,
        metrics=metrics,
        split=split,
        split_titles=split_titles,
        accuracy_title=get_accuracy_title(metrics),
        shortcuts=shortcuts,
        warnings=warnings,
        notes=notes,
        tables={table.name: table for table in tables},
        fitting=describe_fitting(metrics, config),
        class_rows=class_rows,
        is_sorted_by_f1=is_sorted_by_f1,
        max_matrix_classes=MAX_MATRIX_CLASSES,
        confused_pairs=_find_confused_pairs(scores),
        examples=read_details(run_directory, "examples"),
        layers=read_details(run_directory, "model"),
    )


def write_inspection(run_directory: Path) -> None:
    """Writes the report of `inspect`."""
    data = read_details(run_directory, "data")
    figures, warnings = render_data_figures(data), collect_data_warnings(data)
    shortcuts = collect_shortcut_warnings(read_json(run_directory / "config.json").get("shortcuts", ()))
    write_page(run_directory, "inspection.html", figures, data=data, warnings=[*shortcuts, *warnings])


def write_page(output_directory: Path, template_name: str, figures: Mapping[str, Markup], **context: Any) -> None:
    """Writes `figures` to figures/, and the rendered template to report.html."""
    context |= {"run": read_json(output_directory / "config.json"), "max_classes": MAX_REPORT_CLASSES}
    (output_directory / "figures").mkdir(exist_ok=True)
    files = {f"figures/{name}.svg": figure for name, figure in figures.items()}
    files["report.html"] = render_template(template_name, figures=figures, **context)
    for name, suffix in itertools.product(figures, ("pdf", "png")):  # Conversions of the previous figures.
        (output_directory / "figures" / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, text in files.items():
        with open_atomic_writer(output_directory / name) as stream:
            stream.write(text + "\n")


def _get_split_titles(metrics: Mapping[str, Any]) -> dict[str, str]:
    titles = {"train": "Training", "validation": "Validation", "test": "Test", "holdout": "Your test split"}
    if "per_fold" in metrics.get("test", ()):
        titles |= {"train": "Training (refitted)", "test": "Out-of-fold"}
    return {split: titles[split] for split in SPLITS if split in metrics}


def _find_confused_pairs(scores: Mapping[str, Any]) -> list[tuple[str, str, int]]:
    """Returns the largest off-diagonal cells of the confusion matrix as (true class, predicted class, count)."""
    counts, names = np.array(scores["confusion"]), list(scores["per_class"])
    np.fill_diagonal(counts, 0)
    cells = np.argwhere(counts)[np.argsort(-counts[counts > 0], kind="stable")[:_MAX_CONFUSED_PAIRS]]
    return [(names[row], names[column], counts[row, column]) for row, column in cells]
