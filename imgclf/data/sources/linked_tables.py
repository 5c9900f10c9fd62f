"""Joins the tables that list no image files, such as a table of patients, to the images by a key."""

import collections
import csv
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from imgclf.data.sources.catalog import normalize_identifier, normalize_name, search_split
from imgclf.data.sources.columns import Columns, create_columns, is_label_header, normalize_column_name
from imgclf.data.sources.directories import PathParts
from imgclf.data.sources.file_index import FileIndex
from imgclf.data.sources.subject_columns import has_identifier_header, has_subject_header, is_code_column
from imgclf.data.sources.subject_paths import iterate_keyword_subjects
from imgclf.data.sources.tables import Table, create_table
from imgclf.errors import UserError

_MIN_COVERAGE = 0.5
_MIN_ROW_NUMBER_COVERAGE = 0.9
_MIN_UNIQUE_FRACTION = 0.9
_MIN_KEY_COUNT = 3


class LinkedTable(NamedTuple):
    sources: list[Table]  # One table, or one per split.
    columns: Columns


def read_linked_tables(tables: Sequence[Table]) -> list[LinkedTable]:
    """Concatenates the tables that are named after a split and have equal headers, and adds a `split` column."""
    linked_tables: dict[object, LinkedTable] = {}
    for table_index, table in enumerate(tables):
        split = search_split(table.sheet_name) or search_split(table.path.name)
        if not (columns := _read_columns(table)):
            continue
        if split:
            columns.setdefault("split", [split] * len(next(iter(columns.values()))))
        key = (table.path.parent, *columns) if split else table_index
        linked_table = linked_tables.setdefault(key, LinkedTable([], {header: [] for header in columns}))
        linked_table.sources.append(table)
        for header, cells in columns.items():
            linked_table.columns[header] += cells
    return list(linked_tables.values())


def join_tables(
    columns: Columns, path_header: str, label_headers: Collection[str], tables: Sequence[LinkedTable]
) -> tuple[Columns, list[Table]]:
    """Returns (the columns that `tables` add to a manifest's `columns`, the joined tables). Joins are transitive."""
    added_columns: Columns = {}
    joined_tables: list[Table] = []
    for table in [*tables, *tables]:
        if table.sources[0] in joined_tables or (path_header in table.columns and path_header != "column 1"):
            continue
        key_columns = {
            header: cells for header, cells in (columns | added_columns).items() if header not in label_headers
        }
        for header, table_header in itertools.product(key_columns, table.columns):
            if row_indices := _match_rows(header, key_columns[header], table_header, table):
                names = set(map(normalize_column_name, [*columns, *added_columns, table_header]))
                for name, cells in _select_dependent_columns(table, table_header).items():
                    if normalize_column_name(name) not in names:
                        added_columns[name] = [
                            "" if row_index is None else cells[row_index] for row_index in row_indices
                        ]
                joined_tables += table.sources
                break
    return added_columns, joined_tables


def expand_subject_table(table: LinkedTable, file_index: FileIndex) -> Table | None:
    """Returns a table with one row per image, if the subjects in `table` are directory names or file name prefixes."""
    for header, cells in table.columns.items():
        is_identifier = has_identifier_header(header) or (header == "column 1" and is_code_column(cells))
        if (
            not (has_subject_header(header) or is_identifier)
            or is_label_header(header)
            or not (rows_by_key := _index_rows(header, cells))
        ):
            continue
        row_indices = {
            parts: rows_by_key[key]
            for parts in file_index.images
            if (key := next(filter(rows_by_key.__contains__, _iterate_path_keys(parts)), None))
        }
        # Without a subject header, a few row numbers that equal the class directory names are not a match.
        min_key_count = max(_MIN_KEY_COUNT, 0 if has_subject_header(header) else _MIN_COVERAGE * len(rows_by_key))
        if len(row_indices) < _MIN_COVERAGE * len(file_index.images) or len(set(row_indices.values())) < min_key_count:
            continue
        columns = _select_dependent_columns(table, header)
        buffer, source, rows = io.StringIO(), table.sources[0], list(zip(*columns.values(), strict=True))
        writer = csv.writer(buffer, lineterminator="\n")
        writer.writerow(["path", *columns])
        for parts, row_index in row_indices.items():
            writer.writerow([os.path.relpath(file_index.images[parts], source.path.parent), *rows[row_index]])
        return create_table(source.path, source.sheet_name, buffer.getvalue(), ",")
    return None


def _read_columns(table: Table) -> Columns:
    """Returns the columns of `table`. Without a header, the second column has the file stem as its header."""
    column_count = collections.Counter(sum(map(bool, row.cells)) for row in table.head).most_common(1)[0][0]
    first_row = next(row for row in table.head if sum(map(bool, row.cells)) >= column_count)  # Skips title rows.
    has_header = not re.search(r"\d", first_row.cells[0])
    if not has_header and column_count > 2:
        return {}
    try:
        rows = list(table.iterate_rows(after_line=first_row.line_number))
    except UserError:  # A text file that is not a table.
        return {}
    if has_header:
        return create_columns(first_row.cells, rows) if rows else {}
    return create_columns(["", table.path.stem][:column_count], [first_row, *rows])


def _get_key_name(header: str) -> str:
    """Returns a name that is equal for `patient`, `Patient No` and `patient_id`."""
    name = normalize_column_name(header)
    return re.sub(r"(id|no|nr|number)$", "", name) if has_subject_header(header) else name


def _create_key(value: str) -> str:
    return normalize_identifier(normalize_name(value))


def _select_dependent_columns(table: LinkedTable, key_header: str) -> Columns:
    """Omits the columns that vary among the rows of one key, as the date does in a table of visits."""
    keys = table.columns[key_header]
    max_pair_count = len(set(keys)) / _MIN_UNIQUE_FRACTION
    return {
        header: cells
        for header, cells in table.columns.items()
        if len(set(zip(keys, cells, strict=True))) <= max_pair_count
    }


def _index_rows(header: str, cells: Sequence[str]) -> dict[str, int]:
    """Returns the row index by key, or {} if `cells` repeat and are not subjects."""
    rows_by_key = {key: row_index for row_index, key in enumerate(map(_create_key, cells)) if key}
    return rows_by_key if has_subject_header(header) or len(rows_by_key) >= _MIN_UNIQUE_FRACTION * len(cells) else {}


def _match_rows(header: str, cells: list[str], table_header: str, table: LinkedTable) -> list[int | None]:
    """Returns the row of `table` for each of `cells`, or [] if the two columns are not the same key."""
    table_cells = table.columns[table_header]
    is_unnamed = table_header == "column 1"
    is_row_number = is_unnamed and header == table_header
    has_key_header = _get_key_name(header) == _get_key_name(table_header) and not is_unnamed
    if has_subject_header(header) or has_identifier_header(header):
        is_generic = table_header.casefold() == "id" or (is_unnamed and "split" in table.columns)
        has_key_header |= (is_generic and has_subject_header(header)) or is_code_column(table_cells[:50])
    if not (has_key_header or is_row_number) or not (rows_by_key := _index_rows(table_header, table_cells)):
        return []
    rows_by_cell = {cell: rows_by_key.get(_create_key(cell)) for cell in set(cells)}
    matched_count = len(set(rows_by_cell.values()) - {None})
    if is_row_number and "split" not in table.columns:  # Any two numbered tables overlap.
        min_match_count = _MIN_ROW_NUMBER_COVERAGE * max(len(rows_by_key), len(cells))
    else:
        min_match_count = _MIN_COVERAGE * min(len(rows_by_key), len(rows_by_cell))
    return [rows_by_cell[cell] for cell in cells] if matched_count >= max(min_match_count, 2) else []


def _iterate_path_keys(parts: PathParts) -> Iterator[str]:
    """Yields the subject IDs in `parts` with and without their keyword, the directory names, and name prefixes."""
    for name in iterate_keyword_subjects("/".join(parts)):
        yield from (_create_key(name), _create_key(re.sub(r"^\D+", "", name)))
    yield from map(_create_key, parts[-2::-1])
    yield from (_create_key(parts[-1][: match.start()]) for match in list(re.finditer("[-_ .]", parts[-1]))[::-1])
