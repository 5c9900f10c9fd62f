"""Renders charts as standalone SVG. Templates avoid the import and rendering time of a plotting library."""

import math
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from markupsafe import Markup

from imgclf.formatting import escape_unprintable_text, truncate_text
from imgclf.reporting.rendering import render_template
from imgclf.runs.details import select_spaced_indices

AxisKind = Literal["number", "percent", "integer", "log", "intensity"]

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # The colorblind-safe Okabe–Ito palette.
GREY = "#8a94a0"

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 56, 402, 12, 242
_CHARACTER_WIDTH = 6.8  # An upper estimate of the mean, in pixels.
_MAX_POINTS = 300
_MAX_ANNOTATED_CLASSES = 12  # Larger confusion matrices omit zeros and counts above 999.


@dataclass(frozen=True)
class Axis:
    """A chart axis whose range is `minimum` to `maximum`, extended to the enclosing ticks."""

    title: str
    minimum: float = 0
    maximum: float = 1
    kind: AxisKind = "number"

    @property
    def ticks(self) -> list[float]:
        if self.kind == "intensity":
            return [0, 64, 128, 192, 255]
        if self.kind == "log":
            min_tick_index, max_tick_index = math.floor(math.log10(self.minimum)), math.ceil(math.log10(self.maximum))
            stride = math.ceil((max_tick_index - min_tick_index) / 6)
            return [10.0**exponent for exponent in range(min_tick_index, max_tick_index + stride, stride)]
        span = self.maximum - self.minimum or 1
        magnitude = 10.0 ** math.floor(math.log10(span / 6))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if span / (magnitude * factor) <= 6.001)
        step = max(step, 1) if self.kind == "integer" else step
        min_tick_index = math.floor(self.minimum / step + 1e-9)
        max_tick_index = math.ceil((self.minimum + span) / step - 1e-9)
        return [step * multiple for multiple in range(min_tick_index, max_tick_index + 1)]

    def compute_coordinates(self, values: Sequence[float], start: float, end: float) -> list[float]:
        """Maps `values` to pixel coordinates on an axis drawn from `start` to `end`."""
        ticks = self.ticks
        if self.kind == "integer":
            start += 10  # Offsets the first point from the y axis.
        clipped_values = np.clip([ticks[0], ticks[-1], *values], ticks[0], ticks[-1])
        clipped_values = np.log(clipped_values) if self.kind == "log" else clipped_values
        return np.interp(clipped_values[2:], clipped_values[:2], [start, end]).round(1).tolist()

    def format_ticks(self, start: float, end: float) -> list[tuple[float, str]]:
        """Returns the pixel coordinate and label of each tick, on an axis drawn from `start` to `end`."""
        labels = [f"{100 * tick:g}%" if self.kind == "percent" else f"{tick:g}" for tick in self.ticks]
        return list(zip(self.compute_coordinates(self.ticks, start, end), labels, strict=True))


@dataclass(frozen=True)
class Series:
    """A line of a chart. The legend has one entry per distinct non-empty `name`."""

    name: str
    x: Sequence[float]
    y: Sequence[float]
    color: str = COLORS[0]
    style: Literal["line", "translucent", "dashed", "markers", "line_markers", "band"] = "line"


def render_line_chart(
    title: str,
    x_axis: Axis,
    y_axis: Axis,
    series: Sequence[Series],
    *,
    show_title: bool = False,
    is_square: bool = False,
) -> Markup:
    """Renders `series`. `show_title` draws `title` below the legend, for a chart that is not part of a report."""
    bottom = _TOP + _RIGHT - _LEFT if is_square else _BOTTOM
    legend = _build_legend(series, bottom)
    caption = (
        textwrap.wrap(escape_unprintable_text(title), int((_WIDTH - _LEFT) / _CHARACTER_WIDTH)) if show_title else []
    )
    return render_template(
        "line_chart.svg",
        title=title,
        width=_WIDTH,
        plot={"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": bottom},
        x_axis=x_axis,
        y_axis=y_axis,
        lines=[(line, _compute_points(line, x_axis, y_axis, bottom)) for line in series],
        legend=legend,
        caption=caption,
    )


def render_confusion_chart(title: str, names: Sequence[str], counts: np.ndarray, row_totals: np.ndarray) -> Markup:
    """Renders `counts` with true classes as rows. Opacity increases with a cell's fraction of `row_totals`."""
    labels = [truncate_text(name, 22) for name in names]
    label_width = max(map(_estimate_text_width, labels))
    cell_size = max(15, min(120, 420 // len(names)))
    annotate_all = len(names) <= _MAX_ANNOTATED_CLASSES
    cells = []
    for row_index, column_index in np.argwhere((counts > 0) | annotate_all).tolist():
        sample_count = int(counts[row_index, column_index])
        # The square root keeps small fractions visible.
        opacity = round(0.06 + 0.94 * (sample_count / row_totals[row_index]) ** 0.5, 2) if sample_count else 0
        font_size = round(min(16, cell_size * 0.62, cell_size * 1.45 / len(str(sample_count))), 1)
        cells.append(
            (row_index, column_index, sample_count, opacity, font_size if annotate_all or sample_count < 1000 else 0)
        )
    layout = {"cell_size": cell_size, "label_width": round(label_width), "rotate_labels": label_width >= cell_size - 4}
    return render_template("confusion_chart.svg", title=title, labels=labels, cells=cells, colors=COLORS, **layout)


def render_interval_chart(title: str, rows: Sequence[dict[str, Any]], kind: AxisKind) -> Markup:
    """Renders a forest plot. Each of `rows` has the keys "name", "color", "mean", "bounds" and "trial_values"."""
    values = [value for row in rows for value in (row["mean"], *row["bounds"], *row["trial_values"])]
    axis = Axis(title, min(values), max(values), kind)
    return render_template("interval_chart.svg", title=title, width=_WIDTH, axis=axis, rows=rows)


def _compute_points(series: Series, x_axis: Axis, y_axis: Axis, bottom: int) -> list[tuple[float, float]]:
    points = np.column_stack([series.x, series.y])[np.isfinite(series.y)]
    x, y = points[select_spaced_indices(len(points), _MAX_POINTS)].T.tolist()
    x, y = x_axis.compute_coordinates(x, _LEFT, _RIGHT), y_axis.compute_coordinates(y, bottom, _TOP)
    return list(zip(x, y, strict=True))


def _build_legend(series: Sequence[Series], bottom: int) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    x, y = float(_LEFT), bottom + 60
    for name, line in {line.name: line for line in series if line.name}.items():
        width = 22 + _estimate_text_width(name)
        if x + width > _WIDTH and entries:
            x, y = _LEFT, y + 18
        entries.append({"x": round(x), "y": y, "series": line})
        x += width + 12
    return entries


def _estimate_text_width(text: str) -> float:
    extra_width = sum(0.8 * (unicodedata.east_asian_width(char) in "WF") + 0.3 * char.isupper() for char in text)
    return _CHARACTER_WIDTH * (len(text) + extra_width)
