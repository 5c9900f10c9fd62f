"""Stratified assignment of samples to partitions, without dividing clusters or shuffling video frames."""

import random

import numpy as np

_MIN_SEQUENCES_PER_CLASS = 10  # In a class with at least this many sequences, the short ones are not divided.
_MAX_ATTEMPTS = 12
_MAX_CLUSTER_ASSIGNMENTS = 3000  # Total over all attempts. With many clusters, the first attempt is already balanced.


def compute_holdout_quotas(class_counts: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Returns the (class_count, 2) training and held-out counts: `fraction` of each class, by largest remainder."""
    exact_counts = np.round(class_counts * fraction, 9)
    max_counts = np.maximum(class_counts - 1, 0)
    held_out_counts = np.minimum(exact_counts.astype(int), max_counts)
    order = np.lexsort((rng.random(len(class_counts)), held_out_counts - exact_counts, held_out_counts > 0))
    order = order[((held_out_counts < max_counts) & (held_out_counts < exact_counts))[order]]
    held_out_counts[order[: max(max(int(exact_counts.sum() + 0.5), 1) - held_out_counts.sum(), 0)]] += 1
    return np.stack([class_counts - held_out_counts, held_out_counts], axis=1)


def compute_fold_quotas(class_counts: np.ndarray, fold_count: int) -> np.ndarray:
    """Returns the (class_count, fold_count) counts of a round-robin assignment of the samples, sorted by class."""
    cumulative_counts = (
        np.append(0, class_counts.cumsum())[:, None] - np.arange(fold_count) + fold_count - 1
    ) // fold_count
    return np.diff(cumulative_counts, axis=0)


def assign_partitions(
    labels: np.ndarray, cluster_ids: np.ndarray, sequence_ids: np.ndarray, quotas: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns the partition index of each sample, approximating the (class_count, partition_count) `quotas`.

    Samples with equal `cluster_ids` share a partition; video sequences are split into contiguous ranges.
    """
    cluster_ids = np.unique(cluster_ids, return_inverse=True)[1]
    cluster_ids, long_sequences = _merge_short_sequences(labels, cluster_ids, sequence_ids, quotas)
    cluster_count = max(int((np.bincount(cluster_ids) > 1).sum()), 1)
    best_partitions, min_imbalance = np.zeros_like(cluster_ids), np.inf
    for _ in range(np.clip(_MAX_CLUSTER_ASSIGNMENTS // cluster_count, 1, _MAX_ATTEMPTS)):
        partitions = _split_sequences(labels, cluster_ids, long_sequences, quotas, rng)
        _assign_clusters(partitions, labels, cluster_ids, quotas, rng)
        capacities = np.maximum(quotas - count_assignments(labels, partitions, quotas.shape), 0)
        for indices in group_indices_by_value(np.where(partitions < 0, labels, -1)):  # Unclustered samples, by class.
            partition_indices = np.repeat(np.arange(quotas.shape[1]), capacities[labels[indices[0]]])
            partitions[indices] = rng.permutation(partition_indices)[: len(indices)]
        imbalance = _compute_imbalance(count_assignments(labels, partitions, quotas.shape), quotas)
        if imbalance < min_imbalance:
            best_partitions, min_imbalance = partitions, imbalance
        if min_imbalance <= 0.03:  # Full minimization would return the same partitions for different seeds.
            break
    return best_partitions


def count_assignments(labels: np.ndarray, partitions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the (class_count, partition_count) sample counts, ignoring negative `partitions`."""
    return np.bincount((labels * shape[1] + partitions)[partitions >= 0], minlength=shape[0] * shape[1]).reshape(shape)


def group_indices_by_value(values: np.ndarray) -> list[np.ndarray]:
    """Returns the indices of each distinct non-negative value, in ascending order of value."""
    indices = np.flatnonzero(values >= 0)
    indices = indices[np.argsort(values[indices], kind="stable")]
    return np.split(indices, np.flatnonzero(np.diff(values[indices])) + 1) if len(indices) else []


def _merge_short_sequences(
    labels: np.ndarray, cluster_ids: np.ndarray, sequence_ids: np.ndarray, quotas: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns `cluster_ids` with each short sequence merged into one cluster, and the sequences to be split."""
    sequences = group_indices_by_value(sequence_ids)
    sequence_counts = np.bincount([labels[sequence[0]] for sequence in sequences], minlength=len(quotas))
    merged_ids, is_merged = np.arange(cluster_ids.max() + 1), np.zeros(cluster_ids.max() + 1, bool)
    long_sequences = []
    for sequence in sequences:
        label = labels[sequence[0]]
        if sequence_counts[label] < _MIN_SEQUENCES_PER_CLASS or len(sequence) > 1.5 * quotas[label].min():
            long_sequences.append(sequence)
        elif len(unmerged_ids := cluster_ids[sequence][~is_merged[cluster_ids[sequence]]]):
            # A cluster is merged into one sequence only, so that common frames do not merge sequences transitively.
            merged_ids[unmerged_ids], is_merged[unmerged_ids] = unmerged_ids[0], True
    return merged_ids[cluster_ids], long_sequences


def _split_sequences(
    labels: np.ndarray,
    cluster_ids: np.ndarray,
    sequences: list[np.ndarray],
    quotas: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Assigns one range of each sequence to each partition, then clusters by majority vote. Other samples get -1."""
    partitions = np.full(len(labels), -1)
    for sequence in sequences:
        order = rng.permutation(quotas.shape[1])
        boundaries = quotas[labels[sequence[0]], order].cumsum()
        positions = (np.arange(len(sequence)) + rng.random()) * boundaries[-1] / len(sequence)
        partitions[sequence] = order[np.searchsorted(boundaries, positions, "right")]
    if not sequences:
        return partitions
    votes = count_assignments(cluster_ids, partitions, (cluster_ids.max() + 1, quotas.shape[1]))
    return np.where(votes.any(axis=1), votes.argmax(axis=1), -1)[cluster_ids]


def _assign_clusters(
    partitions: np.ndarray, labels: np.ndarray, cluster_ids: np.ndarray, quotas: np.ndarray, rng: np.random.Generator
) -> None:
    """Samples `partitions` in place for clusters of two or more, largest first, weighted by the remaining capacity."""
    cluster_sizes = np.bincount(cluster_ids)
    is_pending = (partitions < 0) & (cluster_sizes[cluster_ids] > 1)
    keys, sample_counts = np.unique(cluster_ids[is_pending] * len(quotas) + labels[is_pending], return_counts=True)
    label_counts: dict[int, list[tuple[int, int]]] = {}
    for key, sample_count in zip(keys.tolist(), sample_counts.tolist(), strict=True):
        label_counts.setdefault(key // len(quotas), []).append((key % len(quotas), sample_count))
    capacities = (quotas - count_assignments(labels, partitions, quotas.shape)).T.tolist()
    order = rng.permutation(np.array(list(label_counts), int))
    sampler = random.Random(int(rng.integers(2**62)))
    cluster_partitions = np.full(len(cluster_sizes), -1)
    for cluster in order[np.argsort(-np.log2(cluster_sizes[order]).astype(int), kind="stable")].tolist():
        cluster_label_counts, half_size = label_counts[cluster], int(cluster_sizes[cluster]) // 2
        has_capacity = [
            sum(min(sample_count, capacity[label]) for label, sample_count in cluster_label_counts) > half_size
            for capacity in capacities
        ]
        scores = [
            sum(sample_count * capacity[label] for label, sample_count in cluster_label_counts)
            for capacity in capacities
        ]
        weights = [max(score, 1) * is_eligible for score, is_eligible in zip(scores, has_capacity, strict=True)]
        if not any(weights):
            weights = [score == max(scores) for score in scores]
        cluster_partitions[cluster] = partition = sampler.choices(range(len(capacities)), weights)[0]
        for label, sample_count in cluster_label_counts:
            capacities[partition][label] -= sample_count
    partitions[is_pending] = cluster_partitions[cluster_ids[is_pending]]


def _compute_imbalance(sample_counts: np.ndarray, quotas: np.ndarray) -> float:
    """Returns the maximum relative deviation from `quotas`, plus penalties for unsplit classes and empty partitions."""
    deviations = np.abs(sample_counts - quotas).sum(axis=0) / np.maximum(quotas.sum(axis=0), 1)
    is_unsplit = ((sample_counts > 0).sum(axis=1) == 1) & ((quotas > 0).sum(axis=1) > 1)
    return float(deviations.max() + is_unsplit.sum() + 10 * (sample_counts.sum(axis=0) == 0).sum())
