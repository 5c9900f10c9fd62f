"""Combines the manifests of a dataset with each other and with its class directories."""

import collections
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import (
    UNLABELLED,
    Catalog,
    Entry,
    Layout,
    casefold_name,
    get_natural_sort_key,
    match_split,
)
from imgclf.data.sources.columns import create_column_error, format_columns, is_column_disabled, normalize_column_name
from imgclf.data.sources.directory_tree import is_generic_name, is_shard_name
from imgclf.data.sources.label_columns import LabelEvidence, create_label_error
from imgclf.data.sources.manifests import Manifest, format_table_name
from imgclf.data.sources.subject_columns import read_subject_columns
from imgclf.errors import UserError
from imgclf.formatting import format_list


def merge_manifests(
    root: Path, manifests: list[Manifest], directory_catalog: Catalog | None, config: ConfigDict
) -> Catalog:
    """`directory_catalog` is the catalog of the class directories, if they are valid.

    The labels come from the primary manifests, or else from `directory_catalog`. The other manifests add their columns.
    """
    primary_manifests = _select_primary_manifests(root, manifests)
    if directory_catalog and _prefers_directories(root, manifests, primary_manifests, directory_catalog, config):
        catalog, primary_manifests = directory_catalog, []
    elif primary_manifests:
        label_headers = dict.fromkeys(
            header for manifest in primary_manifests for header in manifest.label_columns.headers
        )
        table_names = format_list(
            dict.fromkeys(format_table_name(table, root) for manifest in primary_manifests for table in manifest.tables)
        )
        layout = Layout(labels=f"{format_columns(list(label_headers))} of {table_names}")
        catalog = Catalog(_concatenate_entries(primary_manifests, len(manifests) > 1), is_manifest=True, layout=layout)
        _check_single_label(catalog.entries, root / primary_manifests[0].name)
    else:
        manifest = min(manifests, key=lambda manifest: manifest.split != "train")
        raise create_label_error(root / manifest.name, manifest.headers, manifest.label_columns.candidates, config)
    primary_names = {manifest.name for manifest in primary_manifests}
    _join_manifests(catalog, [manifest for manifest in manifests if manifest.name not in primary_names])

    split_headers = list(dict.fromkeys(header for manifest in manifests for header in manifest.split_headers))
    if config.data.split_column and not split_headers and not is_column_disabled("split", config):
        raise create_column_error(root / manifests[0].name, "split", manifests[0].headers, config)
    if split_headers:
        catalog.layout.splits = format_columns(split_headers)
    elif not catalog.layout.splits and any(entry.split or entry.fold for entry in catalog.entries):
        catalog.layout.splits = "the names of the tables"
    if primary_manifests:
        _infer_path_splits(catalog, directory_catalog)
    reserved_headers = split_headers + [manifest.path_header for manifest in manifests]
    for manifest in manifests:
        if primary_manifests or manifest.label_columns.evidence == LabelEvidence.HEADER:
            reserved_headers += manifest.label_columns.headers
    assign_table_groups(catalog, reserved_headers, config, root / manifests[0].name)
    return catalog


def assign_table_groups(
    catalog: Catalog, reserved_headers: Sequence[str], config: ConfigDict, source_name: object
) -> None:
    """Sets the groups from `Entry.attributes`, and records the columns that have no role."""
    rows = [entry.attributes or {} for entry in catalog.entries]
    headers = dict.fromkeys(header for row_headers in dict.fromkeys(map(tuple, rows)) for header in row_headers)
    # The tables of different splits may use different spellings of one header.
    spellings = collections.defaultdict(list)
    for header in headers:
        spellings[normalize_column_name(header) or header].append(header)
    columns = {}
    for header, *other_spellings in spellings.values():
        columns[header] = [row.get(header, "") for row in rows]
        for spelling in other_spellings:
            columns[header] = [cell or row.get(spelling, "") for cell, row in zip(columns[header], rows, strict=True)]
    labels = [entry.label for entry in catalog.entries]
    group_headers, groups = read_subject_columns(columns, reserved_headers, labels, config, source_name)
    if group_headers:
        catalog.entries = [entry._replace(group=group) for entry, group in zip(catalog.entries, groups, strict=True)]
        catalog.layout.groups = format_columns(group_headers)
    catalog.layout.unused_columns = [header for header in columns if header not in (*reserved_headers, *group_headers)]


def _select_primary_manifests(root: Path, manifests: list[Manifest]) -> list[Manifest]:
    """Returns the manifests with the strongest evidence for a label column. Raises UserError on conflicts."""
    labelled_manifests = [manifest for manifest in manifests if manifest.label_columns.evidence >= LabelEvidence.VALUES]
    max_row_count = max(
        (len(manifest.entries) for manifest in labelled_manifests if manifest.split != "test"), default=0
    )
    # A much shorter table, such as one of bounding boxes, does not define the label column.
    reference_manifest = max(
        (manifest for manifest in manifests if 2 * len(manifest.entries) >= max_row_count or manifest.split == "train"),
        key=lambda manifest: (manifest.label_columns.evidence, manifest.split == "train", len(manifest.entries)),
    )
    if (evidence := reference_manifest.label_columns.evidence) == LabelEvidence.NONE:
        return []
    primary_manifests = [
        manifest
        for manifest in manifests
        if manifest.label_columns.evidence == evidence == LabelEvidence.HEADER
        or manifest.label_columns.headers == reference_manifest.label_columns.headers
    ]
    if any(manifest.split == "train" for manifest in primary_manifests):
        primary_manifests = [manifest for manifest in primary_manifests if manifest.split]
    first_occurrences: dict[tuple[str, str], tuple[str, str]] = {}
    for manifest in primary_manifests if len(primary_manifests) > 1 else ():
        for entry in (entry for entry in manifest.entries if entry.label and not entry.error):
            name, label = first_occurrences.setdefault((entry.path, manifest.split), (manifest.name, entry.label))
            if name != manifest.name and casefold_name(label) != casefold_name(entry.label):
                raise UserError(
                    f"{root} contains multiple data files with different labels for {entry.path} ({name}, "
                    f"{manifest.name}); set data.path to one file, or keep one file or sheet per split."
                )
    return primary_manifests


def _prefers_directories(
    root: Path,
    manifests: list[Manifest],
    primary_manifests: list[Manifest],
    directory_catalog: Catalog,
    config: ConfigDict,
) -> bool:
    """Raises UserError if a column without a label header and the directory names are both candidate labels."""
    if directory_catalog.layout.labels == "data.label_pattern" or is_column_disabled("label", config):
        return True
    directory_labels = {entry.path: entry.label for entry in directory_catalog.entries if entry.label}
    if (
        len(classes := set(directory_labels.values())) < 2
        or all(is_shard_name(name) or is_generic_name(name) for name in classes)
        or config.data.label_column
    ):
        return False
    entries = [
        entry
        for manifest in primary_manifests or manifests
        for entry in manifest.entries
        if entry.path in directory_labels
    ]
    is_declared = bool(primary_manifests) and primary_manifests[0].label_columns.evidence == LabelEvidence.HEADER
    if is_declared and any(
        "/" not in manifest.name and manifest.split in ("", "train") for manifest in primary_manifests
    ):
        return False
    if not entries or (primary_manifests and 2 * len(entries) < len(directory_labels)):
        return True
    candidates = (primary_manifests or manifests)[0].label_columns.candidates
    for header in [None] if is_declared else candidates:
        values = (entry.label if header is None else (entry.attributes or {}).get(header, "") for entry in entries)
        pairs = {(directory_labels[entry.path], value) for entry, value in zip(entries, values, strict=True) if value}
        if len(pairs) == len({label for label, _ in pairs}) == len({value for _, value in pairs}):
            return True  # The column encodes the directory names.
    if candidates and len({directory_labels[entry.path] for entry in entries}) == 1:
        return False
    if candidates:
        raise UserError(
            f"The labels of {root} can be the directory names ({format_list(sorted(classes), 3)}) or a column of "
            f"{(primary_manifests or manifests)[0].name} ({format_list(candidates)}). "
            f"Set data.label_column={candidates[0]!r} for a column, or data.label_column=none for the directory names."
        )
    return not is_declared


def _check_single_label(entries: list[Entry], source_name: object) -> None:
    """Raises UserError if most files have multiple labels, as in a table with one row per bounding box."""
    pairs = dict.fromkeys((entry.path, entry.label) for entry in entries if entry.label and not entry.error)
    label_counts = collections.Counter(path for path, _ in pairs)
    paths = [path for path, label_count in label_counts.items() if label_count > 1]
    if 2 * len(paths) > len(label_counts):
        raise UserError(
            f"{source_name}: {len(paths):,} of {len(label_counts):,} images have multiple labels, such as {paths[0]}; "
            "classification requires one label per image. Keep one row per image, or save one crop per object."
        )


def _concatenate_entries(primary_manifests: list[Manifest], uses_table_splits: bool) -> list[Entry]:
    """Returns the entries of `primary_manifests`. Rows with an equal path and split are merged into one entry."""
    if fold_entries := _concatenate_folds(primary_manifests):
        return fold_entries
    uses_table_splits = uses_table_splits and (len(primary_manifests) > 1 or primary_manifests[0].split == "train")
    entries: list[Entry] = []
    entry_indices: dict[tuple[str, str], int] = {}
    for manifest in sorted(primary_manifests, key=lambda manifest: bool(manifest.split)):
        new_indices = {}
        for entry in manifest.entries:
            if (
                entry_index := entry_indices.get((entry.path, manifest.split), entry_indices.get((entry.path, "")))
            ) is not None:
                entries[entry_index] = _join_entry(entries[entry_index], entry, manifest.split)
                continue
            new_indices[entry.path, manifest.split] = len(entries)
            entries.append(entry._replace(split=manifest.split) if uses_table_splits and not entry.split else entry)
        entry_indices |= new_indices
    return sorted(entries, key=lambda entry: get_natural_sort_key(entry.path))


def _concatenate_folds(primary_manifests: list[Manifest]) -> list[Entry]:
    """If there is one set of split tables per fold, returns the entries with the held-out table as their fold."""
    training_tables = [manifest for manifest in primary_manifests if manifest.split == "train"]
    split = "test" if sum(manifest.split == "test" for manifest in primary_manifests) > 1 else "validation"
    fold_tables = [manifest for manifest in primary_manifests if manifest.split == split]
    if len(training_tables) < 2 or len(fold_tables) < 2:
        return []
    entries = {entry.path: entry for manifest in training_tables for entry in manifest.entries}
    fold_entries = [entry._replace(fold=manifest.name) for manifest in fold_tables for entry in manifest.entries]
    if 2 * sum(entry.path in entries for entry in fold_entries) < len(fold_entries):
        return []
    if len({entry.path for entry in fold_entries}) < 0.9 * len(fold_entries):
        raise UserError(
            f"The tables {format_list(manifest.name for manifest in fold_tables)} define different splits of the same "
            "images; keep one table per split, or set data.path to one table."
        )
    for manifest in (manifest for manifest in primary_manifests if manifest.split not in ("train", split)):
        table_split = "test" if manifest.split == "test" else ""
        entries |= {entry.path: entry._replace(split=table_split) for entry in manifest.entries}
    entries |= {entry.path: entry for entry in fold_entries}
    return sorted(entries.values(), key=lambda entry: get_natural_sort_key(entry.path))


def _join_entry(entry: Entry, row: Entry, table_split: str) -> Entry:
    attributes = {**(row.attributes or {}), **(entry.attributes or {})}
    return entry._replace(
        split=row.split or table_split or entry.split, fold=entry.fold or row.fold, attributes=attributes
    )


def _join_manifests(catalog: Catalog, manifests: list[Manifest]) -> None:
    """Adds the columns and splits of `manifests` to the entries, and labels to the entries that have none."""
    entry_indices = collections.defaultdict(list)
    for entry_index, entry in enumerate(catalog.entries if manifests else ()):
        entry_indices[entry.path].append(entry_index)
    class_names = {entry.label.lstrip("0"): entry.label for entry in catalog.entries if entry.label}
    has_splits = any(entry.split for entry in catalog.entries)
    uses_table_splits = not has_splits and any(manifest.split in ("validation", "test") for manifest in manifests)
    for manifest in manifests:
        for row, label in zip(manifest.entries, _match_class_names(manifest, class_names), strict=True):
            if row.path not in entry_indices and (split := row.split or manifest.split) in ("validation", "test"):
                if not row.error:
                    entry_indices[row.path] = []
                    catalog.entries.append(row._replace(label=label, split=split, error="" if label else UNLABELLED))
                continue
            for entry_index in entry_indices.get(row.path, ()):
                entry = _join_entry(catalog.entries[entry_index], row, manifest.split if uses_table_splits else "")
                catalog.entries[entry_index] = (
                    entry._replace(label=label, error="") if label and not entry.label else entry
                )


def _match_class_names(manifest: Manifest, class_names: dict[str, str]) -> list[str]:
    """Returns the labels, or the text column, that name known classes. `class_names` has keys without leading zeros."""
    columns = [[row.label for row in manifest.entries]]
    for header in manifest.headers:
        cells = [(row.attributes or {}).get(header, "") for row in manifest.entries]
        columns += [] if any(map(str.isdigit, cells)) else [cells]
    for cells in columns:
        values = set(cells) - {""}
        if 2 * sum(value.lstrip("0") in class_names for value in values) > len(values) > 1:
            return [cell and class_names.get(cell.lstrip("0"), cell) for cell in cells]
    return [""] * len(manifest.entries)


def _infer_path_splits(catalog: Catalog, directory_catalog: Catalog | None) -> None:
    """Assigns splits from the directory names in the paths, if no entry has a split and the names are unambiguous."""
    entries = catalog.entries
    if any(entry.split or match_split(entry.label) for entry in entries):
        return
    splits = [next(filter(None, map(match_split, entry.path.split("/")[:-1])), "") for entry in entries]
    if directory_catalog and not any(splits):
        split_by_path = {entry.path: entry.split for entry in directory_catalog.entries}
        splits = [split_by_path.get(entry.path, "") for entry in entries]
    distinct_splits = {split for split, entry in zip(splits, entries, strict=True) if not entry.error}
    if len(distinct_splits) > 1 and "" not in distinct_splits:
        catalog.entries = [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]
        catalog.layout.splits = "the directory names in the paths"
