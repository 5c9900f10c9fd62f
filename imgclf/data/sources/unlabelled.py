"""Separates unlabelled and placeholder test images from the samples."""

import dataclasses
import re
from collections.abc import Sequence

from imgclf.data.sources.catalog import UNLABELLED, Catalog, Entry, casefold_name

_PLACEHOLDER = re.compile(r"-1|\?+|-|unknown|unk|unlabell?ed|none|null|tbd")


def separate_unlabelled(catalog: Catalog, selected_classes: Sequence[str]) -> Catalog:
    """Moves entries with a placeholder label to `catalog.unlabelled`. `selected_classes` are never placeholders."""
    labels_by_split: dict[str, set[str]] = {"": set(), "train": set(), "validation": set(), "test": set()}
    for split, label in {(entry.split, entry.label) for entry in catalog.entries if not entry.error}:
        labels_by_split[split].add(label)
    training_labels = set(map(casefold_name, labels_by_split[""] | labels_by_split["train"])) - {""}
    placeholders = {("", label) for label in labels_by_split[""] if _is_unsplit_placeholder(label, training_labels)}
    for split in ("validation", "test") if training_labels else ():
        labels = labels_by_split[split]
        unseen_labels = {label for label in labels if casefold_name(label) not in training_labels}
        if len(labels) > 1:
            unseen_labels = {label for label in unseen_labels if _PLACEHOLDER.fullmatch(casefold_name(label))}
        placeholders |= {(split, label) for label in unseen_labels}
    placeholders = {(split, label) for split, label in placeholders if label not in selected_classes}

    entries: list[Entry] = []
    unlabelled_entries = list(catalog.unlabelled)
    for entry in catalog.entries:
        if entry.error == UNLABELLED or (not entry.error and (entry.split, entry.label) in placeholders):
            unlabelled_entries.append(entry._replace(label="", error=""))
        else:  # A missing file must not make the placeholder a class.
            entries.append(entry._replace(label="") if (entry.split, entry.label) in placeholders else entry)
    return dataclasses.replace(catalog, entries=entries, unlabelled=unlabelled_entries)


def _is_unsplit_placeholder(label: str, training_labels: set[str]) -> bool:
    """Returns whether `label` is a placeholder. -1 is a class if `training_labels` are in -1 to 1 or include -2."""
    if label == "-1":
        return len(training_labels) > 2 and not training_labels <= {"-1", "0", "1"} and "-2" not in training_labels
    return len(training_labels) > 2 and casefold_name(label) in ("unlabeled", "unlabelled")
