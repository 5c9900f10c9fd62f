"""Writes details/: the dataset statistics and thumbnails that let a report be rendered without the dataset."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from imgclf.data.dataset import CLASS_NOT_SELECTED, Dataset, SkippedInput, SplitPlan
from imgclf.data.splits.predefined_folds import has_predefined_folds
from imgclf.runs.error_analysis import find_confident_errors, find_likely_label_errors
from imgclf.runs.results import get_split_names, read_json, write_json
from imgclf.runs.thumbnails import convert_to_uint8, create_thumbnail, encode_data_uri, overlay_saliency
from imgclf.scoring.predictions import Predictions

ArrayFunction = Callable[[np.ndarray], np.ndarray]
_ThumbnailLoader = Callable[[str, int], Image.Image]  # Takes an image path and the maximum side length.

MAX_REPORT_CLASSES = 200
PREVIEW_IMAGE_COUNT, PREVIEW_VARIANT_COUNT = 6, 8
_GALLERY_SIZE, _MAX_SAMPLES_PER_CLASS = 160, 12
_MAX_SKIPPED_INPUTS = 200
_MAX_DUPLICATE_PAIRS = 24
_SMALL_THUMBNAIL_SIZE, _LARGE_THUMBNAIL_SIZE = 96, 192
_MAX_HISTOGRAM_IMAGES, _MAX_HISTOGRAM_VALUES = 1000, 2**21
_VALUES_PER_CHUNK = 2**20
# Each category, with the text that identifies it in the reason of a skipped input.
_EXCLUSION_CATEGORIES = {
    "of other classes": f"{CLASS_NOT_SELECTED}|its class is not",
    "used in training or validation": "the model was trained",
    "duplicated with conflicting labels": "^the same image as",
    "duplicated in another split": r"which is in the \w+ split$",
}


def write_details(
    run_directory: Path,
    dataset: Dataset,
    plan: SplitPlan,
    compute_intensities: ArrayFunction,
    *,
    predictions: Predictions | None = None,
    compute_saliency: ArrayFunction | None = None,
    model_summary: Sequence[Mapping[str, Any]] = (),
    augmentation: np.ndarray | None = None,
) -> None:
    """Writes details/data.json and, if `predictions` is given, details/model.json and details/examples.json.

    compute_intensities: maps a batch of `dataset.pixels` to the range 0-255.
    predictions: its paths must be in `dataset.paths`.
    compute_saliency: maps row indices of `predictions` to non-negative saliency maps of shape (count, height, width).
        It is called at most once, with 1 to 12 indices from the primary split.
    model_summary: rows with the keys "layer", "shape" and "parameters".
    augmentation: intensities of shape (image_count, variant_count, height, width, channels).
    """
    index_by_path = {path: index for index, path in enumerate(dataset.paths)}

    def load_thumbnail(path: str, max_side: int) -> Image.Image:
        index = index_by_path[path]
        return create_thumbnail(compute_intensities(dataset.pixels[index : index + 1])[0], max_side)

    def encode_thumbnail(path: str) -> str | None:
        return encode_data_uri(load_thumbnail(path, _SMALL_THUMBNAIL_SIZE)) if path in index_by_path else None

    preview: Iterable[np.ndarray] = (
        [] if augmentation is None else augmentation[:PREVIEW_IMAGE_COUNT, :PREVIEW_VARIANT_COUNT]
    )
    data = {
        "layout": dataset.layout,
        "folds": len(plan.folds),
        **_describe_partitions(dataset, plan),
        "exclusions": Counter(_classify_exclusion(entry.reason) for entry in dataset.skipped),
        "shape": dataset.pixels.shape[1:],
        "classes": _count_class_samples(dataset, plan),
        "census": dataset.statistics,
        "copies": [
            pair | {"images": [encode_thumbnail(pair["first"]), encode_thumbnail(pair["second"])]}
            for pair in dataset.statistics["copies"][:_MAX_DUPLICATE_PAIRS]
        ],
        # Only `inspect` reads every pixel; other commands subsample to save time.
        "pixels": _compute_pixel_statistics(dataset.pixels, compute_intensities, subsample=predictions is not None),
        "samples": [
            {"name": name, "images": [{"path": path, "image": encode_thumbnail(path)} for path in paths]}
            for name, paths in _select_gallery_paths(dataset).items()
        ],
        "augmentation": [
            [encode_data_uri(create_thumbnail(variant, _SMALL_THUMBNAIL_SIZE)) for variant in variants]
            for variants in preview
        ],
        "skipped_count": len(dataset.excluded),
        "skipped": list(map(vars, select_skipped_inputs(dataset.excluded, _MAX_SKIPPED_INPUTS))),
    }
    details_directory = run_directory / "details"
    details_directory.mkdir(parents=True, exist_ok=True)
    write_json(details_directory / "data.json", data)
    if predictions is not None:
        write_json(details_directory / "model.json", [dict(layer) for layer in model_summary])
        write_json(details_directory / "examples.json", _build_examples(predictions, load_thumbnail, compute_saliency))


def read_details(run_directory: Path, name: str) -> Any:
    """Reads a file written by `write_details`. `name` is "data", "model" or "examples"."""
    return read_json(run_directory / "details" / f"{name}.json")


def select_skipped_inputs(skipped: Sequence[SkippedInput], max_count: int) -> list[SkippedInput]:
    """Selects at most `max_count` inputs, round-robin over categories of reason, so that rare reasons are included."""
    category_counts: Counter[str] = Counter()
    ranks = []
    for skipped_input in skipped:
        category = " ".join(skipped_input.reason.split()[:2])
        category_counts[category] += 1
        ranks.append(category_counts[category])
    return [skipped[index] for index in sorted(np.argsort(ranks, kind="stable")[:max_count])]


def select_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Returns at most `max_count` evenly spaced indices from 0 to `length - 1`."""
    return np.linspace(0, length - 1, min(max_count, length)).round().astype(int)


def _classify_exclusion(reason: str) -> str:
    categories = (category for category, pattern in _EXCLUSION_CATEGORIES.items() if re.search(pattern, reason))
    return next(categories, "unreadable or invalid")


def _describe_partitions(dataset: Dataset, plan: SplitPlan) -> dict[str, Any]:
    predefined_splits = [split for split in ("validation", "test") if (dataset.predefined_splits == split).any()]
    has_folds = has_predefined_folds(dataset, plan.final.train)
    groups = np.full(len(dataset.labels), "") if dataset.groups is None else dataset.groups
    group_sets = [set(groups[indices].tolist()) - {""} for indices in vars(plan.final).values()]
    partition_counts = Counter(group for group_set in group_sets for group in group_set)
    return {
        "groups": len(partition_counts),
        "divided_groups": sum(partition_count > 1 for partition_count in partition_counts.values()),
        "has_clusters": len(np.unique(dataset.cluster_ids)) < len(dataset.labels),
        "predefined_splits": predefined_splits + ["folds"] * has_folds,
    }


def _count_class_samples(dataset: Dataset, plan: SplitPlan) -> list[dict[str, Any]]:
    splits, class_count = get_split_names(dataset, plan), len(dataset.classes)
    totals = np.bincount(dataset.labels, minlength=class_count)
    split_counts = {
        split: np.bincount(dataset.labels[mask], minlength=class_count)
        for split in ("train", "validation", "test")
        if (mask := splits == split).any()
    }
    return [
        {"name": name, "n": totals[index], "splits": {split: counts[index] for split, counts in split_counts.items()}}
        for index, name in enumerate(dataset.classes)
    ]


def _compute_pixel_statistics(
    pixels: np.ndarray, compute_intensities: ArrayFunction, subsample: bool
) -> dict[str, Any]:
    """Returns the histogram, quartiles and mean of each color channel, from intensities rounded to integers."""
    indices = select_spaced_indices(len(pixels), _MAX_HISTOGRAM_IMAGES if subsample else len(pixels))
    value_count = len(indices) * pixels[0].size
    stride = math.ceil((value_count / _MAX_HISTOGRAM_VALUES) ** 0.5) if subsample else 1
    names = ("grey",) if pixels.shape[3] == 1 else ("red", "green", "blue")
    histograms = np.zeros((len(names), 256), np.int64)
    for chunk in np.array_split(indices, min(len(indices), math.ceil(value_count / _VALUES_PER_CHUNK))):
        intensities = convert_to_uint8(compute_intensities(pixels[chunk, ::stride, ::stride]))
        for channel, histogram in enumerate(histograms):
            histogram += np.bincount(intensities[..., channel].ravel(), minlength=256)
    if (histograms == histograms[0]).all():  # Grayscale images decoded as RGB.
        names, histograms = ("grey",), histograms[:1]
    channels = []
    for name, histogram in zip(names, histograms, strict=True):
        quartiles = histogram.cumsum().searchsorted(np.maximum(histogram.sum() * np.linspace(0, 1, 5), 1))
        mean = histogram @ np.arange(256) / histogram.sum()
        channels.append({"name": name, "quartiles": quartiles, "mean": mean, "histogram": histogram})
    return {"sampled": stride > 1 or len(indices) < len(pixels), "channels": channels}


def _select_gallery_paths(dataset: Dataset) -> dict[str, list[str]]:
    """Returns image paths by class name. They are evenly spaced, because consecutive files are often similar."""
    labels = np.unique(dataset.labels)[:MAX_REPORT_CLASSES]
    samples_per_class = min(max(_GALLERY_SIZE // len(labels), 2), _MAX_SAMPLES_PER_CLASS)
    paths_by_class = {}
    for label in labels:
        indices = np.flatnonzero(dataset.labels == label)
        selected_indices = indices[select_spaced_indices(len(indices), samples_per_class)]
        paths_by_class[dataset.classes[label]] = [dataset.paths[index] for index in selected_indices]
    return paths_by_class


def _build_examples(
    predictions: Predictions, load_thumbnail: _ThumbnailLoader, compute_saliency: ArrayFunction | None
) -> dict[str, Any]:
    def build_example(row_index: int, max_side: int, saliency: np.ndarray | None = None) -> dict[str, Any]:
        thumbnail = load_thumbnail(predictions.paths[row_index], max_side)
        return {
            "path": predictions.paths[row_index],
            "split": predictions.splits[row_index],
            "label": predictions.classes[predictions.labels[row_index]],
            "predicted": predictions.classes[predictions.predicted[row_index]],
            "confidence": predictions.confidence[row_index],
            "image": encode_data_uri(thumbnail),
            "heat_map": None if saliency is None else encode_data_uri(overlay_saliency(thumbnail, saliency)),
        }

    error_indices = find_confident_errors(predictions)
    saliency_by_index = {}
    if compute_saliency and len(error_indices):
        saliency_by_index = dict(zip(error_indices, compute_saliency(error_indices), strict=True))
    errors = [
        build_example(row_index, _LARGE_THUMBNAIL_SIZE, saliency_by_index.get(row_index)) for row_index in error_indices
    ]
    label_errors = [
        build_example(row_index, _SMALL_THUMBNAIL_SIZE) for row_index in find_likely_label_errors(predictions)
    ]
    return {"mistakes": errors, "likely_wrong_labels": label_errors}
