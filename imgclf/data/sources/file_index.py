"""Resolves the paths and IDs in a table column to files."""

import collections
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from os.path import isfile  # Path.is_file raises on a name that is too long.
from pathlib import Path
from typing import NamedTuple

from imgclf.data.sources.catalog import casefold_name, normalize_name, search_split
from imgclf.data.sources.directories import PathParts, has_image_suffix, scan_directory
from imgclf.errors import UserError
from imgclf.formatting import format_list

_TEMPLATE_FIELD = re.compile(r"\{(\w*)(?::([^{}]{0,8}))?\}")
_DIGIT_SEPARATOR = re.compile(r"[,. ](?=\d{3}\b)")
_MAX_SAMPLED_NAMES = 50
_MIN_LITERAL_FRACTION = 0.8  # If fewer paths exist as written, they are also searched for by name.


class UnrelatedTableError(UserError):
    """A table lists no image."""


class FileIndex:
    """Finds the images under `root` by the last components of their path, ignoring case, NFD and the suffix."""

    def __init__(self, root: Path, images: Mapping[PathParts, Path] | None = None) -> None:
        self.root = root
        self._images = images

    @functools.cached_property
    def images(self) -> Mapping[PathParts, Path]:
        return scan_directory(self.root).images if self._images is None else self._images

    @functools.cached_property
    def _parts_by_key(self) -> dict[PathParts, list[PathParts]]:
        parts_by_key = collections.defaultdict(list)
        for parts in self.images:
            key = _create_key(parts)
            for start in range(len(key)):
                parts_by_key[key[start:]].append(parts)
        return dict(parts_by_key)

    @functools.cached_property
    def _scanned_paths(self) -> set[str]:
        return set(map(str, (self._images or {}).values()))

    def is_file(self, path: Path) -> bool:
        """Returns whether `path` is a file, without a system call if it is a scanned image."""
        return str(path) in self._scanned_paths or isfile(path)  # noqa: PTH113

    def find_matches(self, name: str) -> tuple[int, list[PathParts]]:
        """Returns the largest number of trailing components of `name` that any image has, and those images."""
        key = _create_key(name.split("/"))
        for start in range(len(key)):
            if matches := self._parts_by_key.get(key[start:]):
                return len(key) - start, matches
        return 0, []

    def suggest_template(self, cell: str) -> str:
        """Returns a data.path_template that formats the integer `cell` as the path of an image."""
        for path in map("/".join, self.images if cell.isdecimal() else ()):
            if match := re.fullmatch(rf"(.*\D)(0*{int(cell)})(\.\w+)", path):
                return f"{match[1]}{{:0{len(match[2])}d}}{match[3]}"
        return "images/{}.jpg or images/cell_{:05d}.jpg"


class LiteralRule(NamedTuple):
    """Interprets a name as a path relative to `directory`, after removing `prefix`."""

    file_count: int
    template: str
    directory: Path
    prefix: str


def sample_values[T](values: Sequence[T]) -> Sequence[T]:
    return values[:: len(values) // _MAX_SAMPLED_NAMES + 1]


def count_matches(
    cells: Sequence[str], labels: Sequence[str], directory: Path, file_index: FileIndex, template: str
) -> int:
    """Returns the number of distinct files that a sample of `cells` names. `directory` contains the table."""
    literal_count = _find_literal_rule(cells, labels, directory, template).file_count
    names = {_format_path(cell, label, template) for cell, label in _sample_rows(cells, labels)}
    if literal_count >= _MIN_LITERAL_FRACTION * len(names):
        return literal_count
    return max(literal_count, sum(bool(file_index.find_matches(name)[0]) for name in names))


def resolve_files(
    cells: Sequence[str],
    labels: Sequence[str],
    splits: Sequence[str],
    table_path: Path,
    file_index: FileIndex,
    template: str,
) -> list[Path | None]:
    """Returns the file of each row, which may not exist, or None for an empty cell.

    All rows use the same rule, so a missing file never resolves to an equal name in another directory.
    """
    rule = _find_literal_rule(cells, labels, table_path.parent, template)
    names = [_format_path(cell, label, rule.template) for cell, label in zip(cells, labels, strict=True)]

    def create_literal_path(name: str) -> Path | None:
        return Path(os.path.normpath(os.path.join(rule.directory, name.removeprefix(rule.prefix)))) if name else None  # noqa: PTH118

    if rule.file_count < _MIN_LITERAL_FRACTION * len(set(_sample_rows(cells, labels))):
        matches = _search_files(names, labels, splits, table_path, file_index)
        literal_files = filter(None, map(create_literal_path, names if rule.file_count else ()))
        if sum(map(bool, matches)) > sum(map(file_index.is_file, literal_files)):
            return [match or create_literal_path(name) for match, name in zip(matches, names, strict=True)]
    files = map(create_literal_path, names)
    return [file if file is None or file_index.is_file(file) else _match_spelling(file, file_index) for file in files]


def _create_key(parts: Sequence[str]) -> PathParts:
    """Returns the lookup key of `parts`. A numeric stem has no leading zeros, because spreadsheets remove them."""
    stem = parts[-1].rpartition(".")[0] if has_image_suffix(parts[-1]) else parts[-1]
    if stem[:1].isdigit():
        stem = number.lstrip("0") or "0" if (number := stem.removesuffix(".0")).isdigit() else stem
    return (*map(casefold_name, parts[:-1]), casefold_name(stem))


def _sample_rows(cells: Sequence[str], labels: Sequence[str]) -> Sequence[tuple[str, str]]:
    return sample_values([(cell, label) for cell, label in zip(cells, labels, strict=True) if cell])


def _find_literal_rule(cells: Sequence[str], labels: Sequence[str], directory: Path, template: str) -> LiteralRule:
    if template and not _TEMPLATE_FIELD.search(template):
        raise UserError("data.path_template requires a {} field for the ID, as in images/{}.jpg or cell_{:05d}.png.")
    best_rule, rows = LiteralRule(0, template, directory, ""), _sample_rows(cells, labels)
    for name_template in [template] if template else ["", "{label}/{}"] if any(labels) else [""]:
        names = [_format_path(cell, label, name_template) for cell, label in rows]
        common_prefix = posixpath.commonprefix(names)
        # Paths may have a prefix from another machine, or be relative to an ancestor or the working directory.
        prefixes = ["", *(common_prefix[: slash.end()] for slash in re.finditer("/", common_prefix))]
        roots = [(directory, prefix) for prefix in prefixes] + [
            (path, "") for path in (*directory.parents[:2], Path.cwd())
        ]
        for base_directory, prefix in roots:
            file_count = sum(isfile(base_directory / name.removeprefix(prefix)) for name in set(names))  # noqa: PTH113
            if file_count > best_rule.file_count:
                best_rule = LiteralRule(file_count, name_template, base_directory, prefix)
    return best_rule


def _match_spelling(file: Path, file_index: FileIndex) -> Path:
    """Returns the image whose path differs from `file` only in case, NFD or the suffix, or else `file`."""
    if not file.is_relative_to(file_index.root) or not (parts := file.relative_to(file_index.root).parts):
        return file
    component_count, matches = file_index.find_matches("/".join(parts))
    matches = _filter_by_suffix([match for match in matches if len(match) == component_count == len(parts)], file.name)
    return file_index.images[matches[0]] if len(matches) == 1 else file


def _filter_by_suffix(matches: list[PathParts], name: str) -> list[PathParts]:
    return [
        parts for parts in matches if casefold_name(parts[-1]) == casefold_name(posixpath.basename(name))
    ] or matches


def _find_table_directory(table_name: str, parent: PathParts, file_index: FileIndex) -> PathParts:
    """Returns the only subdirectory of `parent` whose name is in `table_name`, as `site2` is in `site2_labels`."""
    depth = len(parent)
    names = {parts[depth] for parts in file_index.images if len(parts) > depth + 1 and parts[:depth] == parent}
    matches = [name for name in names if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", table_name, re.I)]
    return tuple(matches) if len(matches) == 1 else ()


def _search_files(
    names: Sequence[str], labels: Sequence[str], splits: Sequence[str], table_path: Path, file_index: FileIndex
) -> list[Path | None]:
    """Finds `names` in any directory. Among equal names, the row's label or split, or `table_path`, selects one."""
    table_parts = (
        table_path.parent.relative_to(file_index.root).parts if table_path.is_relative_to(file_index.root) else ()
    )
    preferred_parts = table_parts + _find_table_directory(table_path.stem, table_parts, file_index)
    get_path_split = functools.cache(lambda parts: next(filter(None, map(search_split, parts)), ""))

    def find_row_matches(row_index: int, uses_label: bool, uses_split: bool, uses_directory: bool) -> list[PathParts]:
        component_count, matches = file_index.find_matches(
            f"{labels[row_index]}/{names[row_index]}" if uses_label else names[row_index]
        )
        if (
            not names[row_index]
            or component_count < min(min_component_count, names[row_index].count("/") + 1) + uses_label
        ):
            return []
        if uses_split:
            matches = [parts for parts in matches if get_path_split(parts[:-1]) == splits[row_index]]
        if uses_directory:
            matches = [parts for parts in matches if parts[: len(preferred_parts)] == preferred_parts]
        return _filter_by_suffix(matches, names[row_index]) if len(matches) > 1 else matches

    row_indices = sample_values([row_index for row_index, name in enumerate(names) if name])
    component_counts = sorted(
        match_count for row_index in row_indices if (match_count := file_index.find_matches(names[row_index])[0])
    )
    min_component_count = component_counts[len(component_counts) // 2] if component_counts else 1
    unique_match_counts = {
        criteria: sum(len(find_row_matches(row_index, *criteria)) == 1 for row_index in row_indices)
        for criteria in itertools.product((False, True), repeat=3)
    }
    # One combination of criteria applies to every row: the first that is unambiguous and matches the most rows.
    ambiguous_rows = []
    for criteria in (
        criteria
        for criteria, match_count in unique_match_counts.items()
        if match_count == max(unique_match_counts.values())
    ):
        files: list[Path | None] = []
        for row_index, name in enumerate(names):
            if len(matches := find_row_matches(row_index, *criteria)) > 1:
                ambiguous_rows.append((name, matches))
                break
            files.append(file_index.images[matches[0]] if matches else None)
        else:
            if any(files) or not ambiguous_rows:
                return files
    name, matches = ambiguous_rows[0]
    suffix = "" if has_image_suffix(name) else Path(matches[0][-1]).suffix
    template = posixpath.join(*matches[0][len(table_parts) : -1 - name.count("/")], "{}" + suffix)
    raise (UnrelatedTableError if name.isdigit() else UserError)(  # Any number can equal a numbered file name.
        f"The listed file {name} matches multiple files in {file_index.root} ({format_list(map('/'.join, matches))}); "
        f"list complete paths, or set data.path_template, as in {template}."
    )


def _format_path(cell: str, label: str, template: str) -> str:
    def format_field(field: re.Match[str]) -> str:
        value, spec = label if field[1] == "label" else cell, field[2] or ""
        if not spec:
            return normalize_name(value) if re.fullmatch(r"\d+\.0", value) else value
        try:
            return format(value if spec.endswith("s") else int(_DIGIT_SEPARATOR.sub("", normalize_name(value))), spec)
        except ValueError:
            return value

    return (_TEMPLATE_FIELD.sub(format_field, template) if template and cell else cell).replace("\\", "/")
