import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from imgclf.data.loading import load_dataset
from imgclf.data.sources import arrays
from imgclf.data.sources.registry import read_unlabelled_entries
from imgclf.errors import UserError
from tests.data.on_disk import create_config, generate_noise, get_label_names, load_path

IMAGES = generate_noise("images", (6, 8, 8, 3))
LABELS = np.array([10, 2, 10, 2, 2, 10])


def encode_idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype("u1").tobytes()


@pytest.mark.parametrize("max_in_memory_bytes", [0, 2**20])
@pytest.mark.parametrize(
    "images",
    [IMAGES, IMAGES.astype(int), IMAGES.transpose(0, 3, 1, 2), IMAGES.reshape(6, -1), np.asfortranarray(IMAGES)],
)
def test_npz_loads_each_array_layout(tmp_path, monkeypatch, images, max_in_memory_bytes):
    monkeypatch.setattr(arrays, "_MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    np.savez_compressed(tmp_path / "set.npz", images=images, labels=LABELS.astype(float))
    dataset = load_path(tmp_path / "set.npz", color="rgb")
    np.testing.assert_array_equal(dataset.pixels, IMAGES)
    assert (dataset.classes, dataset.paths[5]) == (("2", "10"), "set.npz#5")
    assert dataset.labels.tolist() == [1, 0, 1, 0, 0, 1]


def test_npz_reads_array_pair_per_split(tmp_path):
    path, one_hot = tmp_path / "set.npz", np.eye(2)[[0, 1, 0, 1, 1, 0]]
    np.savez(path, x_test=IMAGES[4:], y_test=one_hot[4:], x_train=IMAGES[:4], y_train=one_hot[:4])
    dataset = load_path(path, color="rgb")
    assert dataset.predefined_splits.tolist() == ["train"] * 4 + ["test"] * 2
    assert dataset.labels.tolist() == [0, 1, 0, 1, 1, 0]
    assert tuple(entry.path for entry in read_unlabelled_entries(path, create_config(""))) == dataset.paths
    np.testing.assert_array_equal(dataset.pixels, IMAGES)


@pytest.mark.parametrize(
    ("npz_arrays", "message"),
    [
        ({"images": IMAGES}, "images and labels"),
        ({"images": IMAGES, "labels": LABELS[1:]}, "6 images but 5 labels"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "unsafe"),
        ({"images": np.zeros((6, 10)), "labels": LABELS}, "data.size"),
        ({"images": IMAGES[:0], "labels": LABELS[:0]}, "no images"),
    ],
)
def test_invalid_npz_raises_user_error(tmp_path, npz_arrays, message):
    np.savez(tmp_path / "set.npz", **npz_arrays)
    with pytest.raises(UserError, match=message):
        load_path(tmp_path / "set.npz")


def test_idx_files_preserve_splits_and_reject_truncation(tmp_path):
    for name, sample_slice in (("train", slice(4)), ("t10k", slice(4, 6))):
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(IMAGES[sample_slice, ..., 0])))
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encode_idx(LABELS[sample_slice])))
    dataset = load_path(tmp_path)
    np.testing.assert_array_equal(dataset.pixels, IMAGES[..., :1])
    assert dataset.predefined_splits.tolist() == ["train"] * 4 + ["test"] * 2
    assert get_label_names(dataset) == list(map(str, LABELS))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(IMAGES[4:, ..., 0])[:-1]))
    with pytest.raises(UserError, match="truncated data"):
        load_path(tmp_path)


def test_in_memory_images_accept_mixed_sizes():
    images = [
        IMAGES[0],
        Image.fromarray(IMAGES[1]),
        generate_noise("large", (20, 30)),
        np.full((8, 8), np.nan),
        IMAGES[4],
    ]
    config = create_config("", color="rgb")
    catalog = arrays.read_memory_catalog(config, images, list("ababa"), [1, 1, 2, 2, 3], ["val"] + [None] * 4)
    dataset = load_dataset(config, catalog)
    np.testing.assert_array_equal(dataset.pixels[[0, 1, 3]], IMAGES[[0, 1, 4]])
    assert [skipped.path for skipped in dataset.skipped] == ["images#3"]
    assert dataset.predefined_splits.tolist() == ["validation", "", "", ""]
    assert dataset.cluster_ids[0] == dataset.cluster_ids[1] != dataset.cluster_ids[2]


def test_bundled_olivetti_has_consistent_labels():
    dataset = load_path("bundled:olivetti", size=64)
    assert dataset.pixels.shape == (400, 64, 64, 1)
    assert np.bincount(dataset.labels).tolist() == [10] * 40
    # Nearest-neighbor accuracy drops if the pixel layout or the label order is incorrect.
    faces = dataset.pixels.reshape(400, -1).astype(np.float32)
    squared_norms = (faces**2).sum(axis=1)
    distances = squared_norms[:, None] + squared_norms - 2 * faces @ faces.T + np.diag(np.full(400, np.inf))
    assert (dataset.labels[distances.argmin(axis=1)] == dataset.labels).mean() > 0.95


def test_npz_prefers_images_and_labels_to_x_and_y(tmp_path):
    images, coordinates = generate_noise("six", (6, 8, 8)), np.arange(6) % 2
    np.savez(tmp_path / "cells.npz", images=images, labels=list("abcabc"), x=coordinates, y=coordinates)
    dataset = load_path(tmp_path / "cells.npz")
    assert get_label_names(dataset) == list("abcabc")
    np.testing.assert_array_equal(dataset.pixels[..., 0], images)


@pytest.mark.parametrize("images", ["my_directory", iter([]), 5])
def test_non_collection_images_raise_user_error(images):
    with pytest.raises(UserError, match="an array or a list of images"):
        arrays.read_memory_catalog(create_config(""), images, ["a", "b"])
