"""Cross-validates a nearest-neighbor classifier on randomly labelled images with augmented copies.

    python experiments/benchmarks/random_labels.py DATA

The expected accuracy is 50%. Color histograms recognize most copies, so any leak between folds raises it.
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from augmentation_edits import AUGMENTATIONS, create_copy
from augmented_copies import read_images
from timing import IMGCLF_COMMAND

_SOURCE_COUNT, _COPY_COUNT = 150, 3


def compute_accuracy(histograms: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    similarities = np.where(folds[:, None] != folds, histograms @ histograms.T, -1)
    return float(np.mean(labels[similarities.argmax(axis=1)] == labels))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    sources = read_images(Path(sys.argv[1]), _SOURCE_COUNT, rng)[1]
    labels = rng.permutation(np.arange(len(sources)) % 2).repeat(_COPY_COUNT + 1)
    images = []
    for source in sources:
        images += [source, *(create_copy(source, name, rng) for name in rng.choice(list(AUGMENTATIONS), _COPY_COUNT))]
    paths = [f"{label}/{number}.png" for label, number in zip(labels, rng.permutation(len(images)), strict=True)]
    with tempfile.TemporaryDirectory() as directory:
        for path, image in zip(paths, images, strict=True):
            Path(directory, "data", path).parent.mkdir(parents=True, exist_ok=True)
            image.save(Path(directory, "data", path), compress_level=1)
        command = [*IMGCLF_COMMAND, "inspect", f"{directory}/data", f"--workdir={directory}/output"]
        subprocess.run(command, check=True, capture_output=True)
        with Path(directory, "output", "files.csv").open(encoding="utf-8") as file:
            fold_by_path = {row["path"]: row["fold"] for row in csv.DictReader(file)}
    color_codes = [np.asarray(image.convert("RGB")).reshape(-1, 3) // 32 @ [64, 8, 1] for image in images]
    histograms = np.sqrt([np.bincount(codes, minlength=512) / len(codes) for codes in color_codes])
    folds = np.array([fold_by_path[path] for path in paths])
    divided_count = sum(len(set(row)) > 1 for row in folds.reshape(len(sources), -1))
    print(f"Random folds: {compute_accuracy(histograms, labels, rng.permutation(folds)):.1%}")
    print(f"imgclf's folds: {compute_accuracy(histograms, labels, folds):.1%}; {divided_count} sources span folds")
    print(f"95% interval of chance for {len(sources)} sources: 50% ± {0.98 / len(sources) ** 0.5:.1%}")
