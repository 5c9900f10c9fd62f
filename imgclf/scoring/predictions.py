"""Predicted class probabilities of labelled images."""

import functools
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from imgclf.scoring.operating_point import OperatingPoint

SPLITS = ("train", "validation", "test", "holdout")
_ARRAY_FIELDS = ("splits", "labels", "probabilities", "folds", "groups", "cluster_ids")


@dataclass(frozen=True)
class Predictions:
    """One row per prediction.

    In cross-validation the out-of-fold rows have the split "test" and a 1-based fold number. The rows of the
    refitted model have fold 0 and the split "train", or "holdout" for a user-supplied test split.
    """

    classes: tuple[str, ...]
    paths: tuple[str, ...]
    splits: np.ndarray  # Values from SPLITS.
    labels: np.ndarray  # Indices into `classes`.
    probabilities: np.ndarray  # Shape (row_count, class_count).
    folds: np.ndarray | None = None
    groups: np.ndarray | None = None  # Group names; "" for an image without a group.
    cluster_ids: np.ndarray | None = None  # Equal for dependent images: groups, duplicates, adjacent video frames.
    subgroups: dict[str, np.ndarray] = field(default_factory=dict)  # The values of table columns, by header.
    operating_point: OperatingPoint | None = None  # None: the most probable class is predicted.

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        if self.operating_point:
            return self.operating_point.predict_labels(self.probabilities, self.folds)
        return self.probabilities.argmax(axis=1)

    @property
    def unit_ids(self) -> np.ndarray:
        """`cluster_ids`, or a distinct ID for each row if all rows are independent."""
        return np.arange(len(self.labels)) if self.cluster_ids is None else self.cluster_ids

    @functools.cached_property
    def confidence(self) -> np.ndarray:
        """The probability of the predicted class."""
        return self.probabilities[np.arange(len(self.labels)), self.predicted]

    @functools.cached_property
    def label_probability(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.labels)), self.labels]

    def select_rows(self, indices: np.ndarray) -> Self:
        arrays = {name: getattr(self, name) for name in _ARRAY_FIELDS}
        return replace(
            self,
            paths=tuple(map(self.paths.__getitem__, indices.tolist())),
            subgroups={column: values[indices] for column, values in self.subgroups.items()},
            **{name: np.asarray(array)[indices] for name, array in arrays.items() if array is not None},
        )

    def aggregate_groups(self) -> Self | None:
        """Returns one row per group, with its mean probabilities. Groups whose images differ in label are omitted.

        Returns None unless at least two groups, and at least half of all groups, remain.
        """
        if self.groups is None:
            return None
        group_names, first_indices, group_indices, group_sizes = np.unique(
            self.groups, return_index=True, return_inverse=True, return_counts=True
        )
        has_mixed_labels = np.bincount(group_indices, self.labels != self.labels[first_indices][group_indices]) > 0
        is_scored = ~has_mixed_labels & (group_names != "")
        if is_scored.sum() < max(2, (group_names != "").sum() / 2):
            return None
        probability_sums = np.add.reduceat(
            self.probabilities[group_indices.argsort(kind="stable")], group_sizes.cumsum() - group_sizes
        )
        return replace(
            self.select_rows(first_indices[is_scored]),
            paths=tuple(group_names[is_scored].tolist()),
            probabilities=(probability_sums / group_sizes[:, None])[is_scored],
            groups=None,
            subgroups={},
            operating_point=self.operating_point and (self.operating_point.group_level or self.operating_point),
        )

    def get_split_indices(self) -> dict[str, np.ndarray]:
        """Returns the row indices of each non-empty split."""
        splits = np.asarray(self.splits)
        return {split: indices for split in SPLITS if len(indices := np.flatnonzero(splits == split))}
