"""Formats the plain-text summaries that commands print. Their length does not depend on the dataset size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from imgclf import formatting
from imgclf.data.dataset import Dataset, SkippedInput, SplitPlan
from imgclf.formatting import format_count, format_decimal, format_percent, join_lines, truncate_text
from imgclf.reporting import metric_text
from imgclf.reporting.dataset_text import format_dataset_statistics, format_duplicate_kind
from imgclf.reporting.diagnostics import (
    collect_data_warnings,
    collect_output_notes,
    collect_result_warnings,
    collect_shortcut_warnings,
    get_accuracy_title,
)
from imgclf.reporting.model_text import format_model_title, is_probe_result
from imgclf.runs.details import read_details, select_skipped_inputs
from imgclf.runs.results import read_json
from imgclf.scoring.metrics import get_primary_split

_MAX_ROWS = 20
_MAX_DUPLICATE_PAIRS = 10


def format_data_summary(dataset: Dataset, plan: SplitPlan) -> str:
    """Returns the layout, image count, classes, split sizes, notes and skipped inputs."""
    split_sizes = {split: len(getattr(plan.final, split)) for split in ("train", "validation", "test")}
    if plan.folds:
        holdout = f", and {split_sizes['test']:,} held out as your test split" if split_sizes["test"] else ""
        split_summary = f"{split_sizes['train']:,} in {len(plan.folds):,} folds{holdout}"
    else:
        split_summary = ", ".join(
            f"{image_count:,} {split}" for split, image_count in split_sizes.items() if image_count
        )
    return join_lines(
        *dataset.layout,
        f"{format_count(len(dataset.paths), 'image')} in {format_count(len(dataset.classes), 'class')} "
        f"({formatting.format_list(dataset.classes)}): {split_summary}.",
        *prefix_messages("Note", [*dataset.notes, *plan.notes]),
        *_format_skipped_inputs(dataset.excluded, len(dataset.excluded)),
    )


def format_result_summary(metrics: Mapping[str, Any], run_directory: Path) -> str:
    """Returns the metrics of the primary split, its warnings and the output paths."""
    scores = metrics[get_primary_split(metrics)]
    lines = prefix_messages("Warning", collect_shortcut_warnings(metrics.get("shortcuts", ())))
    lines.append(_format_accuracy(get_accuracy_title(metrics), scores))
    if "fold_accuracy" in scores:
        minimum, maximum, std = (format_percent(scores["fold_accuracy"][key]) for key in ("min", "max", "std"))
        lines.append(f"  Over {len(scores['per_fold']):,} folds: {minimum} to {maximum}, standard deviation {std}.")
    balanced_accuracy = metric_text.format_estimate(scores, "balanced_accuracy")
    lines.append(f"  Balanced accuracy {balanced_accuracy}, log loss {format_decimal(scores['loss'])}.")
    lines += _format_class_scores(scores)
    if description := metric_text.describe_operating_point(metrics):
        lines.append(f"  {description}")
    lines += _format_group_scores(scores)
    for column, entries in scores.get("subgroups", {}).items():
        lines += _format_subgroups(column, entries, is_binary=len(scores["per_class"]) == 2)
    if "holdout" in metrics:
        lines.append(_format_accuracy("Accuracy on your test split", metrics["holdout"]))
        lines += _format_class_scores(metrics["holdout"])
        lines += [f"  {line}" for line in _format_group_scores(metrics["holdout"])]
    if is_probe_result(metrics):
        lines.append(f"Model: {format_model_title(metrics)}.")
    lines += prefix_messages("Note", collect_output_notes(metrics))
    lines += prefix_messages("Warning", collect_result_warnings(metrics))
    return join_lines(*lines, *format_output_paths(run_directory))


def format_inspection_summary(run_directory: Path) -> str:
    """Returns the dataset statistics, duplicates, skipped inputs and warnings from the output of `inspect`."""
    data = read_details(run_directory, "data")
    image_count = sum(entry["n"] for entry in data["classes"])
    description = read_json(run_directory / "config.json")
    return join_lines(
        *prefix_messages("Warning", collect_shortcut_warnings(description.get("shortcuts", ()))),
        f"{format_count(image_count, 'image')} in {format_count(len(data['classes']), 'class')}.",
        *_format_class_table(data, image_count),
        *(f"{title}: {counts}." for title, counts in format_dataset_statistics(data["census"]).items()),
        *(
            f"Quartiles of {channel['name']} (minimum to maximum): {', '.join(map(str, channel['quartiles']))}."
            for channel in data["pixels"]["channels"]
        ),
        *prefix_messages("Note", description["notes"]),
        *_format_duplicates(data["census"]["copies"]),
        *_format_skipped_inputs([SkippedInput(**fields) for fields in data["skipped"]], data["skipped_count"]),
        *prefix_messages("Warning", collect_data_warnings(data)),
        *format_output_paths(run_directory),
    )


def prefix_messages(prefix: str, messages: Iterable[str]) -> list[str]:
    return [f"{prefix}: {message}" for message in messages]


def format_output_paths(output_directory: Path) -> list[str]:
    return [f"Report: {output_directory / 'report.html'}", f"All files: {output_directory}"]


def _format_class_table(data: Mapping[str, Any], image_count: int) -> list[str]:
    classes = data["classes"]
    splits = ["in folds" if split == "train" and data["folds"] else split for split in classes[0]["splits"]]
    rows = [["class", "images", "fraction", *splits]]
    for entry in classes[:_MAX_ROWS]:
        name, fraction = truncate_text(entry["name"], 30), format_percent(entry["n"] / image_count)
        rows.append(
            [name, f"{entry['n']:,}", fraction, *(f"{split_size:,}" for split_size in entry["splits"].values())]
        )
    footer = [f"  and {len(classes) - _MAX_ROWS:,} more."] if len(classes) > _MAX_ROWS else []
    return formatting.format_table(rows, indent="  ") + footer


def _format_accuracy(title: str, scores: Mapping[str, Any]) -> str:
    groups = f" in {format_count(len(scores['per_group']), 'group')}" if "per_group" in scores else ""
    return (
        f"{title}: {format_percent(scores['accuracy'])} (95% confidence interval "
        f"{formatting.format_interval(scores['accuracy_ci'])}; {scores['correct']:,} of "
        f"{format_count(scores['n'], 'image')}{groups}). Majority-class baseline: {format_percent(scores['baseline'])}."
    )


def _format_class_scores(scores: Mapping[str, Any]) -> list[str]:
    summary_metrics = metric_text.flatten_summary_metrics(scores)
    if len(scores["per_class"]) != 2:
        return [f"  Macro averages: {metric_text.format_estimates(summary_metrics, 'f1', 'roc_auc')}."]
    return [
        f"  With “{truncate_text(scores['positive']['class'], 40)}” as the positive class: "
        f"{metric_text.format_estimates(summary_metrics, 'sensitivity', 'specificity')},",
        f"  {metric_text.format_estimates(summary_metrics, 'roc_auc', 'f1', 'kappa')},",
        f"  {metric_text.format_estimates(summary_metrics, 'positive_predictive_value', 'negative_predictive_value')}.",
    ]


def _format_group_scores(scores: Mapping[str, Any]) -> list[str]:
    if not (group_scores := scores.get("group_level")):
        return []
    return [
        f"Group level ({metric_text.describe_group_level(group_scores)}):",
        f"  Accuracy {metric_text.format_estimate(group_scores, 'accuracy')}.",
        *_format_class_scores(group_scores),
    ]


def _format_subgroups(column: str, entries: Sequence[Mapping[str, Any]], is_binary: bool) -> list[str]:
    metrics = ("sensitivity", "specificity", "roc_auc") if is_binary else ("accuracy", "balanced_accuracy")
    rows = metric_text.format_subgroup_rows(column, entries[:_MAX_ROWS], metrics)
    footer = [f"  and {len(entries) - _MAX_ROWS:,} more in the report."] if len(entries) > _MAX_ROWS else []
    return [f"Subgroups by {rows[0][0]}:", *formatting.format_table(rows, indent="  "), *footer]


def _format_skipped_inputs(inputs: Sequence[SkippedInput], total_count: int) -> Iterator[str]:
    if total_count:
        yield f"Skipped {format_count(total_count, 'input')}:"
    selected_inputs = select_skipped_inputs(inputs, _MAX_ROWS)
    yield from (f"  {truncate_text(entry.path, 200)}: {truncate_text(entry.reason, 300)}" for entry in selected_inputs)
    if total_count > len(selected_inputs):
        yield f"  and {total_count - len(selected_inputs):,} more, all listed in files.csv."


def _format_duplicates(pairs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if pairs:
        yield "Duplicates and near-duplicates:"
    for pair in pairs[:_MAX_DUPLICATE_PAIRS]:
        first_path, second_path = truncate_text(pair["first"], 200), truncate_text(pair["second"], 200)
        yield f"  {format_duplicate_kind(pair)}: {first_path} and {second_path}"
    if len(pairs) > _MAX_DUPLICATE_PAIRS:
        yield "  The report lists more."
