import openpyxl
import pytest

from imgclf.errors import UserError
from tests.data.catalogs import (
    create_files,
    factorize_values,
    get_column,
    get_values,
    scan_path,
    write_columns,
    write_rows,
)

SUBJECTS = [index // 4 for index in range(32)]
LABELS = [("ant", "bee")[subject % 2] for subject in SUBJECTS]
SPLITS = ["train" if subject < 6 else "test" for subject in SUBJECTS]


def create_patient_rows(template="{}"):
    """Returns the rows in reverse order, so that a join by position fails."""
    rows = [(template.format(subject), LABELS[4 * subject], SPLITS[4 * subject]) for subject in range(8)]
    return [("Patient ID", "diagnosis", "phase"), *rows[::-1]]


def test_patient_table_defines_labels_and_splits(tmp_path):
    write_columns(tmp_path, {"patient_id": [f"{subject:03d}" for subject in SUBJECTS]})
    write_rows(tmp_path / "patients.csv", create_patient_rows())
    catalog = scan_path(tmp_path)
    assert (get_column(catalog, "label"), get_column(catalog, "split")) == (LABELS, SPLITS)
    assert (factorize_values(get_column(catalog, "group")), catalog.layout.unused_tables) == (SUBJECTS, [])


def test_workbook_sheets_are_joined(tmp_path):
    names = [f"im{index}.png" for index in range(32)]
    workbook = openpyxl.Workbook()
    for rows in ([("file", "Patient ID"), *zip(names, SUBJECTS, strict=True)], create_patient_rows()):
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(create_files(tmp_path, *names) / "study.xlsx")
    assert get_column(scan_path(tmp_path / "study.xlsx"), "label") == LABELS


def test_key_chain_defines_groups_and_splits(tmp_path):
    write_columns(tmp_path, {"label": LABELS, "scan": [index // 2 for index in range(32)]})
    write_rows(tmp_path / "scans.csv", [("scan", "Patient ID"), *((scan, scan // 2) for scan in range(16))])
    write_rows(tmp_path / "patients.csv", create_patient_rows())
    catalog = scan_path(tmp_path)
    assert (factorize_values(get_column(catalog, "group")), get_column(catalog, "split")) == (SUBJECTS, SPLITS)


def test_visit_table_defines_only_columns_constant_per_patient(tmp_path):
    write_columns(tmp_path, {"label": LABELS, "patient": SUBJECTS})
    rows = [("patient_id", "visit", "phase"), *zip(SUBJECTS, [1, 2, 3, 4] * 8, SPLITS, strict=True)]
    catalog = scan_path(write_rows(tmp_path / "visits.csv", rows).parent)
    assert (get_column(catalog, "split"), catalog.layout.unused_columns) == (SPLITS, [])


def test_subject_lists_define_splits(tmp_path):
    write_columns(tmp_path, {"label": LABELS, "patient": [f"P{subject}" for subject in SUBJECTS]})
    (tmp_path / "train_ids.txt").write_text("".join(f"P{subject}\n" for subject in range(6)))
    (tmp_path / "test_ids.txt").write_text("P6\nP7\n")
    assert get_column(scan_path(tmp_path), "split") == SPLITS


def test_numbered_lists_define_splits(tmp_path):
    paths = [f"{label}/im{index}.png" for index, label in enumerate(LABELS)]
    create_files(tmp_path / "images", *paths)
    columns = {
        "images": paths,
        "classes": ["ant", "bee"],
        "train_test_split": [int(split == "train") for split in SPLITS],
    }
    for name, cells in columns.items():
        write_rows(tmp_path / f"{name}.txt", enumerate(cells, 1), delimiter=" ")
    assert get_values(scan_path(tmp_path), "split") == {
        f"images/{path}": split for path, split in zip(paths, SPLITS, strict=True)
    }


@pytest.mark.parametrize(
    ("path_template", "key_template"),
    [
        ("P{subject}/{index}.png", "P{}"),
        ("{label}/patient{subject:03d}/x{index}.png", "{}"),
        ("K-{subject}_{index}.png", "K-{}"),
    ],
)
def test_patient_table_joins_subjects_in_paths(tmp_path, path_template, key_template):
    paths = [path_template.format(label=LABELS[index], subject=SUBJECTS[index], index=index) for index in range(32)]
    write_rows(create_files(tmp_path, *paths) / "patients.csv", create_patient_rows(key_template))
    entries = {entry.path: entry for entry in scan_path(tmp_path).entries}
    assert [(entries[path].label, entries[path].split) for path in paths] == list(zip(LABELS, SPLITS, strict=True))
    assert factorize_values(entries[path].group for path in paths) == SUBJECTS


def test_subject_table_preserves_subjects_as_classes(tmp_path):
    create_files(tmp_path, *(f"s{subject}/x{index}.png" for index, subject in enumerate(SUBJECTS)))
    write_rows(tmp_path / "people.csv", [("subject", "age"), *((f"s{subject}", 20 + subject) for subject in range(8))])
    catalog = scan_path(tmp_path)
    assert (factorize_values(get_column(catalog, "label")), set(get_column(catalog, "group"))) == (SUBJECTS, {""})


def test_table_without_common_key_is_unused(tmp_path):
    write_columns(tmp_path, {"label": LABELS, "patient_id": SUBJECTS})
    write_rows(tmp_path / "log.csv", [("epoch", "phase"), *zip(range(8), SPLITS[::4], strict=True)])
    catalog = scan_path(tmp_path)
    assert (set(get_column(catalog, "split")), catalog.layout.unused_tables) == ({""}, ["log.csv"])


def test_table_name_selects_directory_among_equal_file_names(tmp_path):
    for dataset_number, labels in ((1, "abab"), (2, "bbaa")):
        create_files(tmp_path / f"Dataset {dataset_number}", *(f"{index:03d}.bmp" for index in range(4)))
        write_rows(tmp_path / f"Labels of Dataset {dataset_number}.csv", [("image ID", "class"), *enumerate(labels)])
    assert get_column(scan_path(tmp_path), "label") == list("ababbbaa")


def test_multiple_labels_per_image_raise_user_error(tmp_path):
    rows = [(f"im{index}.png", label) for index in range(3) for label in "ab"]
    write_rows(create_files(tmp_path, *dict(rows)) / "boxes.csv", [("filename", "class"), *rows])
    with pytest.raises(UserError, match="3 of 3 images have multiple labels"):
        scan_path(tmp_path)
