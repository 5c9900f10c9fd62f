"""The `Catalog` that every reader returns, and the parsing of labels and split names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from imgclf.data.images.decoding import ImageSource
from imgclf.errors import UserError

MAX_IMAGES = 1_000_000
UNLABELLED = "in an unlabelled set"  # The `Entry.error` of an image that belongs in `Catalog.unlabelled`.

_SPLIT_BY_ALIAS = (
    dict.fromkeys(("train", "training", "trn"), "train")
    | dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation")
    | dict.fromkeys(("test", "testing", "tst", "t10k"), "test")
)
_SPLIT_SUFFIX = re.compile(r"(data)?sets?$|data$|(image|img|label|list|file)s?$")
_HELD_OUT_NAME = re.compile(r"(h[eo]ldout|eval(uation)?|p(ublic|rivate)test)(set|data)?")
_TOKEN = re.compile(r"t10k|[^\W\d_]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_INSIGNIFICANT_IN_ID = re.compile(r"(?<=[^\W\d_])[-_ ]+0*(?=\d)|(?<!\d)0+(?=\d)")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,. ]\d{3})+")
_DIGITS = re.compile(r"([0-9]+)")
# Excludes numbers with exactly three digits after the decimal point, which may be a thousands separator.
_DECIMAL = re.compile(r"-?\d+\.(?!\d{3}$)\d*(e[+-]?\d+)?|-?\de[+-]\d\d", re.IGNORECASE)
_NONPRINTING = re.compile(r"[\x00-\x1f\x7f\u200b\ufeff]")


class MissingLabelsError(UserError):
    """A data file has images but no labels."""


class Entry(NamedTuple):
    """One input image. If `source` is None, `error` is not empty."""

    path: str
    label: str
    source: ImageSource | None
    group: str = ""
    split: str = ""
    error: str = ""
    fold: str = ""
    attributes: Mapping[str, str] | None = None  # The cells of the image's table row, by header.


@dataclass
class Layout:
    """Describes how the data was read. An empty field means that the data does not define it."""

    source: str = ""
    labels: str = ""
    splits: str = ""
    groups: str = ""
    exclusions: list[str] = field(default_factory=list)
    unused_tables: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    unused_directories: list[str] = field(default_factory=list)


@dataclass
class Catalog:
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)
    is_manifest: bool = False  # Only manifest labels can combine multiple classes, as in "cat, dog".
    source_name: str = ""  # Replaces data.path in messages and cache keys.
    layout: Layout = field(default_factory=Layout)
    unlabelled: list[Entry] = field(default_factory=list)  # Predicted, but never trained on or scored.


def get_natural_sort_key(text: str) -> tuple[list[str | int], str]:
    """Returns a case-insensitive key that sorts frame2 before frame10."""
    parts: list[str | int] = list(_DIGITS.split(text.casefold().replace("/", "\0")))
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def tokenize_name(name: str) -> list[str]:
    """Returns the lowercase words of a header or file name, without digits: patient and id for `PatientID_2`."""
    return _TOKEN.findall(_CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFKC", name)).casefold())


def casefold_name(name: str) -> str:
    """Returns a key that ignores case and Unicode normalization; macOS stores file names in NFD."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def normalize_identifier(name: str) -> str:
    """Returns a key that also ignores number formatting: `P_007` equals `p7`, and `1,000` equals `1000`."""
    if _GROUPED_DIGITS.fullmatch(name):
        return re.sub(r"\D", "", name)
    return _INSIGNIFICANT_IN_ID.sub("", casefold_name(name))


def match_split(name: str) -> str:
    """Returns the split of which the entire `name` is an alias, or ""."""
    return _SPLIT_BY_ALIAS.get(name.casefold(), "")


def search_split(name: str) -> str:
    """Returns the split whose alias is a token of `name` (`x_train`, `TestImages`), or "" if none or ambiguous."""
    splits = {match_split(_SPLIT_SUFFIX.sub("", token)) for token in tokenize_name(name)} - {""}
    return splits.pop() if len(splits) == 1 else ""


def map_split_names(names: Iterable[str]) -> dict[str, str]:
    """Returns the split of each of `names` that has one. Unlike `search_split`, accepts `holdout` and `eval`."""
    splits = {
        name: split
        for name in names
        if (split := "test" if _HELD_OUT_NAME.fullmatch("".join(tokenize_name(name))) else search_split(name))
    }
    # With two held-out sets, the one that is used during development is the validation set.
    development_names = [name for name in splits if re.match("eval|public", name, re.IGNORECASE)]
    if any(split == "test" and name not in development_names for name, split in splits.items()):
        splits |= dict.fromkeys(development_names, "validation")
    return splits


def is_unlabelled_name(name: str) -> bool:
    """Returns whether `name` denotes images to predict, as `unlabeled` and `seg_pred` do."""
    pattern = r"unlabell?ed|pred(ict(ions?)?)?|inference|submission|unseen|unsorted|unclassified"
    return any(re.fullmatch(pattern, token) for token in tokenize_name(name))


def parse_split(value: str, location: str) -> str:
    if value and not match_split(value):
        raise UserError(f"{location}: invalid split {value!r}; expected train, validation, test or an empty value.")
    return match_split(value)


def normalize_name(value: object) -> str:
    """Converts a label, group or ID to text: 7.0 becomes "7", and missing values such as NaN become ""."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    text = " ".join(_NONPRINTING.sub(" ", text).split())
    if text.isdecimal() and not text.isascii():
        return "".join(str(int(digit)) for digit in text)
    if _DECIMAL.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return "" if value is None or text in ("NA", "N/A", "n/a", "#N/A", "nan", "NaN", "NULL", "<NA>") else text


def check_image_count(image_count: int, source_name: object) -> None:
    if image_count > MAX_IMAGES:
        raise UserError(f"{source_name} exceeds the limit of {MAX_IMAGES:,} images; use a subset.")
