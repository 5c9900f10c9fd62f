import numpy as np
import pytest
from PIL import Image

from imgclf import UserError
from tests.data.on_disk import load_path


def write_dataset(directory, test_patient_ids):
    """Patients 0 to 19 have two training images each, and each of `test_patient_ids` has two test images."""
    generator = np.random.default_rng(0)
    for split, patient_ids in (("train", range(20)), ("test", test_patient_ids)):
        for patient_id in patient_ids:
            class_directory = directory / split / ("benign", "malignant")[patient_id % 2]
            class_directory.mkdir(parents=True, exist_ok=True)
            for slice_index in (1, 2):
                image = Image.fromarray(generator.integers(0, 256, (16, 16), np.uint8))
                image.save(class_directory / f"patient{patient_id:03}_slice{slice_index}.png")


def test_training_images_of_test_subjects_are_excluded(tmp_path):
    write_dataset(tmp_path, [3, 4, 30, 31])
    dataset = load_path(tmp_path)
    is_test = dataset.predefined_splits == "test"
    assert (is_test.sum(), len(dataset.paths)) == (8, 44)
    assert set(dataset.groups[is_test]).isdisjoint(dataset.groups[~is_test])
    assert [skipped.reason for skipped in dataset.skipped] == ["its subject is in the test split"] * 4


def test_large_overlap_raises_user_error_unless_groups_are_configured(tmp_path):
    write_dataset(tmp_path, range(10))
    with pytest.raises(UserError, match=r"have data leakage in 20 of 60 images.*data\.infer_groups=false"):
        load_path(tmp_path)
    assert len(load_path(tmp_path, infer_groups=False).paths) == 60
    assert len(load_path(tmp_path, group_pattern=r"(patient\d+)").paths) == 60
