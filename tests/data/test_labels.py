import re

import pytest

from imgclf.data.dataset import CLASS_NOT_SELECTED
from imgclf.data.loading import load_dataset
from imgclf.errors import UserError
from tests.data.on_disk import (
    create_config,
    get_label_names,
    get_skip_reasons,
    load_path,
    write_images,
    write_two_classes,
)


def test_patterns_assign_labels_groups_and_test_split(tmp_path):
    write_images(tmp_path, "c1_ann.png", "c6_bo.png", "p1_ann.png", "p6_bo.png", "logo.png")
    dataset = load_path(tmp_path, label_pattern="^([pc])", group_pattern=r"_(\w+)", split__test_pattern="6")
    assert get_label_names(dataset) == ["c", "c", "p", "p"]
    assert dataset.groups.tolist() == ["ann", "bo", "ann", "bo"]
    assert dataset.predefined_splits.tolist() == ["", "test", "", "test"]
    assert "data.label_pattern" in get_skip_reasons(dataset)["logo.png"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_pattern": "(cat)"}, "no group in dog/0.png"),
        ({"split__test_pattern": "nonexistent"}, "matches none"),
        ({"split__test_pattern": "png"}, "matches all"),
        ({"classes": "cat,dgo"}, "Did you mean dog"),
    ],
)
def test_mismatched_settings_raise_user_error(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        load_path(write_two_classes(tmp_path), **settings)


def test_class_selection_orders_classes_and_skips_decoding(tmp_path):
    (write_two_classes(tmp_path, 2) / "eel").mkdir()
    for index in range(9):
        (tmp_path / "eel" / f"{index}.png").touch()
    dataset = load_path(tmp_path, classes="dog,cat")
    assert dataset.labels.tolist() == [1, 1, 0, 0]
    assert list(get_skip_reasons(dataset).values()) == [CLASS_NOT_SELECTED] * 9


def test_labels_merge_case_variants_unless_short(tmp_path):
    names = ("train/caf\u00e9/1.png", "train/caf\u00e9/2.png", "test/Cafe\u0301/1.png", "train/A/1.png", "test/a/1.png")
    assert load_path(write_images(tmp_path, *names)).classes == ("A", "a", "caf\u00e9")


def test_excess_skipped_inputs_or_empty_class_raise_user_error(tmp_path):
    write_two_classes(tmp_path)
    for name in ("cat/0.png", "dog/0.png"):
        (tmp_path / name).write_bytes(b"")
    assert len(load_path(tmp_path).paths) == 8
    (tmp_path / "dog/1.png").write_bytes(b"")
    with pytest.raises(UserError, match="3 of the 10 inputs"):
        load_path(tmp_path)
    assert "exceeds 20%" in load_dataset(create_config(tmp_path), strict=False).notes[0]
    (write_two_classes(tmp_path) / "eel").mkdir()
    (tmp_path / "eel/0.png").touch()
    with pytest.raises(UserError, match=re.escape("class eel is usable (empty file: eel/0.png)")):
        load_path(tmp_path)
