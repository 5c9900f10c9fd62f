"""Approximate nearest-neighbor search in O(n log n) time."""

from collections.abc import Iterator

import numpy as np

_MAX_EXHAUSTIVE_SIZE = 5000  # Exhaustive search is faster up to this number of vectors.
_MAX_LEAF_SIZE = 1024
_TREE_COUNT = 6
_MAX_CELL_COUNT, _MAX_CELL_SIZE = 256, 4096


def find_neighbor_pairs(vectors: np.ndarray, neighbor_count: int, target_mask: np.ndarray | None = None) -> np.ndarray:
    """Returns unique (index, neighbor index) pairs that include most of each vector's `neighbor_count` nearest.

    `target_mask` restricts the neighbors. Large inputs are searched with random projection trees of a fixed seed.
    """
    indices = np.arange(len(vectors))
    leaves = [indices]
    if len(vectors) > _MAX_EXHAUSTIVE_SIZE:
        rng = np.random.RandomState(0)
        leaves = [leaf for _ in range(_TREE_COUNT) for leaf in _iterate_leaves(vectors, indices, rng)]
        neighbor_count = -(-neighbor_count // 2)  # Per tree; different trees return different neighbors.
    pairs = [np.zeros((2, 0), int)]
    for leaf in leaves:
        targets = leaf if target_mask is None else leaf[target_mask[leaf]]
        if not len(targets):
            continue
        k = min(neighbor_count + 1, len(targets))
        target_vectors = vectors[targets].T
        half_squared_norms = np.einsum("dn,dn->n", target_vectors, target_vectors) / 2
        for batch in np.array_split(leaf, -(-len(leaf) // 256)):
            distances = vectors[batch] @ target_vectors
            np.subtract(half_squared_norms, distances, out=distances)
            neighbors = targets[np.argpartition(distances, k - 1)[:, :k]]
            pairs.append(np.stack(np.broadcast_arrays(batch[:, None], neighbors))[:, neighbors != batch[:, None]])
    return deduplicate_pairs(*np.concatenate(pairs, axis=1))


def deduplicate_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the sorted unique (first, second) index pairs. Faster than `np.unique` on millions of pairs."""
    base = second.max(initial=0) + 1
    keys = np.sort(first * base + second)
    return np.column_stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], base))


def _iterate_leaves(vectors: np.ndarray, indices: np.ndarray, rng: np.random.RandomState) -> Iterator[np.ndarray]:
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    projections = vectors[indices] @ np.subtract(*vectors[indices[rng.randint(len(indices), size=2)]])
    # A split at the median balances the tree even when many vectors are equal.
    for child_indices in np.array_split(indices[np.argpartition(projections, len(indices) // 2)], 2):
        yield from _iterate_leaves(vectors, child_indices, rng)


def search_inverted_index(
    queries: np.ndarray, query_keys: np.ndarray, targets: np.ndarray, target_keys: np.ndarray, probe_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns query indices, target indices and dot products: the best target in each cell that a query probes.

    Vectors with equal keys are not paired. Large cells are divided recursively, and only the first level has
    `probe_count` probes, so the time is O(n log n).
    """
    results = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))]
    for query_indices, target_indices in _iterate_cells(
        queries, np.arange(len(queries)), targets, np.arange(len(targets)), probe_count
    ):
        cell_vectors, cell_keys = targets[target_indices].T, target_keys[target_indices].astype(np.int32)
        for start in range(0, len(query_indices), 256):
            batch = query_indices[start : start + 256]
            products = queries[batch] @ cell_vectors
            best_indices = products.argmax(axis=1)
            best_products = products[np.arange(len(batch)), best_indices]
            rows = np.flatnonzero(cell_keys[best_indices] == query_keys[batch])
            products = products[rows]
            products[query_keys[batch[rows], None].astype(np.int32) == cell_keys] = -1
            best_indices[rows], best_products[rows] = products.argmax(axis=1), products.max(axis=1)
            results.append((batch, target_indices[best_indices], best_products))
    query_indices, target_indices, products = map(np.concatenate, zip(*results, strict=True))
    return query_indices[products > 0], target_indices[products > 0], products[products > 0]


def _iterate_cells(
    queries: np.ndarray, query_indices: np.ndarray, targets: np.ndarray, target_indices: np.ndarray, probe_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the query and target indices of each nonempty cell of a spherical k-means partition of the targets."""
    if not len(query_indices) or not len(target_indices):
        return
    cell_count = min(max(len(target_indices) // 64, 1), _MAX_CELL_COUNT)
    subset = targets[np.random.RandomState(0).permutation(target_indices)[: 32 * cell_count]]
    centroids = subset[:cell_count]
    for _ in range(3):
        centroids = np.eye(cell_count, dtype=np.float32)[(subset @ centroids.T).argmax(axis=1)].T @ subset
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-9
    target_cells = _group_by_centroid(targets, target_indices, centroids, 1)
    query_cells = _group_by_centroid(queries, query_indices, centroids, min(probe_count, cell_count))
    for cell_queries, cell_targets in zip(query_cells, target_cells, strict=True):
        if _MAX_CELL_SIZE < len(cell_targets) <= len(target_indices) // 2:
            yield from _iterate_cells(queries, cell_queries, targets, cell_targets, 1)
        elif len(cell_targets):  # An oversized cell that k-means cannot halve consists of nearly equal vectors.
            yield cell_queries, cell_targets[:: -(-len(cell_targets) // _MAX_CELL_SIZE)]


def _group_by_centroid(
    vectors: np.ndarray, indices: np.ndarray, centroids: np.ndarray, probe_count: int
) -> list[np.ndarray]:
    """Returns, for each centroid, the `indices` of the vectors that have it among their `probe_count` nearest."""
    cell_ids = np.empty((len(indices), probe_count), np.int16)
    for start in range(0, len(indices), 1024):
        products = vectors[indices[start : start + 1024]] @ centroids.T
        for probe in cell_ids[start : start + 1024].T:
            probe[:] = products.argmax(axis=1)
            products[np.arange(len(products)), probe] = -np.inf
    boundaries = np.bincount(cell_ids.ravel(), minlength=len(centroids)).cumsum()[:-1]
    return np.split(indices[np.argsort(cell_ids.ravel(), kind="stable") // probe_count], boundaries)
