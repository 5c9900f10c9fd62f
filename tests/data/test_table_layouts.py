import unicodedata
import zipfile

import numpy as np
import openpyxl
import pytest

from imgclf.data.splits.planning import plan_splits
from imgclf.errors import UserError
from tests.data.catalogs import (
    create_directories,
    create_files,
    get_column,
    get_values,
    scan_path,
    write_columns,
    write_rows,
)
from tests.data.on_disk import create_config, generate_noise, get_label_names, load_path, write_images

LABELS = ["ant", "bee"] * 6
SPLITS = ["train"] * 8 + ["test"] * 4
NAMES = [f"im{index}.png" for index in range(12)]


def test_fold_column_defines_folds_without_dividing_groups(tmp_path):
    patients = [*range(8), 0, 0, 10, 11]
    write_columns(tmp_path, {"label": LABELS, "kfold": [index // 4 for index in range(12)], "patient": patients})
    dataset = load_path(write_images(tmp_path, *NAMES))
    plan = plan_splits(dataset, create_config(tmp_path, split__folds=5))
    assert [fold.test.tolist() for fold in plan.folds] == [[1, 2, 3], [4, 5, 6, 7], [0, 8, 9, 10, 11]]
    assert plan_splits(dataset, create_config(tmp_path)).final.test.tolist() == [0, 8, 9, 10, 11]
    assert dataset.attributes["patient"].tolist() == list(map(str, patients))
    assert dataset.fingerprint != load_path(tmp_path, split_column="none").fingerprint


@pytest.mark.parametrize(
    "columns",
    [
        {"breed": LABELS, "age": range(12), "sex": ["f"] * 6 + ["m"] * 6, "phase": SPLITS},
        {"Finding Labels": LABELS, "colour": ["red"] * 6 + ["black"] * 6},
        {"animal": LABELS},
        {"ant": ["1.0", "0.0"] * 6, "bee": ["0.0", "1.0"] * 6, "UNK": ["0.0"] * 12},
        {"is_blurred": [0] * 11 + [1], "ant": [True, False] * 6, "bee": [False, True] * 6},
    ],
)
def test_label_columns_are_inferred(tmp_path, columns):
    assert get_column(scan_path(write_columns(tmp_path, columns)), "label") == LABELS


def test_multiple_label_candidates_require_setting(tmp_path):
    with pytest.raises(UserError, match=r"insect, colour.*data\.label_column"):
        scan_path(write_columns(tmp_path, {"insect": LABELS, "colour": ["red"] * 6 + ["black"] * 6}))


def test_column_and_class_directories_require_setting(tmp_path):
    paths = [f"{('day', 'night')[index // 6]}/{name}" for index, name in enumerate(NAMES)]
    write_rows(create_files(tmp_path, *paths) / "a.csv", [("file", "insect"), *zip(paths, LABELS, strict=True)])
    with pytest.raises(UserError, match=r"data\.label_column='insect'.*data\.label_column=none"):
        scan_path(tmp_path)
    assert get_column(scan_path(tmp_path, label_column="insect"), "label") == LABELS
    assert set(get_column(scan_path(tmp_path, label_column="none"), "label")) == {"day", "night"}


@pytest.mark.parametrize(
    ("labels", "settings", "expected"),
    [(["EU", "NA"], {}, "NA"), (["cat", "NA"], {}, ""), (["cat", "NA"], {"classes": "cat,NA"}, "NA")],
)
def test_na_is_class_among_codes_or_if_selected(tmp_path, labels, settings, expected):
    assert get_column(scan_path(write_columns(tmp_path, {"label": labels}), **settings), "label")[1] == expected


def test_space_separated_classes_are_skipped(tmp_path):
    write_columns(tmp_path, {"label": ["ant bee", "bee fly", *LABELS[2:]]})
    assert load_path(write_images(tmp_path, *NAMES)).classes == ("ant", "bee", "bee fly")


@pytest.mark.parametrize("placeholder", ["-1", "", "unknown"])
def test_placeholder_test_labels_are_unlabelled(tmp_path, placeholder):
    catalog = scan_path(write_columns(tmp_path, {"label": LABELS[:8] + [placeholder] * 4, "split": SPLITS}))
    assert (get_column(catalog, "label"), [entry.path for entry in catalog.unlabelled]) == (LABELS[:8], NAMES[8:])


@pytest.mark.parametrize(("labels", "unlabelled_count"), [([-1, 1], 0), ([-1, 0, 1], 0), ([-1, 0, 1, 2], 1)])
def test_minus_one_is_placeholder_only_beside_class_indices(tmp_path, labels, unlabelled_count):
    assert len(scan_path(write_columns(tmp_path, {"label": labels})).unlabelled) == unlabelled_count


@pytest.mark.parametrize(
    ("cell_template", "path_template"),
    [
        ("ISIC_{index:04d}", "part_{part}/ISIC_{index:04d}.jpg"),
        ("{index}", "images/{index:05d}.png"),
        ("/srv/upload/{part}/x{index}.png", "images/x{index}.png"),
        ("D:\\old\\{label}\\{rank}.png", "new/images/{label}/{rank}.png"),
        ("{rank}.png", "images/{label}/{rank}.png"),
        ("Images/x{index}.png", "images/X{index}.PNG"),
        ("caf\u00e9{index}.png", unicodedata.normalize("NFD", "caf\u00e9{index}.png")),
    ],
)
def test_listed_names_resolve_to_files(tmp_path, cell_template, path_template):
    fields = [{"index": index, "part": index // 9, "rank": index // 2, "label": LABELS[index]} for index in range(12)]
    expected = {path_template.format(**values): values["label"] for values in fields}
    rows = [("scan", "label"), *((cell_template.format(**values), values["label"]) for values in fields)]
    write_rows(create_files(tmp_path, *expected) / "a.csv", rows)
    assert get_values(scan_path(tmp_path), "label") == get_values(scan_path(tmp_path / "a.csv"), "label") == expected


def test_missing_file_is_not_replaced_by_equal_name(tmp_path):
    create_files(tmp_path, "new/a/1.png", "new/b/1.png", "new/b/2.png")
    write_rows(
        tmp_path / "a.csv",
        [("file", "label"), *((f"/old/{label}/{index}.png", label) for label in "ab" for index in (1, 2))],
    )
    assert get_values(scan_path(tmp_path), "label") == {"new/a/1.png": "a", "new/b/1.png": "b", "new/b/2.png": "b"}


def test_ambiguous_names_require_template(tmp_path):
    create_directories(tmp_path, "large", "small")
    write_rows(tmp_path / "a.csv", [("id", "label"), (0, "a"), (1, "b")])
    with pytest.raises(UserError, match=r"data\.path_template, as in large/\{\}\.png"):
        scan_path(tmp_path)


@pytest.mark.parametrize("table_template", ["{}/metadata.csv", "{}_labels.csv", "annotations/{}.csv"])
def test_table_per_split_labels_its_directory(tmp_path, table_template):
    for split, labels in (("train", "ab"), ("test", "ba")):
        create_directories(tmp_path, split)
        write_rows(
            tmp_path / table_template.format(split),
            [("file_name", "label"), ("0.png", labels[0]), ("1.png", labels[1])],
        )
    assert [(entry.path, entry.label, entry.split) for entry in scan_path(tmp_path).entries] == [
        ("test/0.png", "b", "test"),
        ("test/1.png", "a", "test"),
        ("train/0.png", "a", "train"),
        ("train/1.png", "b", "train"),
    ]


@pytest.mark.parametrize("has_test_table", [False, True])
def test_competition_test_images_are_unlabelled(tmp_path, has_test_table):
    create_files(tmp_path, *(f"{split}_images/{name}" for split, name in zip(SPLITS, NAMES, strict=True)))
    write_rows(tmp_path / "train.csv", [("id_code", "breed"), *((f"im{index}", LABELS[index]) for index in range(8))])
    write_rows(
        tmp_path / "sample_submission.csv", [("id_code", "breed"), *((f"im{index}", "ant") for index in range(8, 12))]
    )
    if has_test_table:
        write_rows(tmp_path / "test.csv", [["id_code"], *([f"im{index}"] for index in range(8, 12))])
    catalog = scan_path(tmp_path)
    assert (get_column(catalog, "label"), len(catalog.unlabelled)) == (LABELS[:8], 4)
    assert (catalog.layout.unused_tables, catalog.notes) == (["sample_submission.csv"], [])


def test_test_table_labels_flat_directory_beside_class_directories(tmp_path):
    create_directories(tmp_path, "train/00", "train/01", "test")
    write_rows(tmp_path / "test.csv", [("Filename", "ClassId"), ("0.png", 1), ("1.png", 0)])
    assert get_column(scan_path(tmp_path), "label") == ["01", "00", "00", "00", "01", "01"]


def test_conflicting_tables_raise_user_error(tmp_path):
    write_rows(write_columns(tmp_path, {"label": LABELS}) / "old.csv", [("file", "label"), (NAMES[0], "bee")])
    with pytest.raises(UserError, match=r"different labels for im0\.png"):
        scan_path(tmp_path)


def test_unreadable_table_beside_class_directories_raises_user_error(tmp_path):
    (create_directories(tmp_path, "a", "b") / "labels.xlsx").write_text("text")
    with pytest.raises(UserError, match="not a readable spreadsheet"):
        scan_path(tmp_path)


@pytest.mark.parametrize("separator", [" ", "\t", ",", "   "])
@pytest.mark.parametrize("prefix", ["", "my scan "])
def test_headerless_lists_define_labels_and_splits(tmp_path, separator, prefix):
    create_files(tmp_path, *(f"images/{prefix}{name}" for name in NAMES))
    for split in ("train", "test"):
        lines = [f"{prefix}{NAMES[index]}{separator}{LABELS[index]}\n" for index in range(12) if SPLITS[index] == split]
        (tmp_path / f"{split}.txt").write_text("".join(lines))
    catalog = scan_path(tmp_path)
    assert (get_column(catalog, "label"), get_column(catalog, "split")) == (LABELS, SPLITS)


def test_lists_without_labels_define_splits_of_class_directories(tmp_path):
    create_directories(tmp_path, "images/a", "images/b")
    for index, split in enumerate(("train", "test")):
        write_rows(tmp_path / "meta" / f"{split}.txt", [[f"a/{index}"], [f"b/{index}"]])
    assert get_column(scan_path(tmp_path), "split") == ["train", "test"] * 2


@pytest.mark.parametrize(
    ("encoding", "label", "setting"), [("cp1252", "bénin", ""), ("utf-16", "bénin", ""), ("cp1251", "кот", "cp1251")]
)
def test_table_encodings_are_decoded(tmp_path, encoding, label, setting):
    write_rows(create_files(tmp_path, "1.png") / "a.csv", [("file", "label"), ("1.png", label)], encoding, ";")
    assert get_column(scan_path(tmp_path, encoding=setting), "label") == [label]
    with pytest.raises(UserError, match=r"data\.encoding=ascii"):
        scan_path(tmp_path, encoding="ascii")


def test_xlsx_reads_later_sheet_with_title_and_merged_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Scans")
    for row in [
        ["Study 2"],
        [],
        ["File", "Grade", "MRN"],
        *([NAMES[index], index % 2, 7 + index] for index in range(4)),
    ]:
        sheet.append(row)
    sheet.merge_cells("C4:C6")
    workbook.save(create_files(tmp_path, *NAMES[:4], "~$a.xlsx") / "a.xlsx")
    for catalog in (scan_path(tmp_path), scan_path(tmp_path / "a.xlsx")):
        assert (get_column(catalog, "label"), get_column(catalog, "group")) == (list("0101"), ["7", "7", "7", "10"])


def test_ods_is_read(tmp_path):
    cell_template = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = [("file", "label"), *zip(NAMES, LABELS, strict=True)]
    content = "".join(f"<table:table-row>{''.join(map(cell_template.format, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(create_files(tmp_path, *NAMES) / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml", f'<office:body><table:table table:name="a">{content}</table:table></office:body>'
        )
    assert get_column(scan_path(tmp_path), "label") == LABELS


def test_pixels_in_one_cell_load_with_public_and_private_test_sets(tmp_path):
    faces, usages = generate_noise("faces", (12, 8, 8)), ["Training"] * 8 + ["PublicTest"] * 2 + ["PrivateTest"] * 2
    cells = [" ".join(map(str, face.ravel())) for face in faces]
    rows = [("emotion", "pixels", "Usage"), *zip(LABELS, cells, usages, strict=True), ("ant", "1 2", "Training")]
    dataset = load_path(write_rows(tmp_path / "faces.csv", rows))
    np.testing.assert_array_equal(dataset.pixels[..., 0], faces)
    assert (get_label_names(dataset), len(dataset.skipped)) == (LABELS, 1)
    assert dataset.predefined_splits.tolist() == ["train"] * 8 + ["validation"] * 2 + ["test"] * 2


def test_pixel_table_without_labels_is_unlabelled_test_set(tmp_path):
    header, rows = [f"pixel{index}" for index in range(16)], generate_noise("digits", (12, 16))
    write_rows(tmp_path / "train.csv", [["digit", *header], *([index % 2, *row] for index, row in enumerate(rows))])
    write_rows(tmp_path / "test.csv", [header, *rows[:3]])
    catalog = scan_path(tmp_path)
    assert (get_column(catalog, "label"), len(catalog.unlabelled)) == (list("01" * 6), 3)


def test_split_tables_per_fold_define_folds(tmp_path):
    create_files(tmp_path, *(f"images/{name}" for name in NAMES))
    for fold in range(3):
        for split in ("train", "test"):
            rows = [(NAMES[index], LABELS[index]) for index in range(12) if (index // 4 == fold) == (split == "test")]
            write_rows(tmp_path / "labels" / f"{split}_{fold}.csv", [("file", "label"), *rows])
    catalog = scan_path(tmp_path)
    assert [(entry.split, entry.fold) for entry in catalog.entries] == [
        ("", f"labels/test_{index // 4}.csv") for index in range(12)
    ]
    assert get_column(scan_path(tmp_path / "labels" / "test_0.csv"), "label") == LABELS[:4]


def test_data_row_with_header_words_is_not_header(tmp_path):
    columns = {"finding": LABELS, "directory": ["images"] * 12, "survival": ["Y", "Y", "N"] * 4}
    assert get_column(scan_path(write_columns(tmp_path, columns)), "label") == LABELS


def test_one_hot_table_ignores_totals_row(tmp_path):
    rows = [
        ("image", "ant", "bee"),
        *((NAMES[index], 1 - index % 2, index % 2) for index in range(12)),
        ("Total", 6, 6),
    ]
    assert get_column(scan_path(write_rows(create_files(tmp_path, *NAMES) / "a.csv", rows)), "label") == LABELS


@pytest.mark.parametrize("header", [("image", "x", "y"), ("epoch", "loss", "accuracy")])
def test_coordinates_and_training_logs_are_not_labels(tmp_path, header):
    create_files(tmp_path, *(f"{label}/{index}.png" for index, label in enumerate(LABELS)))
    write_rows(tmp_path / "a.csv", [header, *((index, index, index // 4) for index in range(12))])
    assert get_column(scan_path(tmp_path), "label") == sorted(LABELS)


def test_test_table_marks_rows_of_complete_table(tmp_path):
    write_rows(
        write_columns(tmp_path, {"label": LABELS}) / "test.csv",
        [("file", "label"), *zip(NAMES[8:], LABELS[8:], strict=True)],
    )
    assert [entry.split for entry in scan_path(tmp_path).entries] == [""] * 8 + ["test"] * 4


def test_headerless_table_labels_validation_images_by_class_name(tmp_path):
    create_directories(tmp_path, "train/ant/images", "train/bee/images", "val/images")
    write_rows(tmp_path / "val" / "boxes.txt", [("0.png", "bee", 0, 7), ("1.png", "ant", 1, 9)], delimiter="\t")
    assert get_column(scan_path(tmp_path), "label")[-2:] == ["bee", "ant"]
