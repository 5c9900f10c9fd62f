"""Prevents a detected subject from leaking across the data's predefined splits."""

from imgclf.data.sources.catalog import Entry
from imgclf.errors import UserError
from imgclf.formatting import format_list

_HELD_OUT_SPLITS = ("validation", "test")
_MAX_EXCLUDED_FRACTION = 0.2


def exclude_overlapping_subjects(entries: list[Entry], source_name: str) -> tuple[list[Entry], list[str]]:
    """Keeps each group only in its last split, in the order train, validation, test. Returns the entries and notes."""
    usable_entries = [entry for entry in entries if not entry.error]
    last_splits = {
        entry.group: entry.split
        for split in _HELD_OUT_SPLITS
        for entry in usable_entries
        if entry.group and entry.split == split
    }

    def is_overlapping(entry: Entry) -> bool:
        return not entry.error and entry.split != last_splits.get(entry.group, entry.split)

    if not (overlapping_entries := list(filter(is_overlapping, usable_entries))):
        return entries, []
    summary = (
        f"{len(overlapping_entries):,} of {len(usable_entries):,} images, whose subjects also occur in the given "
        f"validation or test split ({format_list(dict.fromkeys(entry.group for entry in overlapping_entries), 3)})"
    )
    override_hint = (
        "If the splits number their subjects separately, or the overlap is intended, set data.infer_groups=false."
    )
    if len(overlapping_entries) > _MAX_EXCLUDED_FRACTION * len(usable_entries):
        raise UserError(
            f"The splits of {source_name} have data leakage in {summary}. To split by subject instead, set "
            f"data.split_column=none, or merge the split directories. {override_hint}"
        )
    entries = [
        entry._replace(error=f"its subject is in the {last_splits[entry.group]} split")
        if is_overlapping(entry)
        else entry
        for entry in entries
    ]
    return entries, [f"Excluded {summary}. {override_hint}"]
