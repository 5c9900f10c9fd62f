import pytest

from imgclf.data.labels import normalize_group_name
from imgclf.data.sources.registry import iterate_image_entries
from tests.data.catalogs import (
    create_files,
    factorize_values,
    get_column,
    get_values,
    scan_path,
    write_columns,
    write_rows,
)
from tests.data.dicom_files import write_dicom
from tests.data.on_disk import generate_noise

SUBJECTS = [index // 4 for index in range(48)]
LABELS = ["ab"[subject % 2] for subject in SUBJECTS]


def read_groups(root, columns, **settings):
    return get_column(scan_path(write_columns(root, {"label": LABELS} | columns), **settings), "group")


@pytest.mark.parametrize("header", ["MRN", "Patient No", "pid", "slide_id", "donor", "Study ID", "tree_id", "Hund"])
@pytest.mark.parametrize("template", ["{}", "K-{:03d}"])
def test_subject_column_defines_groups(tmp_path, header, template):
    assert factorize_values(read_groups(tmp_path, {header: list(map(template.format, SUBJECTS))})) == SUBJECTS


@pytest.mark.parametrize("header", ["Hospital Number", "site_patient_id", "Animal Tag", "RID", "source_image"])
def test_subject_header_defines_groups_independent_of_labels(tmp_path, header):
    assert factorize_values(read_groups(tmp_path, {"label": ["a", "b"] * 24, header: SUBJECTS})) == SUBJECTS


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("patient_age", [30 + subject for subject in SUBJECTS]),
        ("dose", [f"{subject}.5" for subject in SUBJECTS]),
        ("acquired", [f"2020-01-{subject + 1:02d}" for subject in SUBJECTS]),
        ("class_id", [subject % 2 for subject in SUBJECTS]),
        ("slice_id", [index % 8 for index in range(48)]),
        ("quality", [index % 11 for index in range(48)]),
        ("case", [("case", "control")[index % 2] for index in range(48)]),
        ("record_id", range(48)),
        ("group", [{"a": "treated", "b": "control"}[label] for label in LABELS]),
    ],
)
def test_other_columns_do_not_define_groups(tmp_path, header, values):
    catalog = scan_path(write_columns(tmp_path, {"label": LABELS, header: values}))
    assert (set(get_column(catalog, "group")), catalog.layout.unused_columns) == ({""}, [header])


def test_subject_columns_combine_transitively(tmp_path):
    slides = [f"S{min(index // 2, 22) if index != 4 else 0}" for index in range(48)]
    groups = read_groups(tmp_path, {"slide_id": slides, "MRN": SUBJECTS})
    assert factorize_values(groups) == [max(subject - 1, 0) for subject in SUBJECTS]


@pytest.mark.parametrize("header", ["group", "lesion", "study"])
def test_study_arm_or_counter_does_not_merge_patients(tmp_path, header):
    assert (
        factorize_values(read_groups(tmp_path, {header: [index % 6 for index in range(48)], "patient_id": SUBJECTS}))
        == SUBJECTS
    )


def test_group_settings_override_inference(tmp_path):
    columns = {"patient_id": SUBJECTS, "site": [index % 3 for index in range(48)]}
    assert set(read_groups(tmp_path, columns, infer_groups=False)) == {""}
    assert set(read_groups(tmp_path, columns, infer_groups=False, group_column="site")) == {"0", "1", "2"}


def test_table_without_labels_adds_groups_to_class_directories(tmp_path):
    create_files(tmp_path, *(f"{label}/im{index}.png" for index, label in enumerate(LABELS)))
    write_rows(tmp_path / "meta" / "info.csv", [("scan", "MRN"), *((f"im{index}", index // 4) for index in range(48))])
    expected = {f"{label}/im{index}.png": str(index // 4) for index, label in enumerate(LABELS)}
    assert get_values(scan_path(tmp_path), "group") == expected


def test_group_name_ignores_case_and_leading_zeros():
    names = ["001", "1", "1.0", "P0", "p0", "p_00", "10", "P100", "P10", "1-1", "11", "1,000", "1000"]
    assert factorize_values(map(normalize_group_name, names)) == [0, 0, 0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize(
    "template",
    [
        "{label}/patient{subject:03d}/slice{index}.png",
        "{label}/Patient{subject:05d}/study1/view{index}.png",
        "{label}/scan_sub-{subject:02d}_{index}.png",
        "{label}/case{subject}_{index}_png.rf.0a1b.jpg",
        "{label}/TCGA-{subject}-A/40X/{index}.png",
        "{label}/{subject:04d}_slice{index}.png",
        "{label}/P{subject:02d}_{index}.png",
        "{label}/OAS1_{subject:04d}_MR1_{index}.png",
        "{label}/CNV-8{subject}163-{index}.png",
        "{label}/{label}_plant{subject}_leaf{index}.png",
        "{label}/Study_Training_{subject:03d}/{index}.png",
    ],
)
def test_path_identifiers_define_groups(tmp_path, template):
    paths = [
        template.format(label=LABELS[index], subject=subject, index=index % 4) for index, subject in enumerate(SUBJECTS)
    ]
    groups = get_values(scan_path(create_files(tmp_path, *paths)), "group")
    assert factorize_values(groups[path] for path in paths) == SUBJECTS
    assert set(get_column(scan_path(tmp_path, infer_groups=False), "group")) == {""}


@pytest.mark.parametrize(
    "template",
    [
        "subject{subject}/subject{subject}_{index}.png",
        "s{subject}/s{subject}_{index}.png",
        "{label}/cat_{index}.jpg",
        "{label}/case_{index}.jpg",
        "{label}/IMG_2020{subject:02d}_{index}.jpg",
        "{label}/20{subject:02d}/{index}.jpg",
        "{label}/batch{subject}/{index}.jpg",
        "{label}/{index}_100.jpg",
        "{label}/A{subject}_aug{index}.jpg",
        "{label}/202103{subject:02d}_1200{index}.jpg",
        "{label}/batch{subject}_{index}.jpg",
        "{label}/2{subject}_1_{index}.jpg",
    ],
)
def test_classes_counters_and_dates_do_not_define_groups(tmp_path, template):
    paths = [
        template.format(label=LABELS[index], subject=subject, index=index) for index, subject in enumerate(SUBJECTS)
    ]
    assert set(get_column(scan_path(create_files(tmp_path, *paths)), "group")) == {""}


def test_counter_repeated_across_classes_does_not_define_groups(tmp_path):
    create_files(tmp_path, *(f"{label}/{index:04d}_{label}.png" for label in "abc" for index in range(12)))
    assert set(get_column(scan_path(tmp_path), "group")) == {""}


def test_dicom_patient_id_takes_precedence_over_path(tmp_path):
    for index in range(8):
        path = tmp_path / "ab"[index // 4] / f"series{index % 2}" / f"IM{index}"
        write_dicom(path, generate_noise(index, (2, 8, 8)), PatientID=f"X{index // 2}")
    assert sorted(get_column(scan_path(tmp_path), "group")) == [f"X{index // 4}" for index in range(16)]
    assert [entry.path for entry in iterate_image_entries(path)] == [f"{path}#0", f"{path}#1"]
