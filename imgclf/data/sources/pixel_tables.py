"""Reads pixel tables: one image per row and one pixel value per cell."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from imgclf.data.sources.arrays import convert_to_images, create_array_entries, find_labels_file, infer_image_shape
from imgclf.data.sources.catalog import (
    UNLABELLED,
    Catalog,
    Entry,
    Layout,
    MissingLabelsError,
    check_image_count,
    get_natural_sort_key,
    normalize_name,
)
from imgclf.data.sources.columns import (
    Columns,
    create_column_error,
    find_columns,
    format_columns,
    is_column_disabled,
    normalize_column_name,
    omit_columns,
)
from imgclf.data.sources.directories import has_image_suffix
from imgclf.data.sources.label_columns import LabelEvidence, create_label_error, find_declared_labels, infer_labels
from imgclf.data.sources.manifest_merging import assign_table_groups
from imgclf.data.sources.split_columns import read_split_columns
from imgclf.data.sources.tables import Row, Table, open_tables, parse_cells
from imgclf.errors import UserError

_MIN_PIXEL_COUNT = 9
_CELLS_PER_CHUNK = 2**18
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r",(?=\d)")


def is_pixel_table(table: Table, config: ConfigDict) -> bool:
    """Returns whether the rows are mostly numeric. File names or data.path_template indicate a manifest instead."""
    rows = [] if config.data.path_template else list(filter(_is_pixel_row, table.head))
    if not rows or any(map(has_image_suffix, rows[-1].cells)):
        return False
    # One-hot and measurement columns have names; pixel columns have numbers or no header.
    header = _find_header_and_first_row(table)[0]
    return not find_columns("path", header, config) or 2 * sum(bool(re.search(r"\d", name)) for name in header) > len(
        header
    )


def read_pixel_table(table: Table, config: ConfigDict, require_labels: bool) -> Catalog:
    labels_path = find_labels_file(table.path, config) if require_labels else None
    header, first_row = _find_header_and_first_row(table)
    column_count = len(first_row.cells)
    while not first_row.cells[column_count - 1] and not any(header[column_count - 1 :]):
        column_count -= 1  # Trailing delimiter.
    label_column = next(iter(find_columns("label", header, config)), None)
    text_columns = {
        label_column,
        *(column for role in ("group", "split") for column in find_columns(role, header, config)),
    }
    pixel_columns = [column for column in _find_pixel_columns(header, column_count) if column not in text_columns]
    has_valid_shape = infer_image_shape(len(pixel_columns), config) is not None
    if label_column is None and not has_valid_shape and infer_image_shape(len(pixel_columns) - 1, config):
        label_column = _infer_label_column(table, first_row, pixel_columns, config)
        pixel_columns.remove(label_column)

    blocks, row_count = [], 0
    errors: dict[int, str] = {}
    texts: dict[int | None, list[str]] = {
        column: [] for column in sorted(set(range(column_count)) - set(pixel_columns))
    }
    for chunk in itertools.batched(_iterate_data_lines(table, first_row, header), _CELLS_PER_CHUNK // column_count + 1):
        values, chunk_texts, chunk_errors = _parse_chunk(chunk, table.delimiter, len(first_row.cells), pixel_columns)
        blocks.append(values)
        errors |= {row_count + row_index: error for row_index, error in chunk_errors.items()}
        for column, cells in texts.items():
            cells += chunk_texts[column]
        row_count += len(chunk)
        check_image_count(row_count, table.path)
    values = np.concatenate(blocks)
    if _has_totals_row(values):  # Column sums would inflate the intensity range of the whole dataset.
        values, texts = values[:-1], {column: cells[:-1] for column, cells in texts.items()}
    labels = texts.pop(label_column, None)
    if labels is None and labels_path is not None:
        labels = _read_labels(labels_path, len(values), table.path, config, has_header=bool(header))
    entries = create_array_entries(table.path.name, convert_to_images(values, str(table.path), config))
    for row_index, error in errors.items():
        entries[row_index] = entries[row_index]._replace(source=None, error=error)
    if not require_labels:
        return Catalog(entries)
    columns = {name: texts[column] for column, name in enumerate(header) if name and column in texts}
    if labels is None and not columns:
        raise MissingLabelsError(f"{table.path} has no labels; add a `label` column, or set data.labels_path.")
    if labels is not None:
        has_label_header = label_column in find_columns("label", header, config)
        label_header = header[label_column or 0] if has_label_header else config.data.label_column or "label"
        columns = {label_header: labels} | columns
    return annotate_entries(table.path, entries, columns, config)


def annotate_entries(path: Path, entries: list[Entry], columns: Columns, config: ConfigDict) -> Catalog:
    """Adds the labels, splits and groups in `columns`, the non-pixel columns of the table at `path`."""
    label_columns = find_declared_labels(columns, config)
    other_columns = omit_columns(columns, label_columns.headers if label_columns else [])
    splits = read_split_columns(other_columns, len(entries), config, lambda row_index: entries[row_index].path)
    if config.data.split_column and not splits.headers and not is_column_disabled("split", config):
        raise create_column_error(path, "split", list(columns), config)
    label_columns = label_columns or infer_labels(omit_columns(other_columns, splits.headers), config)
    if label_columns.evidence == LabelEvidence.NONE:
        raise create_label_error(path, list(columns), label_columns.candidates, config)
    entries = [
        entry._replace(
            label=label_columns.labels[row_index],
            split=splits.splits[row_index].replace(UNLABELLED, ""),
            error=entry.error or (UNLABELLED if splits.splits[row_index] == UNLABELLED else ""),
            fold=splits.folds[row_index],
            attributes={name: cells[row_index] for name, cells in columns.items()},
        )
        for row_index, entry in enumerate(entries)
    ]
    catalog = Catalog(
        entries, layout=Layout(labels=format_columns(label_columns.headers), splits=format_columns(splits.headers))
    )
    assign_table_groups(catalog, [*label_columns.headers, *splits.headers], config, path)
    return catalog


def _has_totals_row(values: np.ndarray) -> bool:
    rows, last_row = values[:-1], values[-1]
    return len(rows) > 1 and last_row.max() > rows.max() and np.allclose(last_row, rows.sum(0, dtype=float), rtol=1e-3)


def _is_pixel_row(row: Row) -> bool:
    numeric_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in row.cells[:256])
    return numeric_count >= max(_MIN_PIXEL_COUNT, len(row.cells[:256]) / 2)


def _find_header_and_first_row(table: Table) -> tuple[list[str], Row]:
    """Returns the header, padded or truncated to the width of the first pixel row ([] if absent), and that row."""
    row_index = next(row_index for row_index, row in enumerate(table.head) if _is_pixel_row(row))
    numbers = list(filter(_NUMBER.fullmatch, table.head[row_index].cells))
    is_range = any(numbers == [str(start + offset) for offset in range(len(numbers))] for start in (0, 1))
    if is_range and row_index + 1 < len(table.head):
        row_index += 1  # pandas writes column indices as the default header.
    first_row, column_count = table.head[row_index], len(table.head[row_index].cells)
    header = next((row.cells for row in table.head[:row_index] if sum(map(bool, row.cells)) > column_count / 2), [])
    if len(header) == column_count - 1 and first_row.cells[-1]:
        header = ["", *header]  # R omits the header cell of the row names.
    return (header + [""] * column_count)[:column_count] if header else [], first_row


def _find_pixel_columns(header: Sequence[str], column_count: int) -> list[int]:
    """Pixel column names contain a number (pixel 1, V1, 1x1), unlike index, ID and comment columns."""
    columns = [column for column, name in enumerate(header) if re.search(r"\d", name)]
    columns = [column for column in columns if normalize_column_name(header[column]) != "unnamed0"]
    if len(columns) <= column_count / 2:
        return [column for column in range(column_count) if not header or header[column]]
    # Some tools sort the columns lexicographically: pixel1, pixel10, pixel100.
    has_common_stem = len({re.sub(r"\d+", "", header[column], count=1) for column in columns}) == 1
    return sorted(columns, key=lambda column: get_natural_sort_key(header[column])) if has_common_stem else columns


def _infer_label_column(table: Table, first_row: Row, columns: list[int], config: ConfigDict) -> int:
    """Returns the first or last of `columns`, whichever contains the labels."""
    if config.data.label_column in ("first", "last"):
        return columns[0 if config.data.label_column == "first" else -1]
    candidates: dict[int, set[str]] = {columns[0]: set(), columns[-1]: set()}
    for _, line in _iterate_data_lines(table, first_row, []):
        cells = line.split(table.delimiter)
        for column, values in candidates.items():
            values.update(normalize_name(cell.strip().strip('"')) for cell in cells[column : column + 1])
    text_columns = [column for column, values in candidates.items() if not any(map(_NUMBER.fullmatch, values))]
    int_columns = [column for column, values in candidates.items() if len(values) > 1 and all(map(str.isdigit, values))]
    if len(matches := text_columns or int_columns) == 1:
        return matches[0]
    raise UserError(f"{table.path} has an unnamed label column; set data.label_column to first or last.")


def _iterate_data_lines(table: Table, first_row: Row, header: list[str]) -> Iterator[tuple[int, str]]:
    """Yields (line number, line), skipping blank lines, comments and the repeated headers of concatenated files."""
    padding = f' \t\n\xa0"{table.delimiter}'
    last_column = next(filter(None, reversed(header)), None)
    for line_number, line in enumerate(table.iterate_lines(), 1):
        if line_number < first_row.line_number or table.delimiter not in line.strip(padding):
            continue
        if last_column and line.rstrip(padding).endswith(last_column) and parse_cells(line, table.delimiter) == header:
            continue
        yield line_number, line if table.delimiter == "," else _DECIMAL_COMMA.sub(".", line)


def _parse_chunk(
    chunk: Sequence[tuple[int, str]], delimiter: str, column_count: int, pixel_columns: list[int]
) -> tuple[np.ndarray, dict[int | None, list[str]], dict[int, str]]:
    """Returns (pixel values, cells by non-pixel column, error by row index)."""
    text_columns = sorted(set(range(column_count)) - set(pixel_columns))
    # np.loadtxt is several times faster than the csv module, but rejects the entire chunk if one cell is invalid.
    if pixel_columns == list(range(pixel_columns[0], pixel_columns[-1] + 1)):
        fields: list[tuple] = [(str(column), object) for column in text_columns]
        fields.insert(pixel_columns[0], ("pixels", np.float32, (len(pixel_columns),)))
        with contextlib.suppress(ValueError):
            rows = np.loadtxt([line for _, line in chunk], fields, None, delimiter, quotechar='"', ndmin=1)
            if len(rows) == len(chunk) and np.isfinite(values := rows["pixels"]).all():
                return values, {column: [cell.strip(' "') for cell in rows[str(column)]] for column in text_columns}, {}
    values, errors = np.zeros((len(chunk), len(pixel_columns)), np.float32), {}
    texts: dict[int | None, list[str]] = {column: [] for column in text_columns}
    for row_index, (line_number, line) in enumerate(chunk):
        cells = parse_cells(line, delimiter)
        cells += [""] * (column_count - len(cells))
        for column in text_columns:
            texts[column].append(cells[column])
        if any(cells[column_count:]):
            errors[row_index] = f"too many cells ({len(cells)} on line {line_number}, expected {column_count})"
        elif invalid_cells := [cells[column] for column in pixel_columns if not _NUMBER.fullmatch(cells[column])]:
            errors[row_index] = f"missing or non-numeric pixel value ({invalid_cells[0][:20]!r} on line {line_number})"
        else:
            values[row_index] = [cells[column].replace(",", ".") for column in pixel_columns]
    return values, texts, errors


def _read_labels(path: Path, row_count: int, pixels_path: Path, config: ConfigDict, *, has_header: bool) -> list[str]:
    """Reads one label per row, or all labels from a single row. `has_header` describes the table at `pixels_path`."""
    rows = [row.cells for row in open_tables(path, config.data.encoding)[0].iterate_rows()]
    if len(rows) == 1 and len(rows[0]) == row_count:
        return rows[0]
    for row_index in range(len(rows) - row_count):
        if columns := find_columns("label", rows[row_index], config):
            labels = [cells[columns[0]] if columns[0] < len(cells) else "" for cells in rows[row_index + 1 :]]
            break
    else:
        labels = [next(filter(None, reversed(cells))) for cells in rows]
        preamble, data_labels = labels[:-row_count], labels[-row_count:]
        has_title = all(map(_NUMBER.fullmatch, data_labels)) and not any(map(_NUMBER.fullmatch, preamble))
        # Default column names: R writes x or V1; pandas writes 0, which may be an extra label unless `has_header`.
        if has_title or preamble in (["x"], ["V1"]) or (has_header and preamble == ["0"]):
            labels = data_labels
    if len(labels) != row_count:
        raise UserError(
            f"{path} has {len(labels):,} labels for the {row_count:,} rows of {pixels_path}; expected one label per "
            "row, with the header `label` or no header."
        )
    return labels
