"""Detects the table columns that contain the labels."""

import collections
import enum
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import MissingLabelsError, normalize_name
from imgclf.data.sources.columns import (
    Columns,
    create_column_error,
    find_headers,
    is_column_disabled,
    is_label_header,
    is_metadata_header,
)
from imgclf.data.sources.split_columns import is_flag_header
from imgclf.data.sources.subject_columns import has_identifier_header, has_subject_header, is_code_column
from imgclf.errors import UserError
from imgclf.formatting import format_list

_MIN_ONE_HOT_FRACTION = 0.9
_MAX_INDICATOR_VALUE_COUNT = 8
_INDICATOR_VALUES = {"1": True, "true": True, "0": False, "false": False, "": False}
_FRACTION = re.compile(r"-?\d*[.,]\d+")
_MAX_FRACTIONAL_CLASSES = 10


class LabelEvidence(enum.IntEnum):
    """The reason for selecting a label column, in ascending order of strength."""

    NONE = 0
    LAST_COLUMN = 1  # No other column remains, but the header suggests metadata or a subject.
    VALUES = 2  # The only categorical column.
    HEADER = 3  # A label header, data.label_column, or one-hot columns.


class LabelColumns(NamedTuple):
    headers: list[str]
    labels: list[str]  # Empty if `evidence` is NONE.
    evidence: LabelEvidence
    candidates: Sequence[str] = ()  # The headers of the categorical columns, if the labels were inferred from values.


def find_declared_labels(columns: Columns, config: ConfigDict) -> LabelColumns | None:
    """Returns the labels of the configured column, a column with a label header, or one-hot columns."""
    if headers := find_headers("label", columns, config):
        return LabelColumns(headers[:1], parse_labels(columns[headers[0]], config), LabelEvidence.HEADER)
    if config.data.label_column:
        return LabelColumns([], [], LabelEvidence.NONE)
    return _find_one_hot_labels(columns)


def infer_labels(columns: Columns, config: ConfigDict) -> LabelColumns:
    """Selects among `columns`, which exclude the path and split columns, by their values."""
    categorical_headers = [
        header for header, cells in columns.items() if _is_categorical_column(cells, len(columns) == 1)
    ]
    categorical_headers = [
        header for header in categorical_headers if is_label_header(header) or not has_identifier_header(header)
    ]
    if len(headers := list(filter(is_label_header, categorical_headers))) == 1:
        return LabelColumns(headers, parse_labels(columns[headers[0]], config), LabelEvidence.VALUES, headers)
    candidates = headers or [
        header
        for header in categorical_headers
        if not (is_metadata_header(header) or _is_subject_column(header, columns[header]))
    ]
    if len(candidates) == 1:
        return LabelColumns(candidates, parse_labels(columns[candidates[0]], config), LabelEvidence.VALUES, candidates)
    if not candidates and len(categorical_headers) == 1 and not is_code_column(columns[categorical_headers[0]]):
        return LabelColumns(
            categorical_headers, parse_labels(columns[categorical_headers[0]], config), LabelEvidence.LAST_COLUMN
        )
    return LabelColumns([], [], LabelEvidence.NONE, candidates)


def parse_labels(cells: Sequence[str], config: ConfigDict) -> list[str]:
    """Returns the labels of `cells`. `NA` is missing, unless in data.classes or among other two-letter codes."""
    labels = {cell: cell if cell in config.data.classes else normalize_name(cell) for cell in set(cells)}
    other_labels = set(labels.values()) - {""}
    if "NA" in labels and "" not in labels and all(re.fullmatch("[A-Z]{2}", label) for label in other_labels):
        labels["NA"] = "NA" if other_labels and other_labels != {"OK", "NG"} else labels["NA"]
    return [labels[cell] for cell in cells]


def create_label_error(
    source_name: object, headers: Sequence[str], candidates: Sequence[str], config: ConfigDict
) -> UserError:
    if is_column_disabled("label", config):
        return UserError(f"data.label_column is none, but the images of {source_name} are not in class directories.")
    if len(candidates) > 1:
        return UserError(
            f"{source_name} has {len(candidates)} possible label columns ({format_list(candidates, 8)}); set "
            f"data.label_column to one of them, as in --config.data.label_column={candidates[0]!r}."
        )
    return MissingLabelsError(str(create_column_error(source_name, "label", headers, config)))


def _is_subject_column(header: str, cells: list[str]) -> bool:
    """Returns whether `cells` are subject IDs. With a `header` such as `animal` or `case`, they can be classes."""
    distinct_count = len(set(cells))
    has_many_values = distinct_count**2 > len(cells) and distinct_count > 3
    if has_subject_header(header):
        return (
            has_many_values or is_code_column(cells) or header.casefold() not in ("animal", "case", "lesion", "group")
        )
    return has_many_values and is_code_column(cells)


def _is_categorical_column(cells: list[str], is_only_column: bool) -> bool:
    values = set(map(normalize_name, set(cells))) - {""}
    if len(values) > _MAX_FRACTIONAL_CLASSES and any(map(_FRACTION.fullmatch, values)):
        return False
    row_count = sum(map(bool, cells))
    return 2 - is_only_column <= len(values) <= 0.75 * row_count and 2 * row_count > len(cells)


def _find_one_hot_labels(columns: Columns) -> LabelColumns | None:
    """Selects the longest run of adjacent 0/1 columns in which nearly every row has exactly one 1."""
    indicators = {header: _parse_indicators(cells) for header, cells in columns.items()}
    runs = [
        list(run) for is_binary, run in itertools.groupby(columns, lambda name: bool(indicators[name])) if is_binary
    ]
    # Up to two unrelated 0/1 columns may be adjacent to the run on each side.
    spans = [
        run[start : len(run) - trim_count]
        for run in runs
        for start in range(3)
        for trim_count in range(min(3, len(run)))
    ]
    best_match, max_one_hot_count = None, 0
    for headers in sorted(spans, key=len, reverse=True):
        if len(headers) < 2 or all(map(is_flag_header, headers)) or all(map(is_metadata_header, headers)):
            continue
        rows = [
            list(itertools.compress(headers, row)) for row in zip(*map(indicators.__getitem__, headers), strict=True)
        ]
        one_hot_count = sum(len(row) == 1 for row in rows)
        is_exclusive = one_hot_count >= _MIN_ONE_HOT_FRACTION * sum(map(bool, rows)) and 3 * one_hot_count > 2 * len(
            rows
        )
        if is_exclusive and one_hot_count > max_one_hot_count:
            best_match = LabelColumns(headers, [", ".join(row) for row in rows], LabelEvidence.HEADER)
            max_one_hot_count = one_hot_count
    return best_match


def _parse_indicators(cells: list[str]) -> list[bool]:
    """Returns [] if over 2 or 10% of `cells` are not 0 or 1. The others, as in a row of totals or units, count as 0."""
    cell_counts = collections.Counter(cells)
    if len(cell_counts) > _MAX_INDICATOR_VALUE_COUNT or not any(cell_counts):
        return []
    values = {cell: _INDICATOR_VALUES.get(normalize_name(cell.replace(",", ".")).casefold()) for cell in cell_counts}
    invalid_count = sum(cell_counts[cell] for cell, value in values.items() if value is None)
    return [bool(values[cell]) for cell in cells] if invalid_count <= min(2, len(cells) // 10) else []
