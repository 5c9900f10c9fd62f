import dataclasses

import numpy as np
import pytest
from PIL import Image

from imgclf.data.duplicates.thumbnails import create_thumbnail
from imgclf.scoring.shortcuts import detect_shortcuts
from tests.runs import fake_results


def create_dataset(images, **fields):
    """Labels alternate between two classes, and every image has the same size and format, unless `fields` differ."""
    defaults = {
        "thumbnails": np.array([create_thumbnail(Image.fromarray(image.astype(np.uint8))) for image in images]),
        "source_sizes": np.full((len(images), 2), 32),
        "source_formats": np.full(len(images), "PNG"),
    }
    return dataclasses.replace(fake_results.create_dataset(sample_count=len(images)), **defaults | fields)


def list_properties(dataset):
    return {shortcut["property"] for shortcut in detect_shortcuts(dataset)}


@pytest.fixture
def images():
    return np.random.default_rng(0).integers(0, 200, (80, 32, 32))


def test_size_aspect_ratio_and_format_are_detected_separately(images):
    labels, sides = np.arange(80) % 2, np.random.default_rng(1).integers(100, 200, 80)
    square_sizes = np.column_stack([sides + 200 * labels] * 2)
    assert list_properties(create_dataset(images, source_sizes=square_sizes)) == {"image_size"}
    assert "aspect_ratio" in list_properties(create_dataset(images, source_sizes=np.c_[sides, sides + 9 * labels]))
    formats = np.array(["PNG", "JPEG"])[labels]
    formats[:8:2] = "JPEG"
    (shortcut,) = detect_shortcuts(create_dataset(images, source_formats=formats))
    assert (shortcut["property"], shortcut["balanced_accuracy"]) == ("file_format", pytest.approx((36 / 40 + 1) / 2))


def test_border_shortcut_ignores_center_pixels(images):
    images[::2, 4:-4, 4:-4] += 50
    assert list_properties(create_dataset(images)) == set()
    images[::2, :2] = 255
    assert list_properties(create_dataset(images)) == {"border"}


def test_size_that_identifies_subjects_is_not_reported(images):
    subject_ids = np.arange(80) // 4
    labels = np.random.default_rng(2).permutation(np.arange(20) % 2)[subject_ids]
    dataset = create_dataset(images, labels=labels, source_sizes=np.column_stack([100 + subject_ids] * 2))
    assert list_properties(dataset) == {"image_size"}
    assert list_properties(dataclasses.replace(dataset, cluster_ids=subject_ids)) == set()


@pytest.mark.parametrize(("sample_count", "class_sizes"), [(16, [8, 8]), (40, [20, 20]), (80, [74, 6])])
def test_false_positive_rate_is_low_for_random_labels(images, sample_count, class_sizes):
    rng, dataset = np.random.default_rng(3), create_dataset(images[:sample_count])
    detection_count = 0
    for _ in range(50):
        labels, sizes = rng.permutation(np.repeat([0, 1], class_sizes)), rng.integers(50, 500, (sample_count, 2))
        detection_count += bool(detect_shortcuts(dataclasses.replace(dataset, labels=labels, source_sizes=sizes)))
    assert detection_count <= 1
