"""Resolves the class, group and split of each entry, and checks the fraction of skipped inputs."""

import collections
import re
import unicodedata
from collections.abc import Sequence

from ml_collections import ConfigDict

from imgclf.data.dataset import CLASS_NOT_SELECTED, SkippedInput
from imgclf.data.sources.catalog import Catalog, Entry, get_natural_sort_key, normalize_identifier, normalize_name
from imgclf.errors import UserError, find_closest_match
from imgclf.formatting import format_list

MAX_CLASSES = 2_000

_DUPLICATE_ENTRY = "listed more than once"
_LABEL_SEPARATOR = re.compile(r"\s*[,;|+&/]\s*|\s+and\s+")
# Distinct classes can differ only in case: the letters A and a, and the genotypes Aa and aa.
_CASE_SENSITIVE_LABEL = re.compile(r"([^\W\d_])\1?|[^\W\d_][\W\d_]{1,2}", re.IGNORECASE)


def resolve_classes(
    catalog: Catalog, selected_classes: Sequence[str], source_name: str
) -> tuple[list[Entry], list[str], list[str]]:
    """Returns (entries, classes, notes). Entries have canonical labels, and an `error` if the label is unusable."""
    canonical_labels = _map_canonical_labels(catalog.entries, selected_classes)
    notes = []
    if merges := [f"{label} as {name}" for label, name in canonical_labels.items() if _normalize_nfc(label) != name]:
        notes.append(f"Merged labels that differ only in case: {format_list(merges)}.")
    labels = set(canonical_labels.values())
    folded_labels = {label.casefold() for label in labels}
    compound_labels = {
        label
        for label in (labels - set(selected_classes) if catalog.is_manifest else ())
        for parts in (_LABEL_SEPARATOR.split(label.casefold()), label.casefold().split())
        if len(parts) > 1 and folded_labels.issuperset(parts)
    }
    all_classes = sorted(labels - compound_labels, key=get_natural_sort_key)
    for label in selected_classes:
        if all_classes and label not in all_classes:
            raise UserError(
                f"data.classes contains {label}, which is not in {source_name}. Did you mean "
                f"{find_closest_match(label, all_classes)}? Available classes: {format_list(all_classes, 10)}."
            )
    classes = list(selected_classes or all_classes)
    if len(classes) > MAX_CLASSES:
        raise UserError(
            f"{source_name} has {len(classes):,} classes ({format_list(classes)}), which exceeds the limit of "
            f"{MAX_CLASSES:,}; check the labels, or select a subset with data.classes."
        )
    label_errors = dict.fromkeys(labels - set(classes), CLASS_NOT_SELECTED)
    label_errors |= dict.fromkeys(compound_labels, "label combines multiple classes") | {"": "no label"}
    entries, seen_keys = [], set()
    for entry in catalog.entries:
        label = canonical_labels.get(entry.label, "")
        key = (entry.path, label, entry.group, entry.split)
        error = label_errors.get(label, _DUPLICATE_ENTRY if key in seen_keys else "")
        seen_keys.add(key)
        error = error if error == CLASS_NOT_SELECTED else entry.error or error
        entries.append(
            entry if (label, error) == (entry.label, entry.error) else entry._replace(label=label, error=error)
        )
    if unselected_classes := sorted({entry.label for entry in entries if entry.error == CLASS_NOT_SELECTED}):
        notes.append(f"Excluded classes that are not in data.classes: {format_list(unselected_classes)}.")
    return entries, classes, notes


def apply_group_pattern(entries: list[Entry], config: ConfigDict, *, require_match: bool) -> list[Entry]:
    """Training sets `require_match`, because an image without a group could leak across splits."""
    if not config.data.group_pattern:
        return entries
    pattern, grouped_entries = re.compile(config.data.group_pattern), []
    for entry in entries:
        group = (match[1] or "") if (match := pattern.search(entry.path)) else ""
        if require_match and not group and not entry.error:
            raise UserError(
                f"data.group_pattern {pattern.pattern} matches no group in {entry.path}; it must match every image."
            )
        grouped_entries.append(entry._replace(group=group or entry.group))
    return grouped_entries


def normalize_group_name(name: str) -> str:
    """Returns a key that is equal for all spellings of one subject: `001`, `1` and `1.0`, or `P0` and `p0`."""
    return normalize_identifier(normalize_name(name) or name)


def normalize_groups(entries: list[Entry]) -> list[Entry]:
    """Merges the spellings of each group into the most frequent, because splitting one group would cause leakage."""
    canonical_groups: dict[str, str] = {}
    group_counts = collections.Counter(entry.group for entry in entries).most_common()
    names = {group: canonical_groups.setdefault(normalize_group_name(group), group) for group, _ in group_counts}
    if len(canonical_groups) == len(names):
        return entries
    return [entry._replace(group=names[entry.group]) for entry in entries]


def apply_test_pattern(entries: list[Entry], config: ConfigDict) -> list[Entry]:
    if not config.split.test_pattern:
        return entries
    pattern = re.compile(config.split.test_pattern)
    usable_paths = [entry.path for entry in entries if not entry.error]
    match_count = sum(bool(pattern.search(path)) for path in usable_paths)
    if usable_paths and match_count in (0, len(usable_paths)):
        raise UserError(
            f"split.test_pattern {pattern.pattern} matches {'all' if match_count else 'none'} of the paths "
            f"({format_list(usable_paths)}); change it, or unset it to sample a random test set."
        )
    return [entry._replace(split="test") if pattern.search(entry.path) else entry for entry in entries]


def check_skipped_fraction(
    usable_entries: Sequence[Entry], skipped_inputs: Sequence[SkippedInput], classes: Sequence[str], source_name: str
) -> str:
    """Returns an error message if a class is empty or over 20% of the inputs are unusable, and "" otherwise."""
    class_set = set(classes)
    failures = [skipped for skipped in skipped_inputs if skipped.reason != _DUPLICATE_ENTRY]
    labelled_failures = [failure for failure in failures if failure.label in class_set]
    unlabelled_failures = [
        failure for failure in failures if failure.label not in class_set and failure.reason != CLASS_NOT_SELECTED
    ]
    for label in sorted(class_set - {entry.label for entry in usable_entries}, key=get_natural_sort_key):
        reasons = _summarize_reasons([failure for failure in labelled_failures if failure.label == label])
        return f"No image of the class {label} is usable ({reasons}); repair them, or omit it from data.classes."
    # An unlabelled input may belong to an unselected class, so it is weighted by the fraction of selected inputs.
    selected_count = len(usable_entries) + len(labelled_failures)
    weight = selected_count / (len(usable_entries) + len(failures) - len(unlabelled_failures)) if selected_count else 1
    if 5 * (len(labelled_failures) + weight * len(unlabelled_failures)) > selected_count + weight * len(
        unlabelled_failures
    ):
        counted_failures = labelled_failures + unlabelled_failures
        return (
            f"{len(counted_failures):,} of the {selected_count + len(unlabelled_failures):,} inputs in {source_name} "
            f"are unusable, which exceeds 20% ({_summarize_reasons(counted_failures)}); repair or remove them."
        )
    return ""


def _summarize_reasons(skipped_inputs: Sequence[SkippedInput]) -> str:
    paths_by_reason = collections.defaultdict(list)
    for skipped in skipped_inputs:
        paths_by_reason[skipped.reason.partition(" (")[0]].append(skipped.path)
    most_common = sorted(paths_by_reason.items(), key=lambda item: -len(item[1]))[:3]
    return "; ".join(f"{reason}: {format_list(paths, 2)}" for reason, paths in most_common)


def _map_canonical_labels(entries: Sequence[Entry], selected_classes: Sequence[str]) -> dict[str, str]:
    """Maps each label to its spelling in `selected_classes`, or else to its most frequent spelling."""

    def fold_case(label: str) -> str:
        return label if _CASE_SENSITIVE_LABEL.fullmatch(label := _normalize_nfc(label)) else label.casefold()

    label_counts = collections.Counter(entry.label for entry in entries if entry.label)
    spellings = [*selected_classes, *(_normalize_nfc(label) for label, _ in label_counts.most_common())]
    canonical_labels = {fold_case(label): label for label in reversed(spellings)}
    return {label: label if label in selected_classes else canonical_labels[fold_case(label)] for label in label_counts}


def _normalize_nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores file names in decomposed form (NFD).
