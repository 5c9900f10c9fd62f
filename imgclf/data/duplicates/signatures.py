"""Distances between coarse thumbnails, and compact signatures that estimate them."""

import numpy as np

from imgclf.data.duplicates.nearest_neighbors import find_neighbor_pairs
from imgclf.data.duplicates.thumbnails import COARSE_SIDE

_PROJECTION_COUNT = 64
_BATCH_SIZE = 4096


def compute_distances(thumbnails: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the RMS intensity difference between the thumbnails at the broadcast indices `first` and `second`."""
    first, second = np.broadcast_arrays(first, second)
    squared_sums = np.empty(first.size, np.float32)
    for start in range(0, first.size, 256):
        batch = slice(start, start + 256)
        differences = np.subtract(thumbnails[first.flat[batch]], thumbnails[second.flat[batch]], dtype=np.float32)
        squared_sums[batch] = np.einsum("nyx,nyx->n", differences, differences)
    return np.sqrt(squared_sums).reshape(first.shape) / COARSE_SIDE


def compute_signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Returns one row per thumbnail: random projections, too few to reconstruct it, then its standard deviation.

    The Euclidean distance between the projections of two thumbnails estimates their RMS intensity difference.
    """
    # Stored signatures must remain comparable, and only RandomState guarantees the same stream in every NumPy version.
    signs = np.random.RandomState(0).randint(2, size=(COARSE_SIDE // 2, COARSE_SIDE // 2, _PROJECTION_COUNT))
    signs = (2 * signs - 1).repeat(2, axis=0).repeat(2, axis=1)  # Blocks of 2×2 pixels average out compression noise.
    matrix = (signs.reshape(-1, _PROJECTION_COUNT) / (2 * COARSE_SIDE * _PROJECTION_COUNT**0.5)).astype(np.float32)
    signatures = np.empty((len(thumbnails), _PROJECTION_COUNT + 1), np.float16)
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        pixels = thumbnails[start : start + _BATCH_SIZE].reshape(-1, COARSE_SIDE**2).astype(np.float32) - 128
        signatures[start : start + _BATCH_SIZE] = np.column_stack([pixels @ matrix, pixels.std(axis=1)])
    return signatures


def match_signatures(new_signatures: np.ndarray, stored_signatures: np.ndarray) -> np.ndarray:
    """Returns, for each new signature, the index of the stored one that it duplicates (re-encoded, resized), or -1."""
    first_indices = {signature.tobytes(): index for index, signature in reversed(list(enumerate(stored_signatures)))}
    matches = np.array([first_indices.get(signature.tobytes(), -1) for signature in new_signatures], int)
    stored_indices, new_indices = np.array(sorted(first_indices.values()), int), np.flatnonzero(matches < 0)
    stored_count = len(stored_indices)
    signatures = np.concatenate([stored_signatures[stored_indices], new_signatures[new_indices]]).astype(np.float32)
    projections, contrasts = signatures[:, :-1], signatures[:, -1]
    queries, neighbors = find_neighbor_pairs(projections, 2, np.arange(len(signatures)) < stored_count).T
    distances = np.linalg.norm(projections[queries] - projections[neighbors], axis=1)
    min_distances = np.full(len(signatures), np.inf, np.float32)
    np.minimum.at(min_distances, queries, distances)
    # In a video, a duplicate must be much closer to its original than consecutive frames are to each other.
    spacing = np.minimum(min_distances[neighbors], np.median(min_distances[:stored_count])) if stored_count else np.inf
    is_match = distances < np.minimum(np.clip(spacing / 3, 0.75, 3), contrasts[queries] / 10)
    is_match &= (queries >= stored_count) & (distances == min_distances[queries])
    matches[new_indices[queries[is_match] - stored_count]] = stored_indices[neighbors[is_match]]
    return matches
