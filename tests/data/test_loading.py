import shutil

import numpy as np
import pytest

from imgclf.data.loading import load_dataset
from imgclf.errors import UserError
from tests.data.on_disk import (
    create_config,
    generate_noise,
    get_skip_reasons,
    load_path,
    write_images,
    write_two_classes,
)


@pytest.mark.parametrize("path", ["", "no/such/directory"])
def test_missing_path_error_includes_hint(path):
    with pytest.raises(UserError, match=r"Ask Ann\..*--config\.data\.path"):
        load_path(path, hint="Ask Ann.")


def test_unreadable_files_are_skipped_with_reasons(tmp_path):
    write_two_classes(tmp_path, 10)
    (tmp_path / "cat/1.png").write_bytes(b"")
    (tmp_path / "cat/2.png").write_text("<html>")
    (tmp_path / "dog/3.png").write_bytes((tmp_path / "dog/3.png").read_bytes()[:70])
    (tmp_path / "dog/missing.png").symlink_to("nonexistent")
    dataset = load_path(tmp_path)
    expected = {
        "cat/1.png": "empty",
        "cat/2.png": "not an image",
        "dog/3.png": "truncated",
        "dog/missing.png": "no such",
    }
    assert get_skip_reasons(dataset).keys() == expected.keys()
    assert all(get_skip_reasons(dataset)[path].startswith(reason) for path, reason in expected.items())
    np.testing.assert_array_equal(dataset.pixels[..., 0], [generate_noise(path) for path in dataset.paths])


def test_duplicates_are_excluded_only_in_training(tmp_path):
    shutil.copy(write_two_classes(tmp_path) / "cat/0.png", tmp_path / "dog/duplicate.png")
    dataset = load_path(tmp_path)
    assert "dog/duplicate.png" in get_skip_reasons(dataset)
    np.testing.assert_array_equal(dataset.pixels[..., 0], [generate_noise(path) for path in dataset.paths])
    assert len(dataset.thumbnails) == len(dataset.cluster_ids) == len(dataset.sequence_ids) == len(dataset.paths)
    assert len(load_dataset(create_config(tmp_path), is_training=False).paths) == 11


def test_evaluation_ignores_class_selection_and_test_pattern(tmp_path):
    config = create_config(write_images(tmp_path, "eel/1.png"), classes="cat,dog", split__test_pattern="6")
    assert load_dataset(config, is_training=False).classes == ("eel",)


def test_fingerprint_depends_only_on_content_labels_groups_and_splits(tmp_path):
    original_fingerprint = load_path(write_two_classes(tmp_path / "original")).fingerprint
    root = (tmp_path / "original").rename(tmp_path / "moved")
    (root / "cat/0.png").touch()
    assert load_path(root).fingerprint == original_fingerprint
    changed_fingerprints = [
        load_path(root, group_pattern="(.+)").fingerprint,  # One group per image leaves `cluster_ids` unchanged.
        load_path(root, split__test_pattern="4").fingerprint,
    ]
    (root / "cat/4.png").rename(root / "dog/-.png")
    changed_fingerprints.append(load_path(root).fingerprint)
    (write_images(tmp_path, "new.png") / "new.png").replace(root / "cat/0.png")
    assert len({original_fingerprint, *changed_fingerprints, load_path(root).fingerprint}) == 5
