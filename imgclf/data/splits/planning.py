"""Seeded, stratified splits and folds that do not divide duplicates or groups, or shuffle video frames."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from imgclf.config import get_split_seed
from imgclf.data.dataset import Dataset, Partition, SplitPlan
from imgclf.data.splits.predefined_folds import assign_predefined_folds, has_predefined_folds, split_predefined_folds
from imgclf.data.splits.stratification import (
    assign_partitions,
    compute_fold_quotas,
    compute_holdout_quotas,
    count_assignments,
    group_indices_by_value,
)
from imgclf.errors import UserError
from imgclf.formatting import format_list


def plan_splits(dataset: Dataset, config: ConfigDict) -> SplitPlan:
    """Returns the sample indices of every model that `config` trains. `dataset.predefined_splits` are preserved."""
    rng = np.random.default_rng(get_split_seed(config))
    test = np.flatnonzero(dataset.predefined_splits == "test")
    if config.split.folds or config.split.leave_one_group_out:
        return _plan_folds(dataset, config, test, rng)

    validation = np.flatnonzero(dataset.predefined_splits == "validation")
    train = pool_indices = np.flatnonzero(~np.isin(dataset.predefined_splits, ("validation", "test")))
    notes = _check_training_classes(dataset, pool_indices)
    if not len(test) and config.split.test:
        if has_predefined_folds(dataset, train):
            train, test = split_predefined_folds(dataset, train, config.split.test, notes)
            notes += _check_training_classes(dataset, train)
        else:
            train, test = _split_holdout(dataset, train, config.split.test, rng)
        if not len(test):
            raise UserError(
                "No image can be held out for the test set: each class has only one image, duplicate cluster or group, "
                "which training requires. Add images or groups, or set split.test=0."
            )
        notes += _describe_holdout(dataset, train, test, "test", config.split.test)
    if not len(validation) and config.split.validation:
        train, validation = _split_holdout(dataset, train, config.split.validation, rng)
        notes += _describe_holdout(dataset, train, validation, "validation", config.split.validation)
    if len(train) < len(pool_indices):
        notes += _describe_sequences(dataset, pool_indices)
    return SplitPlan(Partition(train, validation, test), notes=tuple(notes))


def _plan_folds(dataset: Dataset, config: ConfigDict, test: np.ndarray, rng: np.random.Generator) -> SplitPlan:
    pool_indices, empty_indices = np.flatnonzero(dataset.predefined_splits != "test"), np.zeros(0, int)
    notes = _check_training_classes(dataset, pool_indices)
    class_count = len(dataset.classes)
    cluster_labels = (
        np.unique(dataset.cluster_ids[pool_indices].astype(int) * class_count + dataset.labels[pool_indices])
        % class_count
    )
    cluster_counts = np.bincount(cluster_labels, minlength=class_count)
    if names := _format_classes(dataset, cluster_counts == 1):
        raise UserError(
            f"Too few samples for cross-validation: {names}. A class requires two images that are neither duplicates "
            "nor in the same group; add images, exclude the class with data.classes, or, if the detected groups are "
            "not subjects, set data.infer_groups=false."
        )
    if config.split.folds and has_predefined_folds(dataset, pool_indices):
        fold_ids = assign_predefined_folds(dataset, pool_indices, notes)
        if (fold_count := len(np.unique(fold_ids))) != config.split.folds:
            notes.append(f"The data defines {fold_count} folds, which replace split.folds={config.split.folds}.")
    elif config.split.folds:
        fold_ids = _assign_stratified_folds(dataset, pool_indices, config.split.folds, rng)
        if names := _format_classes(dataset, (cluster_counts > 0) & (cluster_counts < config.split.folds)):
            notes.append(f"Too few independent images or groups to be tested in every fold: {names}.")
        notes += _describe_sequences(dataset, pool_indices)
    else:
        fold_ids, group_count = _assign_group_folds(dataset, pool_indices)
        if (fold_count := len(np.unique(fold_ids))) < group_count:
            notes.append(f"Groups with a common image share a fold, so {group_count} groups form {fold_count} folds.")

    folds = []
    for fold_number, fold_indices in enumerate(group_indices_by_value(fold_ids), 1):
        train, validation = np.delete(pool_indices, fold_indices), empty_indices
        if names := _format_classes(dataset, (cluster_counts > 0) & (_count_labels(dataset, train) == 0)):
            raise UserError(
                f"Fold {fold_number} would have no training image of {names}, because too few groups contain one. "
                "Add groups, change split.folds, or exclude the class with data.classes."
            )
        if config.split.validation:
            train, validation = _split_holdout(dataset, train, config.split.validation, rng)
        folds.append(Partition(train, validation, pool_indices[fold_indices]))
    if config.split.validation and (empty_count := sum(not len(fold.validation) for fold in folds)):
        notes.append(f"{empty_count} of {len(folds)} folds have too few independent images for a validation set.")
    return SplitPlan(Partition(pool_indices, empty_indices, test), tuple(folds), tuple(notes))


def _split_holdout(
    dataset: Dataset, indices: np.ndarray, fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Splits `indices` into a training subset that contains every class and a held-out subset of about `fraction`."""
    labels, class_counts = dataset.labels[indices].astype(int), _count_labels(dataset, indices)
    cluster_ids = np.unique(dataset.cluster_ids[indices], return_inverse=True)[1]
    quotas = compute_holdout_quotas(class_counts, fraction, rng)
    held_out = assign_partitions(labels, cluster_ids, _get_sequence_ids(dataset, indices), quotas, rng) == 1
    for label in np.flatnonzero((class_counts > 0) & (_count_labels(dataset, indices[~held_out]) == 0)):
        if held_out[labels == label].all():
            held_out[_select_smallest_cluster(cluster_ids, cluster_ids[labels == label])] = False
    if not held_out.any():  # Every cluster exceeds `fraction`: use the smallest that does not contain an entire class.
        (clusters, cluster_labels), sample_counts = np.unique(
            np.stack([cluster_ids, labels]), axis=1, return_counts=True
        )
        is_removable = ~np.isin(cluster_ids, clusters[sample_counts == class_counts[cluster_labels]])
        if len(candidates := rng.permutation(cluster_ids[is_removable])):
            held_out = _select_smallest_cluster(cluster_ids, candidates)
    return indices[~held_out], indices[held_out]


def _assign_stratified_folds(
    dataset: Dataset, indices: np.ndarray, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Returns the test fold of each of `indices`."""
    labels = dataset.labels[indices].astype(int)
    _, first_members, cluster_ids = np.unique(dataset.cluster_ids[indices], return_index=True, return_inverse=True)
    if fold_count > (cluster_count := len(first_members)):
        raise UserError(
            f"split.folds={fold_count}, but there are only {cluster_count} independent images or groups; "
            f"set split.folds to at most {cluster_count}."
        )
    quotas = compute_fold_quotas(_count_labels(dataset, indices), fold_count)
    fold_ids = assign_partitions(labels, cluster_ids, _get_sequence_ids(dataset, indices), quotas, rng)
    # Large clusters can confine a class to one fold, or leave a fold empty.
    for label in np.flatnonzero((count_assignments(labels, fold_ids, quotas.shape) > 0).sum(axis=1) == 1):
        if len(class_folds := np.unique(fold_ids[labels == label])) == 1:
            fold_sizes = np.bincount(fold_ids, minlength=fold_count)
            fold_sizes[class_folds] = len(indices) + 1
            class_clusters = np.unique(cluster_ids[labels == label])
            fold_ids[_select_smallest_cluster(cluster_ids, class_clusters)] = fold_sizes.argmin()
    for empty_fold in np.setdiff1d(np.arange(fold_count), fold_ids):
        in_largest_fold = fold_ids == np.bincount(fold_ids[first_members]).argmax()
        fold_ids[_select_smallest_cluster(cluster_ids, np.unique(cluster_ids[in_largest_fold]))] = empty_fold
    return fold_ids


def _assign_group_folds(dataset: Dataset, indices: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the test fold of each of `indices`, one fold per cluster of groups, and the number of groups."""
    if dataset.groups is None:
        raise UserError("split.leave_one_group_out requires groups; set data.group_pattern or data.group_column.")
    if len(ungrouped_indices := indices[dataset.groups[indices] == ""]):
        raise UserError(
            f"split.leave_one_group_out requires a group for every image, but {dataset.paths[ungrouped_indices[0]]} "
            f"has none ({len(ungrouped_indices)} in total). Check data.group_pattern or the group column."
        )
    _, first_members, cluster_ids = np.unique(dataset.cluster_ids[indices], return_index=True, return_inverse=True)
    return first_members[cluster_ids], len(np.unique(dataset.groups[indices]))


def _select_smallest_cluster(cluster_ids: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns the sample mask of the first smallest cluster in `candidates`."""
    return cluster_ids == candidates[np.bincount(cluster_ids)[candidates].argmin()]


def _check_training_classes(dataset: Dataset, indices: np.ndarray) -> list[str]:
    """Raises UserError if `indices` contain fewer than two classes. Returns a note on any missing classes."""
    class_counts = _count_labels(dataset, indices)
    if np.count_nonzero(class_counts) < 2:
        raise UserError(
            f"Training requires two classes, but the training split contains {np.count_nonzero(class_counts)}. "
            "Check the split directories, the split column and split.test_pattern."
        )
    names = _format_classes(dataset, class_counts == 0)
    return [f"No training image for {names}: the model cannot learn it."] if names else []


def _describe_holdout(
    dataset: Dataset, train: np.ndarray, held_out: np.ndarray, name: str, fraction: float
) -> Iterator[str]:
    """Yields notes if `held_out` is empty, lacks a class, or deviates from `fraction`."""
    if not len(held_out):
        yield f"There is no {name} set: no class has enough independent images or groups."
        return
    if names := _format_classes(dataset, (_count_labels(dataset, train) > 0) & (_count_labels(dataset, held_out) == 0)):
        yield f"Too few independent images or groups to include in the {name} set: {names}."
    image_count = len(train) + len(held_out)
    if abs(len(held_out) - fraction * image_count) > max(2, fraction * image_count / 4):
        yield (
            f"The {name} set contains {len(held_out) / image_count:.0%} of the images, not {fraction:.0%}, because "
            "groups and duplicate clusters are not divided and the training set must contain every class."
        )


def _describe_sequences(dataset: Dataset, indices: np.ndarray) -> Iterator[str]:
    if len(frames := indices[_get_sequence_ids(dataset, indices) >= 0]):
        yield (
            f"{len(frames):,} images of {_format_classes(dataset, _count_labels(dataset, frames) > 0)} are probably "
            "video frames, so they are split in contiguous blocks: a random split would inflate the scores. To "
            "split by speaker, patient or video, set data.group_pattern or data.group_column."
        )


def _get_sequence_ids(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """Returns the sequence ids of `indices`, with -1 for samples that have a group, since groups are never divided."""
    sequence_ids = dataset.sequence_ids[indices]
    return sequence_ids if dataset.groups is None else np.where(dataset.groups[indices] == "", sequence_ids, -1)


def _count_labels(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    return np.bincount(dataset.labels[indices], minlength=len(dataset.classes))


def _format_classes(dataset: Dataset, class_mask: np.ndarray) -> str:
    """Returns "class a" or "classes a, b" for the classes in `class_mask`, or "" if it selects none."""
    names = [dataset.classes[label] for label in np.flatnonzero(class_mask)]
    return f"{'class' if len(names) == 1 else 'classes'} {format_list(names)}" if names else ""
