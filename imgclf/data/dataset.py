"""The decoded dataset and its partitions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

CLASS_NOT_SELECTED = "its class is not in data.classes"


@dataclass(frozen=True)
class SkippedInput:
    path: str
    label: str
    group: str
    reason: str


@dataclass(frozen=True)
class Dataset:
    """The usable images. Every array has one row per image, and no field depends on a seed."""

    classes: tuple[str, ...]
    paths: tuple[str, ...]  # Relative to data.path, or `file#index` for an array file.
    labels: np.ndarray  # Indices into `classes`.
    groups: np.ndarray | None  # User-defined group names.
    predefined_splits: np.ndarray  # User-defined splits: "train", "validation", "test", or "" if unassigned.
    pixels: np.ndarray  # (n, height, width, channels); possibly memory-mapped.
    thumbnails: np.ndarray  # Input to duplicate detection.
    cluster_ids: np.ndarray  # Near-duplicates and members of a group share an ID, and therefore a partition.
    sequence_ids: np.ndarray  # Frames of one video share an ID and are in temporal order; -1 for other images.
    skipped: tuple[SkippedInput, ...]
    notes: tuple[str, ...]  # Messages for the terminal and the report.
    statistics: dict[str, Any]
    fingerprint: str
    layout: tuple[str, ...] = ()  # How the data was read: source, labels, splits, groups and unused inputs.
    attributes: dict[str, np.ndarray] = field(default_factory=dict)  # The text of each table column, by its header.
    unlabelled: tuple[tuple[str, Any], ...] = ()  # The path and image source of each unlabelled test image.
    predefined_folds: np.ndarray | None = None  # User-defined fold names, or "" if unassigned.
    source_sizes: np.ndarray | None = None  # The width and height of each image before resizing.
    source_formats: np.ndarray | None = None  # The name of each image's file format.

    @property
    def excluded(self) -> list[SkippedInput]:
        """The skipped inputs, except those whose class is not in data.classes."""
        return [skipped for skipped in self.skipped if skipped.reason != CLASS_NOT_SELECTED]


@dataclass(frozen=True)
class Partition:
    """The sample indices of one model. `validation` and `test` may be empty."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class SplitPlan:
    """One partition per trained model; `final` is that of the saved model.

    In cross-validation, `final` trains on all folds, has no validation set, and has a test set only if user-defined.
    """

    final: Partition
    folds: tuple[Partition, ...] = ()
    notes: tuple[str, ...] = ()
