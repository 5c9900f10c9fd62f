"""Recognition of augmented copies by their file names."""

import re
from collections.abc import Sequence

import numpy as np

from imgclf.data.duplicates.matching import Match

_EXTENSION = r"(?:jpe?g|png|bmp|tiff?|webp|gif)"
_SEPARATOR = r"[-_. ]+"
_OPERATION = (
    r"(?:(?:[hv]|lr|ud|horizontal(?:ly)?|vertical(?:ly)?|random|rand|gauss(?:ian)?|center|new|de|color)[-_ ]?)?"
    r"(?:aug(?:ment(?:ed|ation)?)?|flip(?:ped|lr|ud|[hvxy]|tb)?|mirror(?:ed)?|rot(?:ated?|ation)?|transposed?"
    r"|crop(?:ped)?|zoom(?:ed)?|scaled|shift(?:ed)?|translated?|shear(?:ed)?|bright(?:ness|er|ened)?|dark(?:er|ened)"
    r"|contrast|gamma|jitter(?:ed)?|nois[ey]|blur(?:red)?|sharpen(?:ed)?|copy)"
)
_PARAMETER = (
    r"(?:\d+(?:deg(?:rees)?)?|\(\d+\)|[hvxy]|lr|ud|tb|c?cw|left|right|up|down|horizontal|vertical|deg(?:rees)?)"
)
# Each pattern captures the name of the source. The first two are those of Roboflow and Augmentor.
_COPY_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(.+?)(?:[-_]{_EXTENSION})*\.rf\.[0-9a-z]{{6,}}",
        rf".*_original_(.+)\.{_EXTENSION}_[0-9a-f-]{{36}}",
        rf"(.+?)(?:[._]{_EXTENSION})?(?:{_SEPARATOR}|(?<=\d)){_OPERATION}\d*(?:deg)?(?:{_SEPARATOR}{_PARAMETER})*",
        rf"(.+?){_SEPARATOR}orig(?:inal)?",
        rf"{_OPERATION}\d*{_SEPARATOR}(?:\d+{_SEPARATOR}(?=[a-z]))?(.+)",
    )
]
_MARKER = re.compile(
    r"\.rf\.|orig|aug|flip|mirror|rot|trans|crop|zoom|scal|sh[aei]|bright|dark|co[np]|gamma|jit|nois|blur"
)
_DATE = re.compile(r"(?<![a-z\d])(?:20\d\d[-_ ]aug[-_ ]\d\d|\d\d?[-_ ]?aug[-_ ]?20\d\d)$")
_MAX_COPY_GROUP_SIZE = 100


def parse_source_name(path: str) -> tuple[str, bool]:
    """Returns the case-folded file name without its extension and augmentation markers, and whether it had a marker."""
    name = path.rpartition("/")[2].casefold()
    name = stem = name.rpartition(".")[0] or name
    if _DATE.search(name):
        return name, False
    while _MARKER.search(name) and (
        match := next(filter(None, (pattern.fullmatch(name) for pattern in _COPY_PATTERNS)), None)
    ):
        name = match[1]
    return name, name != stem


def group_copies_by_name(paths: Sequence[str], labels: Sequence[object]) -> list[list[int]]:
    """Returns the sample indices of each set of files with one label and source name, if any of them has a marker."""
    names = [parse_source_name(path) for path in paths]
    marked_names = {name for name, is_marked in names if is_marked}
    candidates: dict[tuple[object, ...], list[int]] = {}
    for index, (name, _) in enumerate(names):
        if name in marked_names:
            candidates.setdefault((labels[index], name), []).append(index)
    copy_groups: dict[tuple[object, ...], list[int]] = {}
    for key, indices in candidates.items():
        # Several unmarked files of one name are different sources, so each directory is a separate copy group.
        is_repeated = sum(not names[index][1] for index in indices) > 1
        for index in indices:
            copy_groups.setdefault((*key, is_repeated and paths[index].rpartition("/")[0]), []).append(index)
    return [
        indices for indices in copy_groups.values() if len(indices) > 1 and any(names[index][1] for index in indices)
    ]


def match_copy_names(
    paths: Sequence[str], labels: np.ndarray, splits: np.ndarray, content_ids: np.ndarray
) -> tuple[np.ndarray, list[Match]]:
    """Returns the pairs that share a cluster by name, and a match to the highest split for each file in a lower split.

    Equal `content_ids` identify the images that match by content. Numbering can restart in each split, so the matches
    are of kind "augmented" only if most of them are confirmed by content.
    """
    class_sizes = np.bincount(labels)
    pairs = [
        (max(copy_group, key=splits.__getitem__), index)
        for copy_group in group_copies_by_name(paths, labels.tolist())
        # In cat_aug1 ... cat_aug500, the name identifies the class instead of a source.
        if len(copy_group) <= min(class_sizes[labels[copy_group[0]]] / 2, _MAX_COPY_GROUP_SIZE)
        for index in copy_group
    ]
    name_pairs = np.array(pairs, int).reshape(-1, 2)
    spans_splits = np.not_equal(*splits[name_pairs.T])
    if not _is_confirmed_by_content(np.equal(*content_ids[name_pairs[spans_splits].T])):
        # The anchor of a copy group is in another split, so the copy groups are rebuilt within each split.
        return _restrict_to_splits(name_pairs, splits), []
    return name_pairs, [Match(first, second, "augmented") for first, second in name_pairs[spans_splits].tolist()]


def extend_matches_by_name(new_paths: Sequence[str], stored_paths: Sequence[str], matches: np.ndarray) -> np.ndarray:
    """Adds to `matches`, the index in `stored_paths` or -1 for each new path, the files with a common source name.

    A name is used only if it has one source in `stored_paths`, and most such names are confirmed by `matches`.
    """
    stored_names, new_names = ([parse_source_name(path) for path in paths] for paths in (stored_paths, new_paths))
    indices_by_name: dict[str, list[int]] = {}
    for index, (name, _) in enumerate(stored_names):
        indices_by_name.setdefault(name, []).append(index)
    pairs = []
    for index, (name, is_marked) in enumerate(new_names):
        copy_group = indices_by_name.get(name, [])
        if 0 < len(copy_group) <= _MAX_COPY_GROUP_SIZE:
            markers = [stored_names[member][1] for member in copy_group]
            if markers.count(False) + (not is_marked) <= 1:
                pairs.append((index, copy_group[markers.index(min(markers))], matches[index] in copy_group))
    new_indices, stored_indices, is_match = np.array(pairs, int).reshape(-1, 3).T
    name_matches = np.full(len(matches), -1)
    if _is_confirmed_by_content(is_match):
        name_matches[new_indices] = stored_indices
    return np.where(matches >= 0, matches, name_matches)


def _is_confirmed_by_content(is_match: np.ndarray) -> bool:
    """Returns whether more than half of the pairs with equal source names also match by content."""
    return 2 * int(is_match.sum()) > len(is_match)


def _restrict_to_splits(pairs: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Pairs each (anchor, member) pair's member with the first member that has the same anchor and split."""
    anchors, members = pairs.T
    _, first_rows, copy_group_ids = np.unique(3 * anchors + splits[members], return_index=True, return_inverse=True)
    return np.column_stack([members[first_rows[copy_group_ids]], members])
