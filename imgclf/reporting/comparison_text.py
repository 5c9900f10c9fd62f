"""Formats the contents of comparison.json as plain text, Markdown and LaTeX."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from imgclf import formatting
from imgclf.formatting import UNDEFINED, format_count, join_lines, truncate_text
from imgclf.reporting import metric_text
from imgclf.reporting.table_formats import format_latex_table, format_markdown_table
from imgclf.reporting.terminal import format_output_paths, prefix_messages
from imgclf.scoring.intervals import ALPHA

Comparison = Mapping[str, Any]

_MAX_TERMINAL_ROWS = 50
_MAX_LISTED_NAMES = 8
_MIN_TRIALS = 4


def get_metric(comparison: Comparison) -> str:
    return comparison.get("metric", "accuracy")


def format_headings(comparison: Comparison) -> list[str]:
    title = metric_text.get_metric_title(get_metric(comparison))
    return ["Variant", title, "95% CI", "Mean ± SD", "Difference", "95% CI", "p", "Seconds", "Parameters"]


def format_rows(comparison: Comparison) -> list[list[str]]:
    """Returns one row per variant, with the columns of `format_headings`."""
    rows, metric = [], get_metric(comparison)
    for index, variant in enumerate(comparison["variants"]):
        difference = variant["difference"] or {}
        if variant["failed"]:
            cells = ["failed", f"in {variant['failed']:,} of {len(variant['trials']):,}", *[UNDEFINED] * 5]
        else:
            mean, std = (metric_text.format_value(metric, variant.get(key)) for key in ("mean", "std"))
            unpaired_cells = [UNDEFINED if index else "baseline", UNDEFINED]
            cells = [
                metric_text.format_value(metric, variant[metric]),
                metric_text.format_bounds(metric, variant[f"{metric}_ci"]),
                UNDEFINED if std == UNDEFINED else f"{mean} ± {std}",
                *(metric_text.format_difference_cells(metric, difference) if difference else unpaired_cells),
                formatting.format_p_value(difference.get("p_value")),
                f"{variant['seconds']:,.2f}",
            ]
        rows.append([formatting.escape_unprintable_text(variant["name"]), *cells, f"{variant['parameters']:,}"])
    return rows


def format_design(comparison: Comparison) -> str:
    """Returns the counts of seeds, folds or splits, and test images of each variant."""
    fold_count, split_count, image_count, cluster_count = (
        comparison[key] for key in ("folds", "splits", "images", "clusters")
    )
    partitions = f"× {format_count(fold_count, 'fold')}" if fold_count else f"on {format_count(split_count, 'split')}"
    suffix = f" in {format_count(cluster_count, 'cluster')}" if cluster_count < image_count else ""
    seed_text = format_count(comparison["seeds"], "seed")
    return f"{seed_text} {partitions}, testing {format_count(image_count, 'image')}{suffix}"


def format_caption(comparison: Comparison) -> str:
    comparison_count = sum(bool(variant["difference"]) for variant in comparison["variants"])
    correction = (
        f"; their CIs and p-values are corrected for {comparison_count:,} comparisons" if comparison_count > 1 else ""
    )
    unit = "in percentage points" if metric_text.is_percentage(get_metric(comparison)) else "absolute"
    return (
        f"Each variant: {format_design(comparison)}. CI: confidence interval. Mean ± SD is over trials. Differences "
        f"from the baseline are {unit}{correction}. Seconds are per trial."
    )


def is_significant(variant: Mapping[str, Any]) -> bool:
    p_value = (variant["difference"] or {}).get("p_value")
    return p_value is not None and p_value < ALPHA


def generate_findings(comparison: Comparison) -> Iterator[str]:
    better, worse, inconclusive = outcomes = "Better than", "Worse than", "Not significantly different from"
    names_by_outcome: dict[str, list[str]] = {outcome: [] for outcome in outcomes}
    for variant in comparison["variants"]:
        if (difference := variant["difference"]) and difference["p_value"] is not None:
            outcome = (worse if difference["mean"] < 0 else better) if is_significant(variant) else inconclusive
            names_by_outcome[outcome].append(variant["name"])
    yield from (f"{key} the baseline: {_format_names(names)}." for key, names in names_by_outcome.items() if names)
    if best_variant := comparison["winner"]:
        metric = get_metric(comparison)
        yield (
            f"Best on validation: {_format_names([best_variant['name']])}. Selection by validation "
            f"{metric_text.METRIC_NAMES[metric]} scores {metric_text.format_value(metric, best_variant[metric])} (95% "
            f"confidence interval {metric_text.format_bounds(metric, best_variant[f'{metric}_ci'])}) on images not "
            "used for selection; report this value."
        )


def generate_warnings(comparison: Comparison) -> Iterator[str]:
    variants = comparison["variants"]
    if failed_variants := [variant for variant in variants if variant["failed"]]:
        names = _format_names(variant["name"] for variant in failed_variants)
        error = truncate_text(next(trial["error"] for trial in failed_variants[0]["trials"] if "error" in trial), 300)
        yield f"Trials failed, so there is no score for {names}. trials.csv lists all errors; the first is: {error}"
    if variants[0]["failed"] and len(failed_variants) < len(variants):
        yield "The baseline failed, so no differences were computed. List another variant first."
    if identical_names := [variant["name"] for variant in variants if variant["same_as_baseline"]]:
        names = _format_names(identical_names)
        yield f"The changes have no effect in {names}: the outputs are identical to the baseline's."
    if len(variants[0]["trials"]) == 1:
        yield "Significance was not tested, because one trial gives no variance estimate. Use --seeds or split.folds."
    elif comparison["clusters"] == 1:
        yield "Significance was not tested, because all test images are in one group. Use split.folds, or add groups."
    elif comparison["splits"] < _MIN_TRIALS and len(variants[0]["trials"]) < _MIN_TRIALS:
        yield f"Statistical power is low with fewer than {_MIN_TRIALS} trials per variant. Add seeds or folds."


def generate_notes(comparison: Comparison) -> Iterator[str]:
    if sum(not variant["failed"] for variant in comparison["variants"]) > 1:
        remedy = "" if comparison["winner"] else " Set split.validation to select a variant without this bias."
        name = metric_text.METRIC_NAMES[get_metric(comparison)]
        yield f"The highest {name} in the table is an overestimate, because of selection bias.{remedy}"
    if comparison["splits"] == 1:
        yield "All trials use the same split, so the variance due to training data is approximated; use split.folds."
    if unused_count := comparison["unused_test_images"]:
        yield f"Your test split of {format_count(unused_count, 'image')} was not used; `train` evaluates a model on it."


def format_sweep_summary(comparison: Comparison | None, remaining_count: int, sweep_directory: Path) -> str:
    if comparison is None:
        return formatting.escape_unprintable_text(
            f"This shard is finished; other shards have {format_count(remaining_count, 'trial')} remaining. "
            f"The last shard to finish writes the comparison to {sweep_directory}."
        )
    rows = [[truncate_text(name, 60), *cells] for name, *cells in format_rows(comparison)]
    omitted_count = len(rows) - _MAX_TERMINAL_ROWS
    return join_lines(
        *formatting.format_table([format_headings(comparison), *rows[:_MAX_TERMINAL_ROWS]]),
        *([f"and {omitted_count:,} more in comparison.csv."] if omitted_count > 0 else []),
        "",
        format_caption(comparison),
        *generate_findings(comparison),
        *prefix_messages("Warning", generate_warnings(comparison)),
        *prefix_messages("Note", generate_notes(comparison)),
        *format_output_paths(sweep_directory),
    )


def format_markdown(comparison: Comparison) -> str:
    paragraphs = [format_caption(comparison), *generate_findings(comparison), *generate_warnings(comparison)]
    return format_markdown_table([format_headings(comparison), *format_rows(comparison)], paragraphs)


def format_latex(comparison: Comparison) -> str:
    return format_latex_table([format_headings(comparison), *format_rows(comparison)], format_caption(comparison))


def _format_names(names: Iterable[str]) -> str:
    """Quotes variant names, which can contain commas. With its quotes, each fits the limit of `format_list`."""
    return formatting.format_list((f"“{truncate_text(name, 118)}”" for name in names), _MAX_LISTED_NAMES)
