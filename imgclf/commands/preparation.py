"""Loads a config's data, and resolves the settings that depend on it: image size, CNN layers, epochs and test set."""

import dataclasses
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from imgclf.applicability import DataTraits
from imgclf.config import is_pretrained, load_config
from imgclf.data.dataset import Dataset
from imgclf.data.images.decoding import UnreadableImageError, decode_image
from imgclf.data.loading import load_dataset
from imgclf.data.sources import tfds
from imgclf.data.sources.archives import is_archive
from imgclf.data.sources.arrays import is_idx, is_npz, read_memory_catalog
from imgclf.data.sources.catalog import Catalog
from imgclf.data.sources.registry import read_catalog
from imgclf.data.sources.tables import is_table
from imgclf.data.splits.predefined_folds import assign_predefined_folds, has_predefined_folds
from imgclf.errors import UserError
from imgclf.formatting import format_list
from imgclf.reporting.progress import show_progress

_SIZE_SAMPLE_COUNT = 15
_MAX_SIDE = 224
_MAX_ASPECT_RATIO = 3
_FOLD_COUNT = 5
_MAX_LISTED_COLUMNS = 20
_SCRATCH_SIZE_RULE = 1, 8, 48, 4  # The fields of an InputSizeRule.
_EPOCH_FACTOR, _MIN_EPOCHS, _MAX_EPOCHS = 2000, 8, 100


class MemoryData(NamedTuple):
    """The arrays that the Python API accepts instead of data.path."""

    images: Any = None
    labels: Any = None
    groups: Any = None
    splits: Any = None


def scan_data(config: ConfigDict, arrays: MemoryData | None = None) -> Catalog:
    if arrays and (arrays.images is None) != (arrays.labels is None):
        raise UserError("images and labels must be given together; give both, or set data.path.")
    return read_memory_catalog(config, *arrays) if arrays and arrays.images is not None else read_catalog(config)


def prepare_run(
    config: ConfigDict, catalog: Catalog, verbose: bool, *, strict: bool = True
) -> tuple[ConfigDict, Dataset]:
    """Returns the resolved config and its dataset. `strict` is that of `load_dataset`."""
    config = resolve_image_size(config, catalog)
    return resolve_dataset_settings(config, load_catalog(config, catalog, verbose, strict=strict))


def load_catalog(
    config: ConfigDict, catalog: Catalog, verbose: bool, *, is_training: bool = True, strict: bool = True
) -> Dataset:
    with show_progress("Reading", "image", enabled=verbose) as update_progress:
        return load_dataset(
            config,
            catalog,
            lambda completed_count, total_count: update_progress(completed_count, total_count, ""),
            is_training=is_training,
            strict=strict,
        )


def detect_data_traits(config: ConfigDict, catalog: Catalog, dataset: Dataset) -> DataTraits:
    path = Path(os.path.expanduser(config.data.path))  # noqa: PTH111 (Path.expanduser raises on an unknown user.)
    has_arrays = any(isinstance(entry.source, np.ndarray) for entry in catalog.entries)
    has_array_file = has_arrays and not catalog.source_name
    has_explicit_labels = has_arrays or catalog.is_manifest or config.data.path.startswith(tfds.PREFIX)
    has_pixel_table = has_array_file and (bool(config.data.labels_path) or _may_contain_table(path))
    return DataTraits(
        has_table=bool(catalog.is_manifest or dataset.attributes or has_pixel_table or catalog.layout.unused_tables),
        has_array_file=has_array_file,
        has_tiff="TIFF" in dataset.statistics["formats"],
        has_file_name_labels="data.label_pattern" in catalog.layout.labels or not has_explicit_labels,
        has_test_split=bool((dataset.predefined_splits == "test").any()),
        has_validation_split=bool((dataset.predefined_splits == "validation").any()),
    )


def mark_used_columns(dataset: Dataset, catalog: Catalog, headers: Collection[str]) -> Dataset:
    """Returns `dataset` with a layout that lists `headers` as subgroup columns instead of unused columns."""
    if not headers:
        return dataset
    unused_headers = [header for header in catalog.layout.unused_columns if header not in headers]
    columns = {"Subgroup columns": headers, "Unused columns": unused_headers}
    lines = [line for line in dataset.layout if line.partition(":")[0] not in columns]
    lines += [f"{title}: {format_list(names, _MAX_LISTED_COLUMNS)}" for title, names in columns.items() if names]
    return dataclasses.replace(dataset, layout=tuple(lines))


def resolve_image_size(config: ConfigDict, catalog: Catalog | None) -> ConfigDict:
    """Replaces a value of 0 in data.size or model.filters."""
    if not all(config.data.size):
        config = load_config(config, {"data.size": _select_size(config, *_measure_images(catalog, config.data.bands))})
    if config.model.name == "cnn" and not all(config.model.filters):
        config = load_config(config, _select_layers(min(config.data.size)))
    return config


def resolve_dataset_settings(config: ConfigDict, dataset: Dataset) -> tuple[ConfigDict, Dataset]:
    """Applies split.ensure_test, and replaces train.epochs=0."""
    overrides: dict[str, Any] = {}
    predefined_splits, split = dataset.predefined_splits, config.split
    has_test_set = split.test or split.folds or split.leave_one_group_out or (predefined_splits == "test").any()
    if split.ensure_test and not has_test_set:
        if (predefined_splits == "validation").any():
            note = "The data has no test split, so its validation split is the test set, and is not used for selection."
            splits = np.where(predefined_splits == "validation", "test", predefined_splits)
            dataset = dataclasses.replace(dataset, predefined_splits=splits, notes=(*dataset.notes, note))
        elif has_predefined_folds(dataset, sample_indices := np.arange(len(dataset.labels))):
            overrides["split.folds"] = len(np.unique(assign_predefined_folds(dataset, sample_indices, notes=[])))
        else:
            overrides["split.folds"] = max(2, min(_FOLD_COUNT, len(np.unique(dataset.cluster_ids))))
    if not config.train.epochs:
        epoch_count = round(_EPOCH_FACTOR / math.sqrt(1 + (predefined_splits != "test").sum()))
        overrides["train.epochs"] = int(np.clip(epoch_count, _MIN_EPOCHS, _MAX_EPOCHS))
    return load_config(config, overrides), dataset


def _may_contain_table(path: Path) -> bool:
    if path.is_dir():
        return any(is_table(file) or is_archive(file) for file in path.rglob("*"))
    return path.is_file() and not (is_npz(path) or is_idx(path))


def _measure_images(catalog: Catalog | None, bands: tuple[int, ...]) -> tuple[float, float]:
    """Returns the median of the square root of the area, and of the aspect ratio, over a sample of the images."""
    sources, sizes = [entry.source for entry in catalog.entries if entry.source is not None] if catalog else [], []
    for source in sources[:: len(sources) // _SIZE_SAMPLE_COUNT + 1]:
        try:
            width, height = decode_image(source, _MAX_SIDE, bands).composited.size
        except UnreadableImageError:
            continue  # Loading reports the error.
        sizes.append((math.sqrt(width * height), width / height))
    side_length, aspect_ratio = np.median(sizes or [(_MAX_SIDE, 1)], axis=0)
    return side_length, aspect_ratio


def _select_size(config: ConfigDict, side_length: float, aspect_ratio: float) -> tuple[int, int]:
    max_upscale, min_side, max_side, size_multiple = _get_size_rule(config)
    side_length = np.clip(side_length * max_upscale, min_side, max_side)
    aspect_scale = math.sqrt(np.clip(aspect_ratio, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO))
    return size_multiple * round(side_length / aspect_scale / size_multiple), size_multiple * round(
        side_length * aspect_scale / size_multiple
    )


def _get_size_rule(config: ConfigDict) -> tuple[float, int, int, int]:
    if not is_pretrained(config):
        return _SCRATCH_SIZE_RULE
    from imgclf.models.backbones.hub import BACKBONES  # Imports JAX, which `inspect` otherwise does not need.

    return BACKBONES[config.model.name].backbone.input_size_rule


def _select_layers(side_length: int) -> dict[str, Any]:
    """Each stage halves the side, down to 3 to 5 pixels. All stages but the first and last have two layers."""
    stage_count = max(1, int(math.log2(side_length / 3)))
    layers = []
    for stage in range(stage_count):
        filter_count = min(32 << stage, 128)
        layers += [(filter_count, "none")] * (0 < stage < stage_count - 1) + [(filter_count, "max")]
    return dict(zip(("model.filters", "model.pool"), zip(*layers, strict=True), strict=True))
