import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from imgclf.data import pixel_store
from imgclf.data.loading import load_dataset
from imgclf.data.sources.arrays import read_memory_catalog
from tests.data.on_disk import create_config, generate_noise, load_path, write_two_classes


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("IMGCLF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "pixels"


@pytest.fixture
def data_directory(tmp_path):
    return write_two_classes(tmp_path / "data")


def assert_expected_pixels(dataset):
    assert len(dataset.paths) == 10
    np.testing.assert_array_equal(dataset.pixels[..., 0], [generate_noise(path) for path in dataset.paths])


@pytest.mark.parametrize("has_coarse_timestamps", [False, True])
def test_only_modified_file_is_decoded_again(data_directory, monkeypatch, has_coarse_timestamps):
    monkeypatch.setattr(pixel_store, "_TIMESTAMP_RESOLUTION_NS", 10**12 if has_coarse_timestamps else 0)
    file = data_directory / "dog" / "9.bmp"
    Image.fromarray(generate_noise("old")).save(file)
    original_dataset, calls, decode_bytes = load_path(data_directory), [], pixel_store.decode_bytes
    monkeypatch.setattr(pixel_store, "decode_bytes", lambda *arguments: calls.append(1) or decode_bytes(*arguments))
    assert (load_path(data_directory).fingerprint, calls) == (original_dataset.fingerprint, [])

    old_status, get_status = file.stat(), Path.stat
    Image.fromarray(generate_noise("new")).save(file)
    os.utime(file, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert file.stat().st_size == old_status.st_size
    if has_coarse_timestamps:  # The change time is also unchanged, so only the content differs.
        monkeypatch.setattr(Path, "stat", lambda path, **options: old_status if path == file else get_status(path))
    expected = [*original_dataset.pixels[:10, ..., 0], generate_noise("new")]
    np.testing.assert_array_equal(load_path(data_directory).pixels[..., 0], expected)
    assert calls == [1]


def test_code_version_changes_with_file_in_subpackage(tmp_path):
    compute_code_version = pixel_store._compute_code_version.__wrapped__
    module = tmp_path / "images" / "decoding.py"
    module.parent.mkdir()
    module.write_text("LIMIT = 1")
    old_version = compute_code_version(tmp_path)
    assert compute_code_version(tmp_path) == old_version
    module.write_text("LIMIT = 2")
    assert compute_code_version(tmp_path) != old_version


def test_new_code_version_creates_new_cache_entry(cache_directory, data_directory, monkeypatch):
    monkeypatch.setattr(pixel_store, "_TIMESTAMP_RESOLUTION_NS", 0)
    for version in ("old", "old", "new"):
        monkeypatch.setattr(pixel_store, "_compute_code_version", version.__str__)
        load_path(data_directory)
    assert len(list(cache_directory.iterdir())) == 2


def test_fingerprint_of_pil_images_matches_released_version():
    images = [Image.fromarray(generate_noise(image_index)) for image_index in range(2)]
    config = create_config("")
    dataset = load_dataset(config, read_memory_catalog(config, images, ["a", "b"]))
    assert dataset.fingerprint == "5fa5f3fcc4789f26d12dded2a7fa2b7e"


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: b"", lambda content: content[:-9], lambda content: bytes([content[0] ^ 1]) + content[1:]],
    ids=["empty", "truncated", "bit flip"],
)
def test_corrupt_cache_entry_is_rebuilt(cache_directory, data_directory, corrupt_content):
    load_path(data_directory)
    (file,) = cache_directory.iterdir()
    file.write_bytes(corrupt_content(file.read_bytes()))
    assert_expected_pixels(load_path(data_directory))


def test_loading_succeeds_without_writable_cache(cache_directory, data_directory):
    cache_directory.parent.write_text("not a directory")
    assert_expected_pixels(load_path(data_directory))


def test_cache_size_is_bounded_and_evicted_entry_remains_mapped(cache_directory, data_directory, monkeypatch):
    dataset = load_path(data_directory)
    (first_file,) = cache_directory.iterdir()
    max_bytes = 2.5 * first_file.stat().st_size
    monkeypatch.setenv("IMGCLF_CACHE_GB", str(max_bytes / 1e9))
    for image_size in (5, 6, 7, 200):
        assert load_path(data_directory, size=image_size).pixels.shape[1] == image_size
        assert 0 < sum(file.stat().st_size for file in cache_directory.iterdir()) <= max_bytes
    assert not first_file.exists()
    assert_expected_pixels(dataset)


def test_concurrent_loads_return_expected_pixels(data_directory):
    with ThreadPoolExecutor(4) as pool:
        for dataset in pool.map(load_path, [data_directory] * 8):
            assert_expected_pixels(dataset)
