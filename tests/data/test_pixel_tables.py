import numpy as np
import pytest

from imgclf.data.sources.registry import read_unlabelled_entries
from imgclf.errors import UserError
from tests.data.csv_dialects import CSV_DIALECTS, write_table
from tests.data.on_disk import (
    create_config,
    generate_noise,
    get_label_names,
    get_skip_reasons,
    load_path,
    write_images,
)

FACES = generate_noise("faces", (10, 4, 4))
LABELS = list("0110100110")
HEADER = ["label", *(f"pixel {index}" for index in range(1, 17))]


def create_labelled_rows(faces=FACES):
    return [[label, *face.ravel()] for label, face in zip(LABELS, faces, strict=True)]


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_pixel_table_with_header_loads_in_each_csv_dialect(tmp_path, dialect):
    dataset = load_path(write_table(tmp_path / "t.csv", [HEADER, *create_labelled_rows(FACES / 255)], dialect), size=4)
    assert (get_label_names(dataset), dataset.paths[1]) == (LABELS, "t.csv#1")
    np.testing.assert_allclose(dataset.pixels["value"][..., 0], FACES / 255, atol=1e-6)


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_pixel_table_with_labels_file_loads_in_each_csv_dialect(tmp_path, dialect):
    labels_path = write_table(
        tmp_path / "targets.csv", [[f"{int(label):.18e}"] for label in LABELS], dialect.replace("decimal commas", "bom")
    )
    dataset = load_path(
        write_table(tmp_path / "t.csv", FACES.reshape(10, 16), dialect), size=4, labels_path=labels_path
    )
    assert get_label_names(dataset) == LABELS
    np.testing.assert_array_equal(dataset.pixels[..., 0], FACES)


def test_r_pixel_tables_preserve_splits(tmp_path):
    rows = [[index, *row] for index, row in enumerate(create_labelled_rows(FACES.transpose(0, 2, 1)), 1)]
    write_table(tmp_path / "train_28.csv", [["", *HEADER], *rows[:8]])
    write_table(tmp_path / "test_28.csv", [HEADER, *rows[8:]])
    dataset = load_path(tmp_path, size=4, pixel_order="column")
    np.testing.assert_array_equal(dataset.pixels[..., 0], FACES)
    assert dataset.predefined_splits.tolist() == ["train"] * 8 + ["test"] * 2
    assert "test_28.csv is not used" in load_path(tmp_path / "train_28.csv").notes[0]


def test_pandas_pixel_table_finds_labels_file_by_name(tmp_path):
    write_table(
        tmp_path / "faces_X.csv", [["", *range(16)], *([index, *face.ravel()] for index, face in enumerate(FACES))]
    )
    write_table(tmp_path / "faces_y.csv", [["", 0], *enumerate(LABELS)])
    dataset = load_path(tmp_path, size=4)
    np.testing.assert_array_equal(dataset.pixels[..., 0], FACES)
    assert get_label_names(dataset) == LABELS
    write_table(tmp_path / "faces_y.csv", enumerate(LABELS[1:]))
    with pytest.raises(UserError, match="9 labels for the 10 rows"):
        load_path(tmp_path)


def test_pixel_columns_load_in_natural_order(tmp_path):
    table = np.array([HEADER, *create_labelled_rows()])[:, np.argsort(HEADER)]
    np.testing.assert_array_equal(load_path(write_table(tmp_path / "t.csv", table), size=4).pixels[..., 0], FACES)


def test_ambiguous_label_column_requires_setting(tmp_path):
    path = write_table(tmp_path / "t.csv", create_labelled_rows())
    with pytest.raises(UserError, match="first or last"):
        load_path(path)
    assert get_label_names(load_path(path, label_column="first")) == LABELS
    write_table(path, [[*row[1:], row[0]] for row in create_labelled_rows()])
    assert get_label_names(load_path(path, label_column="last")) == LABELS


def test_totals_row_is_dropped(tmp_path):
    rows = [HEADER, *create_labelled_rows(), ["Total", *FACES.sum(0).ravel()]]
    dataset = load_path(write_table(tmp_path / "t.csv", rows), size=4)
    assert get_label_names(dataset) == LABELS
    np.testing.assert_array_equal(dataset.pixels[..., 0], FACES)


def test_label_column_is_inferred_among_quoted_floats(tmp_path):
    dataset = load_path(write_table(tmp_path / "t.csv", create_labelled_rows(FACES / 256), "quotes"), size=4)
    assert get_label_names(dataset) == LABELS


def test_invalid_pixel_rows_are_skipped_with_reasons(tmp_path):
    rows = create_labelled_rows()
    rows[2][5], rows[7] = "NA", rows[7][:9]
    dataset = load_path(write_table(tmp_path / "t.csv", [HEADER, *rows]), size=4)
    assert list(get_skip_reasons(dataset)) == ["t.csv#2", "t.csv#7"]
    assert "'NA' on line 4" in get_skip_reasons(dataset)["t.csv#2"]
    np.testing.assert_array_equal(dataset.pixels[..., 0], np.delete(FACES, [2, 7], axis=0))


def test_prediction_reads_unlabelled_pixel_table(tmp_path):
    entries = list(read_unlabelled_entries(write_table(tmp_path / "new.csv", FACES.reshape(10, 16)), create_config("")))
    assert [entry.path for entry in entries] == [f"new.csv#{index}" for index in range(10)]
    np.testing.assert_array_equal([entry.source[..., 0] for entry in entries], FACES)


def test_prediction_with_path_template_reads_ids_and_pixel_tables(tmp_path):
    config = create_config("", path_column="cell", label_column="kind", path_template="img/c_{:03d}.png")
    write_images(tmp_path, "img/c_007.png")
    manifest_path = write_table(tmp_path / "a.csv", [["cell"], [7]])
    assert [entry.path for entry in read_unlabelled_entries(manifest_path, config)] == ["img/c_007.png"]
    pixel_table_path = write_table(tmp_path / "b.csv", [HEADER, *create_labelled_rows()])
    entries = read_unlabelled_entries(pixel_table_path, config)
    np.testing.assert_array_equal([entry.source[..., 0] for entry in entries], FACES)
    with pytest.raises(UserError, match="no column cell"):
        read_unlabelled_entries(write_table(tmp_path / "c.csv", [["note"], [7]]), config)
