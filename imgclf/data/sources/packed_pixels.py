"""Reads tables that store all pixel values of an image in one cell, as FER2013 does."""

import re

import numpy as np
from ml_collections import ConfigDict

from imgclf.data.sources.arrays import convert_to_images, create_array_entries
from imgclf.data.sources.catalog import Catalog, check_image_count
from imgclf.data.sources.columns import create_columns
from imgclf.data.sources.pixel_tables import annotate_entries
from imgclf.data.sources.tables import Row, Table

_PACKED_CELL = re.compile(r"\[?\s*(?:[\d.e+-]++[\s,]++){15,}+[\d.e+-]*+\s*\]?")
_SEPARATORS = str.maketrans("[],", "   ")


def has_packed_pixels(table: Table) -> bool:
    return 2 * sum(_find_pixel_column(row) is not None for row in table.head) >= len(table.head)


def read_packed_pixels(table: Table, config: ConfigDict, require_labels: bool) -> Catalog:
    first_index = next(row_index for row_index, row in enumerate(table.head) if _find_pixel_column(row) is not None)
    first_row = table.head[first_index]
    header = table.head[first_index - 1].cells if first_index else []
    header = header + [""] * (len(first_row.cells) - len(header))
    rows = [row for row in table.iterate_rows(first_row.line_number - 1) if row.cells != header]
    check_image_count(len(rows), table.path)
    columns = create_columns(header, rows)
    pixel_header = next(name for name, cells in columns.items() if _PACKED_CELL.fullmatch(cells[0]))
    values, errors = _parse_pixels(columns.pop(pixel_header), rows)
    images = convert_to_images(values, str(table.path), config)
    entries = create_array_entries(table.path.name, images)
    for row_index, error in errors.items():
        entries[row_index] = entries[row_index]._replace(source=None, error=error)
    return annotate_entries(table.path, entries, columns, config) if require_labels else Catalog(entries)


def _find_pixel_column(row: Row) -> int | None:
    return next((column for column, cell in enumerate(row.cells) if _PACKED_CELL.fullmatch(cell)), None)


def _parse_pixels(cells: list[str], rows: list[Row]) -> tuple[np.ndarray, dict[int, str]]:
    """Returns (one row of values per cell, error by row index). The median cell defines the number of values."""
    value_counts = sorted(len(cell.translate(_SEPARATORS).split()) for cell in cells[:99])
    values, errors = np.zeros((len(cells), value_counts[len(value_counts) // 2]), np.float32), {}
    for row_index, cell in enumerate(cells):
        try:
            values[row_index] = np.fromstring(cell.translate(_SEPARATORS), np.float32, sep=" ").reshape(values.shape[1])
        except ValueError:
            errors[row_index] = f"missing or non-numeric pixel value (line {rows[row_index].line_number})"
    return values, errors
