"""Warnings about the validity of a result, used by both the terminal summary and the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from imgclf.formatting import format_count, format_interval, format_list, format_percent, truncate_text
from imgclf.reporting.metric_text import format_estimate
from imgclf.reporting.model_text import is_probe_result
from imgclf.scoring.intervals import ALPHA
from imgclf.scoring.metrics import get_primary_split

_MIN_IMAGES = 100
_MIN_GROUPS = 10
_MIN_CLASS_SIZE = 5
_IMBALANCE_RATIO = 3  # The size of the largest class divided by that of the smallest.
_MAX_ACCURACY_GAP = 0.1
_SHORTCUT_NAMES = {
    "image_size": "the image size",
    "aspect_ratio": "the aspect ratio",
    "file_format": "the file format",
    "border": "the image border",
}
_SPLIT_WARNINGS = {
    "train": "No images were held out, so this is training accuracy and does not estimate generalization. "
    "Set split.test or split.folds.",
    "validation": "There is no test set, so this is validation accuracy. It is an overestimate if the validation "
    "images were used to select the epoch or the settings.",
}


def get_accuracy_title(metrics: Mapping[str, Any]) -> str:
    """Returns the display name of the accuracy on the primary split."""
    split = get_primary_split(metrics)
    if "per_fold" in metrics[split]:
        return "Cross-validated accuracy"
    return {"test": "Test accuracy", "validation": "Validation accuracy", "train": "Training accuracy"}[split]


def collect_shortcut_warnings(shortcuts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns one warning that lists the result of `detect_shortcuts`, unless that is empty."""
    if not shortcuts:
        return []
    scores = [
        f"{format_estimate(entry, 'balanced_accuracy')} from {_SHORTCUT_NAMES[entry['property']]} alone"
        for entry in shortcuts
    ]
    return [
        f"Possible shortcut: the label is predicted with a cross-validated balanced accuracy of {', '.join(scores)}; "
        f"chance is {format_percent(shortcuts[0]['chance'])}. A model may learn how the images were acquired or "
        "framed instead of their subject. Test it on images from another source."
    ]


def collect_result_warnings(metrics: Mapping[str, Any]) -> list[str]:
    """Returns the warnings about the primary split of `metrics`, in descending order of severity."""
    split = get_primary_split(metrics)
    scores = metrics[split]
    return [
        *([_SPLIT_WARNINGS[split]] if split in _SPLIT_WARNINGS else []),
        *_check_baseline(scores),
        *_check_sample_size(scores, can_cross_validate="train" in metrics and "per_fold" not in scores),
        *_check_classes(scores),
        *_check_split_gaps(metrics, split),
        *_check_calibration(scores),
    ]


def collect_output_notes(metrics: Mapping[str, Any]) -> list[str]:
    """Returns a note on the predictions of an unlabelled test set, if the run has any."""
    if not (counts := metrics.get("unlabelled")):
        return []
    unreadable = f" {counts['unreadable']:,} could not be read; see its error column." if counts["unreadable"] else ""
    images = format_count(counts["n"], "unlabelled image")
    return [f"unlabelled_predictions.csv has the predictions for {images}, which no metric includes.{unreadable}"]


def collect_data_warnings(data: Mapping[str, Any]) -> list[str]:
    """Returns warnings about the class sizes in `data`, the contents of details/data.json."""
    class_sizes = {entry["name"]: entry["n"] for entry in data["classes"]}
    warnings = []
    if imbalance := _describe_imbalance(class_sizes):
        warnings.append(f"{imbalance} Evaluate models by balanced accuracy; train.balance_classes may improve it.")
    if small_classes := format_list(name for name, class_size in class_sizes.items() if class_size < _MIN_CLASS_SIZE):
        warnings.append(f"Classes with under {_MIN_CLASS_SIZE} images are too small to split: {small_classes}.")
    return warnings


def _check_baseline(scores: Mapping[str, Any]) -> Iterator[str]:
    class_name, p_value = truncate_text(scores["baseline_class"], 40), scores["baseline_p_value"]
    baseline = f"the baseline of always predicting “{class_name}”, which scores {format_percent(scores['baseline'])}"
    if scores["baseline"] == 1:
        yield "All images in this split have the same class, so accuracy does not measure class discrimination."
    elif scores["accuracy"] <= scores["baseline"]:
        yield f"The model is no better than {baseline}."
    elif p_value >= ALPHA:
        yield f"The model is not significantly better than {baseline} (p = {p_value:.2f})."


def _check_sample_size(scores: Mapping[str, Any], can_cross_validate: bool) -> Iterator[str]:
    group_count = len(scores.get("per_group", ()))
    has_few_groups = 0 < group_count < _MIN_GROUPS and scores["effective_n"] < _MIN_IMAGES
    if has_few_groups or scores["n"] < _MIN_IMAGES:
        sample_size = format_count(group_count, "group") if has_few_groups else format_count(scores["n"], "image")
        interval = format_interval(scores["accuracy_ci"])
        remedy = " Cross-validation (--config.split.folds=5) tests on more images." if can_cross_validate else ""
        yield f"The sample size is only {sample_size}; report the confidence interval, {interval}.{remedy}"


def _check_classes(scores: Mapping[str, Any]) -> Iterator[str]:
    per_class = scores["per_class"]
    class_sizes = {name: class_metrics["n"] for name, class_metrics in per_class.items()}
    if imbalance := _describe_imbalance(class_sizes):
        yield f"{imbalance} The balanced accuracy is {format_percent(scores['balanced_accuracy'])}."
    if names := [
        name
        for name, class_size in class_sizes.items()
        if class_size >= _MIN_CLASS_SIZE and not per_class[name]["recall"]
    ]:
        yield f"Recall is 0 for {format_count(len(names), 'class')}: {format_list(names)}."
    if names := [name for name, class_size in class_sizes.items() if not class_size]:
        yield f"This split has no images of {format_count(len(names), 'class')}: {format_list(names)}."


def _describe_imbalance(class_sizes: Mapping[str, int]) -> str:
    """Returns a sentence that names the largest and smallest class, or "" if the classes are balanced."""
    classes = sorted((class_size, truncate_text(name, 40)) for name, class_size in class_sizes.items() if class_size)
    (min_size, minority_class), (max_size, majority_class) = classes[0], classes[-1]
    if max_size < max(_IMBALANCE_RATIO * min_size, 2 * _MIN_CLASS_SIZE):
        return ""
    return (
        f"The classes are imbalanced: “{majority_class}” has {max_size:,} images and "
        f"“{minority_class}” has {min_size:,}."
    )


def _check_split_gaps(metrics: Mapping[str, Any], split: str) -> Iterator[str]:
    def has_gap(higher_split: str, lower_split: str, threshold: float = _MAX_ACCURACY_GAP) -> bool:
        if higher_split not in metrics or lower_split not in metrics:
            return False
        higher_scores, lower_scores = metrics[higher_split], metrics[lower_split]
        return (
            higher_scores["accuracy_ci"][0] > lower_scores["accuracy_ci"][1]
            and higher_scores["accuracy"] - lower_scores["accuracy"] > threshold
        )

    # A train-test gap indicates distribution shift instead of overfitting if there is also a validation-test gap.
    if has_gap("validation", "test", 0 if has_gap("train", "test") else _MAX_ACCURACY_GAP):
        accuracy = format_percent(metrics["validation"]["accuracy"])
        yield f"Test accuracy is far below the validation accuracy of {accuracy}, which suggests distribution shift."
    elif has_gap("train", split):
        accuracy = format_percent(metrics["train"]["accuracy"])
        remedy = "Add images." if is_probe_result(metrics) else "Add images, augmentation or weight decay."
        yield f"Training accuracy is {accuracy}, which indicates overfitting. {remedy}"
    if has_gap("test", "holdout"):
        accuracy = format_percent(metrics["holdout"]["accuracy"])
        yield f"Accuracy on your test split is only {accuracy}, which suggests distribution shift from the folds."


def _check_calibration(scores: Mapping[str, Any]) -> Iterator[str]:
    confidence = scores["mean_confidence"]
    if confidence > max(scores["accuracy"] + _MAX_ACCURACY_GAP, scores["accuracy_ci"][1]):
        yield f"The model is overconfident: mean confidence is {format_percent(confidence)}, far above the accuracy."
