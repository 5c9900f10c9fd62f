"""Formats `Dataset.statistics` for the terminal and the reports."""

from collections.abc import Mapping
from typing import Any

from imgclf.formatting import format_list, truncate_text

_TITLES = {"sizes": "Sizes", "modes": "Modes", "formats": "Formats", "multi_page": "Pages in multi-page files"}


def format_dataset_statistics(statistics: Mapping[str, Any]) -> dict[str, str]:
    """Returns the most frequent image sizes, modes, formats and page counts, keyed by display title."""
    return {
        title: format_list(f"{value} ({image_count:,})" for value, image_count in statistics[key].items())
        for key, title in _TITLES.items()
        if statistics[key]
    }


def format_duplicate_kind(pair: Mapping[str, Any]) -> str:
    """Returns the kind of a `pair` from `statistics["copies"]`, followed by its labels if they conflict."""
    kind = "Near-duplicates" if pair["kind"] == "near" else "Duplicates"
    first_label, second_label = pair["labels"]
    return (
        kind
        if first_label == second_label
        else f"{kind}, labelled {truncate_text(first_label, 40)} and {truncate_text(second_label, 40)}"
    )
