"""Clustering of samples that must share a partition in every split."""

import numpy as np
import scipy  # scipy.sparse is imported on first use, so a run with cached pixels does not import it.


def find_components(sample_count: int, pairs: np.ndarray) -> np.ndarray:
    """Returns, for each sample, the lowest index in its connected component of the graph whose edges are `pairs`."""
    graph = scipy.sparse.coo_array((np.ones(len(pairs), bool), pairs.T), (sample_count, sample_count))
    _, component_ids = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return np.unique(component_ids, return_index=True)[1][component_ids]


def assign_clusters(labels: np.ndarray, hard_pairs: np.ndarray, soft_pairs: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns the cluster id of each sample, and whether any of `soft_pairs` spans two clusters.

    `hard_pairs` always share a cluster. `soft_pairs`, in descending order of similarity, share one unless their
    connected component is too large a fraction of a class; such a component is rebuilt with a limit on cluster size.
    """
    sample_count = len(labels)
    hard_ids = find_components(sample_count, hard_pairs)
    soft_ids = find_components(sample_count, hard_ids[soft_pairs])[hard_ids]
    class_sizes = np.zeros(sample_count, int)
    np.maximum.at(class_sizes, soft_ids, np.bincount(labels)[labels])
    max_component_sizes = np.maximum(class_sizes // 5, np.minimum(class_sizes * 2 // 3, 12))
    # A component of only two hard clusters, such as two groups with a common image, is never divided.
    is_divisible = np.bincount(soft_ids[np.unique(hard_ids)], minlength=sample_count) > 2
    is_oversized = (is_divisible & (np.bincount(soft_ids, minlength=sample_count) > max_component_sizes))[soft_ids]

    parents, cluster_sizes = np.where(is_oversized, hard_ids, soft_ids).tolist(), np.bincount(hard_ids).tolist()
    max_sizes = np.maximum(class_sizes // 20, 2)[soft_ids].tolist()

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for pair in soft_pairs[is_oversized[soft_pairs[:, 0]]].tolist():
        first, second = map(find_root, pair)
        if first != second and cluster_sizes[first] + cluster_sizes[second] <= max_sizes[first]:
            parents[second] = first
            cluster_sizes[first] += cluster_sizes[second]
    cluster_ids = np.array([find_root(index) for index in range(sample_count)], int)
    return cluster_ids, bool(np.not_equal(*cluster_ids[soft_pairs.T]).any())
