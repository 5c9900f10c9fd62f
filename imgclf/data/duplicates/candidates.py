"""Search for candidate duplicate pairs, on thumbnails only."""

from typing import NamedTuple

import numpy as np

from imgclf.data.duplicates import alignment
from imgclf.data.duplicates.clusters import find_components
from imgclf.data.duplicates.nearest_neighbors import deduplicate_pairs, find_neighbor_pairs

MIN_NEAR_DUPLICATE_SIMILARITY = 0.7
MAX_DUPLICATE_RESIDUAL = 3.0
_MIN_PEAK = 0.65
_TOP_PAIR_COUNT = 300  # The top pairs are aligned even below _MIN_PEAK, because large crops have a low peak.
_NEIGHBOR_COUNT = 10
_ROUND_COUNT = 4
_MAX_ANCHORS = 4


class Candidates(NamedTuple):
    """Pairs of sample indices, in descending order of similarity."""

    pairs: np.ndarray
    similarities: np.ndarray  # Correlation of the Laplacians after alignment.
    residuals: np.ndarray  # RMS intensity difference after alignment, scaled down for high-contrast images.
    warps: np.ndarray
    is_discriminative: bool  # True if unrelated images have a low similarity; false for portraits, for example.


def find_candidates(thumbnails: np.ndarray, strata: np.ndarray, video_ids: np.ndarray) -> Candidates:
    """Returns enough similar pairs to connect each set of duplicates, with a bounded number of pairs per image.

    Duplicates in different `strata` (combinations of split and label) are paired directly, not only transitively.
    Samples with equal non-negative `video_ids` are not paired.
    """
    sample_count = len(thumbnails)
    spectra = alignment.compute_spectra(thumbnails)
    nonblank_indices = np.flatnonzero(spectra.any(axis=1))
    neighbors = nonblank_indices[
        find_neighbor_pairs(alignment.extract_low_frequencies(spectra[nonblank_indices]), _NEIGHBOR_COUNT)
    ]
    pairs = deduplicate_pairs(np.minimum(*neighbors.T), np.maximum(*neighbors.T))
    peaks, warps = alignment.estimate_shifts(spectra, pairs)
    order = np.argsort(-peaks, kind="stable")
    pairs, peaks, warps = pairs[order], peaks[order], warps[order]
    is_discriminative = _is_similarity_discriminative(thumbnails, pairs, warps)

    is_pending = (peaks >= _MIN_PEAK) | ((np.arange(len(pairs)) < _TOP_PAIR_COUNT) & (peaks > 0.35))
    is_pending &= (video_ids[pairs[:, 0]] < 0) | np.not_equal(*video_ids[pairs.T])
    similarities, residuals = np.zeros((2, len(pairs)), np.float32)
    is_accepted, is_active = np.zeros(len(pairs), bool), np.ones(sample_count, bool)
    for _ in range(_ROUND_COUNT):
        # Each active sample is aligned with its nearest neighbor in another component or stratum.
        component_ids = find_components(sample_count, pairs[is_accepted])
        eligible_indices = np.flatnonzero(
            is_pending & (np.not_equal(*component_ids[pairs.T]) | np.not_equal(*strata[pairs.T]))
        )
        sample_indices, first_indices = np.unique(pairs[eligible_indices], return_index=True)
        batch = np.unique(eligible_indices[first_indices[is_active[sample_indices]] // 2])
        similarities[batch], residuals[batch], warps[batch] = _align_pairs(thumbnails, pairs[batch], warps[batch])
        is_pending[batch] = False
        is_accepted = _is_candidate(similarities, residuals, is_discriminative)
        is_active = np.isin(np.arange(sample_count), pairs[batch[is_accepted[batch]]])

    extra_pairs = _pair_across_strata(pairs[_is_candidate(similarities, residuals, False)], strata)
    is_new = ~np.isin(extra_pairs @ [sample_count, 1], pairs[similarities != 0] @ [sample_count, 1])
    extra_pairs = extra_pairs[is_new & (video_ids[extra_pairs] < 0).any(axis=1)]
    extra_columns = (
        extra_pairs,
        *_align_pairs(thumbnails, extra_pairs, alignment.estimate_shifts(spectra, extra_pairs)[1]),
    )
    columns = zip((pairs, similarities, residuals, warps), extra_columns, strict=True)
    pairs, similarities, residuals, warps = map(np.concatenate, columns)
    order = np.argsort(-similarities, kind="stable")
    order = order[_is_candidate(similarities, residuals, is_discriminative)[order]]
    return Candidates(pairs[order], similarities[order], residuals[order], warps[order], is_discriminative)


def _is_candidate(similarities: np.ndarray, residuals: np.ndarray, include_near_duplicates: bool) -> np.ndarray:
    """Returns a mask of possible duplicates. Their similarity threshold is low because compression removes detail."""
    is_near_duplicate = include_near_duplicates & (similarities >= MIN_NEAR_DUPLICATE_SIMILARITY)
    return ((similarities >= 0.5) & (residuals <= MAX_DUPLICATE_RESIDUAL)) | is_near_duplicate


def _pair_across_strata(pairs: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Pairs each sample with one anchor sample from each other stratum of its connected component."""
    component_ids = find_components(len(strata), pairs)
    _, anchors = np.unique(component_ids * (strata.max(initial=0) + 1) + strata, return_index=True)
    ranks = np.arange(len(anchors)) - np.searchsorted(component_ids[anchors], component_ids[anchors])
    anchors, ranks = anchors[ranks < _MAX_ANCHORS], ranks[ranks < _MAX_ANCHORS]
    anchor_table = np.full((len(strata), _MAX_ANCHORS), -1)
    anchor_table[component_ids[anchors], ranks] = anchors
    sample_anchors = anchor_table[component_ids]
    is_paired = (sample_anchors >= 0) & (strata[sample_anchors] != strata[:, None])
    first, second = np.nonzero(is_paired)[0], sample_anchors[is_paired]
    return deduplicate_pairs(np.minimum(first, second), np.maximum(first, second))


def _is_similarity_discriminative(thumbnails: np.ndarray, pairs: np.ndarray, warps: np.ndarray) -> bool:
    """Returns whether the median similarity to the fifth nearest neighbor, which is rarely a duplicate, is low."""
    indices = np.flatnonzero(np.bincount(pairs.ravel()))
    pair_indices = [np.flatnonzero(pairs.ravel() == index)[:5][-1] // 2 for index in indices[:: len(indices) // 40 + 1]]
    return bool(pair_indices) and bool(
        np.median(_align_pairs(thumbnails, pairs[pair_indices], warps[pair_indices])[0]) < 0.3
    )


def _align_pairs(thumbnails: np.ndarray, pairs: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the similarity, residual and refined warp of each pair."""
    (similarities, residuals), warps = np.empty((2, len(pairs)), np.float32), warps.copy()
    for start in range(0, len(pairs), 48):  # A batch of this size fits in the CPU cache.
        batch = slice(start, start + 48)
        first, second = thumbnails[pairs[batch].T].astype(np.float32)
        warps[batch] = alignment.refine_warps(first, second, warps[batch], step_count=4)
        similarities[batch], residuals[batch] = alignment.compare_images(first, second, warps[batch])
        residuals[batch] /= np.maximum(first.std(axis=(1, 2)) / 40, 1)
    return similarities, residuals, warps
