from xml.etree import ElementTree

import numpy as np
import pytest

from imgclf.reporting.charts import Axis, Series, render_confusion_chart, render_line_chart
from imgclf.reporting.figures import render_training_figures


def find_elements(chart, tag):
    return ElementTree.fromstring(chart).findall(f".//{{*}}{tag}")


def test_axis_ticks_are_bounded_and_span_range():
    rng = np.random.default_rng(0)
    for _ in range(300):
        low, high = sorted(10 ** rng.uniform(-6, 6, 2))
        ticks = Axis("", low, high, rng.choice(["number", "integer", "log"])).ticks
        assert 2 <= len(ticks) <= 8
        assert ticks[0] <= low * 1.000001
        assert ticks[-1] >= high * 0.999999


def test_point_coordinates_match_tick_coordinates():
    chart = render_line_chart("", Axis("", 0, 50), Axis("", 0.001, 1, "log"), [Series("", [30], [0.01])])
    (marker,), ticks = find_elements(chart, "circle"), {text.text: text for text in find_elements(chart, "text")}
    assert (marker.get("cx"), marker.get("cy")) == (ticks["30"].get("x"), ticks["0.01"].get("y"))
    assert float(ticks["1"].get("y")) < float(ticks["0.01"].get("y"))


def test_confusion_chart_has_true_classes_as_rows():
    chart = render_confusion_chart("", ["cat", "dog"], np.array([[5, 7], [0, 9]]), np.array([12, 9]))
    cells = {cell.findtext("{*}text"): cell for cell in find_elements(chart, "g")}
    x, y = np.transpose([cells[cell_text].get("transform")[10:-1].split() for cell_text in "579"])
    assert (y[1], x[1]) == (y[0], x[2])
    assert cells["7"].findtext("{*}title") == "cat predicted as dog: 7"


@pytest.mark.parametrize("losses", [["0"], ["nan", "inf"], ["1e9", "0.5", "0.1", "0"], ["0.5"] * 5000])
def test_training_figures_handle_extreme_histories(losses):
    history = [{"epoch": str(epoch), "loss": loss, "accuracy": "1"} for epoch, loss in enumerate(losses, 1)]
    figures = render_training_figures(history, len(losses))
    assert list(figures) == ["loss", "accuracy"]
    for chart in figures.values():
        assert len(find_elements(chart, "polyline")) == 1
        assert "nan" not in chart
        assert len(chart) < 10_000
