import io
import itertools
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from imgclf.data.sources import archives
from imgclf.data.sources.registry import read_unlabelled_entries
from imgclf.errors import UserError
from tests.data.catalogs import create_directories, create_files, get_column, get_values, scan_path, write_rows
from tests.data.on_disk import create_config, generate_noise, load_path, write_images, write_two_classes


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("template", "other_directory", "unlabelled_count"),
    [
        ("seg_{split}/seg_{split}/{label}", "seg_pred/seg_pred", 2),
        ("download/v2/{split}_set/{label}", "download/v2/predict", 2),
        ("{split}/images/{label}", "unlabeled", 2),
        ("{split}ing_data/{label}", "figures", 0),
        ("{split}/{label}", "test_multiple", 2),
        ("wrapper/{label}/{split}", "wrapper/ant/train", 0),
        ("{split}data/{label}", "docs", 0),
        ("data/{split}/{label}", "Examples", 0),
        ("{label}_{split}", "ant_train", 0),
        ("{label}/{label}_{split}", "ant/ant_train", 0),
    ],
)
def test_split_directories_are_detected(tmp_path, template, other_directory, unlabelled_count):
    pairs = {(split, label) for split in ("train", "test") for label in ("ant", "bee")}
    create_directories(
        tmp_path, other_directory, *(template.format(split=split, label=label) for split, label in pairs)
    )
    catalog = scan_path(tmp_path)
    assert [(entry.split, entry.label) in pairs for entry in catalog.entries] == [True] * 8
    assert {(entry.split, entry.label) for entry in catalog.entries} == pairs
    assert len(catalog.unlabelled) == unlabelled_count


@pytest.mark.parametrize("directory", ["test", "test/unknown", "test/test", "test1/images", "test/0", "unlabelled"])
def test_unlabelled_directory_is_not_scored(tmp_path, directory):
    write_images(write_two_classes(tmp_path / "train").parent, f"{directory}/x.png")
    dataset = load_path(tmp_path)
    assert (dataset.classes, dataset.skipped, set(dataset.predefined_splits)) == (("cat", "dog"), (), {"train"})
    assert dataset.unlabelled == ((f"{directory}/x.png", tmp_path / directory / "x.png"),)


def test_label_pattern_marks_unmatched_test_directory_as_unlabelled(tmp_path):
    catalog = scan_path(
        create_files(tmp_path, "train/cat.1.jpg", "train/dog.1.jpg", "test1/1.jpg"), label_pattern="^([a-z]+)"
    )
    assert (get_column(catalog, "label"), len(catalog.unlabelled)) == (["cat", "dog"], 1)


@pytest.mark.parametrize(
    "template",
    [
        "a/b/{label}",
        "fold_{index}/{label}",
        "batch{index}/{label}",
        "Patient_{index}/{label}",
        "9{index}01/{label}",
        "Hospital {index}/{label}",
    ],
)
def test_classes_are_found_below_other_levels(tmp_path, template):
    create_directories(tmp_path, *(template.format(index=index, label=label) for index in range(6) for label in "01"))
    catalog = scan_path(tmp_path)
    assert all(path.split("/")[-2] == label for path, label in get_values(catalog, "label").items())
    assert len(set(get_column(catalog, "group"))) == (6 if template[0] in "P9" else 1)
    assert len(set(get_column(catalog, "fold"))) == (6 if "fold" in template else 1)


@pytest.mark.parametrize("template", ["person{index}/session{repetition}", "{index}/{repetition}x", "n0{index}/images"])
def test_top_level_remains_class_level(tmp_path, template):
    create_directories(
        tmp_path, *(template.format(index=index, repetition=repetition) for index in range(6) for repetition in (1, 2))
    )
    assert all(path.split("/")[0] == label for path, label in get_values(scan_path(tmp_path), "label").items())


@pytest.mark.parametrize("template", ["{site}/{label}", "{site}/{split}/{label}", "{split}/{site}/{label}"])
def test_shared_subdirectories_require_class_selection(tmp_path, template):
    rows = list(itertools.product(("north", "south"), ("train", "test"), ("ant", "bee")))
    create_directories(tmp_path, *(template.format(site=site, split=split, label=label) for site, split, label in rows))
    with pytest.raises(UserError, match=r"data\.classes=north,south or data\.classes=ant,bee"):
        scan_path(tmp_path)
    for classes in ("north,south", "ant,bee"):
        catalog = scan_path(tmp_path, classes=classes)
        assert set(get_column(catalog, "label")) == set(classes.split(","))
        assert all(entry.split == "test" for entry in catalog.entries if "test" in entry.path)


def test_class_with_documentation_name_is_preserved(tmp_path):
    create_directories(tmp_path, "screenshots", "photos/indoor", "photos/outdoor")
    assert set(get_column(scan_path(tmp_path), "label")) == {"screenshots", "photos"}


def test_person_directories_above_selected_classes_are_subjects(tmp_path):
    names = ("anna", "bob", "carl", "dora", "emil")
    create_directories(tmp_path, *(f"{name}/{label}" for name in names for label in ("open", "closed")))
    groups = get_values(scan_path(tmp_path, classes="open,closed"), "group")
    assert all(path.split("/")[0] == group for path, group in groups.items())


def test_label_column_resolves_ambiguous_directory_levels(tmp_path):
    paths = [f"{site}/{label}/1.png" for site in ("north", "south") for label in ("ant", "bee")]
    write_rows(create_files(tmp_path, *paths) / "a.csv", [("path", "label"), *zip(paths, "xyyx", strict=True)])
    assert get_column(scan_path(tmp_path), "label") == list("xyyx")


def test_label_pattern_uses_generic_directory_as_training_split(tmp_path):
    create_files(tmp_path, "IMAGES/ant_1.png", "IMAGES/bee_1.png", "Validation_Images/ant_2.png")
    assert get_column(scan_path(tmp_path, label_pattern="^(.+)_"), "split") == ["train", "train", "validation"]


def test_evaluation_directory_beside_test_directory_is_validation(tmp_path):
    create_directories(tmp_path, "eval/a", "holdout/a", "train/a", "train/b", file_count=1)
    assert get_column(scan_path(tmp_path), "split") == ["validation", "test", "train", "train"]


def test_class_named_train_inside_split_directories_is_preserved(tmp_path):
    create_directories(tmp_path, "train/bus", "train/train", "test/train")
    for settings in ({}, {"classes": "bus,train"}):
        assert get_values(scan_path(tmp_path, **settings), "label")["test/train/0.png"] == "train"


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["train/a", "train/b", "extra"], r"set data\.path to .*train; .*data\.classes"),
        (["train_images", "test_images"], "no class directories"),
        (["fold1/train/a", "fold1/test/a", "fold2/train/a", "fold2/test/a"], "such as fold1"),
        (["IMAGES", "Validation_Images"], "not class names"),
        (["ant", "bee", "test"], "class or an unlabelled test set"),
        (["ant", "bee", "copy/ant", "copy/bee"], r"same class directories .* data\.classes=ant,bee"),
        ([*(f"signs/{index}" for index in range(20)), "logos"], r"set data\.path to signs"),
    ],
)
def test_ambiguous_directories_raise_user_error(tmp_path, directories, message):
    with pytest.raises(UserError, match=message):
        scan_path(create_directories(tmp_path, *directories))


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("{}/x (1).png", "{}/x (1)_mask_1.png"),
        ("{}/x.png", "{}/mask_x.png"),
        ("{}/x_img.png", "{}/x_seg.png"),
        ("{}/images/x.png", "{}/masks/x.png"),
        ("images/{}/x.png", "masks/{}/x.png"),
        ("{}/x.png", "ground_truth/{}.png"),
        ("{}/x.png", "{} GT/x.png"),
        ("{}/x.bmp", "{}/x.png"),
    ],
)
def test_masks_are_excluded(tmp_path, image_template, mask_template):
    for label in "ab":
        write_image(tmp_path / image_template.format(label), generate_noise(label, (32, 32)))
        write_image(tmp_path / mask_template.format(label), np.tri(32, dtype=np.uint8) * 255)
    catalog = scan_path(tmp_path)
    assert get_values(catalog, "label") == {image_template.format(label): label for label in "ab"}
    assert "2 segmentation masks" in catalog.layout.exclusions[0]


def test_photographs_of_face_masks_are_samples(tmp_path):
    paths = ["mask/1.png", "mask/2_mask.png", "no_mask/1.png", "no_mask/2.png"]
    assert list(get_values(scan_path(write_images(tmp_path, *paths)), "label")) == paths


def test_dicom_files_are_detected_by_suffix_or_signature(tmp_path):
    create_files(tmp_path, "a/1.IMA", "b/notes")
    (tmp_path / "b" / "IM0001").write_bytes(bytes(128) + b"DICM")
    shutil.copy(tmp_path / "b" / "IM0001", tmp_path / "b" / "DICOMDIR")
    assert list(get_values(scan_path(tmp_path), "label")) == ["a/1.IMA", "b/IM0001"]


def test_short_labels_merge_across_case(tmp_path):
    paths = [
        f"{directory}/1.png" for directory in ("train/Cat", "train/No", "train/Aa", "train/aa", "test/cat", "test/no")
    ]
    assert [name.lower() for name in load_path(write_images(tmp_path, *paths)).classes] == ["aa", "aa", "cat", "no"]


def test_layout_lists_source_labels_splits_groups_and_unused_inputs(tmp_path):
    write_images(write_two_classes(tmp_path / "train").parent, "val/cat/1.png", "test/1.png", "figures/1.png")
    (tmp_path / "prices.csv").write_text("item,price\ntea,3\n")
    assert load_path(tmp_path).layout == (
        f"Source: {tmp_path}",
        "Labels: 2 classes, from directory names",
        "Splits: 10 train, 1 validation, from the directories test, train, val",
        "Groups: none detected",
        "Unlabelled: 1 image, not scored (test/1.png)",
        "Unused tables: prices.csv",
        "Unused directories: figures",
    )


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_fingerprint_equals_directory_fingerprint(tmp_path, archive_format):
    expected = load_path(write_two_classes(tmp_path / "data" / "pets"))
    path = shutil.make_archive(tmp_path / "download" / "pets", archive_format, tmp_path / "data")
    assert load_path(path).fingerprint == load_path(tmp_path / "download").fingerprint == expected.fingerprint
    assert len(list(read_unlabelled_entries(path, create_config("")))) == 10


@pytest.mark.parametrize("template", ["../outside.png", "a\\..\\..\\outside.png", "{}/outside.png"])
def test_archive_member_outside_root_raises_user_error(tmp_path, template):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(template.format(tmp_path)), b"x")
    with pytest.raises(UserError, match="outside the archive"):
        scan_path(tmp_path / "a.zip")
    assert not (tmp_path / "outside.png").exists()


def test_archive_symlink_is_not_extracted(tmp_path):
    link = tarfile.TarInfo("cat")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("cat/1.png"), io.BytesIO())
    assert get_values(scan_path(tmp_path / "a.tar"), "label") == {"cat/1.png": "cat"}
    assert not (tmp_path / "1.png").exists()


def test_oversized_or_corrupt_archive_raises_user_error(tmp_path, monkeypatch):
    path = shutil.make_archive(tmp_path / "pets", "zip", write_two_classes(tmp_path / "data"))
    monkeypatch.setattr(archives, "MAX_EXTRACTED_BYTES", 200)
    with pytest.raises(UserError, match="exceeds the limit"):
        scan_path(path)
    (tmp_path / "pets.zip").write_bytes(b"PK")
    with pytest.raises(UserError, match="not a readable archive"):
        scan_path(path)
