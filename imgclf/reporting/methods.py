"""Writes methods.md: the data, procedure and results of a run, in the form of a paper's methods section."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from imgclf.config import get_split_seed
from imgclf.formatting import format_count, format_list, truncate_text
from imgclf.reporting import metric_text, model_text
from imgclf.reporting.references import insert_citations
from imgclf.reporting.result_tables import ResultTable
from imgclf.reporting.table_formats import escape_markdown, format_markdown_table
from imgclf.runs.tables import open_atomic_writer
from imgclf.scoring.metrics import get_primary_split

type Record = Mapping[str, Any]

_RESIZE_MODES = {"stretch": "resized", "pad": "resized and padded", "crop": "resized and cropped"}
_COLOR_MODES = {"grey": "greyscale", "rgb": "RGB", "rgba": "RGB with transparency"}
_LIBRARY_NAMES = {"imgclf": "imgclf", "python": "Python", "jax": "JAX", "flax": "Flax", "numpy": "NumPy"}


def write_methods(
    run_directory: Path,
    description: Record,
    config: ConfigDict,
    metrics: Record,
    data: Record,
    tables: Sequence[ResultTable],
    caveats: Sequence[str],
) -> None:
    """`description`, `metrics` and `data` are the contents of config.json, metrics.json and details/data.json."""
    is_evaluation, versions = "evaluated_run" in description, description["versions"]
    libraries = ", ".join(f"{title} {versions[name]}" for name, title in _LIBRARY_NAMES.items() if name in versions)
    run_name = _quote_name(description.get("evaluated_run", ""))
    evaluation_sentence = f"The model of the run {run_name} was applied unchanged."
    paragraphs = [
        [
            *_describe_data(data, config),
            *([evaluation_sentence] if is_evaluation else _describe_splits(metrics, data, config)),
        ],
        [
            *model_text.describe_fitting(metrics, config),
            model_text.describe_calibration(metrics),
            metric_text.describe_operating_point(metrics) or "The most probable class was predicted.",
        ],
        [*_describe_statistics(metrics), f"The analysis used {libraries}."],
    ]
    text, references = insert_citations(
        "\n\n".join(escape_markdown(" ".join(filter(None, sentences))) for sentences in paragraphs)
    )
    sections = ["# Methods", text, "## Results"]
    sections += [format_markdown_table(table.text_rows, [table.caption]) for table in tables]
    if caveats:
        sections += ["## Warnings and notes", "\n".join(f"- {escape_markdown(caveat)}" for caveat in caveats)]
    sections += [
        "## References",
        "\n".join(f"{reference_number}. {entry}" for reference_number, entry in enumerate(references, 1)),
    ]
    with open_atomic_writer(run_directory / "methods.md") as stream:
        stream.write("\n\n".join(sections) + "\n")


def _quote_name(name: str) -> str:
    return f"“{truncate_text(name, 80)}”"


def _describe_data(data: Record, config: ConfigDict) -> Iterator[str]:
    classes, (height, width, _) = data["classes"], data["shape"]
    class_sizes = format_list((f"{entry['n']:,} {_quote_name(entry['name'])}" for entry in classes), 10)
    group_clause = f" from {format_count(data['groups'], 'group')}" if data["groups"] else ""
    image_count_text = format_count(sum(entry["n"] for entry in classes), "image")
    class_count_text = format_count(len(classes), "class")
    yield f"The dataset comprised {image_count_text}{group_clause}, in {class_count_text} ({class_sizes})."
    if exclusions := data["exclusions"]:
        reasons = ", ".join(f"{input_count:,} {category}" for category, input_count in exclusions.items())
        yield f"This count excludes {format_count(sum(exclusions.values()), 'input')} ({reasons}), listed in files.csv."
    standardization = ", and standardized with the channel statistics of the training images" * config.data.standardize
    yield (
        f"Images were converted to {_COLOR_MODES[config.data.color]} and {_RESIZE_MODES[config.data.resize]} to "
        f"{width}×{height} pixels{standardization}."
    )


def _describe_splits(metrics: Record, data: Record, config: ConfigDict) -> Iterator[str]:
    predefined_splits, seed = data["predefined_splits"], get_split_seed(config)
    if fold_count := data["folds"]:
        design = f"stratified {fold_count}-fold cross-validation (seed {seed})"
        if config.split.leave_one_group_out:
            design = f"leave-one-group-out cross-validation ({fold_count} folds)"
        elif "folds" in predefined_splits:
            design = f"cross-validation on the dataset’s {fold_count} predefined folds"
        image_count_text = format_count(metrics["test"]["n"], "image")
        yield f"Performance was estimated by {design}, from the pooled out-of-fold predictions of {image_count_text}."
        if config.split.validation:
            yield f"Each fold reserved about {100 * config.split.validation:g}% of its training images for validation."
        yield "The saved model was refitted on the images of all folds."
        if "holdout" in metrics:
            yield f"It was tested on a predefined test set of {format_count(metrics['holdout']['n'], 'image')}."
    else:
        yield f"The training set had {format_count(metrics['train']['n'], 'image')}."
        for split in (split for split in ("validation", "test") if split in metrics):
            origin = (
                "predefined" if split in predefined_splits else f"sampled with stratification by class (seed {seed})"
            )
            if split == "test" and "test" not in predefined_splits and "folds" in predefined_splits:
                origin = "taken from the predefined folds"
            yield f"The {split} set of {format_count(metrics[split]['n'], 'image')} was {origin}."
        if "test" not in metrics:
            yield "There was no test set."
    if data["has_clusters"] and (fold_count or {"validation", "test"} & set(metrics) - set(predefined_splits)):
        members = "the images of one group, and near-duplicates," if data["groups"] else "near-duplicates"
        yield f"The {'folds' if fold_count else 'sampled splits'} kept {members} together."
    if divided_count := data["divided_groups"]:
        yield f"{format_count(divided_count, 'group')} had images in more than one predefined split."


def _describe_statistics(metrics: Record) -> Iterator[str]:
    scores = metrics[get_primary_split(metrics)]
    if len(metrics["classes"]) == 2:
        yield f"The positive class was {_quote_name(metrics['positive_class'])}."
    else:
        yield "F1 and ROC AUC are macro averages of one-versus-rest values."
    if "group_level" in scores:
        yield f"Group-level results are for {metric_text.describe_group_level(scores['group_level'])}."
    yield (
        "95% confidence intervals (CI) of proportions are based on the Clopper–Pearson method, those of the area under "
        "the ROC curve (AUC) on DeLong’s variance on the logit scale, and those of balanced accuracy and Cohen’s kappa "
        "on the delta method."
    )
    if scores["effective_n"] < scores["n"] or len(scores.get("per_group", ())) not in (0, scores["n"]):
        yield (
            "To allow for correlated images (groups, duplicates and video frames), the intervals use an effective "
            "sample size, placement values summed by cluster, and cluster-robust variances, respectively."
        )
    yield "They cover the sampling of images, not the variance of training."
    if subgroups := scores.get("subgroups"):
        columns = ", ".join(map(_quote_name, subgroups))
        yield f"Results were stratified by {columns}, without correction for multiple comparisons."
