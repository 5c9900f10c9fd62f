"""Applies the folds that a table column or `fold_N` directories define."""

import numpy as np

from imgclf.data.dataset import Dataset
from imgclf.data.sources.catalog import get_natural_sort_key
from imgclf.errors import UserError
from imgclf.formatting import format_count


def has_predefined_folds(dataset: Dataset, indices: np.ndarray) -> bool:
    return dataset.predefined_folds is not None and len(set(dataset.predefined_folds[indices].tolist()) - {""}) > 1


def assign_predefined_folds(dataset: Dataset, indices: np.ndarray, notes: list[str]) -> np.ndarray:
    """Returns the fold index of each of `indices`. A cluster is assigned to the fold with most of its samples."""
    assert dataset.predefined_folds is not None
    folds = dataset.predefined_folds[indices].tolist()
    index_by_name = {name: index for index, name in enumerate(sorted(set(folds) - {""}, key=get_natural_sort_key))}
    predefined_ids = np.array([index_by_name.get(name, -1) for name in folds])
    is_assigned = predefined_ids >= 0
    cluster_ids = np.unique(dataset.cluster_ids[indices], return_inverse=True)[1]
    sample_counts = np.zeros((cluster_ids.max() + 1, len(index_by_name)), np.int32)
    np.add.at(sample_counts, (cluster_ids[is_assigned], predefined_ids[is_assigned]), 1)
    # Ties, including clusters without a fold, are distributed cyclically.
    tie_breakers = (np.arange(len(sample_counts))[:, None] - np.arange(len(index_by_name))) % len(index_by_name)
    fold_ids = (sample_counts * len(index_by_name) - tie_breakers).argmax(axis=1)[cluster_ids]
    if len(np.unique(fold_ids)) < 2:
        raise UserError("Groups or duplicates connect all of the given folds; set data.split_column=none.")
    if moved_count := int((fold_ids != predefined_ids)[is_assigned].sum()):
        notes.append(
            f"Moved {format_count(moved_count, 'image')} to another fold, so no group or duplicate spans folds."
        )
    if unassigned_count := int((~is_assigned).sum()):
        notes.append(f"Distributed {format_count(unassigned_count, 'image')} without a fold among the given folds.")
    return fold_ids


def split_predefined_folds(
    dataset: Dataset, indices: np.ndarray, fraction: float, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (training indices, test indices). The test set is the last `fraction` of the folds, and at least one."""
    fold_ids = assign_predefined_folds(dataset, indices, notes)
    distinct_ids = np.unique(fold_ids)
    test_count = min(max(1, round(fraction * len(distinct_ids))), len(distinct_ids) - 1)
    notes.append(f"The test set is the last {test_count} of the {len(distinct_ids)} given folds.")
    is_test = fold_ids >= distinct_ids[-test_count]
    return indices[~is_test], indices[is_test]
