"""Detects the layout of data.path and dispatches to its reader."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from imgclf.config import load_config
from imgclf.data.sources import tfds
from imgclf.data.sources.archives import extract_archive, is_archive
from imgclf.data.sources.arrays import find_labels_file, is_idx, is_npz, read_idx, read_npz
from imgclf.data.sources.catalog import Catalog, Entry, MissingLabelsError, search_split
from imgclf.data.sources.dicom import expand_dicom_entries
from imgclf.data.sources.directories import iterate_image_files, list_directory, scan_directory
from imgclf.data.sources.discovery import read_image_directory, read_manifest_file
from imgclf.data.sources.packed_pixels import has_packed_pixels, read_packed_pixels
from imgclf.data.sources.pixel_tables import is_pixel_table, read_pixel_table
from imgclf.data.sources.subject_paths import infer_path_groups
from imgclf.data.sources.tables import TEXT_LIST_SUFFIXES, is_table, open_tables
from imgclf.data.sources.unlabelled import separate_unlabelled
from imgclf.errors import UserError, find_closest_match
from imgclf.formatting import format_list

BUNDLED_DATASETS = {"bundled:olivetti": Path(__file__).parents[1] / "olivetti.npz"}
TABLE_SETTINGS = (
    "data.path_template",
    "data.path_column",
    "data.label_column",
    "data.group_column",
    "data.split_column",
)
_PATH_HELP = "Set --config.data.path=PATH to a directory, an archive, a manifest, or an .npz, CSV or IDX file."


class SourceReader(NamedTuple):
    matches_path: Callable[[Path], bool]
    read_catalog: Callable[[Path, ConfigDict, bool], Catalog]  # Arguments: path, config, require_labels.


def _read_table(path: Path, config: ConfigDict, require_labels: bool) -> Catalog:
    tables = open_tables(path, config.data.encoding)
    largest_table = max(tables, key=lambda table: len(table.text))
    if has_packed_pixels(largest_table):
        catalog = read_packed_pixels(largest_table, config, require_labels)
    elif is_pixel_table(largest_table, config):
        catalog = read_pixel_table(largest_table, config, require_labels)
    else:
        return read_manifest_file(tables, config, require_labels=require_labels)
    catalog.layout.unused_tables = [
        f"{path.name}[{table.sheet_name}]" for table in tables if table is not largest_table
    ]
    return catalog


def _read_archive(path: Path, config: ConfigDict, require_labels: bool) -> Catalog:
    directory = extract_archive(path)
    if not require_labels:
        images = scan_directory(directory).images
        return Catalog([Entry("/".join((path.name, *parts)), "", file) for parts, file in images.items()])
    try:
        return _read_directory(directory, config)
    except UserError as error:
        raise UserError(f"{path} was extracted to {directory}. {error}") from None


# One entry per file format, used for training, prediction and directory scans. The first match takes precedence.
SOURCE_READERS = (
    SourceReader(is_npz, read_npz),
    SourceReader(is_idx, read_idx),
    SourceReader(is_table, _read_table),
    SourceReader(is_archive, _read_archive),
)


def read_catalog(config: ConfigDict) -> Catalog:
    catalog = separate_unlabelled(_read_source(config), config.data.classes)
    catalog.layout.source = config.data.path
    return catalog


def is_available_locally(name: str) -> bool:
    if name.startswith(tfds.PREFIX):
        return tfds.is_prepared(name)
    return name in BUNDLED_DATASETS or os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111


def is_dataset_file(name: str | os.PathLike[str]) -> bool:
    """Returns whether `name` is a bundled dataset or a file in one of the `SOURCE_READERS` formats."""
    has_reader = any(reader.matches_path(Path(name)) for reader in SOURCE_READERS)
    return str(name) in BUNDLED_DATASETS or (has_reader and Path(name).is_file())


def read_unlabelled_entries(name: str | os.PathLike[str], config: ConfigDict) -> Iterator[Entry]:
    """Reads a manifest, array file, archive or bundled dataset for prediction, without requiring labels."""
    if str(name) in BUNDLED_DATASETS:
        return iter(read_npz(BUNDLED_DATASETS[str(name)], config, require_labels=False, name=str(name)).entries)
    try:
        return iter(
            expand_dicom_entries(_read_file(Path(name), config, require_labels=False).entries, infer_groups=False)
        )
    except UserError:
        # The columns may differ from those of the training table, so retry with the default `TABLE_SETTINGS`.
        with contextlib.suppress(UserError):
            if any(config[key] for key in TABLE_SETTINGS):
                return read_unlabelled_entries(name, load_config(config, dict.fromkeys(TABLE_SETTINGS, "")))
        raise


def iterate_image_entries(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """Yields the images of a directory or an image file for prediction, with one entry per DICOM frame."""
    for file in iterate_image_files(path):
        yield from expand_dicom_entries([Entry(str(file), "", file)], infer_groups=False)


def _read_source(config: ConfigDict) -> Catalog:
    name = config.data.path
    if name in BUNDLED_DATASETS:
        return read_npz(BUNDLED_DATASETS[name], config, require_labels=True, name=name)
    if name.startswith(tfds.PREFIX):
        return tfds.read_tfds(name)
    if name.startswith("bundled:"):
        raise UserError(f"Unknown dataset {name}. Did you mean {find_closest_match(name, BUNDLED_DATASETS)}?")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user.)
    if not name or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long.)
        reason = f"data.path {name} does not exist." if name else "data.path is not set."
        raise UserError(" ".join(f"{reason} {config.data.hint} {_PATH_HELP}".split()))
    catalog = _read_directory(path, config) if path.is_dir() else _read_file(path, config, require_labels=True)
    catalog.notes[:0] = _report_test_file(path) if path.is_file() else []
    if any(isinstance(entry.source, Path) for entry in catalog.entries):
        _assign_file_groups(catalog, config)
    return catalog


def _assign_file_groups(catalog: Catalog, config: ConfigDict) -> None:
    """Expands multi-frame DICOM files. Without a group column, infers the groups from paths and DICOM headers."""
    has_table_groups = bool(catalog.layout.groups)
    entries = catalog.entries = expand_dicom_entries(catalog.entries, config.data.infer_groups)
    if has_table_groups or config.data.group_pattern:
        return
    group_sources = ["the DICOM headers"] if any(entry.group for entry in entries) else []
    indices = [
        index
        for index, entry in enumerate(entries)
        if entry.label and not entry.error and (not entry.group or entry.path.startswith(f"{entry.group}#"))
    ]
    if config.data.infer_groups and indices and (groups := infer_path_groups([entries[index] for index in indices])):
        group_sources.append("the identifiers in the paths")
        for index, group in zip(indices, groups, strict=True):
            entries[index] = entries[index]._replace(group=group or entries[index].group)
    catalog.layout.groups = " and ".join(group_sources)


def _read_directory(directory: Path, config: ConfigDict) -> Catalog:
    root = Path(os.path.normpath(directory.absolute()))
    scan = scan_directory(root)
    files = [path for parts, path in scan.other_files.items() if len(parts) == 1]
    if array_files := _find_array_files(files, config, has_images=bool(scan.images)):
        selected_files = _select_split_files(directory, array_files)
        catalog = _read_split_files(selected_files, config)
        catalog.layout.labels = " of ".join(
            filter(None, [catalog.layout.labels, format_list(file.name for file in selected_files)])
        )
        catalog.layout.unused_tables += [file.name for file in array_files if file not in selected_files]
        return catalog
    if scan.images:
        return read_image_directory(root, scan, config)
    subdirectories = [Path(child) for child in list_directory(root) if child.is_dir() and not child.is_symlink()]
    if len(subdirectories) == 1 and any(map(is_dataset_file, scan.other_files.values())):
        return _read_directory(subdirectories[0], config)
    detail = f", only {format_list(map('/'.join, scan.other_files))}" if scan.other_files else ""
    raise UserError(f"{root} contains no images{detail}. Set data.path to an image directory or a table.")


def _read_split_files(files: list[Path], config: ConfigDict) -> Catalog:
    """Reads a single file, or one file per split. A test file without labels is an unlabelled set."""
    catalog = _read_file(files[0], config, require_labels=True)
    if len(files) == 1:
        return catalog
    entries = [entry._replace(split=entry.split or "train") for entry in catalog.entries]
    for file in files[1:]:
        split = search_split(file.name)
        try:
            file_entries = _read_file(file, config, require_labels=True).entries
        except MissingLabelsError:
            file_entries = _read_file(file, config, require_labels=False).entries
        entries += [entry._replace(split=entry.split or split) for entry in file_entries]
    catalog.layout.splits = catalog.layout.splits or "the file names"
    return dataclasses.replace(catalog, entries=entries)


def _read_file(path: Path, config: ConfigDict, require_labels: bool) -> Catalog:
    for reader in SOURCE_READERS:
        if reader.matches_path(path):
            return reader.read_catalog(path, config, require_labels)
    if path.suffix.lower() in TEXT_LIST_SUFFIXES:  # Not in `SOURCE_READERS`, because most text files are not data.
        return _read_table(path, config, require_labels)
    raise UserError(f"{path} has an unsupported file format; extract it or save it as CSV. {_PATH_HELP}")


def _find_array_files(files: list[Path], config: ConfigDict, has_images: bool) -> list[Path]:
    """Returns the `files` that contain pixels. If `has_images`, formats other than IDX are treated as metadata."""
    files = list(filter(is_idx if has_images else is_dataset_file, files))
    if (archives := list(filter(is_archive, files))) and len(archives) == len(files) > 1:
        raise UserError(f"{files[0].parent} contains multiple archives; extract them, or set data.path to one.")
    files = [file for file in files if file not in archives] or archives
    label_files = [path for file in files if (path := find_labels_file(file, config))]
    files = [file for file in files if not any(map(file.samefile, label_files))]
    return [file for file in files if file.with_suffix("") not in files]  # Prefers NAME to NAME.gz.


def _select_split_files(directory: Path, files: list[Path]) -> list[Path]:
    splits = [search_split(file.name) for file in files]
    if "train" in splits and all(splits.count(split) == 1 for split in splits if split):
        return [files[splits.index(split)] for split in ("train", "validation", "test") if split in splits]
    if len(files) > 1:
        raise UserError(
            f"{directory} contains multiple data files ({format_list((file.name for file in files), 6)}); "
            "set data.path to one file, or keep one file per split, with train, validation or test in its name."
        )
    return files


def _report_test_file(path: Path) -> list[str]:
    """Returns a note if `path` is a training file whose directory also contains the corresponding test file."""
    for alias in ("test", "Test", "t10k") if search_split(path.name) == "train" else ():
        name = re.sub("train(ing)?", alias, path.name, flags=re.IGNORECASE)
        if path.with_name(name).is_file():
            return [f"{name} is not used; set data.path to the directory of {path.name} to use both splits."]
    return []
