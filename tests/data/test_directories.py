import numpy as np
import pytest

from imgclf.data.sources.directories import iterate_image_files
from imgclf.errors import UserError
from tests.data.on_disk import generate_noise, get_label_names, load_path, write_images, write_two_classes


def test_class_directories_load_recursively_in_natural_order(tmp_path):
    names = ("c2/a/b/x.PNG", "c2/frame2.png", "c2/frame10.png", "c10/a.Jpeg", "c10/no_suffix")
    dataset = load_path(write_images(tmp_path, *reversed(names)))
    assert dataset.paths == names
    assert get_label_names(dataset) == ["c2", "c2", "c2", "c10", "c10"]
    assert dataset.classes == ("c2", "c10")
    np.testing.assert_array_equal(dataset.pixels[..., 0], [generate_noise(name) for name in names])
    assert dataset.statistics["sizes"] == {"8×8": 5}


def test_scan_ignores_hidden_files_run_directories_and_symlink_cycles(tmp_path):
    write_images(write_two_classes(tmp_path), ".trash/a.png", "cat/._0.png", "__MACOSX/cat/0.png", "runs/1/figure.png")
    for name in ("cat/index.txt", "README", "runs/1/config.json", "runs/1/files.csv"):
        (tmp_path / name).write_text("text")
    (tmp_path / "cat" / "parent").symlink_to(tmp_path)
    (tmp_path / "cat" / "self").symlink_to("self")
    dataset = load_path(tmp_path)
    assert (dataset.classes, len(dataset.paths), dataset.skipped) == (("cat", "dog"), 10, ())
    assert list(iterate_image_files(tmp_path)) == [tmp_path / path for path in dataset.paths]


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "archive/{split}/{label}", "{label}/{split}", "seg_{split}/{label}"]
)
def test_split_directories_share_class_indices(tmp_path, layout):
    pairs = [("Training", "ant"), ("Training", "bee"), ("VAL", "ant"), ("test", "bee")]
    names = [layout.format(split=split, label=label) + "/1.png" for split, label in pairs]
    dataset = load_path(write_images(tmp_path, *names))
    actual = sorted(zip(dataset.predefined_splits.tolist(), dataset.labels.tolist(), strict=True))
    assert actual == [("test", 1), ("train", 0), ("train", 1), ("validation", 0)]


def test_class_named_train_is_not_split(tmp_path):
    dataset = load_path(write_images(tmp_path, "bus/1.png", "train/1.png", "test/1.png"))
    assert dataset.classes == ("bus", "test", "train")
    assert not any(dataset.predefined_splits)


def test_non_split_directories_are_reported_as_unused(tmp_path):
    dataset = load_path(write_images(tmp_path, "train/a/1.png", "train/b/1.png", "test/a/1.png", "papers/figure.png"))
    assert dataset.classes == ("a", "b")
    assert "Unused directories: papers" in dataset.layout


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png"], "data.label_pattern"),
        (["a/1.png", "a/2.png"], "only one class"),
        (["train/1.png", "test/2.png"], "no class directories"),
        (["train/a/1.png", "train/b/1.png", "extra/a/1.png", "extra/b/1.png"], "extra is not"),
        ([], "no images"),
    ],
)
def test_invalid_layout_raises_user_error(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        load_path(write_images(tmp_path, *names))


def test_image_outside_per_class_splits_disables_splits_with_note(tmp_path):
    write_images(tmp_path, *(f"{label}/{split}/1.png" for label in "ab" for split in ("train", "test")))
    dataset = load_path(tmp_path)
    assert (dataset.predefined_splits.tolist(), dataset.notes) == (["test", "train"] * 2, ())
    dataset = load_path(write_images(tmp_path, "a/cover.png"))
    assert not any(dataset.predefined_splits)
    (note,) = dataset.notes
    assert "not used as splits" in note and "a/cover.png" in note
