"""Inserts augmented copies into a dataset, and prints the recall of each augmentation and the false matches.

    python experiments/benchmarks/augmented_copies.py [--images=400] [--copies=20] [--seed=0] DATA...

Each DATA is a directory of images, or an .npz file with `images` and `labels`. Copies have unrelated names.
  Cluster: copies in the cluster of their source. Errors: merges of clusters of original images.
  Split: sources excluded when the copies and a fifth of the originals are the test split. Errors: other exclusions.
  Evaluate: copies recognized by the signatures of that training split. Errors: other recognized test images.
Errors are relative to detection without the search for augmented copies. They are counted separately for images that
it classifies as near-duplicates or video frames (in parentheses).
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import numpy as np
from augmentation_edits import AUGMENTATIONS, create_copy
from PIL import Image

from imgclf.data.duplicates import leakage
from imgclf.data.duplicates.region_signatures import compute_region_signatures, match_region_signatures
from imgclf.data.duplicates.signatures import compute_signatures, match_signatures
from imgclf.data.duplicates.thumbnails import create_thumbnail, unpack_thumbnails
from imgclf.data.sources.catalog import Entry, get_natural_sort_key

_MAX_SIDE = 320


def read_images(path: Path, image_count: int, rng: np.random.Generator) -> tuple[list[str], list[Image.Image]]:
    """Returns the names and the reduced images of a random subset, in natural order."""
    if path.suffix == ".npz":
        with np.load(path) as archive:
            images = [Image.fromarray(pixels) for pixels in archive["images"][:image_count]]
            return [f"{label}/{index}.png" for index, label in enumerate(archive["labels"][:image_count])], images
    names = sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.suffix in (".jpg", ".png"))
    names, images = sorted(rng.permutation(names)[:image_count].tolist(), key=get_natural_sort_key), []
    for name in names:
        with Image.open(path / name) as image:
            image.thumbnail((_MAX_SIDE, _MAX_SIDE))
            images.append(image.convert("L" if image.mode == "L" else "RGB"))
    return names, images


def measure_dataset(path: Path, image_count: int, copy_count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    names, images = read_images(path, image_count, rng)
    labels = [Path(name).parent.name for name in names]
    image_count, augmentation_names = len(images), list(AUGMENTATIONS) * copy_count
    source_indices, test_indices = np.split(
        rng.permutation(image_count), [len(augmentation_names), image_count * 4 // 5]
    )[::2]
    images += [
        create_copy(images[index], name, rng) for index, name in zip(source_indices, augmentation_names, strict=True)
    ]
    names += ["x" * (index + 1) for index in range(len(source_indices))]
    labels += [labels[index] for index in source_indices]
    copy_indices, thumbnails = (
        np.arange(image_count, len(images)),
        np.stack([create_thumbnail(image) for image in images]),
    )
    is_test = np.isin(np.arange(len(images)), [*test_indices, *copy_indices])
    no_splits, predefined_splits = [""] * len(images), np.where(is_test, "test", "train").tolist()

    def detect_leakage(splits: list[str]) -> leakage.LeakageReport:
        entries = [
            Entry(name, label, None, split=split) for name, label, split in zip(names, labels, splits, strict=True)
        ]
        return leakage.detect_leakage(entries, sorted(set(labels)), thumbnails, images.__getitem__)

    with mock.patch.object(leakage, "find_augmented_copies", return_value=[]):
        baseline, baseline_exclusions = detect_leakage(no_splits), detect_leakage(predefined_splits).exclusions
    baseline_ids = baseline.cluster_ids[:image_count]
    is_related = (np.bincount(baseline_ids)[baseline_ids] > 1) | (baseline.sequence_ids[:image_count] >= 0)

    def print_row(title: str, is_detected: np.ndarray, error_indices: Iterable[int]) -> None:
        detection_counts = " | ".join(map(str, np.reshape(is_detected, (copy_count, -1)).sum(axis=0)))
        error_counts = np.bincount(is_related[list(error_indices)], minlength=2)
        print(f"| {path.stem} | {title} | {detection_counts} | {error_counts[0]} ({error_counts[1]}) |", flush=True)

    cluster_ids = detect_leakage(no_splits).cluster_ids
    roots = [np.unique(ids[:image_count], return_index=True)[1] for ids in (baseline_ids, cluster_ids)]
    print_row("Cluster", cluster_ids[source_indices] == cluster_ids[copy_indices], set(roots[0]) - set(roots[1]))
    exclusions = detect_leakage(predefined_splits).exclusions
    print_row(
        "Split",
        np.isin(source_indices, list(exclusions)),
        set(exclusions) - set(baseline_exclusions) - set(source_indices),
    )

    unpacked_thumbnails, train_indices = unpack_thumbnails(thumbnails), np.flatnonzero(~is_test)
    is_duplicate = (
        match_signatures(
            compute_signatures(unpacked_thumbnails.coarse),
            compute_signatures(unpacked_thumbnails.coarse[train_indices]),
        )
        >= 0
    )
    signatures = compute_region_signatures(unpacked_thumbnails, train_indices, cluster_ids)
    is_copy = match_region_signatures(unpacked_thumbnails, np.flatnonzero(is_test & ~is_duplicate), signatures) >= 0
    print_row("Evaluate", (is_copy | is_duplicate)[copy_indices], test_indices[is_copy[test_indices]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="+", metavar="DATA")
    parser.add_argument("--images", type=int, default=400, help="maximum number of original images")
    parser.add_argument("--copies", type=int, default=20, help="number of copies per augmentation")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"| Data | Test | {' | '.join(AUGMENTATIONS)} | Errors |\n" + "|---" * (len(AUGMENTATIONS) + 3) + "|")
    for data_path in arguments.paths:
        measure_dataset(data_path, arguments.images, arguments.copies, arguments.seed)
