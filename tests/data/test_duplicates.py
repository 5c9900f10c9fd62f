import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from scipy.spatial import cKDTree

from imgclf.data.duplicates import alignment
from imgclf.data.duplicates.clusters import assign_clusters, find_components
from imgclf.data.duplicates.leakage import MAX_REPORTED_PAIRS, detect_leakage
from imgclf.data.duplicates.nearest_neighbors import find_neighbor_pairs
from imgclf.data.duplicates.signatures import compute_signatures, match_signatures
from imgclf.data.duplicates.thumbnails import create_thumbnail, unpack_thumbnails
from imgclf.data.sources.catalog import Entry


def generate_texture(seed, side=160):
    rng = np.random.default_rng(seed)
    return 128 + 85 * sum(gaussian_filter(rng.normal(size=(side, side)), sigma) * sigma for sigma in (2, 5, 14))


def create_image(values):
    return Image.fromarray(np.clip(values, 0, 255).astype(np.uint8))


def reencode_jpeg(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file).convert(image.mode)


def generate_video(frame_count, seed=0):
    """Returns a gradual cross-fade: adjacent frames are as similar as duplicates, and distant frames are unrelated."""
    start, end = generate_texture(seed, 64) - 128, generate_texture(seed + 1, 64) - 128
    return [create_image(128 + start * np.cos(angle) + end * np.sin(angle)) for angle in np.arange(frame_count) * 0.025]


def generate_unnumbered_paths(path_count):
    return [f"{'x' * index}.png" for index in range(path_count)]


def create_thumbnails(images):
    return np.stack([create_thumbnail(image) for image in images])


def create_coarse_thumbnails(images):
    return unpack_thumbnails(create_thumbnails(images)).coarse


def run_detection(images, labels=None, splits=None, groups=None, paths=None, loaded_indices=None, exclude=True):
    """Calls `detect_leakage`, and appends the index of each image that it loads to `loaded_indices`."""
    labels = [f"c{label}" for label in ([0] * len(images) if labels is None else labels)]
    paths, defaults = paths or [f"{index}.png" for index in range(len(images))], [""] * len(images)
    entries = list(map(Entry, paths, labels, images, groups or defaults, splits or defaults))

    def load_image(index):
        if loaded_indices is not None:
            loaded_indices.append(index)
        return images[index]

    return detect_leakage(entries, list(dict.fromkeys(labels)), create_thumbnails(images), load_image, exclude)


def run_detection_on_directory(directory, split_by_directory=None):
    files = sorted(directory.rglob("*.jpg"), key=lambda file: (file.parent, len(file.name), file.name))
    splits = [split_by_directory[file.parents[1].name] if split_by_directory else "" for file in files]
    paths = [file.relative_to(directory).as_posix() for file in files]
    images = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
    return paths, run_detection(images, [file.parent.name for file in files], splits, paths=paths)


IMAGES = [create_image(generate_texture(seed)) for seed in range(30)]
UNSHIFTED_TRANSFORMS = {
    "identical": lambda image: image.convert("RGB"),
    "re-encoded": lambda image: reencode_jpeg(image, 60),
    "downscaled": lambda image: reencode_jpeg(image.resize((80, 80)), 85),
    "stretched": lambda image: image.resize((300, 200)),
}
TRANSFORMS = UNSHIFTED_TRANSFORMS | {
    "shifted": lambda image: reencode_jpeg(image.rotate(0, translate=(-5, 3)), 90),
    "cropped": lambda image: image.crop((9, 4, 156, 152)).resize(image.size),
}


def test_unrelated_images_are_not_matched_or_loaded():
    loaded_indices = []
    report = run_detection(IMAGES, loaded_indices=loaded_indices)
    assert len(set(report.cluster_ids)) == 30 and (report.sequence_ids == -1).all()
    assert (report.exclusions, report.reported_pairs, report.notes, loaded_indices) == ({}, [], [], [])


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_duplicate_is_clustered_or_excluded_from_predefined_training_split(transform_name):
    images = [*IMAGES, TRANSFORMS[transform_name](IMAGES[7])]
    report = run_detection(images)
    assert report.cluster_ids.tolist() == [*range(30), 7] and not report.exclusions
    report = run_detection(images, splits=["train"] * 30 + ["test"])
    assert list(report.exclusions) == [7] and "30.png, which is in the test split" in report.exclusions[7]
    assert json.loads(json.dumps(report.reported_pairs)) == [
        {"first": "7.png", "second": "30.png", "kind": "copy", "labels": ["c0", "c0"]}
    ]


@pytest.mark.parametrize("transform_name", UNSHIFTED_TRANSFORMS)
def test_label_conflict_excludes_both_duplicates(transform_name):
    assert run_detection([*IMAGES, TRANSFORMS[transform_name](IMAGES[7])], [0] * 30 + [1]).exclusions == {
        7: "the same image as 30.png, which is labelled c1",
        30: "the same image as 7.png, which is labelled c0",
    }


def test_near_duplicate_with_different_label_is_clustered_and_reported():
    report = run_detection([*IMAGES, TRANSFORMS["shifted"](IMAGES[7])], [0] * 30 + [1])
    assert not report.exclusions and report.cluster_ids[7] == report.cluster_ids[30]
    assert "different labels" in report.notes[1]


def test_duplicates_of_test_image_are_excluded_from_training_and_validation():
    report = run_detection([*IMAGES, IMAGES[7], IMAGES[7]], splits=["train"] * 30 + ["test", "validation"])
    assert list(report.exclusions) == [7, 31]


def test_disabled_exclusion_preserves_clusters():
    images = [*IMAGES, IMAGES[7], TRANSFORMS["shifted"](IMAGES[8])]
    report = run_detection(images, [0] * 30 + [1, 0], ["train"] * 30 + ["test"] * 2, exclude=False)
    assert not report.exclusions and report.cluster_ids.tolist() == [*range(30), 7, 8]


def test_all_training_duplicates_are_excluded():
    duplicates = [reencode_jpeg(IMAGES[7], quality) for quality in range(70, 95)]
    splits = ["test" if index == 7 else "train" for index in range(55)]
    report = run_detection(IMAGES + duplicates, splits=splits, paths=generate_unnumbered_paths(55))
    assert list(report.exclusions) == list(range(30, 55))


def test_exclusion_is_not_transitive():
    chain = [create_image(generate_texture(99) + 0.03 * step * (generate_texture(98) - 128)) for step in range(4)]
    report = run_detection(IMAGES + chain, splits=["train"] * 33 + ["test"], paths=generate_unnumbered_paths(34))
    assert list(report.exclusions) == [32]


def test_local_or_color_difference_prevents_duplicate_match():
    modified_image = IMAGES[7].copy()
    ImageDraw.Draw(modified_image).rectangle((80, 80, 83, 83), fill=255)
    gray = np.asarray(IMAGES[8], float)
    report = run_detection(
        [*IMAGES, modified_image, create_image(np.dstack([gray + 40, gray - 20, gray]))], [0] * 30 + [1, 1]
    )
    assert not report.exclusions and [pair["kind"] for pair in report.reported_pairs] == ["near", "near"]


def test_blank_images_match_only_when_identical():
    images = [Image.new("L", (9, 9), intensity) for intensity in (0, 1, 2, 200, 200)]
    assert list(run_detection([*images, Image.new("RGB", (1, 1), "red")]).cluster_ids) == [0, 1, 2, 3, 3, 5]


def test_only_nonblank_duplicates_merge_groups():
    images = [*IMAGES[:3], *[Image.new("L", (64, 64))] * 3, reencode_jpeg(IMAGES[0], 90)]
    assert list(run_detection(images, groups=list("abcabcc")).cluster_ids) == [0, 1, 0, 0, 1, 0, 0]


def test_group_in_two_predefined_splits_is_reported():
    report = run_detection(IMAGES[:4], splits=["train", "train", "test", "test"], groups=["p1", "p2", "p2", "p3"])
    assert report.notes == ["Found 1 group in several predefined splits, which may inflate the scores: p2."]


def test_shifted_untextured_shapes_are_not_duplicates():
    images = [Image.new("L", (64, 64)) for _ in range(40)]
    for index, image in enumerate(images):
        y, x = divmod(index, 7)
        ImageDraw.Draw(image).rectangle((16 + x, 16 + y, 36 + x, 36 + y), fill=255)
    report = run_detection(images, splits=["train", "test"] * 20)
    assert not report.exclusions and len(set(report.cluster_ids)) == 40


def test_noisy_variants_are_not_excluded_and_form_bounded_clusters():
    rng = np.random.default_rng(0)
    images = [create_image(generate_texture(0, 32) + rng.normal(0, 1, (32, 32))) for _ in range(100)]
    assert not run_detection(images, splits=["train"] * 80 + ["test"] * 20).exclusions
    report = run_detection(images)
    assert np.bincount(report.cluster_ids).max() <= 20 and "only the closest" in report.notes[-1]


def test_sequence_detection_requires_ordered_frames():
    frames = generate_video(60)
    paths = [f"clip/f{index}.png" for index in range(60)] + [f"{index}.png" for index in range(30)]
    report = run_detection(frames + IMAGES, paths=paths)
    assert list(report.sequence_ids >= 0) == [True] * 60 + [False] * 30 and len(set(report.cluster_ids)) == 90
    shuffled_frames = [frames[index] for index in np.random.default_rng(0).permutation(60)]
    assert (run_detection(shuffled_frames).sequence_ids == -1).all()


def test_unnumbered_frames_form_bounded_clusters():
    report = run_detection(generate_video(100), paths=generate_unnumbered_paths(100))
    assert 2 <= np.bincount(report.cluster_ids).max() <= 20 and "only the closest" in report.notes[-1]


def test_resized_frame_is_duplicate_but_adjacent_frame_is_not():
    frames, splits = generate_video(60), ["train"] * 40 + ["test"] * 21
    paths = [f"{splits[index]}/{index}.png" for index in range(60)] + ["test/large.png"]
    report = run_detection([*frames, frames[10].resize((128, 128))], splits=splits, paths=paths)
    assert list(report.exclusions) == [10]
    assert "near-duplicate pairs across the predefined splits" in report.notes[-1]


def test_identical_images_are_loaded_once_each():
    loaded_indices = []
    report = run_detection([IMAGES[0].resize((16, 16))] * 2000, loaded_indices=loaded_indices)
    assert sorted(loaded_indices) == list(range(2000))
    assert len(set(report.cluster_ids)) == 1 and len(report.reported_pairs) == MAX_REPORTED_PAIRS


@pytest.mark.parametrize("image_count", [1, 2])
def test_detection_supports_minimal_datasets(image_count):
    assert list(run_detection(IMAGES[:image_count]).cluster_ids) == list(range(image_count))


def test_alignment_recovers_known_crop():
    thumbnails = create_coarse_thumbnails([IMAGES[0].crop((8, 0, 152, 160)), IMAGES[0]]).astype(np.float32)
    _, warps = alignment.estimate_shifts(alignment.compute_spectra(thumbnails), np.array([[0, 1]]))
    warps = alignment.refine_warps(thumbnails[:1], thumbnails[1:], warps, step_count=4)
    np.testing.assert_allclose(warps[0], [[0, 0], [0, -0.1]], atol=0.005)


def test_component_id_is_lowest_member_index():
    assert find_components(7, np.array([[6, 3], [3, 1], [5, 4], [3, 6], [2, 2]])).tolist() == [0, 1, 2, 1, 4, 4, 1]


def test_only_oversized_component_is_divided_at_least_similar_pairs():
    pairs = [(index, index + 1) for index in [*range(0, 80, 2), *range(1, 79, 2), *range(85, 95)]]
    cluster_ids, is_divided = assign_clusters(np.zeros(100, int), np.zeros((0, 2), int), np.array(pairs))
    assert is_divided and np.bincount(cluster_ids[:80]).max() <= 5
    assert (cluster_ids[0:80:2] == cluster_ids[1:80:2]).all() and len(set(cluster_ids[85:96])) == 1


def test_approximate_search_recalls_exact_neighbors():
    rng = np.random.default_rng(0)
    vectors = np.tile(rng.normal(size=(4000, 12)), (2, 1)) + rng.normal(0, 0.1, (8000, 12))
    actual = set(map(tuple, find_neighbor_pairs(vectors.astype(np.float32), 4).tolist()))
    expected = cKDTree(vectors).query(vectors, 2)[1].tolist()
    assert np.mean([tuple(pair) in actual for pair in expected]) > 0.995 and len(actual) < 8000 * 15


def test_signatures_match_unshifted_duplicates():
    images = [transform(IMAGES[index]) for index, transform in enumerate(UNSHIFTED_TRANSFORMS.values())] + IMAGES[20:22]
    new_signatures, old_signatures = (
        compute_signatures(create_coarse_thumbnails(subset)) for subset in (images, IMAGES[:20])
    )
    assert list(match_signatures(new_signatures, old_signatures)) == [0, 1, 2, 3, -1, -1]
    assert list(match_signatures(new_signatures, old_signatures[:0])) == [-1] * 6
    assert new_signatures[0].nbytes == 130


def test_signatures_do_not_match_adjacent_frames():
    signatures = compute_signatures(create_coarse_thumbnails(generate_video(40)))
    assert list(match_signatures(signatures[18:], signatures[:20])) == [18, 19] + [-1] * 20


def test_ultrasound_has_label_conflict_and_near_duplicates(real_data):
    paths, report = run_detection_on_directory(real_data / "ultrasound")
    assert [paths[index] for index in report.exclusions] == ["benign/benign (433).jpg", "malignant/malignant (145).jpg"]
    cluster_sizes = np.bincount(report.cluster_ids)
    assert (
        87 <= cluster_sizes[cluster_sizes > 1].sum() <= 115
        and cluster_sizes.max() <= 6
        and (report.sequence_ids == -1).all()
    )


def test_fruits_are_sequences_without_exclusions(real_data):
    _, report = run_detection_on_directory(real_data / "fruits-360", {"Training": "train", "Test": "test"})
    assert not report.exclusions and (report.sequence_ids >= 0).all() and np.bincount(report.cluster_ids).max() <= 4


def test_olivetti_has_no_duplicates_or_sequences(real_data):
    faces = np.load(real_data / "olivetti" / "faces.npz")
    report = run_detection([Image.fromarray(face) for face in faces["images"]], faces["labels"])
    assert len(set(report.cluster_ids)) == 400 and (report.sequence_ids == -1).all() and not report.reported_pairs
