import re
from pathlib import Path

import numpy as np
import pytest

from imgclf.data import mapped


@pytest.fixture
def values():
    return np.random.default_rng(0).integers(0, 256, (2000, 64, 64, 3), np.uint8)


@pytest.fixture
def mapped_array(values, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_MIN_UNMAPPED_BYTES", 0)
    (tmp_path / "rows").write_bytes(b"header" + values.tobytes())
    return mapped.limit_resident_memory(np.memmap(tmp_path / "rows", np.uint8, "r", 6, values.shape))


def get_resident_kilobytes(path):
    mapping_description = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    return int(re.search(r"Rss:\s+(\d+)", mapping_description)[1])


def test_indexing_matches_numpy(values, mapped_array):
    row_indices = np.s_[3, -1, 5:40:3, 9:9, [1999, 0, -7, 0], [[1, 2], [3, 4]], [], ..., values[:, 0, 0, 0] > 250]
    for index in (*row_indices, (4, 5), np.s_[[8, 2], ::2, 1:], np.s_[[8, 2], [1, 3]], np.s_[:3, 0]):
        np.testing.assert_array_equal(mapped_array[index], values[index], strict=True)
    with pytest.raises(IndexError):
        mapped_array[[2000]]


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="requires /proc/self/smaps")
def test_indexed_rows_do_not_remain_resident(mapped_array, tmp_path):
    mapped_array[np.random.default_rng(0).permutation(2000)]
    assert get_resident_kilobytes(tmp_path / "rows") < 100
    np.asarray(mapped_array).max()
    assert get_resident_kilobytes(tmp_path / "rows") > mapped_array.nbytes / 2048
