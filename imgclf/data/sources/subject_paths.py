"""Detects subject identifiers in directory and file names."""

import collections
import re
from collections.abc import Iterator, Sequence

from imgclf.data.sources.catalog import Entry, normalize_identifier, search_split, tokenize_name
from imgclf.data.sources.directory_tree import FOLD_NAME, REPETITION_NAME, is_site_name
from imgclf.data.sources.file_index import sample_values
from imgclf.data.sources.subject_columns import INDIVIDUAL_WORDS, SPECIMEN_WORDS

_KEYWORD_SUBJECT = re.compile(
    rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:({INDIVIDUAL_WORDS}|sub|{SPECIMEN_WORDS})[-_ .]?(?:id|no)?)"
    r"(?:[-_ .#]?[A-Za-z]{0,3}\d+|[-_ ]?[A-Z]{1,3}(?![A-Za-z]))"
)
_SPECIMEN_WORD = re.compile(SPECIMEN_WORDS)
# An identifier before the index of a slice or view: `0012_slice3.png`, `10_left.jpeg`.
_INDEXED_NAME = re.compile(
    r"(.*?\d[a-z]?)[-_ ]+(?:(?:slice|slc|frame|tile|patch|view|scan|img|image|z)[-_ ]?\d+|left|right)(?![a-z\d])", re.I
)
# A short code before other fields: `P012_3.png`, `S07_retroflex_3.bmp`. Suffixes of augmented copies are not fields.
_FIELD_SEPARATOR = r"[-_ ](?!(?i:aug|[hv]?flip|rot|mirror|copy|crop|orig|jpe?g|png|\())"
_CODED_NAME = re.compile(r"((?!IMG|DSC|PXL)(?:[A-Z]{1,3}|[ps]|id)\d{1,5})" + _FIELD_SEPARATOR)
_PERSON_NAME = re.compile(r"((?:patient|subject|participant|donor)[-_ ][^\W\d_]+)[-_ ]", re.IGNORECASE)
# The fields up to the first or second code, which has three digits or a letter: `CNV-81630-2`, `OAS1_0042_MR1_7`.
_CODE_FIELDS = r"(?:(?:[A-Za-z]+|\d\d?)[-_ ])*+(?!(?:19|20)\d\d(?:\d{4})?(?!\d))(?=[A-Za-z]*\d)[A-Za-z\d]{2,}+"
_CODE_PREFIXES = [
    re.compile(rf"(?!IMG|DSC|PXL|n\d{{8}}_)({fields}){_FIELD_SEPARATOR}")
    for fields in (_CODE_FIELDS, f"{_CODE_FIELDS}[-_ ]{_CODE_FIELDS}")
]
# Numbered names that are not subjects: years, dates, magnifications, sizes and storage shards.
_NON_SUBJECT_NAME = re.compile(
    r"\D*|(19|20)\d\d([-_.]?\d\d){0,2}|\d+(x\d*|px)|x\d+"
    r"|.*(batch|part|chunk|shard|fold|set|aug|rot|class|type)[-_ ]?\d+",
    re.I,
)
_MIN_COVERAGE = 0.9
_MIN_GROUPS_PER_CLASS = 3
_MIN_COUNTER_GROUPS = 6  # Fewer values such as `day2` or `01` are repetition indices within a class.
_MAX_DISTINCT_FRACTION = 0.75
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


def is_subject_name(name: str) -> bool:
    """Returns whether `name` starts with a subject keyword and an identifier, as `Patient_12` does."""
    return bool(_KEYWORD_SUBJECT.match(name))


def iterate_keyword_subjects(path: str) -> Iterator[str]:
    return (match[0] for match in _KEYWORD_SUBJECT.finditer(path))


def infer_path_groups(entries: Sequence[Entry]) -> list[str]:
    """Returns the subject of each entry, or [] if the paths identify no repeated subjects other than the classes."""
    if groups := _find_keyword_subjects(entries):
        return groups
    return next((groups for groups in _iterate_candidate_groups(entries) if _are_valid_groups(groups, entries)), [])


def _find_keyword_subjects(entries: Sequence[Entry]) -> list[str]:
    """Uses the first identifier in each path that follows a subject keyword, preferring individuals to specimens."""
    names_by_word: dict[str, dict[int, str]] = collections.defaultdict(dict)
    # Paths that differ only in their digits are searched once.
    templates = "\0".join(entry.path for entry in entries).translate(_DIGITS_TO_ZERO).split("\0")
    matching_templates = set(filter(_KEYWORD_SUBJECT.search, set(templates)))
    for index, template in enumerate(templates):
        for match in _KEYWORD_SUBJECT.finditer(entries[index].path) if template in matching_templates else ():
            names_by_word[match[1].lower()].setdefault(index, match[0])
    groups = [""] * len(entries)
    for word in sorted(names_by_word, key=lambda word: bool(_SPECIMEN_WORD.fullmatch(word))):
        names = names_by_word[word]
        pairs = {(normalize_identifier(name), entries[index].label) for index, name in names.items()}
        labels = {label for _, label in pairs}
        is_counter = len({key for key, _ in pairs}) == len(names) or all(
            word in tokenize_name(label) for label in labels
        )
        if not is_counter and len(pairs) > len(labels):
            for index, name in names.items():
                groups[index] = groups[index] or name
    return groups if any(groups) else []


def _iterate_candidate_groups(entries: Sequence[Entry]) -> Iterator[list[str]]:
    """Yields the numbered directories at each depth, then the file name prefixes."""
    directories = [entry.path.rpartition("/")[0] for entry in entries]
    numbered_names = {path: list(filter(_is_numbered_directory, path.split("/"))) for path in set(directories)}
    for depth in range(max(map(len, numbered_names.values()))):
        names = {path: "".join(path_names[depth : depth + 1]) for path, path_names in numbered_names.items()}
        yield [names[path] for path in directories]
    sample = sample_values(entries)
    for pattern in (_INDEXED_NAME, _CODED_NAME, _PERSON_NAME, *_CODE_PREFIXES):
        if 2 * sum(map(bool, _match_file_names(pattern, sample))) < len(sample):
            continue
        groups = _match_file_names(pattern, entries)
        # A counter that restarts in each directory repeats across directories, but not within one.
        if pattern not in _CODE_PREFIXES or (
            len(set(zip(groups, directories, strict=True))) <= _MAX_DISTINCT_FRACTION * len(groups)
            and not all(map(_NON_SUBJECT_NAME.fullmatch, set(groups)))
        ):
            yield groups


def _is_numbered_directory(name: str) -> bool:
    """Returns whether `name` can be a subject ID. A split name needs 3+ digits, as in `Study_Training_001`."""
    is_split = bool(search_split(name)) and not re.search(r"\D(0\d{2,}|\d{3})$", name)
    return not (_NON_SUBJECT_NAME.fullmatch(name) or is_site_name(name) or FOLD_NAME.fullmatch(name) or is_split)


def _match_file_names(pattern: re.Pattern[str], entries: Sequence[Entry]) -> list[str]:
    return [match[1] if (match := pattern.match(entry.path.rpartition("/")[2])) else "" for entry in entries]


def _are_valid_groups(groups: Sequence[str], entries: Sequence[Entry]) -> bool:
    """Returns whether nearly all `entries` have a repeated group, and each class has `_MIN_GROUPS_PER_CLASS`."""
    group_sizes = collections.Counter(filter(None, groups))
    if (
        group_sizes.total() < _MIN_COVERAGE * len(groups)
        or len(group_sizes) > _MAX_DISTINCT_FRACTION * group_sizes.total()
    ):
        return False
    if len(group_sizes) < _MIN_COUNTER_GROUPS and all(
        name.isdigit() or REPETITION_NAME.fullmatch(name) for name in group_sizes
    ):
        return False
    pairs = {(group, entry.label) for group, entry in zip(groups, entries, strict=True) if entry.label}
    return min(collections.Counter(label for _, label in pairs).values(), default=0) >= _MIN_GROUPS_PER_CLASS
