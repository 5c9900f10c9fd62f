from pathlib import Path

import numpy as np
import pytest

from imgclf.formatting import format_percent
from imgclf.reporting.diagnostics import collect_data_warnings, collect_result_warnings
from imgclf.reporting.terminal import format_data_summary, format_inspection_summary, format_result_summary
from imgclf.scoring.metrics import compute_metrics
from imgclf.scoring.predictions import Predictions
from tests.runs import fake_results

HIGH_ACCURACY = [[190, 10], [10, 190]]


def create_metrics(confidence=0.6, group_count=0, **confusions):
    """Returns the metrics of binary predictions, given one confusion matrix per split name."""
    cells = [
        (split, *cell)
        for split, table in confusions.items()
        for cell, sample_count in np.ndenumerate(table)
        for _ in range(sample_count)
    ]
    splits, labels, predicted = map(np.array, zip(*cells, strict=True))
    probabilities = np.where(np.eye(2)[predicted], confidence, 1 - confidence)
    groups = (np.arange(len(labels)) * group_count // len(labels)).astype(str) if group_count else None
    return compute_metrics(
        Predictions(("cat", "dog"), ("",) * len(labels), splits, labels, probabilities, None, groups, groups)
    )


def test_valid_result_has_no_warnings():
    metrics = create_metrics(train=HIGH_ACCURACY, validation=HIGH_ACCURACY, test=HIGH_ACCURACY)
    assert collect_result_warnings(metrics) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"train": HIGH_ACCURACY}, "No images were held out"),
        ({"train": HIGH_ACCURACY, "validation": HIGH_ACCURACY}, "There is no test set"),
        ({"test": [[200, 0], [200, 0]]}, "is no better than the baseline of always predicting “cat”"),
        ({"test": [[200, 0], [200, 0]]}, "Recall is 0 for 1 class: dog"),
        ({"test": [[105, 95], [100, 100]]}, "is not significantly better than the baseline"),
        ({"test": [[200, 0], [0, 0]]}, "All images in this split have the same class"),
        ({"test": [[200, 0], [0, 0]]}, "no images of 1 class: dog"),
        ({"test": [[9, 0], [0, 9]]}, "only 18 images"),
        ({"test": HIGH_ACCURACY, "group_count": 3}, "only 3 groups"),
        ({"test": [[300, 0], [10, 10]]}, "balanced accuracy is 75.0%"),
        ({"train": HIGH_ACCURACY, "test": [[140, 60], [60, 140]]}, "95.0%, which indicates overfitting"),
        ({"validation": HIGH_ACCURACY, "test": [[140, 60], [60, 140]]}, "distribution shift"),
        (
            {"train": HIGH_ACCURACY, "validation": [[186, 14], [14, 186]], "test": [[168, 32], [32, 168]]},
            "distribution shift",
        ),
        ({"test": HIGH_ACCURACY, "holdout": [[140, 60], [60, 140]]}, "your test split is only 70.0%"),
        ({"test": [[140, 60], [60, 140]], "confidence": 0.99}, "overconfident"),
    ],
)
def test_result_summary_includes_warning(options, expected):
    assert expected in format_result_summary(create_metrics(**options), Path("run"))


def test_result_summary_starts_with_accuracy_interval_and_baseline():
    lines = format_result_summary(create_metrics(train=HIGH_ACCURACY, test=[[8, 2], [1, 9]]), Path("run")).splitlines()
    assert lines[0] == (
        "Test accuracy: 85.0% (95% confidence interval 62.1% to 96.8%; 17 of 20 images). "
        "Majority-class baseline: 50.0%."
    )
    assert "“cat” as the positive class: sensitivity 80.0% (44.4% to 97.5%), specificity 90.0% (55.5%" in lines[2]
    assert str(Path("run/report.html")) in lines[-2]
    assert format_result_summary(create_metrics(train=HIGH_ACCURACY), Path("run")).startswith("Training accuracy")


def test_cross_validation_summary_includes_folds_and_holdout():
    dataset, plan = fake_results.create_dataset(), fake_results.create_plan(fold_count=3)
    text = format_result_summary(compute_metrics(fake_results.create_predictions(dataset, plan)), Path("run"))
    assert text.startswith("Cross-validated accuracy")
    assert "Over 3 folds" in text
    assert "Accuracy on your test split" in text
    assert "96 in 3 folds, and 24 held out" in format_data_summary(dataset, plan)


def test_summaries_are_bounded_and_escape_control_characters(tmp_path):
    classes = (fake_results.UNSAFE_NAMES[3], *map(str, range(300)))
    dataset, plan = fake_results.create_dataset(classes, 1505, skipped_count=1000), fake_results.create_plan(1505)
    fake_results.write_inspection_files(tmp_path, dataset, plan)
    for text in (format_data_summary(dataset, plan), format_inspection_summary(tmp_path)):
        assert text.startswith("1,505 images in 301 classes")
        assert "corrupt0.png: not an image" in text
        assert "and 980 more" in text
        assert len(text.splitlines()) < 80
        assert text.replace("\n", "").isprintable()
        assert r"bell\x07\x1b[2J\nnext\u202e\udce9" in text


def test_inspection_summary_lists_statistics_and_duplicates(tmp_path):
    fake_results.write_inspection_files(tmp_path, fake_results.create_dataset(), fake_results.create_plan())
    lines = format_inspection_summary(tmp_path).splitlines()
    assert lines[2].split() == ["cat", "60", "50.0%", "36", "12", "12"]
    assert "Formats: PNG (119), JPEG (1)." in lines
    assert "  Near-duplicates, labelled cat and dog: cat/0.png and dog/1.png" in lines


def test_data_warnings_report_imbalance_and_small_classes():
    imbalance_warning, small_class_warning = collect_data_warnings(
        {"classes": [{"name": "a", "n": 90}, {"name": "b", "n": 3}]}
    )
    assert "“a” has 90 images and “b” has 3" in imbalance_warning
    assert small_class_warning.endswith(": b.")


def test_format_percent_never_rounds_to_zero_or_hundred():
    actual = [format_percent(fraction) for fraction in (0, 1e-5, 0.99999, 1, None)]
    assert actual == ["0.0%", "<0.1%", ">99.9%", "100.0%", "–"]
