"""The stored classifier of a run, and the signatures of the images that it was fitted on."""

import zipfile
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from imgclf.data.dataset import Dataset, Partition
from imgclf.data.duplicates.copy_names import extend_matches_by_name
from imgclf.data.duplicates.region_signatures import (
    RegionSignatures,
    compute_region_signatures,
    match_region_signatures,
)
from imgclf.data.duplicates.signatures import compute_signatures, match_signatures
from imgclf.data.duplicates.thumbnails import unpack_thumbnails
from imgclf.data.preprocessing import Preprocessing
from imgclf.inference.classifier import Classifier
from imgclf.models.registry import build_network
from imgclf.runs.directory import CorruptFileError
from imgclf.runtime.checkpoints import read_checkpoint_record, restore_checkpoint, save_checkpoint
from imgclf.runtime.execution import select_convolution_backend
from imgclf.tasks.task import create_task
from imgclf.training.session import TrainingHistory

MODEL_PATH = Path("checkpoints", "model")
_SIGNATURES_PATH = Path("checkpoints", "seen.npz")


def save_classifier(run_directory: Path, classifier: Classifier, history: TrainingHistory) -> None:
    record = {
        "classes": list(classifier.classes),
        "preprocessing": classifier.preprocessing.to_json(),
        "temperature": classifier.temperature,
        "training": history.to_json(),
    }
    save_checkpoint(run_directory / MODEL_PATH, classifier.variables, record)


def load_classifier(run_directory: Path, config: ConfigDict) -> tuple[Classifier, TrainingHistory]:
    record = read_checkpoint_record(run_directory / MODEL_PATH)
    classes, preprocessing = tuple(record["classes"]), Preprocessing.from_json(record["preprocessing"])
    network = build_network(config, len(classes), select_convolution_backend())
    variables = restore_checkpoint(run_directory / MODEL_PATH, network.variable_shapes)
    classifier = Classifier(
        network, variables, preprocessing, classes, create_task(len(classes)), record["temperature"]
    )
    return classifier, TrainingHistory.from_json(record["training"])


def save_image_signatures(run_directory: Path, dataset: Dataset, partition: Partition) -> None:
    """Saves signatures of the training and validation images of `partition`, which both affect the model."""
    indices = np.concatenate([partition.train, partition.validation]).astype(int)
    paths = "\0".join(dataset.paths[index] for index in indices).encode(errors="backslashreplace")
    thumbnails = unpack_thumbnails(dataset.thumbnails)
    np.savez(
        run_directory / _SIGNATURES_PATH,
        signatures=compute_signatures(thumbnails.coarse[indices]),
        paths=np.frombuffer(paths, np.uint8),
        **compute_region_signatures(thumbnails, indices, dataset.cluster_ids)._asdict(),
    )


def find_fitted_images(run_directory: Path, dataset: Dataset) -> tuple[dict[int, str], int]:
    """Returns the run's path for each sample index that is a copy of a fitted image, and the signature count."""
    try:
        with np.load(run_directory / _SIGNATURES_PATH) as archive:
            signatures, paths = archive["signatures"], archive["paths"].tobytes().decode().split("\0")
            # Runs of earlier releases have no region signatures.
            region_arrays = [archive[key] for key in RegionSignatures._fields] if "harmonics" in archive else []
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise CorruptFileError(run_directory / _SIGNATURES_PATH) from None
    thumbnails = unpack_thumbnails(dataset.thumbnails)
    matches = match_signatures(compute_signatures(thumbnails.coarse), signatures)
    if region_arrays:
        indices = np.flatnonzero(matches < 0)
        matches[indices] = match_region_signatures(thumbnails, indices, RegionSignatures(*region_arrays))[indices]
    matches = extend_matches_by_name(dataset.paths, paths, matches)
    return {index: paths[match] for index, match in enumerate(matches) if match >= 0}, len(signatures)
