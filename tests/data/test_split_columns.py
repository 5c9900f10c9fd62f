import pytest

from imgclf.errors import UserError
from tests.data.catalogs import get_column, scan_path, write_columns

LABELS = ["ant", "bee"] * 6
SPLITS = ["train"] * 8 + ["test"] * 4


@pytest.mark.parametrize(
    ("header", "train_value", "test_value", "expected_split"),
    [
        ("phase", "Train", "TEST", "test"),
        ("x1", "training set", "test set", "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("stage", "train", "hold-out", "test"),
        ("is_valid", "False", "True", "validation"),
        ("is_training_image", "1", "0", "test"),
        ("is_holdout", "no", "yes", "test"),
        ("mode", "trn", "tst", "test"),
        ("train_test", "1", "0", "test"),
        ("test_result", "0", "1", ""),
    ],
)
def test_split_column_is_detected_under_any_header(tmp_path, header, train_value, test_value, expected_split):
    write_columns(tmp_path, {"label": LABELS, header: [train_value] * 8 + [test_value] * 4})
    assert get_column(scan_path(tmp_path), "split")[7:9] == ["train" if expected_split else "", expected_split]
    assert set(get_column(scan_path(tmp_path, split_column="none"), "split")) == {""}


def test_conflicting_split_columns_require_setting(tmp_path):
    write_columns(tmp_path, {"label": LABELS, "run_a": SPLITS, "run_b": SPLITS[::-1]})
    with pytest.raises(UserError, match=r"run_a, run_b.*data\.split_column"):
        scan_path(tmp_path)
    assert get_column(scan_path(tmp_path, split_column="run_b"), "split") == SPLITS[::-1]
    with pytest.raises(UserError, match="has no column run_c"):
        scan_path(tmp_path, split_column="run_c")


def test_numbered_split_column_requires_setting(tmp_path):
    write_columns(tmp_path, {"label": LABELS, "partition": list("000000112222")})
    with pytest.raises(UserError, match="contains 0, 1, 2 instead of split names"):
        scan_path(tmp_path)
    assert get_column(scan_path(tmp_path, split_column="partition"), "fold") == list("000000112222")
