"""CSV reading and writing with protection against formula injection, and atomic file writes."""

import contextlib
import csv
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from imgclf.errors import UserError

# Matches leading apostrophes too, so that text which already has the escape prefix is preserved by a round trip.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_FLOAT_FORMAT = "%.8g"


def write_table(path: Path | None, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Streams `rows` to `path`, or to standard output if `path` is None.

    A cell is a string, a number, None (an empty cell), or a float array, which is written as one column per element.
    """
    with contextlib.nullcontext(sys.stdout) if path is None else open_atomic_writer(path) as stream:
        for row in itertools.chain([header], rows):
            stream.write(",".join(map(_format_cell, row)) + "\n")


def read_table(path: Path) -> Iterator[dict[str, str]]:
    """Yields the rows of a file written by `write_table` as dictionaries, with formula escaping removed."""
    with path.open(encoding="utf-8", newline="") as stream:
        rows = ([_unescape_cell(cell) for cell in row] for row in csv.reader(stream))
        header = next(rows, [])
        for row in rows:
            yield dict(zip(header, row, strict=True))


@contextlib.contextmanager
def open_atomic_writer(path: Path) -> Iterator[TextIO]:
    """Opens a temporary UTF-8 file that atomically replaces `path` if the block exits without an exception."""
    is_special = path.exists() and not path.is_file()  # Devices and pipes are written directly.
    target_path = path.resolve()
    write_path = path if is_special else target_path.with_name(f".{target_path.name}.{os.urandom(4).hex()}.tmp")
    try:
        stream = write_path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}); use a file path in a writable directory.") from None
    try:
        with stream:
            yield stream
        if not is_special:
            write_path.replace(target_path)
    finally:
        if not is_special:
            write_path.unlink(missing_ok=True)


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        text = "'" + value if _is_formula(value) else value
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
    if isinstance(value, np.ndarray):
        # Formatting the array in one operation is several times faster than the csv module.
        return ",".join([_FLOAT_FORMAT] * len(value)) % tuple(value.tolist())
    if isinstance(value, float | np.floating):
        return _FLOAT_FORMAT % value
    return "" if value is None else str(value)


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _SIGNED_NUMBER.fullmatch(text)


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell
