"""Summarizes how a dataset was read."""

import collections
from collections.abc import Sequence

from ml_collections import ConfigDict

from imgclf.data.dataset import SkippedInput
from imgclf.data.sources.catalog import Catalog, Entry
from imgclf.formatting import format_count, format_list

_MAX_UNUSED_NAMES = 20


def describe_layout(
    catalog: Catalog, samples: Sequence[Entry], skipped_inputs: Sequence[SkippedInput], config: ConfigDict
) -> tuple[str, ...]:
    """Returns `Name: value` lines. Exclusions and unused inputs have a line only if there are any."""
    layout = catalog.layout
    split_counts = collections.Counter(entry.split for entry in samples)
    split_sizes = [
        f"{split_counts[split]:,} {split}" for split in ("train", "validation", "test") if split_counts[split]
    ]
    if fold_count := len({entry.fold for entry in samples} - {""}):
        split_sizes.append(format_count(fold_count, "fold"))
    split_origin = " and ".join(filter(None, [layout.splits, config.split.test_pattern and "split.test_pattern"]))
    group_count = len({entry.group for entry in samples} - {""})
    group_origin = "data.group_pattern" if config.data.group_pattern else layout.groups
    no_groups = "none detected" if config.data.infer_groups else "none (data.infer_groups=false)"
    exclusions = [format_count(len(skipped_inputs), "skipped input")] if skipped_inputs else []
    unlabelled_paths = format_list((entry.path for entry in catalog.unlabelled), 2)
    values = {
        "Source": layout.source,
        "Labels": _append_origin(format_count(len({entry.label for entry in samples}), "class"), layout.labels),
        "Splits": _append_origin(", ".join(split_sizes), split_origin) if split_sizes else "none given",
        "Groups": _append_origin(f"{group_count:,}", group_origin) if group_count else no_groups,
        "Unlabelled": unlabelled_paths
        and f"{format_count(len(catalog.unlabelled), 'image')}, not scored ({unlabelled_paths})",
        "Excluded": "; ".join(exclusions + layout.exclusions),
        "Unused tables": format_list(layout.unused_tables, _MAX_UNUSED_NAMES),
        "Unused columns": format_list(layout.unused_columns, _MAX_UNUSED_NAMES),
        "Unused directories": format_list(layout.unused_directories, _MAX_UNUSED_NAMES),
    }
    return tuple(f"{name}: {value}" for name, value in values.items() if value)


def _append_origin(text: str, origin: str) -> str:
    return f"{text}, from {origin}" if origin else text
