"""Compares the backbones' features and throughput with those of transformers on PyTorch, using real images.

    python experiments/benchmarks/backbones.py IMAGES --torch=PYTHON [--model=resnet18] [--size=154,196]

PYTHON is the --torch interpreter of compare.py. The exit status is 1 if any feature differs by more than 1e-3.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import measure_baseline

import imgclf
from imgclf.config import get_image_shape
from imgclf.data.preprocessing import Preprocessing
from imgclf.data.sources.directories import iterate_image_files
from imgclf.inference.classifier import InputScaling, compute_outputs
from imgclf.models.backbones.hub import WeightsFile, load_weights
from imgclf.models.registry import build_network
from imgclf.runtime.execution import select_convolution_backend
from imgclf.settings import BACKBONE_NAMES

TOLERANCE = 1e-3
IMAGE_COUNT = 48


def compare_features(options: argparse.Namespace, name: str, temporary_directory: Path) -> bool:
    config = imgclf.load_config(None, {"model.name": name, "data.size": options.size})
    preprocessing = Preprocessing(get_image_shape(config), "stretch", None, (0.0,), (1.0,))
    images = np.stack(
        [preprocessing.read_image(path) for path in itertools.islice(iterate_image_files(options.data), IMAGE_COUNT)]
    )
    network = build_network(config, 2, select_convolution_backend())
    variables, scaling = (
        load_weights(WeightsFile.from_config(config), network),
        InputScaling.from_preprocessing(preprocessing),
    )

    def extract_features(image_count: int) -> np.ndarray:
        return compute_outputs(
            network.get_stages_before(-1), variables, scaling, images.__getitem__, np.arange(image_count)
        )

    extract_features(1)  # Warm-up.
    start_time = time.perf_counter()
    features = extract_features(len(images))
    images_per_second = len(images) / (time.perf_counter() - start_time)
    images_path, features_path = temporary_directory / "images.npy", temporary_directory / "features.npy"
    np.save(images_path, images)
    baseline = measure_baseline(options.torch, "backbone_torch.py", "features", name, images_path, features_path)
    max_difference = np.abs(features - np.load(features_path)).max()
    print(
        f"{name} at {options.size}: maximum difference {max_difference:.1e}; "
        f"{images_per_second:.1f} images/s, PyTorch {baseline['images_per_second']:.1f}"
    )
    return bool(max_difference <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--torch", required=True, metavar="PYTHON")
    parser.add_argument("--model", choices=BACKBONE_NAMES, help="default: all backbones")
    parser.add_argument("--size", default="224")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        names = [options.model] if options.model else BACKBONE_NAMES
        within_tolerance = [compare_features(options, name, Path(temporary_directory)) for name in names]
    return 0 if all(within_tolerance) else 1


if __name__ == "__main__":
    sys.exit(main())
