"""Reads a manifest: a table that lists image files, and optionally their labels and splits."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import UNLABELLED, Entry, check_image_count, search_split, tokenize_name
from imgclf.data.sources.columns import (
    Columns,
    create_column_error,
    create_columns,
    find_columns,
    find_headers,
    omit_columns,
)
from imgclf.data.sources.directories import escape_file_name, has_image_suffix
from imgclf.data.sources.file_index import FileIndex, UnrelatedTableError, count_matches, resolve_files, sample_values
from imgclf.data.sources.label_columns import LabelColumns, LabelEvidence, find_declared_labels, infer_labels
from imgclf.data.sources.linked_tables import LinkedTable, join_tables
from imgclf.data.sources.split_columns import SplitColumns, read_split_columns
from imgclf.data.sources.tables import Row, Table

_ID_HEADER_WORDS = {"column", "id", "no", "nr", "num", "number", "image", "img", "photo", "file", "scan", "sample"}


class Manifest(NamedTuple):
    name: str  # The path relative to the dataset's directory, and the sheet.
    headers: list[str]
    path_header: str
    label_columns: LabelColumns
    split_headers: list[str]
    split: str  # From the name of the sheet, the file or its directory.
    entries: list[Entry]
    tables: list[Table]  # The source table, followed by the tables that are joined to it by a key.


def format_table_name(table: Table, root: Path) -> str:
    name = escape_file_name(Path(os.path.relpath(table.path, root)).as_posix())
    return f"{name}[{table.sheet_name}]" if table.sheet_name else name


def find_manifest_header(table: Table, config: ConfigDict) -> Row | None:
    """Returns the first row that names both a path column and a label column. Title rows may precede it."""
    for row in filter(_is_possible_header, table.head):
        label_columns = find_columns("label", row.cells, config)[:1]
        if label_columns and set(find_columns("path", row.cells, config)) - set(label_columns):
            return row
    return None


def read_manifest(
    table: Table,
    file_index: FileIndex,
    config: ConfigDict,
    linked_tables: Sequence[LinkedTable] = (),
    *,
    require_labels: bool = True,
) -> Manifest:
    """Returns one entry per row, with a path relative to `file_index.root`. Reads splits only if `require_labels`."""
    header = find_manifest_header(table, config) or _infer_header(table, file_index, config)
    rows = _read_data_rows(table, header)
    columns = create_columns(header.cells, rows)
    path = Path(os.path.normpath(table.path.absolute()))
    name, relative_parts = format_table_name(table, file_index.root), Path(os.path.relpath(path, file_index.root)).parts
    table_split = next(filter(None, map(search_split, (table.sheet_name, *relative_parts[::-1]))), "")

    def format_location(row_index: int) -> str:
        return f"{name}, line {rows[row_index].line_number}"

    empty_cells = [""] * len(rows)
    label_columns = find_declared_labels(columns, config)
    label_headers = label_columns.headers if label_columns else []
    label_cells = columns[label_headers[0]] if len(label_headers) == 1 else empty_cells
    path_header = _select_path_column(table, omit_columns(columns, label_headers), label_cells, file_index, config)
    headers = [column_name for column_name in columns if column_name in header.cells] or list(columns)
    linked_columns, joined_tables = join_tables(columns, path_header, label_headers, linked_tables)
    columns, headers = columns | linked_columns, [*headers, *linked_columns]
    if linked_columns and not label_headers and (label_columns := find_declared_labels(columns, config)):
        label_headers = label_columns.headers
    other_columns = omit_columns(columns, [path_header, *label_headers])
    split_columns = SplitColumns([], empty_cells, empty_cells)
    if require_labels:
        split_columns = read_split_columns(other_columns, len(rows), config, format_location)
    label_columns = label_columns or infer_labels(omit_columns(other_columns, split_columns.headers), config)
    labels = empty_cells if label_columns.evidence == LabelEvidence.NONE else label_columns.labels
    row_splits = [split or table_split for split in split_columns.splits]
    directory_names = label_cells if any(label_cells) else labels
    files = resolve_files(
        columns[path_header], directory_names, row_splits, path, file_index, config.data.path_template
    )

    entries, root_prefix = [], os.path.join(file_index.root, "")  # noqa: PTH118
    for row_index, (file, cells) in enumerate(zip(files, zip(*columns.values(), strict=True), strict=True)):
        error = "more cells than header columns" if any(rows[row_index].cells[len(header.cells) :]) else ""
        if file is None:  # The label is dropped, so that a totals or comment row does not create a class.
            entries.append(Entry(format_location(row_index), "", None, error=error or "empty file path"))
            continue
        file_name, split = str(file), split_columns.splits[row_index]
        file_name = (
            file_name[len(root_prefix) :]
            if file_name.startswith(root_prefix)
            else os.path.relpath(file, file_index.root)
        )
        error = error or ("" if file_index.is_file(file) else "no such file")
        if split == UNLABELLED:
            split, error = "", error or UNLABELLED
        entry_path, attributes = (
            escape_file_name(file_name.replace(os.sep, "/")),
            dict(zip(columns, cells, strict=True)),
        )
        entries.append(
            Entry(entry_path, labels[row_index], file, "", split, error, split_columns.folds[row_index], attributes)
        )
    return Manifest(
        name, headers, path_header, label_columns, split_columns.headers, table_split, entries, [table, *joined_tables]
    )


def _is_possible_header(row: Row) -> bool:
    """Returns whether `row` has no image file name. A data row can contain header words, such as `images` or `Y`."""
    return not any(map(has_image_suffix, row.cells))


def _infer_header(table: Table, file_index: FileIndex, config: ConfigDict) -> Row:
    """Returns the header above the first row that names an image. Without one, returns a row of empty headers."""
    column_count = max(len(row.cells) for row in table.head)
    cell_counts = sorted(sum(map(bool, row.cells)) for row in table.head)
    min_cell_count = max(cell_counts[len(cell_counts) // 2] / 2, min(cell_counts[len(cell_counts) // 2], 2))
    rows = [row for row in table.head if sum(map(bool, row.cells)) >= min_cell_count]  # Excludes title rows.
    if header := next(
        (row for row in filter(_is_possible_header, rows) if find_columns("path", row.cells, config)), None
    ):
        return header
    first_index = next((row_index for row_index, row in enumerate(rows) if any(map(has_image_suffix, row.cells))), None)
    if first_index is None:
        has_match = (any(file_index.find_matches(cell)[0] for cell in row.cells if cell) for row in rows)
        first_index = next((row_index for row_index, is_match in enumerate(has_match) if is_match), 1)
    if first_index == 0:
        return Row(rows[0].line_number - 1, [""] * column_count)
    header = max(rows[:first_index][::-1], key=lambda row: sum(map(bool, row.cells[1:])))
    return header if first_index < 4 else max(rows, key=lambda row: sum(map(bool, row.cells[1:])))


def _read_data_rows(table: Table, header: Row) -> list[Row]:
    rows = []
    for row in table.iterate_rows(after_line=header.line_number):
        if row.cells != header.cells:  # Concatenated files repeat the header.
            rows.append(row)
            check_image_count(len(rows), table.path)
    if not rows:
        raise UnrelatedTableError(f"{table.path} has only one row; expected a header followed by one row per image.")
    if table.delimiter == " " and all(len(row.cells) == len(header.cells) + 1 for row in rows):
        return [Row(row.line_number, row.cells[1:]) for row in rows]  # R omits the header cell of the row names.
    return rows


def _select_path_column(
    table: Table, columns: Columns, labels: Sequence[str], file_index: FileIndex, config: ConfigDict
) -> str:
    """Returns the header of the column that names the most files. A file suffix or a path header breaks ties."""
    path_headers = find_headers("path", columns, config)
    if config.data.path_column and not path_headers:
        raise UnrelatedTableError(str(create_column_error(table.path, "path", list(columns), config)))
    directory, template = Path(os.path.normpath(table.path.absolute().parent)), config.data.path_template
    scores: dict[str, tuple[bool, bool, int]] = {}
    for header in path_headers if config.data.path_column else dict.fromkeys([*path_headers, *columns]):
        cells = sample_values(list(filter(None, columns[header])))
        has_suffix = any(map(has_image_suffix, cells))
        is_repetitive = 2 * len(set(cells)) < len(cells)
        # Row numbers and epochs can equal numbered file names, so a numeric column also needs `has_id_header`.
        has_id_header = not path_headers and not _ID_HEADER_WORDS.isdisjoint(tokenize_name(header))
        is_implausible = scores or is_repetitive or (all(map(str.isdigit, cells)) and not has_id_header)
        if not has_suffix and (
            any(score[0] for score in scores.values()) or (is_implausible and header not in path_headers)
        ):
            continue
        match_count = count_matches(columns[header], labels, directory, file_index, template)
        if match_count and (header in path_headers or has_suffix or 2 * match_count > len(cells)):
            scores[header] = (has_suffix, "mask" not in tokenize_name(header), match_count)
    if scores:
        return max(scores, key=scores.__getitem__)
    headers = path_headers or [header for header, cells in columns.items() if any(map(has_image_suffix, cells[:9]))]
    if not headers:
        raise UnrelatedTableError(str(create_column_error(table.path, "path", list(columns), config)))
    if not (example := next(filter(None, columns[headers[0]]), "")):
        raise UnrelatedTableError(f"Column {headers[0]!r} of {table.path} is empty; fill it, or set data.path_column.")
    raise UnrelatedTableError(
        f"None of the files listed in {table.path} was found, such as {example}. Use paths relative to its directory, "
        f"or set data.path_template, as in {file_index.suggest_template(example)}."
    )
