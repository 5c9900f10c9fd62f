"""Detects the table columns that assign splits and cross-validation folds."""

import collections
import re
from collections.abc import Callable
from typing import NamedTuple

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import (
    UNLABELLED,
    is_unlabelled_name,
    map_split_names,
    match_split,
    normalize_name,
    parse_split,
    search_split,
    tokenize_name,
)
from imgclf.data.sources.columns import Columns, find_headers, is_column_disabled, normalize_column_name
from imgclf.errors import UserError
from imgclf.formatting import format_list

_MAX_FOLD_COUNT = 100
_MIN_PARSED_FRACTION = 0.9  # If this fraction of the cells are split names, any other value is an error.
_FOLD_HEADER = re.compile(r"(cv|k|strat(ified)?|val|test)?folds?(id|no|num|number|index|idx)?\d*|cv")
_FLAG_HEADER_WORDS = {"is", "in", "for", "use", "used", "set", "split", "data", "image", "img", "flag"}
_TRUE_VALUES, _FALSE_VALUES = ("1", "true", "yes", "y", "t", "x"), ("0", "false", "no", "n", "f", "")


class SplitColumns(NamedTuple):
    headers: list[str]
    splits: list[str]  # Per row: a split, `UNLABELLED` or "".
    folds: list[str]


def read_split_columns(
    columns: Columns, row_count: int, config: ConfigDict, format_location: Callable[[int], str]
) -> SplitColumns:
    """Uses data.split_column, or else the headers and cells of `columns`. `format_location` names a row by index."""
    headers: list[str] = []
    splits, folds = [""] * row_count, [""] * row_count
    if is_column_disabled("split", config):
        return SplitColumns(headers, splits, folds)
    split_headers = find_headers("split", columns, config)
    if is_configured := bool(config.data.split_column):
        columns = {header: columns[header] for header in split_headers[:1]}

    for header, cells in columns.items():
        if is_configured or _FOLD_HEADER.fullmatch(normalize_column_name(header)):
            fold_by_value = {value: _parse_fold(value) for value in set(cells)}
            if 1 < len(set(fold_by_value.values()) - {""}) <= _MAX_FOLD_COUNT and not _parse_flags({header: cells}):
                headers, folds = [header], [fold_by_value[cell] for cell in cells]
                splits = ["test" if match_split(cell) == "test" else "" for cell in cells]
                break

    candidates = {}
    for header, cells in columns.items():
        is_required = is_configured or normalize_column_name(header) == "split"
        if header in headers or (is_configured and _parse_flags({header: cells})):
            continue
        parsed_splits = _parse_numbered_splits(header, cells, header in split_headers, format_location(0))
        if parsed_splits := parsed_splits or _parse_split_names(
            cells, header in split_headers, is_required, format_location
        ):
            candidates[header] = parsed_splits
    if candidates:
        header = next((header for header in split_headers if header in candidates), next(iter(candidates)))
        if header not in split_headers and any(values != candidates[header] for values in candidates.values()):
            raise UserError(
                f"{format_location(0)}: the columns {format_list(candidates)} define different splits; "
                "set data.split_column to one of them, or to none."
            )
        return SplitColumns([header, *headers], candidates[header], folds)
    if flags := _parse_flags(columns):
        split_by_name = map_split_names(map(_get_flag_name, flags))
        flag_splits = [split_by_name[_get_flag_name(header)] for header in flags]
        default_split = "test" if "train" in flag_splits else "train"
        splits = [
            flag_splits[row.index(True)] if any(row) else default_split for row in zip(*flags.values(), strict=True)
        ]
        headers = [*flags, *headers]
    return SplitColumns(headers, splits, folds)


def is_flag_header(header: str) -> bool:
    """Returns whether `header` can name a Boolean split column, as `is_valid` does and `test_result` does not."""
    return bool(map_split_names([_get_flag_name(header)]))


def _get_flag_name(header: str) -> str:
    return "".join(word for word in tokenize_name(header) if word not in _FLAG_HEADER_WORDS)


def _parse_fold(value: str) -> str:
    value = normalize_name(value)
    return "" if value == "-1" or search_split(value) else value


def _parse_split_names(
    cells: list[str], has_split_header: bool, is_required: bool, format_location: Callable[[int], str]
) -> list[str]:
    """Returns the split of each of `cells`, or [] if they are not split names."""
    value_counts = collections.Counter(cells)
    if len(value_counts) > _MAX_FOLD_COUNT and not is_required:
        return []
    values = list(filter(normalize_name, value_counts))
    # Excludes paths and sentences.
    names = [value for value in values if not re.search(r"[/\\]|\.\w", value) and len(tokenize_name(value)) <= 3]
    split_by_value = dict.fromkeys(values, "") | dict.fromkeys(filter(is_unlabelled_name, names), UNLABELLED)
    split_by_value |= map_split_names(names)
    distinct_splits = set(split_by_value.values()) - {""}
    parsed_count = sum(value_counts[value] for value, split in split_by_value.items() if split)
    is_parsed = parsed_count >= _MIN_PARSED_FRACTION * sum(value_counts[value] for value in split_by_value)
    if not (is_required or (has_split_header and distinct_splits) or (is_parsed and len(distinct_splits) > 1)):
        return []
    for value, split in split_by_value.items():
        if not split:
            parse_split(value, format_location(cells.index(value)))  # Raises UserError: `value` is not a split name.
    return [split_by_value.get(cell, "") for cell in cells]


def _parse_numbered_splits(header: str, cells: list[str], has_split_header: bool, location: str) -> list[str]:
    """Returns the splits of a 0/1 column such as `train_test`. Raises UserError if the numbers are ambiguous."""
    header_splits = list(map(match_split, tokenize_name(header)))
    if not has_split_header and not {"train", "test"} <= set(header_splits):
        return []
    values = [value for value, _ in collections.Counter(cells).most_common()]
    if not 2 <= len(values) <= 3 or not all(map(str.isdigit, values)):
        return []
    if len(values) == 2 and not has_split_header and "validation" not in header_splits:
        return ["train" if cell == values[0] else "test" for cell in cells]
    raise UserError(
        f"{location}: the column {header} contains {format_list(sorted(values))} instead of split names. Replace them "
        f"with train, validation and test; set data.split_column={header!r} to use them as folds; or set it to none."
    )


def _parse_flags(columns: Columns) -> dict[str, list[bool]]:
    """Returns the Boolean split columns that select some rows but not all."""
    flags = {}
    for header in filter(is_flag_header, columns):
        values = [normalize_name(cell).casefold() for cell in columns[header]]
        is_selected = [value in _TRUE_VALUES for value in values]
        if set(values) <= {*_TRUE_VALUES, *_FALSE_VALUES} and len(set(is_selected)) > 1:
            flags[header] = is_selected
    return flags
