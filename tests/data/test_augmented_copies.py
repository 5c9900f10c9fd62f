from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from imgclf.data.duplicates.copy_names import extend_matches_by_name, group_copies_by_name, parse_source_name
from imgclf.data.duplicates.nearest_neighbors import search_inverted_index
from imgclf.runs.model_store import find_fitted_images, save_image_signatures
from tests.data.test_duplicates import (
    IMAGES,
    create_image,
    create_thumbnails,
    generate_texture,
    generate_unnumbered_paths,
    generate_video,
    reencode_jpeg,
    run_detection,
)


def add_noise(image, sigma=10, seed=0):
    return create_image(np.asarray(image) + np.random.default_rng(seed).normal(0, sigma, image.size[::-1]))


def rotate_image(image, degrees, expand=False):
    return image.rotate(degrees, Image.Resampling.BILINEAR, expand=expand)


TRANSFORMS = {
    "mirrored": ImageOps.mirror,
    "flipped": ImageOps.flip,
    "right angle": lambda image: image.rotate(90, expand=True),
    "rotated": lambda image: rotate_image(image, 37),
    "rotated on enlarged canvas": lambda image: rotate_image(image, 130, expand=True),
    "cropped on all sides": lambda image: image.crop((32, 24, 128, 96)),
    "cropped and stretched": lambda image: image.crop((30, 2, 150, 110)).resize(image.size),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "low contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.6),
    "noisy": add_noise,
    "combined": lambda image: add_noise(rotate_image(ImageOps.mirror(image.crop((20, 5, 150, 105))), 200), 6),
}
SOURCES = [image.crop((0, 0, 160, 120)) for image in IMAGES]
COPIES = [reencode_jpeg(transform(source), 90) for transform, source in zip(TRANSFORMS.values(), SOURCES, strict=False)]
PATHS = generate_unnumbered_paths(len(SOURCES) + len(COPIES))


def create_dataset(images, paths=None):
    paths = paths or [f"{index}.png" for index in range(len(images))]
    return SimpleNamespace(thumbnails=create_thumbnails(images), paths=paths, cluster_ids=np.arange(len(images)))


def save_signatures(run_directory, images):
    (run_directory / "checkpoints").mkdir()
    partition = SimpleNamespace(train=np.arange(len(images)), validation=np.arange(0))
    save_image_signatures(run_directory, create_dataset(images), partition)


def test_copies_share_cluster_with_source():
    report = run_detection(SOURCES + COPIES, paths=PATHS)
    assert report.cluster_ids.tolist() == [*range(30), *range(len(COPIES))] and not report.exclusions


def test_training_copies_of_test_images_are_excluded():
    report = run_detection(SOURCES + COPIES, splits=["test"] * 20 + ["train"] * (10 + len(COPIES)), paths=PATHS)
    assert list(report.exclusions) == list(range(30, 30 + len(COPIES)))
    assert report.exclusions[31] == "an augmented copy of x.png, which is in the test split"


def test_all_copies_of_one_source_are_connected_and_excluded():
    copies = [transform(SOURCES[0]) for transform in TRANSFORMS.values()]
    assert run_detection(SOURCES + copies, paths=PATHS).cluster_ids.tolist() == [*range(30)] + [0] * len(copies)
    report = run_detection(SOURCES + copies, splits=["test"] + ["train"] * (29 + len(copies)), paths=PATHS)
    assert list(report.exclusions) == list(range(30, 30 + len(copies)))


def test_copies_without_source_share_cluster():
    copies = [ImageOps.mirror(IMAGES[0].crop((0, 10, 135, 150))), rotate_image(IMAGES[0].crop((22, 0, 160, 140)), 20)]
    assert run_detection(IMAGES[1:] + copies).cluster_ids.tolist() == [*range(30), 29]


def test_mirrored_copy_with_different_label_is_not_excluded():
    report = run_detection([*SOURCES, COPIES[0]], [0] * 30 + [1])
    assert not report.exclusions and report.cluster_ids[30] == report.cluster_ids[0]


def test_mirrored_image_with_local_difference_is_not_excluded():
    modified_image = ImageOps.mirror(SOURCES[0])
    ImageDraw.Draw(modified_image).rectangle((80, 60, 85, 65), fill=10)
    assert not run_detection([*SOURCES, modified_image], splits=["train"] * 30 + ["test"]).exclusions


def test_images_with_common_layout_are_not_matched():
    images = [create_image(generate_texture(0) + 0.2 * (generate_texture(seed) - 128)) for seed in range(1, 5)]
    images = [image.rotate(90 * index) for index, image in enumerate(images)] + IMAGES[10:]
    assert len(set(run_detection(images).cluster_ids)) == len(images)


def test_class_of_one_noisy_pattern_is_not_excluded():
    images = [add_noise(IMAGES[index % 2].resize((96, 96)), 15, index) for index in range(20)]
    assert not run_detection(images, [0, 1] * 10, ["train"] * 16 + ["test"] * 4).exclusions


def test_mirrored_frame_does_not_connect_adjacent_frames():
    frames = generate_video(60)
    paths = [f"{index}.png" for index in range(60)] + ["other.png"]
    cluster_ids = run_detection([*frames, ImageOps.mirror(frames[30])], paths=paths).cluster_ids
    assert cluster_ids.tolist() == [*range(60), 30]


def test_signatures_recognize_copies_only(tmp_path):
    save_signatures(tmp_path, SOURCES[:20])
    matches, signature_count = find_fitted_images(tmp_path, create_dataset(COPIES + SOURCES[20:]))
    assert matches == {index: f"{index}.png" for index in range(len(COPIES))} and signature_count == 20


def test_signatures_do_not_recognize_later_frames(tmp_path):
    frames = generate_video(40)
    save_signatures(tmp_path, frames[:20])
    assert find_fitted_images(tmp_path, create_dataset(frames[20:])) == ({}, 20)


def test_signature_file_without_regions_recognizes_duplicates(tmp_path):
    save_signatures(tmp_path, SOURCES[:5])
    path = tmp_path / "checkpoints" / "seen.npz"
    with np.load(path) as archive:
        arrays = dict(archive)
    assert sum(array.nbytes for key, array in arrays.items() if key != "paths") < 5 * 450
    np.savez(path, signatures=arrays["signatures"], paths=arrays["paths"])
    assert find_fitted_images(tmp_path, create_dataset([SOURCES[3], COPIES[0]])) == ({0: "3.png"}, 5)


@pytest.mark.parametrize(
    "name",
    [
        "IMG_12_jpg.rf.0123456789abcdef0123456789abcdef.jpg",
        "IMG_12_png_jpg.rf.0123456789abcdef0123456789abcdef.jpg",
        "IMG_12_aug3.png",
        "IMG_12-augmented-07.png",
        "img_12_flip.png",
        "IMG_12_hflip_rot90.png",
        "IMG_12_flipped_horizontal.png",
        "IMG_12_rotated_-15.png",
        "IMG_12_brightness_0.8.png",
        "IMG_12.jpg_noise.png",
        "IMG_12 - Copy (2).png",
        "aug_3_IMG_12.png",
        "flipped_IMG_12.png",
        "cats_original_IMG_12.jpg_0c5b1f0e-6a53-4d0e-9a39-3f1f6f6f2a11.jpg",
    ],
)
def test_source_name_omits_markers(name):
    assert parse_source_name(f"train/cats/{name}") == ("img_12", True)


@pytest.mark.parametrize("name", ["carrot_12", "crops_12", "august_3", "parrot90", "img_12_2", "2021_aug_14"])
def test_unaugmented_name_has_no_marker(name):
    assert parse_source_name(f"{name}.png") == (name, False)


def test_copy_groups_are_separated_by_label_and_repeated_source():
    paths = ["a/1.png", "extra/1_flip.png", "b/1_flip.png", "p/2.png", "p/2_flip.png", "q/2.png", "q/2_flip.png"]
    assert group_copies_by_name(paths, [0, 0, 1, 0, 0, 0, 0]) == [[0, 1], [3, 4], [5, 6]]


def test_copies_with_common_source_name_share_cluster_without_content_match():
    paths = ["x.png", "x_aug1.png", "y_aug1.png", "y_aug2.png", *generate_unnumbered_paths(8)[2:]]
    assert run_detection(IMAGES[:10], paths=paths).cluster_ids.tolist() == [0, 0, 2, 2, *range(4, 10)]


@pytest.mark.parametrize("name_format", ["cat_aug{}.png", "apple_black_rot_{}.png"])
def test_counter_after_marker_does_not_define_copy_group(name_format):
    paths = [name_format.format(index) for index in range(10)] + generate_unnumbered_paths(20)
    assert len(set(run_detection(IMAGES, [0] * 10 + [1] * 20, paths=paths).cluster_ids)) == 30


@pytest.mark.parametrize(("copies", "expected"), [([*COPIES[:2], SOURCES[20]], [10, 11, 12]), (SOURCES[20:23], [])])
def test_names_exclude_across_splits_only_if_confirmed_by_content(copies, expected):
    paths = [f"test/{index}.png" for index in range(10)] + [f"train/{index}_aug.png" for index in range(3)]
    report = run_detection(SOURCES[:10] + copies, splits=["test"] * 10 + ["train"] * 3, paths=paths)
    assert list(report.exclusions) == expected


@pytest.mark.parametrize(("matches", "expected"), [([0, 1, -1, -1], [0, 1, 2, -1]), ([0, -1, -1, -1], [0, -1, -1, -1])])
def test_names_extend_signature_matches_only_if_confirmed(matches, expected):
    new_paths, old_paths = ["a_flip.png", "b_aug2.png", "c_aug2.png", "d.png"], ["a.png", "b.png", "c.png", "d.png"]
    assert extend_matches_by_name(new_paths, old_paths, np.array(matches)).tolist() == expected


def test_identical_copy_with_name_marker_is_excluded():
    paths = [f"test/{index}.png" for index in range(10)] + ["train/3_copy.png"]
    report = run_detection([*SOURCES[:10], SOURCES[3]], splits=["test"] * 10 + ["train"], paths=paths)
    assert report.exclusions == {10: "a duplicate of test/3.png, which is in the test split"}


def test_straight_edges_are_not_excluded():
    edge = np.where(np.arange(160) < 80, 60, 180) * np.ones((160, 1))
    images = [
        add_noise(rotate_image(create_image(edge), 40 * seed).crop((25, 25, 135, 135)), 4, seed) for seed in (0, 1)
    ]
    assert not run_detection(SOURCES + images, splits=["train"] * 31 + ["test"]).exclusions


def test_inverted_index_finds_nearest_target_with_different_key():
    rng = np.random.default_rng(0)
    vectors = (np.tile(rng.normal(size=(2000, 24)), (2, 1)) + rng.normal(0, 0.1, (4000, 24))).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    queries, targets, _ = search_inverted_index(vectors, np.arange(4000), vectors, np.arange(4000), probe_count=3)
    assert (queries != targets).all() and np.sum(targets == (queries + 2000) % 4000) > 0.98 * 4000
