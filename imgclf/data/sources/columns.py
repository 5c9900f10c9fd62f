"""Matches table columns to roles by their headers."""

import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import tokenize_name
from imgclf.data.sources.tables import Row
from imgclf.errors import UserError, find_closest_match
from imgclf.formatting import format_list

type Columns = dict[str, list[str]]  # Cells by header.

NO_COLUMN = "none"  # The value of data.label_column or data.split_column that disables the column.

_PATH_TOKENS = ("file", "image", "img", "photo", "picture")
_GROUP_TOKENS = ("patient", "subject", "participant", "speaker", "lesion", "video", "group")
# The normalized headers that define a role regardless of the values, in order of precedence.
COLUMN_NAMES = {
    "path": (
        *(stem + suffix for suffix in ("path", "filename", "file", "name") for stem in ("", "relative", *_PATH_TOKENS)),
        *(stem + suffix for suffix in ("", "s", "id") for stem in _PATH_TOKENS),
        *("fname", "paths", "filenames", "id"),
    ),
    "label": (
        *("label", "labels", "labelname", "class", "classname", "classlabel", "category", "target"),
        *("diagnosis", "dx", "species", "classid", "labelid", "y"),
    ),
    "group": tuple(stem + suffix for stem in _GROUP_TOKENS for suffix in ("", "id")),
    "split": ("split", "set", "subset", "partition"),
}
# Words in the headers of measurements, counters and acquisition metadata, which are neither labels nor subjects.
_METADATA_WORD = re.compile(
    r"age|sex|gender|weight|bmi|height|width|size|bytes|area|depth|channel|resolution|format|extension|mode|[xywh]"
    r"|[xy]m(in|ax)|bbox|roi|lat(itude)?|lon(gitude)?|date|time(stamp)?|year|month|day|week|hour|count|score|confidence"
    r"|index|unnamed|row|slice|frame|tile|patch|visit|view|side|laterality|magnification|site|hospital|cent(er|re)"
    r"|scanner|camera|device|source|url|licen[cs]e|author|annotator|rater|reader|comment|note|remark|description"
    r"|caption|batch|fold|mask|path|director(y|ies)|folder|country|city|location|locali[sz]ation"
)
_LABEL_WORD = re.compile(
    r"label|class(es|ification)?|categor(y|ies)|target|diagnos[ie]s|dx|species|finding|truth|outcome|pathology"
)


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def is_metadata_header(header: str) -> bool:
    return _has_word(header, _METADATA_WORD)


def is_label_header(header: str) -> bool:
    return _has_word(header, _LABEL_WORD)


def is_column_disabled(role: str, config: ConfigDict) -> bool:
    return config.data[f"{role}_column"].casefold() == NO_COLUMN


def find_columns(role: str, header: Sequence[str], config: ConfigDict) -> list[int]:
    """Returns the indices of the columns that match `role`, a key of `COLUMN_NAMES`, in order of precedence."""
    configured_name = config.data[f"{role}_column"]
    if configured_name and configured_name in header:
        return [header.index(configured_name)]
    names = list(map(normalize_column_name, header))
    aliases = dict.fromkeys([normalize_column_name(configured_name)] if configured_name else COLUMN_NAMES[role])
    if "x" in names and not configured_name:
        aliases.pop("y", None)  # A coordinate.
    return [column for alias in aliases if alias in names for column, name in enumerate(names) if name == alias]


def find_headers(role: str, columns: Columns, config: ConfigDict) -> list[str]:
    """Returns the headers of the columns that `find_columns` selects."""
    headers = list(columns)
    return [headers[column] for column in find_columns(role, headers, config)]


def create_columns(header: Sequence[str], rows: Sequence[Row]) -> Columns:
    """Names a column with an empty or repeated header `column N`, and omits it if it is also empty."""
    columns: Columns = {}
    for column, name in enumerate(header):
        cells = [row.cells[column] if column < len(row.cells) else "" for row in rows]
        if name or any(cells):
            columns[name if name and name not in columns else f"column {column + 1}"] = cells
    return columns


def omit_columns(columns: Columns, headers: Sequence[str]) -> Columns:
    return {header: cells for header, cells in columns.items() if header not in headers}


def format_columns(headers: Sequence[str]) -> str:
    names = format_list(header.removeprefix("column ") for header in headers)
    return f"the column{'s' * (len(headers) > 1)} {names}" if headers else ""


def create_column_error(source_name: object, role: str, header: Sequence[str], config: ConfigDict) -> UserError:
    names = [name for name in header if name] or ["none"]
    if configured_name := config.data[f"{role}_column"]:
        suggestion = find_closest_match(configured_name, names)
        return UserError(
            f"{source_name} has no column {configured_name} (data.{role}_column). Did you mean {suggestion}?"
        )
    return UserError(
        f"{source_name} has no recognized {role} column; its columns are {format_list(names, 8)}. "
        f"Rename a column to `{role}`, or set data.{role}_column."
    )


def _has_word(header: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word) or pattern.fullmatch(word.removesuffix("s")) for word in tokenize_name(header))
