"""Parses delimited text files and spreadsheets into rows."""

import collections
import csv
import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from imgclf.data.sources.directories import has_image_suffix
from imgclf.errors import UserError

MAX_TABLE_BYTES = 2**30
TEXT_LIST_SUFFIXES = (".txt", ".lst", ".list")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_HEAD_ROW_COUNT = 40
# In order of precedence: if both semicolons and commas are consistent, the commas are decimal separators.
_DELIMITERS = ("\t", ";", ",", "|")
_SUFFIX_DELIMITER = ""  # Splits `path label` after the file suffix, so that both cells can contain spaces.
_PATH_AND_LABEL = re.compile(r"\s*(.+?\.[A-Za-z]\w{1,3})\s+(\S.*?)\s*")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # Its warning about undecodable bytes names no file.


class EmptyTableError(UserError):
    """A table has no rows."""


class Row(NamedTuple):
    line_number: int
    cells: list[str]


class Table(NamedTuple):
    path: Path
    sheet_name: str  # Empty unless the file has multiple non-empty sheets.
    text: str
    delimiter: str
    head: list[Row]  # The first `_HEAD_ROW_COUNT` non-blank rows.

    def iterate_lines(self) -> Iterator[str]:
        return (match[0] for match in _LINE.finditer(self.text))

    def iterate_rows(self, after_line: int = 0) -> Iterator[Row]:
        return (row for row in _parse_rows(self) if row.line_number > after_line)


def is_table(path: Path) -> bool:
    """Excludes text lists, whose suffix does not identify them, and Excel's `~$` lock files."""
    name = path.name.lower()
    return name.removesuffix(".gz").endswith((".csv", ".tsv", *_SPREADSHEET_SUFFIXES)) and not name.startswith("~$")


def open_tables(path: Path, encoding: str) -> list[Table]:
    """Returns one table per non-empty sheet; a text file has one sheet. `encoding` is data.encoding."""
    content = _read_bytes(path)
    if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
        tables = [create_table(path, name, text, ",") for name, text in _convert_sheets(path, content).items()]
    else:
        text = _decode_text(path, content, encoding)
        lines = (match[0] for match in _LINE.finditer(text) if match[0].strip())
        tables = [create_table(path, "", text, _detect_delimiter(list(itertools.islice(lines, _HEAD_ROW_COUNT))))]
    if not (tables := [table for table in tables if table.head]):
        raise EmptyTableError(f"{path} is empty; expected rows of images and labels.")
    return tables if len(tables) > 1 else [tables[0]._replace(sheet_name="")]


def create_table(path: Path, sheet_name: str, text: str, delimiter: str) -> Table:
    table = Table(path, sheet_name, text, delimiter, [])
    return table._replace(head=list(itertools.islice(table.iterate_rows(), _HEAD_ROW_COUNT)))


def parse_cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _read_bytes(path: Path) -> bytes:
    size_error = UserError(f"{path} exceeds the limit of {MAX_TABLE_BYTES // 2**30} GiB per table; use an .npz file.")
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise size_error
        content = io.BytesIO()
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            while block := file.read(2**22):
                if content.tell() + len(block) > MAX_TABLE_BYTES:
                    raise size_error
                content.write(block)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read ({getattr(error, 'strerror', None) or error}).") from None
    return content.getvalue()


def _decode_text(path: Path, content: bytes, encoding: str) -> str:
    from bs4 import UnicodeDammit

    try:
        if encoding or not content:
            text = content.decode(encoding or "utf-8")
        else:
            text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{path} cannot be decoded with data.encoding={encoding} ({error}); correct it.") from None
    if 4 * text.count("\0") > len(text):  # Up to 25% NUL characters can be the padding of a fixed-width export.
        raise UserError(f"{path} is not UTF-8 text; save it as CSV UTF-8, or set data.encoding, as in utf-16-le.")
    return text.removeprefix("\ufeff").replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")


def _convert_sheets(path: Path, content: bytes) -> dict[str, str]:
    """Returns the CSV text of each visible sheet. A vertically merged cell applies to all of its rows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    texts, has_merged_cells = {}, path.suffix.lower() != ".ods"  # calamine omits merged ranges for .ods.
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for metadata in workbook.sheets_metadata:
            if metadata.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=has_merged_cells)
            rows = sheet.to_python(skip_empty_area=False)
            for (first_row, column), (last_row, _) in sheet.merged_cell_ranges if has_merged_cells else ():
                for row in rows[first_row + 1 : last_row + 1]:
                    row[column : column + 1] = rows[first_row][column : column + 1]
            buffer = io.StringIO()
            csv.writer(buffer, lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
            texts[metadata.name] = buffer.getvalue()
    except CalamineError as error:
        raise UserError(f"{path} is not a readable spreadsheet ({error}); save it again as .xlsx or CSV.") from None
    return texts


def _format_cell(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _detect_delimiter(lines: Sequence[str]) -> str:
    delimiter = max(_DELIMITERS, key=lambda delimiter: _score_delimiter(lines, delimiter))
    if not lines or 2 * _score_delimiter(lines, delimiter) >= len(lines):
        return delimiter
    lines = [line.strip() for line in lines]
    paths = [match[1] for line in lines if (match := _PATH_AND_LABEL.fullmatch(line)) and has_image_suffix(match[1])]
    has_constant_width = _score_delimiter(lines, " ") == len(lines)
    if 2 * len(paths) > len(lines) and '"' not in lines[-1]:
        has_spaces = any(" " in path for path in paths) and (len(paths) == len(lines) or len(lines[0].split()) == 2)
        return " " if has_constant_width and not has_spaces else _SUFFIX_DELIMITER
    is_numbered = all(re.match(rf"({line_index}|{line_index + 1}) \S+/", line) for line_index, line in enumerate(lines))
    if has_constant_width and is_numbered and len(lines) > 1:  # `1 cat/a.jpg`, `2 cat/b.jpg`
        return " "
    # Spaces are the default of numpy.savetxt and R's write.table, but also occur in a single column of file names.
    is_space_delimited = 2 * _score_delimiter(lines, " ") > len(lines) and not has_image_suffix(lines[-1])
    return " " if is_space_delimited or len(lines[-1].split()) > 8 else delimiter


def _parse_rows(table: Table) -> Iterator[Row]:
    """Yields the non-blank rows."""
    if table.delimiter == _SUFFIX_DELIMITER:
        for line_number, line in enumerate(table.iterate_lines(), 1):
            if cells := list(match.groups()) if (match := _PATH_AND_LABEL.fullmatch(line)) else line.split():
                yield Row(line_number, cells)
        return
    reader = csv.reader(table.iterate_lines(), delimiter=table.delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            if any(cells := [cell.strip() for cell in raw_cells]):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise UserError(f"{table.path}, line {reader.line_num}: {error}; check its quotation marks.") from None


def _score_delimiter(lines: Sequence[str], delimiter: str) -> int:
    """Returns the maximum number of `lines` that `delimiter` splits into an equal number of cells."""
    line_counts = collections.Counter(len(parse_cells(line, delimiter)) for line in lines if delimiter in line)
    return max((line_count for column_count, line_count in line_counts.items() if column_count > 1), default=0)
