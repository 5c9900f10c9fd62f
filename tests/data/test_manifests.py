import pytest

from imgclf.data.loading import load_dataset
from imgclf.data.sources.registry import read_unlabelled_entries
from imgclf.errors import UserError
from tests.data.csv_dialects import CSV_DIALECTS, write_table
from tests.data.on_disk import (
    create_config,
    get_label_names,
    get_skip_reasons,
    load_path,
    write_images,
    write_two_classes,
)


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_manifest_loads_in_each_csv_dialect(tmp_path, dialect):
    write_images(tmp_path, *(f"img/{index}.png" for index in range(4)))
    rows = [
        (f"img/{index}.png", "ab"[index % 2], "Train" if index < 2 else "test", f"p{index // 2}")
        for index in (3, 1, 0, 2)
    ]
    dataset = load_path(write_table(tmp_path / "list.csv", [("path", "label", "split", "patient_id"), *rows], dialect))
    assert dataset.paths == tuple(f"img/{index}.png" for index in range(4))
    assert (get_label_names(dataset), dataset.skipped) == (list("abab"), ())
    assert dataset.predefined_splits.tolist() == ["train", "train", "test", "test"]
    assert dataset.groups.tolist() == ["p0", "p0", "p1", "p1"]
    assert "Groups: 2 (p0, p1). Images per group: 2." in dataset.notes


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
@pytest.mark.parametrize(
    "training_settings", [{}, {"label_column": "kind", "group_column": "person", "path_template": "{}.jpg"}]
)
def test_prediction_reads_unlabelled_manifest_in_row_order(tmp_path, dialect, training_settings):
    names = ["img/2.png", "img/missing.png", "img/1.png"]
    write_images(tmp_path, *names[::2])
    rows = [("", "path", "split"), *((index, name, "unseen") for index, name in enumerate(names))]
    entries = read_unlabelled_entries(
        write_table(tmp_path / "new.csv", rows, dialect), create_config("", **training_settings)
    )
    assert [(entry.path, entry.source) for entry in entries] == [(name, tmp_path / name) for name in names]


def test_evaluation_uses_manifest_when_patterns_do_not_match(tmp_path):
    write_table(
        write_images(tmp_path, "1.png", "2.png") / "a.csv",
        [["file", "label", "speaker"], ["1.png", "a", "x"], ["2.png", "b", "y"]],
    )
    config = create_config(tmp_path, label_pattern="_([a-z]+)_", group_pattern=r"^(S\d+)_")
    dataset = load_dataset(config, is_training=False)
    assert (get_label_names(dataset), dataset.groups.tolist()) == (["a", "b"], ["x", "y"])


@pytest.mark.parametrize("prefix", ["data/", "C:\\Users\\ann\\study\\", ""])
def test_per_split_manifests_resolve_path_prefixes(tmp_path, prefix):
    root = tmp_path / "data"
    for split in ("train", "test"):
        write_images(root, f"{split}/cat/0.png", f"{split}/dog/0.png")
        rows = [(label, "0.png", f"{prefix}{split}/{label}/0.png") for label in ("cat", "dog")]
        write_table(root / f"{split}_img.csv", [("class", "name", "filename"), *rows])
    assert load_path(root / "train_img.csv").paths == ("train/cat/0.png", "train/dog/0.png")
    assert load_path(root).predefined_splits.tolist() == ["test", "test", "train", "train"]


def test_manifest_file_name_overrides_split_directories(tmp_path):
    write_images(tmp_path, "train/1.png", "val/2.png", "val/3.png")
    write_table(tmp_path / "train.csv", [("file", "class"), ("train/1.png", "a"), ("val/2.png", "b")])
    write_table(tmp_path / "test.csv", [("file", "class"), ("val/3.png", "a")])
    assert load_path(tmp_path).predefined_splits.tolist() == ["train", "train", "test"]


def test_groups_merge_case_variants(tmp_path):
    names = [f"{index}.png" for index in range(4)]
    rows = zip(names, "abab", ["s1", "S1", "S1", "S2"], strict=True)
    dataset = load_path(write_table(write_images(tmp_path, *names) / "all.csv", [("file", "class", "speaker"), *rows]))
    assert dataset.groups.tolist() == ["S1", "S1", "S1", "S2"]
    assert dataset.cluster_ids[0] == dataset.cluster_ids[1] != dataset.cluster_ids[3]


def test_manifest_infers_splits_from_directories(tmp_path):
    names = ["test/1.png", "train/2.png", "train/3.png"]
    write_table(write_images(tmp_path, *names) / "all.csv", [("file", "class"), *zip(names, "aab", strict=True)])
    assert load_path(tmp_path).predefined_splits.tolist() == ["test", "train", "train"]


def test_invalid_manifest_rows_are_skipped_with_reasons(tmp_path):
    write_images(tmp_path, *(f"img/c_{index:03d}.png" for index in range(30)), "c_050.png")
    rows = [(index, ("cat", "dog")[index % 2]) for index in range(26)] + [
        (26, ""),
        (27, '"cat, dog"'),
        (50, "cat"),
        ("", "dog"),
    ]
    write_table(tmp_path / "labels.csv", [("Image", "Category"), *rows, rows[0]])
    dataset = load_path(tmp_path, path_template="img/c_{:03d}.png")
    assert (dataset.classes, len(dataset.paths)) == (("cat", "dog"), 26)
    assert get_skip_reasons(dataset) == {
        "img/c_000.png": "listed more than once",
        "img/c_026.png": "no label",
        "img/c_027.png": "label combines multiple classes",
        "img/c_050.png": "no such file",
        "labels.csv, line 31": "empty file path",
    }
    assert "img/c_028.png" in dataset.notes[-1]
    with pytest.raises(UserError, match=r"set data\.path_template"):
        load_path(tmp_path)


def test_redundant_manifest_falls_back_to_class_directories(tmp_path):
    write_table(write_two_classes(tmp_path) / "meta.csv", [("id", "label"), ("x1", "cat"), ("x2", "dog")])
    assert len(load_path(tmp_path).paths) == 10
    write_table(tmp_path / "meta.csv", [("id", "label", "patient"), ("x1", "cat", 1), ("x2", "dog", 2)])
    with pytest.raises(UserError, match="None of the files"):
        load_path(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"path,label\n", "only one row"),
        (b"path,kind\ncat/0.png,a\n", "data.label_column"),
        (b",path,kind\n0,cat/0.png,a\n", "its columns are path, kind"),
        ("path,label\ncat/0.png,a\n".encode("utf-16-le"), "data.encoding"),
        (b"path,label,split\ncat/0.png,a,trian\n", "line 2: invalid split 'trian'"),
    ],
)
def test_invalid_manifest_raises_user_error(tmp_path, content, message):
    (write_two_classes(tmp_path, 1) / "list.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_path(tmp_path / "list.csv")


def test_blood_cells_manifest_loads_unmodified(real_data):
    path, template = real_data / "blood_cells" / "labels.csv", "Original_Images/BloodImage_{:05d}.jpg"
    dataset = load_path(path, path_template=template)
    assert dataset.classes == ("BASOPHIL", "EOSINOPHIL", "LYMPHOCYTE", "MONOCYTE", "NEUTROPHIL")
    assert len(dataset.paths) + len(dataset.skipped) == 411
    assert list(get_skip_reasons(dataset).values()).count("label combines multiple classes") == 15
    assert load_path(path, path_template=template, classes="MONOCYTE,LYMPHOCYTE").classes == ("MONOCYTE", "LYMPHOCYTE")
