"""Detects the table columns that identify subjects, and combines them into groups."""

import collections
import math
import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import normalize_identifier, normalize_name, tokenize_name
from imgclf.data.sources.columns import (
    Columns,
    create_column_error,
    find_headers,
    is_label_header,
    is_metadata_header,
    normalize_column_name,
)

# Regular expressions for individuals, and for specimens and recordings, whose numbering may restart per individual.
INDIVIDUAL_WORDS = (
    "patient|patiente|paciente|paziente|pat|pt|pid|mrn|subject|subj|participant|proband|person|volunteer|speaker|donor"
    "|individual|animal|mouse|rat"
)
SPECIMEN_WORDS = "case|study|exam|accession|lesion|specimen|biopsy|slide|wsi|series|video|vid|clip|recording"
_IDENTIFIER_WORDS = "id|ids|identifier|uid|uuid|guid|no|nr|num|number|code|key|barcode"
_HEADER_TEMPLATE = (
    rf"(anon(ymi[sz]ed)?|unique|orig(inal)?|source)?({{}})(instance|name|tag|file|path|{_IDENTIFIER_WORDS})*"
)
_INDIVIDUAL_HEADER = re.compile(
    _HEADER_TEMPLATE.format(INDIVIDUAL_WORDS + "|medicalrecord|hospitaln(o|umber)|.+(patient|subject|participant)id")
)
_SPECIMEN_HEADER = re.compile(
    _HEADER_TEMPLATE.format(SPECIMEN_WORDS + "|user|encounter|(source|orig(inal)?|parent)(image|photo|file)")
)
_CODE = re.compile(r"(?=.*\d)(?=.*[^\W\d])[\w.:/-]+")
_QUANTITY = re.compile(
    r"-?\d*[.,]\d+|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?|\d\d?:\d\d.*|\d+ ?(x\d*|[mcu]m|[ym])", re.I
)
_MIN_GROUP_COUNT = 4
_SUFFICIENT_GROUP_COUNT = 20
_MAX_MERGE_FACTOR = 5
_MAX_NAME_LENGTH = 30


def has_subject_header(header: str) -> bool:
    name = normalize_column_name(header)
    return bool(_INDIVIDUAL_HEADER.fullmatch(name) or _SPECIMEN_HEADER.fullmatch(name)) or name == "group"


def has_identifier_header(header: str) -> bool:
    has_identifier_word = any(re.fullmatch(_IDENTIFIER_WORDS, word) for word in tokenize_name(header)[-1:])
    return has_identifier_word or "#" in header or bool(re.fullmatch("[A-Z]{1,2}ID", header))


def is_code_column(cells: Sequence[str]) -> bool:
    """Returns whether nearly all values combine letters and digits, as P12 does."""
    values = set(cells) - {""}
    return sum(bool(_CODE.fullmatch(value)) for value in values) > 0.9 * len(values)


def read_subject_columns(
    columns: Columns, reserved_headers: Sequence[str], labels: Sequence[str], config: ConfigDict, source_name: object
) -> tuple[list[str], list[str]]:
    """Returns (headers, group of each row). Rows with an equal value in any of the columns share a group."""
    group_headers = find_headers("group", columns, config)
    if config.data.group_column:
        if not group_headers:
            raise create_column_error(source_name, "group", list(columns), config)
        return group_headers[:1], _normalize_cells(columns[group_headers[0]])
    candidates = {
        header: _normalize_cells(cells)
        for header, cells in columns.items()
        if config.data.infer_groups and header not in reserved_headers
    }
    ranks = {
        header: _rank_column(header, values, labels, header in group_headers) for header, values in candidates.items()
    }
    headers: list[str] = []
    groups = [""] * len(labels)
    for header in sorted(
        filter(ranks.__getitem__, ranks), key=lambda header: (-ranks[header], header not in group_headers)
    ):
        if not headers:
            headers, groups = [header], candidates[header]
        elif normalize_column_name(header) != "group":  # If a subject column exists, `group` is a treatment group.
            merged_groups = _merge_groups(groups, candidates[header], header)
            # A counter within each subject (lesion 1, 2) or a cohort would connect most of the subjects.
            group_count = len(set(groups) - {""})
            if len(set(merged_groups) - {""}) >= max(
                min(group_count, _MIN_GROUP_COUNT), group_count / _MAX_MERGE_FACTOR
            ):
                headers, groups = [*headers, header], merged_groups
    return headers, groups


def _normalize_cells(cells: Sequence[str]) -> list[str]:
    names = {cell: normalize_name(cell) for cell in set(cells)}
    return [names[cell] for cell in cells]


def _rank_column(header: str, values: list[str], labels: Sequence[str], has_group_header: bool) -> int:
    """Returns 0 if the column does not identify subjects, and otherwise its precedence."""
    name = normalize_column_name(header)
    distinct_values = set(values) - {""}
    if not distinct_values or values == labels:
        return 0
    pairs = {(value, label) for value, label in zip(values, labels, strict=True) if value and label}
    is_class_alias = len(pairs) == len({label for _, label in pairs}) > 1
    if name in ("group", "groupid"):
        return 0 if is_class_alias else 1
    if is_class_alias and not has_group_header:
        return 0
    # Without `id` in the header, two values are more likely to be a category: case and control, or cat and dog.
    is_explicit = has_group_header or has_identifier_header(header) or is_code_column(values)
    if _INDIVIDUAL_HEADER.fullmatch(name) and (
        name in ("mrn", "pid", "donor") or is_explicit or len(distinct_values) > 2
    ):
        return 4
    if _SPECIMEN_HEADER.fullmatch(name) and (
        has_group_header or len(distinct_values) >= _MIN_GROUP_COUNT - is_explicit
    ):
        return 3
    return 2 if _has_subject_statistics(header, values, labels) else 0


def _has_subject_statistics(header: str, values: list[str], labels: Sequence[str]) -> bool:
    """Requires many repeated values that are codes, have an ID header, or determine the label."""
    value_counts = collections.Counter(filter(None, values))
    min_group_count = max(_MIN_GROUP_COUNT, min(_SUFFICIENT_GROUP_COUNT, math.sqrt(len(values))))
    if (
        len(value_counts) < min_group_count
        or len(value_counts) > 0.9 * value_counts.total()
        or 2 * value_counts.total() < len(values)
    ):
        return False
    if is_metadata_header(header) or is_label_header(header) or 2 * max(value_counts.values()) > value_counts.total():
        return False
    if any(map(_QUANTITY.fullmatch, value_counts)):
        return False
    if has_identifier_header(header) or is_code_column(values):
        return True
    label_counts = collections.Counter(filter(None, labels))
    if len(value_counts) < 3 * len(label_counts) or max(map(len, value_counts)) > _MAX_NAME_LENGTH:
        return False
    first_labels: dict[str, str] = {}
    pairs = [(value, label) for value, label in zip(values, labels, strict=True) if value and label]
    mismatch_count = sum(first_labels.setdefault(value, label) != label for value, label in pairs)
    mismatch_probability = 1 - sum((label_count / label_counts.total()) ** 2 for label_count in label_counts.values())
    expected_count = mismatch_probability * (len(pairs) - len(first_labels))
    return expected_count >= 5 and mismatch_count <= 0.1 * expected_count


def _merge_groups(groups: list[str], values: list[str], header: str) -> list[str]:
    """Returns the connected components of `groups` and `values`, each named after one of its groups."""
    parents: dict[str, str] = {}
    names = {normalize_identifier(group): group for group in dict.fromkeys(groups)}

    def find_root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    row_keys, first_keys = [], dict[str, str]()
    for group, value in zip(groups, values, strict=True):
        name = group or (value and f"{header} {value}")
        names.setdefault(key := normalize_identifier(name), name)
        row_keys.append(key)
        if value:
            parents[find_root(key)] = find_root(first_keys.setdefault(normalize_identifier(value), key))
    return [names[find_root(key)] for key in row_keys]
