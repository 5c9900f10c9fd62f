"""Formats numbers, names and tables for the terminal and the reports."""

import re
from collections.abc import Iterable, Sequence

UNDEFINED = "–"

# Control characters, bidirectional overrides and surrogates, which can corrupt terminal, HTML or SVG output.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable_text(text: str) -> str:
    """Replaces each unprintable character of `text`, including newlines, with its escape sequence."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def join_lines(*lines: str) -> str:
    """Joins `lines` with newlines, after escaping the unprintable characters in each."""
    return "\n".join(map(escape_unprintable_text, lines))


def truncate_text(text: str, max_length: int) -> str:
    """Returns at most `max_length` characters. Removes the middle, because names often differ in their suffix."""
    text = escape_unprintable_text(text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[max_length // 2 + 1 - max_length :]}"


def format_percent(fraction: float | None) -> str:
    """Formats `fraction` as a percentage with one decimal, without rounding it to 0% or 100%."""
    if fraction is None:
        return UNDEFINED
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_interval(bounds: Sequence[float]) -> str:
    return f"{bounds[0]:.1%} to {bounds[1]:.1%}"


def format_decimal(value: float | None) -> str:
    return UNDEFINED if value is None else f"{value:.3f}"


def format_p_value(value: float | None) -> str:
    if value is None:
        return UNDEFINED
    return "<0.0001" if value < 0.0001 else f"{value:.4f}"


def format_count(item_count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{item_count:,} {noun if item_count == 1 else plural}"


def format_list(names: Iterable[str], max_count: int = 5) -> str:
    """Returns the first `max_count` names, followed by the count of omitted names."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(truncate_text(name, 120) for name in names[:max_count]) + suffix


def format_table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Returns one line per row, with the first column left-aligned and the other columns right-aligned."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [indent + "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]
