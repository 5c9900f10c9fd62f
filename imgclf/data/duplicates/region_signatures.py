"""Stored signatures of the central region of images, which recognize augmented copies without the images."""

import functools
from typing import NamedTuple

import numpy as np

from imgclf.data.duplicates import descriptors, registration
from imgclf.data.duplicates.augmented_search import (
    Alignments,
    is_reoriented,
    retrieve_candidates,
    select_best_alignments,
)
from imgclf.data.duplicates.augmented_verification import has_geometric_transform, is_pixel_aligned, is_simple_content
from imgclf.data.duplicates.descriptors import create_frame, normalize_rows
from imgclf.data.duplicates.thumbnails import Thumbnails

# These constants and those of `descriptors` define a stored format.
_PATCH_SIDE, _PROJECTION_COUNT = 32, 96
_FRAMES = np.stack([create_frame(descriptors.OUTER_RADIUS), create_frame(descriptors.INNER_RADIUS)])
_MAX_QUERIES, _MAX_CANDIDATES = 400_000, 40_000
_MAX_ERROR, _MAX_EXACT_ERROR = 0.05, 0.001  # One minus the correlation of the projections.
_MIN_ERROR_RATIO = 5


class RegionSignatures(NamedTuple):
    """The vectors are int8, with one row per image and one column per disk in `_FRAMES`. Field names are stored."""

    harmonics: np.ndarray  # The low frequencies, for retrieval.
    projections: np.ndarray  # Random projections of the middle frequencies, for verification.
    cluster_ids: np.ndarray  # One per image.


def compute_region_signatures(thumbnails: Thumbnails, indices: np.ndarray, cluster_ids: np.ndarray) -> RegionSignatures:
    harmonics = descriptors.compute_coefficients(thumbnails, indices, _FRAMES).view(np.float32)
    projections = np.zeros((len(indices), len(_FRAMES), _PROJECTION_COUNT), np.float32)
    feature_map = _create_feature_map()
    for batch in registration.list_batches(len(indices), feature_map):
        images, extents = thumbnails.fine[indices[batch]], thumbnails.extents[indices[batch]]
        for column, frame in enumerate(_FRAMES):
            projections[batch, column] = registration.extract_features(images, extents, frame, feature_map)
    return RegionSignatures(
        _quantize_vectors(harmonics), _quantize_vectors(projections), cluster_ids[indices].astype(np.int32)
    )


def match_region_signatures(thumbnails: Thumbnails, indices: np.ndarray, signatures: RegionSignatures) -> np.ndarray:
    """Returns, for each thumbnail, the row of `signatures` of which it is a copy, or -1. Searches only `indices`."""
    matches = np.full(len(thumbnails.fine), -1)
    searched_indices = indices[thumbnails.min_sides[indices] >= descriptors.MIN_SIDE]
    if not len(searched_indices) or not len(signatures.harmonics):
        return matches
    candidates = _retrieve_candidates(thumbnails, searched_indices, signatures)
    harmonic_map = registration.create_harmonic_map(20, descriptors.MAX_WAVENUMBER)
    candidates = _refine_candidates(thumbnails, candidates, signatures.harmonics, harmonic_map, step_count=2)
    candidates = select_best_alignments(candidates.select_rows(candidates.scores > 0.9), 8)
    candidates = _refine_candidates(thumbnails, candidates, signatures.projections, _create_feature_map(), step_count=3)

    best_candidates = select_best_alignments(candidates, 1)
    best_candidates = best_candidates.select_rows(best_candidates.scores > 1 - _MAX_ERROR)
    indices, (rows, columns) = best_candidates.pairs[:, 0], np.divmod(best_candidates.pairs[:, 1], len(_FRAMES))
    matches[indices] = rows
    # A copy is much closer to its source than to any other cluster; a similar image, such as a video frame, is not.
    candidate_clusters = signatures.cluster_ids[candidates.pairs[:, 1] // len(_FRAMES)]
    other_candidates = candidates.select_rows(
        candidate_clusters != signatures.cluster_ids[matches[candidates.pairs[:, 0]]]
    )
    other_errors = np.ones(len(matches), np.float32)
    np.minimum.at(other_errors, other_candidates.pairs[:, 0], 1 - other_candidates.scores)
    # The search can miss the closest other cluster, so its error is capped by the lower quartile.
    other_errors = np.minimum(other_errors, 1.5 * np.quantile(other_errors[searched_indices], 0.25))
    errors, sides = 1 - best_candidates.scores, thumbnails.min_sides[indices]
    is_distinct = other_errors[indices] > _MIN_ERROR_RATIO * errors + _MAX_EXACT_ERROR

    warps = registration.compose_frames(best_candidates.warps, registration.invert_frames(_FRAMES[columns]))
    is_aligned = is_pixel_aligned(warps, tolerance=0.003 + errors / 2)  # Clipping and noise bias the registration.
    is_simple = is_simple_content(thumbnails.fine[indices], sides)
    is_exact = is_aligned & is_reoriented(warps, 45) & (errors < _MAX_EXACT_ERROR)
    is_copy = is_exact | (is_distinct & ~is_simple & (is_aligned | has_geometric_transform(warps, sides)))
    matches[indices[~is_copy]] = -1
    return matches


def _retrieve_candidates(thumbnails: Thumbnails, indices: np.ndarray, signatures: RegionSignatures) -> Alignments:
    """Returns (thumbnail index, flat disk index) pairs. Each warp is the frame of the stored disk in the thumbnail."""
    disk_indices = np.arange(len(signatures.harmonics) * len(_FRAMES))
    coefficients = signatures.harmonics.reshape(len(disk_indices), 1, -1).astype(np.float32).view(np.complex64)
    targets = descriptors.orient_descriptors(
        coefficients, disk_indices + len(thumbnails.fine), create_frame(1)[None], is_query=True
    )
    frames = np.concatenate([_FRAMES, descriptors.list_crop_frames()[1:]])[: max(_MAX_QUERIES // len(indices), 1)]
    queries = descriptors.orient_descriptors(
        descriptors.compute_coefficients(thumbnails, indices, frames), indices, frames
    )
    keys = np.arange(len(thumbnails.fine) + len(disk_indices))
    candidate_count = int(np.clip(_MAX_CANDIDATES // len(indices), 4, 16))
    pairs, warps, scores = retrieve_candidates(queries, targets, keys, probe_count=3, candidate_count=candidate_count)
    return Alignments(pairs - [0, len(thumbnails.fine)], registration.invert_frames(warps), scores)


def _refine_candidates(
    thumbnails: Thumbnails,
    candidates: Alignments,
    stored_vectors: np.ndarray,
    feature_map: registration.FeatureMap,
    step_count: int,
) -> Alignments:
    templates = normalize_rows(stored_vectors.reshape(-1, stored_vectors.shape[2]).astype(np.float32))
    frames, scores = candidates.warps.copy(), candidates.scores.copy()
    images = thumbnails.coarse if feature_map.side < _PATCH_SIDE else thumbnails.fine
    for batch in registration.list_batches(len(frames), feature_map):
        indices, disk_indices = candidates.pairs[batch].T
        frames[batch], scores[batch] = registration.refine_frames(
            templates[disk_indices],
            images[indices],
            thumbnails.extents[indices],
            frames[batch],
            feature_map,
            step_count,
        )
    return Alignments(candidates.pairs, frames, scores)


@functools.cache
def _create_feature_map() -> registration.FeatureMap:
    # Stored signatures must remain comparable, and only RandomState guarantees the same stream in every NumPy version.
    signs = 2 * np.random.RandomState(0).randint(2, size=(_PATCH_SIDE**2, _PROJECTION_COUNT)) - 1
    impulses = np.eye(_PATCH_SIDE**2, dtype=np.float32).reshape(-1, _PATCH_SIDE, _PATCH_SIDE)
    matrix = registration.create_bandpass_map(_PATCH_SIDE, 0.9).project_patches(impulses) @ signs.astype(np.float32)
    return registration.FeatureMap(_PATCH_SIDE, lambda patches: patches.reshape(len(patches), _PATCH_SIDE**2) @ matrix)


def _quantize_vectors(vectors: np.ndarray) -> np.ndarray:
    return np.rint(vectors * 127 / np.maximum(np.abs(vectors).max(axis=-1, keepdims=True), 0.05)).astype(np.int8)
