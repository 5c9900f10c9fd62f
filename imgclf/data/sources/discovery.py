"""Reads an image directory or a manifest file, and joins the associated tables."""

import collections
import contextlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import UNLABELLED, Catalog, Entry, is_unlabelled_name, search_split
from imgclf.data.sources.class_directories import read_class_directories
from imgclf.data.sources.columns import find_columns, is_column_disabled
from imgclf.data.sources.directories import DirectoryScan, PathParts, escape_file_name, is_image, list_directory
from imgclf.data.sources.file_index import FileIndex, UnrelatedTableError
from imgclf.data.sources.label_columns import LabelEvidence
from imgclf.data.sources.linked_tables import LinkedTable, expand_subject_table, join_tables, read_linked_tables
from imgclf.data.sources.manifest_merging import merge_manifests
from imgclf.data.sources.manifests import Manifest, find_manifest_header, format_table_name, read_manifest
from imgclf.data.sources.masks import find_masks
from imgclf.data.sources.pixel_tables import is_pixel_table
from imgclf.data.sources.tables import TEXT_LIST_SUFFIXES, EmptyTableError, Table, is_table, open_tables
from imgclf.errors import UserError
from imgclf.formatting import format_count, format_list

_MAX_TABLES_PER_DIRECTORY = 30  # A directory with more tables contains per-image annotations.
_ANNOTATION_DIRECTORY = re.compile(r"labels?|annotations?|meta(data)?|splits?|lists?|csvs?|tables?", re.IGNORECASE)
_OUTPUT_NAME = re.compile("submission|prediction", re.IGNORECASE)


def read_image_directory(root: Path, scan: DirectoryScan, config: ConfigDict) -> Catalog:
    """`root` is absolute and normalized, and `scan` lists its files."""
    masks = find_masks(scan.images, config.data.classes)
    images = {parts: path for parts, path in scan.images.items() if parts not in masks}
    directory_catalog, directory_error = None, None
    try:
        directory_catalog = read_class_directories(root, images, config)
    except UserError as error:
        directory_error = error
        with contextlib.suppress(UserError):  # A table may select the class level, or make it irrelevant.
            directory_catalog = read_class_directories(root, images, config, allow_ambiguity=True)
    manifests, unused_tables = _find_manifests(scan, FileIndex(root, images), directory_catalog, config)
    catalog = merge_manifests(root, manifests, directory_catalog, config) if manifests else directory_catalog
    has_label_column = any(manifest.label_columns.evidence >= LabelEvidence.VALUES for manifest in manifests)
    if directory_error and catalog is directory_catalog and not has_label_column:
        raise directory_error
    assert catalog

    if catalog.is_manifest:
        _classify_unlisted_images(catalog, images)
    elif not catalog.layout.splits and catalog.layout.labels != "data.label_pattern":
        names = {parts[0] for parts in scan.images}
        catalog.layout.unused_directories += [
            child.name for child in list_directory(root) if child.is_dir() and child.name not in names
        ]
    catalog.layout.unused_tables = unused_tables
    if masks:
        paths = ("/".join(parts) for parts in scan.images if parts in masks)
        catalog.layout.exclusions.append(f"{format_count(len(masks), 'segmentation mask')} ({format_list(paths, 2)})")
    used_tables = [format_table_name(table, root) for manifest in manifests for table in manifest.tables]
    table_names = {name.partition("[")[0] for name in used_tables + unused_tables}
    if other_files := [name for name in map("/".join, scan.other_files) if name not in table_names]:
        catalog.layout.exclusions.append(
            f"{format_count(len(other_files), 'non-image file')} ({format_list(other_files, 3)})"
        )
    return catalog


def read_manifest_file(tables: list[Table], config: ConfigDict, *, require_labels: bool) -> Catalog:
    """Reads the sheets of one file. Unless `require_labels`, returns the rows in order, without groups and splits."""
    file_index = FileIndex(Path(os.path.normpath(tables[0].path.absolute().parent)))
    try:
        manifests, unused_tables = _read_sheets(tables, file_index, config, require_labels)
    except UnrelatedTableError:
        if not _ANNOTATION_DIRECTORY.fullmatch(file_index.root.name):
            raise
        file_index = FileIndex(file_index.root.parent)
        manifests, unused_tables = _read_sheets(tables, file_index, config, require_labels)
    entries = [entry for manifest in manifests for entry in manifest.entries]
    if not require_labels:
        return Catalog(entries, is_manifest=True)
    files = {entry.source: entry.path for entry in entries if isinstance(entry.source, Path)}
    directory_catalog = None
    if all(manifest.label_columns.evidence < LabelEvidence.VALUES for manifest in manifests):
        with contextlib.suppress(UserError):
            images = {tuple(path.split("/")): file for file, path in files.items()}
            directory_catalog = read_class_directories(file_index.root, images, config, allow_ambiguity=True)
    catalog = merge_manifests(file_index.root, manifests, directory_catalog, config)
    catalog.layout.unused_tables = unused_tables
    parents = sorted(path for path in {file.parent for file in files} if os.access(path, os.R_OK) and path.is_dir())
    siblings = (Path(child) for parent in parents for child in list_directory(parent) if is_image(child))
    _report_unlisted_images(
        catalog, [escape_file_name(f"{file.parent.name}/{file.name}") for file in siblings if file not in files]
    )
    return catalog


def _read_sheets(
    tables: list[Table], file_index: FileIndex, config: ConfigDict, require_labels: bool
) -> tuple[list[Manifest], list[str]]:
    """Returns (the sheets that list images, the names of the others). Without any, raises the longest sheet's error."""
    manifests, errors = [], []
    for table in tables:
        try:
            manifests.append(read_manifest(table, file_index, config, require_labels=require_labels))
        except UnrelatedTableError as error:
            errors.append((table, error))
    other_tables = [table for table, _ in errors]
    if require_labels:
        manifests, other_tables = _link_tables(manifests, other_tables, file_index, config)
    if not manifests:
        raise max(errors, key=lambda table_and_error: len(table_and_error[0].head))[1]
    return manifests, [format_table_name(table, file_index.root) for table in other_tables]


def _link_tables(
    manifests: list[Manifest], tables: list[Table], file_index: FileIndex, config: ConfigDict
) -> tuple[list[Manifest], list[Table]]:
    """Joins `tables` to the manifests, or else to the subjects in the paths. Returns (manifests, unused tables)."""
    linked_tables = read_linked_tables(tables)
    manifests = [
        read_manifest(manifest.tables[0], file_index, config, linked_tables)
        if _has_linked_table(manifest, linked_tables)
        else manifest
        for manifest in manifests
    ]
    used_tables = [table for manifest in manifests for table in manifest.tables]
    for linked_table in linked_tables if not config.data.path_template and not config.data.path_column else ():
        if linked_table.sources[0] not in used_tables and (table := expand_subject_table(linked_table, file_index)):
            manifests.append(read_manifest(table, file_index, config)._replace(tables=linked_table.sources))
            used_tables += linked_table.sources
    return manifests, [table for table in tables if table not in used_tables]


def _has_linked_table(manifest: Manifest, linked_tables: list[LinkedTable]) -> bool:
    rows = [entry.attributes for entry in manifest.entries if entry.attributes] if linked_tables else []
    columns = {header: [row[header] for row in rows] for header in (rows[0] if rows else ())}
    return bool(join_tables(columns, manifest.path_header, (), linked_tables)[1])


def _find_manifests(
    scan: DirectoryScan, file_index: FileIndex, directory_catalog: Catalog | None, config: ConfigDict
) -> tuple[list[Manifest], list[str]]:
    """Returns (the tables that list images, the names of the other tables)."""
    manifests, other_tables, unused_names, errors = [], [], [], []
    classes = {entry.label for entry in directory_catalog.entries if entry.label} if directory_catalog else set()
    has_pattern = directory_catalog is not None and directory_catalog.layout.labels == "data.label_pattern"
    for parts, path in _select_table_files(scan.other_files).items():
        is_required = is_table(path) and len(parts) == 1
        try:
            tables = open_tables(path, config.data.encoding)
        except UserError as error:
            if is_required and not isinstance(error, EmptyTableError):
                raise UserError(
                    f"{error} If it does not describe the images, move it out of {file_index.root}."
                ) from None
            tables = []
            unused_names += ["/".join(parts)] * is_table(path)
        for table in tables:
            if _is_output_table(table) or (is_pixel_table(table, config) and len(table.head[-1].cells) > 256):
                unused_names += [format_table_name(table, file_index.root)] * is_table(path)
                continue
            try:
                if _lists_images(manifest := read_manifest(table, file_index, config), len(file_index.images)):
                    manifests.append(manifest)
                    continue
            except UnrelatedTableError as error:
                if is_required and not has_pattern and not _is_redundant_table(table, classes, config):
                    errors.append((error, table))
            other_tables.append(table)
    manifests, other_tables = _link_tables(manifests, other_tables, file_index, config)
    has_labels = any(manifest.label_columns.evidence for manifest in manifests)
    for table_error, table in sorted(
        errors, key=lambda table_and_error: not find_manifest_header(table_and_error[1], config)
    ):
        is_split_file = search_split(table.path.name) in ("train", "validation")
        is_manifest = find_manifest_header(table, config) and (is_split_file or not has_labels)
        if table in other_tables and (not manifests or is_manifest):
            raise table_error
    return manifests, unused_names + [
        format_table_name(table, file_index.root) for table in other_tables if is_table(table.path)
    ]


def _select_table_files(files: Mapping[PathParts, Path]) -> dict[PathParts, Path]:
    """Returns the tables and text lists, shallowest first."""
    candidates = [
        parts for parts, path in files.items() if is_table(path) or parts[-1].lower().endswith(TEXT_LIST_SUFFIXES)
    ]
    file_counts = collections.Counter((parts[:-1], files[parts].suffix) for parts in candidates)
    return {
        parts: files[parts]
        for parts in sorted(candidates, key=len)
        if file_counts[parts[:-1], files[parts].suffix] <= _MAX_TABLES_PER_DIRECTORY
    }


def _is_output_table(table: Table) -> bool:
    return bool(_OUTPUT_NAME.search(table.path.name)) or "predicted" in table.head[0].cells


def _lists_images(manifest: Manifest, image_count: int) -> bool:
    """Returns False if `manifest` is a short table of class IDs and unique names, even if the IDs are file names."""
    rows = [entry.attributes for entry in manifest.entries if entry.attributes]
    if 2 * len(rows) >= image_count or not all(row[manifest.path_header].isdigit() for row in rows):
        return True
    headers = [header for header in manifest.headers if header != manifest.path_header]
    return any(len({row[header] for row in rows}) < len(rows) for header in headers) or bool(manifest.split)


def _is_redundant_table(table: Table, classes: Collection[str], config: ConfigDict) -> bool:
    """Returns whether the class directories make `table`, whose files were not found, unnecessary."""
    if is_column_disabled("label", config):
        return True
    settings = (config.data.path_template, config.data.path_column, config.data.label_column, config.data.group_column)
    if len(classes) < 2 or any(settings):
        return False
    if not (header := find_manifest_header(table, config)):
        return True
    if search_split(table.path.name) or any(find_columns(role, header.cells, config) for role in ("group", "split")):
        return False
    column = find_columns("label", header.cells, config)[0]
    rows = [row.cells for row in table.head if row.line_number > header.line_number and column < len(row.cells)]
    return all(cells[column] in classes for cells in rows)


def _classify_unlisted_images(catalog: Catalog, images: Mapping[PathParts, Path]) -> None:
    """Adds unlisted `images` in a test or unlabelled directory without listed images to `catalog` as unlabelled."""
    listed_paths = {entry.path for entry in catalog.entries}
    listed_directories = {parts[:-1] for parts in images if "/".join(parts) in listed_paths}
    listed_prefixes = {directory[:depth] for directory in listed_directories for depth in range(len(directory) + 1)}
    unlisted_paths, unused_directories = [], dict[str, None]()
    for parts, file in images.items():
        if (path := "/".join(parts)) in listed_paths:
            continue
        prefix = next((parts[:depth] for depth in range(len(parts)) if parts[:depth] not in listed_prefixes), None)
        if prefix and (search_split(prefix[-1]) == "test" or is_unlabelled_name(prefix[-1])):
            catalog.entries.append(Entry(path, "", file, error=UNLABELLED))
            continue
        unlisted_paths.append(path)
        unused_directories |= {"/".join(prefix): None} if prefix else {}
    catalog.layout.unused_directories = list(unused_directories)
    _report_unlisted_images(catalog, unlisted_paths)


def _report_unlisted_images(catalog: Catalog, paths: list[str]) -> None:
    if paths:
        catalog.notes.append(f"Ignored images that are not in the manifest: {format_list(paths)}.")
