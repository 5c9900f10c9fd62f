"""Builds a `Dataset` from data.path or from in-memory arrays."""

import collections
import hashlib
import json
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from imgclf.data.dataset import Dataset, SkippedInput
from imgclf.data.images.resizing import Geometry
from imgclf.data.labels import (
    apply_group_pattern,
    apply_test_pattern,
    check_skipped_fraction,
    normalize_groups,
    resolve_classes,
)
from imgclf.data.layout import describe_layout
from imgclf.data.pixel_store import DecodeResult, ProgressCallback, decode_entries
from imgclf.data.sources.catalog import Catalog, Entry
from imgclf.data.sources.registry import read_catalog
from imgclf.data.subject_overlap import exclude_overlapping_subjects
from imgclf.errors import UserError
from imgclf.formatting import format_list


def load_dataset(
    config: ConfigDict,
    catalog: Catalog | None = None,
    report_progress: ProgressCallback | None = None,
    *,
    is_training: bool = True,
    strict: bool = True,
) -> Dataset:
    """Decodes `catalog`, which defaults to that of data.path.

    Unless `is_training`, ignores data.classes and keeps duplicates. Unless `strict`, the error for an empty class or
    too many skipped inputs becomes the first note.
    """
    catalog = catalog or read_catalog(config)
    source_name = catalog.source_name or config.data.path
    if not catalog.entries:
        raise UserError(f"{source_name} contains no images; check data.path.")
    entries, classes, label_notes = resolve_classes(catalog, config.data.classes if is_training else (), source_name)
    if is_training and len(classes) == 1:
        raise UserError(
            f"{source_name} has only one class, {classes[0]}; training requires at least two. Set data.path to the "
            "parent of the class directories or to a manifest, or set data.label_pattern."
        )
    entries = normalize_groups(apply_group_pattern(entries, config, require_match=is_training))
    # Groups that the user configures or passes as an array may span the predefined splits by design.
    has_inferred_groups = not (config.data.group_column or config.data.group_pattern or catalog.source_name)
    if is_training and has_inferred_groups:
        entries, overlap_notes = exclude_overlapping_subjects(entries, source_name)
        label_notes += overlap_notes
    entries = apply_test_pattern(entries, config) if is_training else entries
    entry_indices = [index for index, entry in enumerate(entries) if not entry.error]
    inputs = [entries[index] for index in entry_indices]
    geometry, source_path = Geometry.from_config(config), str(Path(source_name).absolute())
    decoded = decode_entries(
        inputs, classes, geometry, source_path, detects_leakage=is_training, report_progress=report_progress
    )

    errors = {index: entry.error for index, entry in enumerate(entries) if entry.error}
    errors |= {entry_indices[index]: result.error for index, result in enumerate(decoded.results) if result.error}
    duplicates = {entry_indices[index]: reason for index, reason in decoded.exclusions.items()}
    skipped = {
        index: SkippedInput(entries[index].path, entries[index].label, entries[index].group, reason)
        for index, reason in sorted((errors | duplicates).items())
    }
    usable_entries = [entry for index, entry in enumerate(entries) if index not in errors]
    samples = [inputs[index] for index in decoded.used_indices]
    error = check_skipped_fraction(usable_entries, [skipped[index] for index in sorted(errors)], classes, source_name)
    sample_labels = {entry.label for entry in samples}
    if not error and (empty_class := next((label for label in classes if label not in sample_labels), None)):
        example = next(skipped[index] for index in sorted(duplicates) if skipped[index].label == empty_class)
        error = f"The class {empty_class} has only duplicates ({example.path}: {example.reason}); correct the data."
    if error and (strict or not samples):
        raise UserError(error)

    class_indices = {label: index for index, label in enumerate(label for label in classes if label in sample_labels)}
    paths = tuple(entry.path for entry in samples)
    results = [decoded.results[index] for index in decoded.used_indices]
    keys = [
        (result.digest, entry.label, entry.group, entry.split) for entry, result in zip(samples, results, strict=True)
    ]
    identity = json.dumps([list(class_indices), keys, decoded.cluster_ids.tolist(), decoded.sequence_ids.tolist()])
    folds = [entry.fold for entry in samples] if is_training and any(entry.fold for entry in samples) else []
    identity += json.dumps(folds) if folds else ""
    notes = [error] if error else []
    notes += catalog.notes + _describe_groups(samples, config, is_training) + label_notes
    return Dataset(
        classes=tuple(class_indices),
        paths=paths,
        labels=np.array([class_indices[entry.label] for entry in samples], np.int32),
        groups=np.array([entry.group for entry in samples]) if any(entry.group for entry in samples) else None,
        predefined_splits=np.array([entry.split for entry in samples], "U10"),
        pixels=decoded.pixels,
        thumbnails=decoded.thumbnails,
        cluster_ids=decoded.cluster_ids,
        sequence_ids=decoded.sequence_ids,
        skipped=tuple(skipped.values()),
        notes=(*notes, *_describe_decoding(dict(zip(paths, results, strict=True))), *decoded.notes),
        statistics={
            "sizes": dict(collections.Counter(result.size for result in results).most_common()),
            "modes": dict(collections.Counter(result.mode for result in results).most_common()),
            "formats": dict(collections.Counter(result.format for result in results).most_common()),
            "multi_page": {
                path: result.page_count for path, result in zip(paths, results, strict=True) if result.page_count > 1
            },
            "copies": decoded.reported_pairs,
        },
        fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:32],
        layout=describe_layout(catalog, samples, list(skipped.values()), config),
        attributes=_collect_attributes(samples),
        unlabelled=tuple((entry.path, entry.source) for entry in catalog.unlabelled),
        predefined_folds=np.array(folds) if folds else None,
        source_sizes=np.array([result.size.split("×") for result in results], np.int32),
        source_formats=np.array([result.format for result in results]),
    )


def _collect_attributes(samples: list[Entry]) -> dict[str, np.ndarray]:
    """Uses variable-width strings, because one long cell would otherwise set the size of every row."""
    rows = [entry.attributes or {} for entry in samples]
    headers = dict.fromkeys(header for row in rows for header in row)
    return {header: np.array([row.get(header, "") for row in rows], np.dtypes.StringDType()) for header in headers}


def _describe_groups(samples: list[Entry], config: ConfigDict, is_training: bool) -> list[str]:
    """Returns notes that list the groups, because an incorrect group pattern or column causes silent leakage."""
    group_sizes = collections.Counter(entry.group for entry in samples if entry.group)
    notes = []
    if is_training and group_sizes:
        min_size, max_size = min(group_sizes.values()), max(group_sizes.values())
        size_range = f"{min_size:,}" if min_size == max_size else f"{min_size:,} to {max_size:,}"
        notes.append(f"Groups: {len(group_sizes):,} ({format_list(group_sizes)}). Images per group: {size_range}.")
    if (group_sizes or config.data.group_pattern) and (paths := [entry.path for entry in samples if not entry.group]):
        effect = "a subject can span splits" if is_training else "the confidence interval treats them as independent"
        notes.append(f"These images have no group, so {effect}: {format_list(paths)}.")
    return notes


def _describe_decoding(results: dict[str, DecodeResult]) -> list[str]:
    notes = []
    if multi_page_files := [
        f"{path} ({result.page_count} pages)" for path, result in results.items() if result.page_count > 1
    ]:
        notes.append(f"Only the first page or frame of a multi-page file is used: {format_list(multi_page_files)}.")
    high_depth_paths = [path for path, result in results.items() if result.has_high_bit_depth]
    if 0 < len(high_depth_paths) < len(results):
        notes.append(
            f"Mixed bit depths: {len(high_depth_paths):,} of {len(results):,} images have more than 8 bits per channel "
            f"({format_list(high_depth_paths)}) and share one intensity range; 8-bit images keep their intensities."
        )
    return notes
