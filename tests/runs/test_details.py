import base64
import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from imgclf.data.dataset import SkippedInput
from imgclf.runs.details import read_details, select_skipped_inputs, write_details
from imgclf.runs.error_analysis import find_confident_errors, find_likely_label_errors
from imgclf.scoring.predictions import Predictions
from tests.runs.fake_results import create_dataset, create_plan, create_predictions


def decode_data_uri(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))), float)


def create_binary_predictions(splits, label_probabilities, folds=None):
    """Returns binary predictions whose labels are all class 0, with the given probabilities for that class."""
    probabilities = np.column_stack([label_probabilities, 1 - np.array(label_probabilities)])
    row_count = len(splits)
    return Predictions(("a", "b"), ("",) * row_count, np.array(splits), np.zeros(row_count, int), probabilities, folds)


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_inspection_pixel_statistics_are_exact(tmp_path, channel_count):
    dataset = create_dataset(sample_count=150, shape=(90, 100, channel_count))
    write_details(tmp_path, dataset, create_plan(150), lambda pixels: pixels * np.float32(0.3))
    data = read_details(tmp_path, "data")
    assert data["classes"][0] == {"name": "cat", "n": 75, "splits": {"train": 45, "validation": 15, "test": 15}}
    assert (data["pixels"]["sampled"], len(data["pixels"]["channels"])) == (False, min(channel_count, 3))
    for index, channel in enumerate(data["pixels"]["channels"]):
        intensities = np.rint(dataset.pixels[..., index] * np.float32(0.3)).astype(float)
        assert channel["quartiles"] == np.quantile(intensities, [0, 0.25, 0.5, 0.75, 1], method="inverted_cdf").tolist()
        assert channel["mean"] == pytest.approx(intensities.mean())


def test_skipped_duplicate_has_no_thumbnail(tmp_path):
    write_details(tmp_path, create_dataset(), create_plan(), lambda pixels: pixels)
    pair = read_details(tmp_path, "data")["copies"][0]
    assert decode_data_uri(pair["images"][0]).shape == (12, 10, 3)
    assert (pair["second"], pair["images"][1]) == ("skipped.png", None)


def test_run_pixel_statistics_are_subsampled(tmp_path):
    dataset, plan = create_dataset(sample_count=3000), create_plan(3000)
    write_details(tmp_path, dataset, plan, lambda pixels: pixels, predictions=create_predictions(dataset, plan))
    pixels = read_details(tmp_path, "data")["pixels"]
    assert pixels["sampled"]
    assert pixels["channels"][0]["quartiles"] == pytest.approx([0, 64, 128, 192, 255], abs=2)


def test_error_examples_have_matching_thumbnails_and_saliency_maps(tmp_path):
    dataset, plan = create_dataset(), create_plan(fold_count=3)
    dataset = dataclasses.replace(dataset, pixels=np.arange(120, dtype=np.uint8).repeat(256).reshape(120, 16, 16, 1))
    predictions = create_predictions(dataset, plan, logit_margin=0.5)
    # Reversing the rows makes prediction indices differ from dataset indices.
    reversed_rows = {key: getattr(predictions, key)[::-1] for key in ("paths", "splits", "labels", "probabilities")}
    predictions = Predictions(dataset.classes, **reversed_rows)

    def compute_saliency(indices):
        """Returns maps whose maximum is in the left half for cats and in the right half for dogs."""
        return np.eye(2)[predictions.labels[indices]][:, None, :]

    write_details(
        tmp_path, dataset, plan, lambda pixels: 2 * pixels, predictions=predictions, compute_saliency=compute_saliency
    )
    errors = read_details(tmp_path, "examples")["mistakes"]
    assert len(errors) == 12
    for example in errors:
        expected_intensity = 2 * dataset.paths.index(example["path"])
        assert decode_data_uri(example["image"]).mean() == pytest.approx(expected_intensity, abs=1)
        red = decode_data_uri(example["heat_map"])[..., 0]
        assert (red[:, 0].mean() > red[:, -1].mean()) == (example["label"] == "cat")


def test_saliency_is_not_computed_without_errors(tmp_path):
    dataset, plan = create_dataset(), create_plan()
    predictions = create_predictions(dataset, plan, logit_margin=20)
    write_details(tmp_path, dataset, plan, lambda pixels: pixels, predictions=predictions, compute_saliency=pytest.fail)
    assert read_details(tmp_path, "examples") == {"mistakes": [], "likely_wrong_labels": []}


def test_confident_errors_are_held_out_and_sorted():
    splits, label_probabilities = ["train", "validation", "test", "test", "test"], [0.01, 0.02, 0.3, 0.9, 0.05]
    assert find_confident_errors(create_binary_predictions(splits, label_probabilities)).tolist() == [4, 2]
    assert find_confident_errors(create_binary_predictions(splits[:2], label_probabilities[:2])).tolist() == [1]
    assert find_confident_errors(create_binary_predictions(splits[:1], label_probabilities[:1])).tolist() == []


def test_likely_label_errors_require_high_confidence_and_exclude_refit():
    splits, label_probabilities = ["train", "test", "test", "test"], [0.01, 0.3, 0.9, 0.05]
    assert find_likely_label_errors(create_binary_predictions(splits, label_probabilities)).tolist() == [0, 3]
    cross_validated = create_binary_predictions(splits, label_probabilities, folds=np.array([0, 1, 1, 2]))
    assert find_likely_label_errors(cross_validated).tolist() == [3]


def test_skipped_input_selection_includes_rare_reasons():
    skipped = [SkippedInput(str(index), "", "", f"duplicate of {index}") for index in range(50)]
    skipped.append(SkippedInput("x", "", "", "empty"))
    assert [entry.path for entry in select_skipped_inputs(skipped, 3)] == ["0", "1", "x"]
