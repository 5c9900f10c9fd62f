import os
import threading

import numpy as np
import pytest

from imgclf.data.images import parallel
from tests.data.on_disk import generate_noise, load_path, write_two_classes


@pytest.fixture(params=["threads", "processes"])
def worker_type(request, monkeypatch):
    """Forces `map_items_in_parallel` to start workers of this type after two calls."""
    monkeypatch.setattr(parallel, "get_core_count", lambda: 2)
    monkeypatch.setattr(parallel, "_MIN_THREADED_SECONDS", 0 if request.param == "threads" else 1e9)
    monkeypatch.setattr(parallel, "_MIN_MULTIPROCESS_SECONDS", 0)
    monkeypatch.setattr(parallel, "_WINDOW_SIZE", 2)
    return request.param


def test_map_runs_in_workers_and_preserves_order(worker_type):
    results = parallel.map_items_in_parallel(lambda item: (item, os.getpid(), threading.get_ident()), range(50), 2**22)
    items, process_ids, thread_ids = zip(*results, strict=True)
    assert items == tuple(range(50))
    assert len(set(process_ids)) == (2 if worker_type == "processes" else 1)
    assert len(set(zip(process_ids, thread_ids, strict=True))) == 2


def test_parallel_decoding_returns_expected_pixels(worker_type, tmp_path):
    dataset = load_path(write_two_classes(tmp_path))
    assert len(dataset.paths) == 10
    np.testing.assert_array_equal(dataset.pixels[..., 0], [generate_noise(path) for path in dataset.paths])
