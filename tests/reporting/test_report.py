import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from markupsafe import escape

from imgclf.data.dataset import Partition, SplitPlan
from imgclf.reporting.diagnostics import collect_result_warnings
from imgclf.reporting.report import write_inspection, write_report
from imgclf.runs.details import write_details
from imgclf.runs.results import read_json, write_json
from tests.runs import fake_results
from tests.runs.fake_results import UNSAFE_NAMES, create_dataset, create_plan

ALL_INDICES, EMPTY = np.arange(120), np.arange(0)


def render_report(run_directory, dataset, plan):
    fake_results.write_run_files(run_directory, dataset, plan)
    write_report(run_directory)
    return (run_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("plan", "split", "title"),
    [
        (create_plan(), "test", "Test accuracy"),
        (create_plan(fold_count=4), "test", "Cross-validated accuracy"),
        (SplitPlan(Partition(ALL_INDICES[:-1], ALL_INDICES[-1:], EMPTY)), "validation", "Validation accuracy"),
        (SplitPlan(Partition(ALL_INDICES, EMPTY, EMPTY)), "train", "Training accuracy"),
    ],
)
def test_report_starts_with_accuracy_and_warnings(tmp_path, plan, split, title):
    result_section = render_report(tmp_path, create_dataset(), plan).partition('<section id="training">')[0]
    metrics = read_json(tmp_path / "metrics.json")
    assert f'<h2>{title}</h2>\n<div class="primary-metric">{metrics[split]["accuracy"]:.1%}<' in result_section
    lower, upper = metrics[split]["accuracy_ci"]
    assert f"95% confidence interval <b>{lower:.1%} to {upper:.1%}</b>" in result_section
    assert collect_result_warnings(metrics)
    for message in (*collect_result_warnings(metrics), *metrics["notes"]):
        assert escape(message) in result_section


def test_figures_are_valid_svg_with_unsafe_class_names(tmp_path):
    page = render_report(tmp_path, create_dataset(UNSAFE_NAMES), create_plan(fold_count=2))
    figures = sorted((tmp_path / "figures").iterdir())
    names = "accuracy confusion coverage folds loss pixels precision_recall reliability roc"
    assert [path.stem for path in figures] == names.split()
    for path in figures:
        assert ElementTree.parse(path).getroot().tag == "{http://www.w3.org/2000/svg}svg"
        assert path.read_text(encoding="utf-8").strip() in page


def test_evaluation_report_omits_training_and_model_sections(tmp_path):
    dataset, plan = create_dataset(), SplitPlan(Partition(EMPTY, EMPTY, ALL_INDICES))
    predictions = fake_results.create_predictions(dataset, plan)
    fake_results.write_inspection_files(tmp_path, dataset, plan)
    write_details(tmp_path, dataset, plan, lambda pixels: pixels, predictions=predictions)
    write_json(tmp_path / "config.json", read_json(tmp_path / "config.json") | {"evaluated_run": "runs/first"})
    write_json(tmp_path / "metrics.json", fake_results.create_metrics(predictions) | {"epochs": None})
    write_report(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "The run runs/first, evaluated on" in page
    assert 'id="training"' not in page
    assert 'id="model"' not in page


def test_report_size_is_bounded(tmp_path):
    def measure_report_size(class_count, sample_count):
        classes, skipped_count = list(map(str, range(class_count))), sample_count // 10
        dataset = create_dataset(classes, sample_count, (4, 4, 1), has_groups=True, skipped_count=skipped_count)
        return len(render_report(tmp_path, dataset, create_plan(sample_count)))

    assert measure_report_size(400, 9000) < 1.1 * measure_report_size(210, 4000) < 1_500_000


def test_reports_render_in_chromium_at_desktop_and_mobile_widths(tmp_path):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not on PATH")
    browser_api = pytest.importorskip("playwright.sync_api")
    unsafe_dataset = create_dataset(UNSAFE_NAMES, has_groups=True, skipped_count=2)
    render_report(tmp_path / "unsafe_names", unsafe_dataset, create_plan(fold_count=3))
    render_report(tmp_path / "binary", create_dataset(UNSAFE_NAMES[3:5]), create_plan())
    render_report(tmp_path / "many_classes", create_dataset(list(map(str, range(200))), 1000), create_plan(1000))
    fake_results.write_inspection_files(tmp_path / "inspection", unsafe_dataset, create_plan())
    write_inspection(tmp_path / "inspection")

    with browser_api.sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))
        for name in ("binary", "many_classes", "inspection", "unsafe_names"):
            page.goto((tmp_path / name / "report.html").as_uri())
            assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
            assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
            assert page.locator("script, [onerror]").count() == 0
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.inner_text("h1") == UNSAFE_NAMES[0]
        assert UNSAFE_NAMES[1] in page.inner_text("#classes")
    assert errors == []
