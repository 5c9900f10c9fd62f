"""Detection of augmented copies: mirrored, rotated, cropped, or changed in brightness, contrast or noise."""

import functools

import numpy as np

from imgclf.data.duplicates import augmented_search, descriptors, registration
from imgclf.data.duplicates.augmented_search import (
    Alignments,
    concatenate_alignments,
    is_reoriented,
    select_best_alignments,
)
from imgclf.data.duplicates.augmented_verification import EXACT_TOLERANCE, compare_thumbnails, compute_copy_error
from imgclf.data.duplicates.clusters import find_components
from imgclf.data.duplicates.matching import ImageLoader, Match
from imgclf.data.duplicates.thumbnails import Thumbnails

# Limits on the totals over all images; the counts per image decrease as the image count increases.
_MAX_TARGETS, _MAX_QUERY_FRAMES, _MAX_CANDIDATES = 300_000, 25_000, 24_000
_MAX_UNMATCHED_IMAGES = 3000
_CHUNK_SIZE = 500
_ROUND_COUNT = 3
_MIN_EXACT_SCORE = 0.998
_MAX_PROBABLE_ERROR, _MAX_UNCERTAIN_ERROR = 0.7, 1.2
_MAX_SAMPLE_CHECKS, _MAX_FAILED_CHECKS = 30, 80  # Verifications at full resolution.


def find_augmented_copies(
    thumbnails: Thumbnails,
    indices: np.ndarray,
    splits: np.ndarray,
    labels: np.ndarray,
    video_ids: np.ndarray,
    load_image: ImageLoader,
) -> list[Match]:
    """Returns enough matches among the samples at `indices` to connect each set of copies, the closest first.

    A match between two `splits` is direct, and has kind "augmented" if it is verified at full resolution.
    """
    sample_count, indices = len(splits), indices[thumbnails.min_sides[indices] >= descriptors.MIN_SIDE]
    if len(indices) < 2:
        return []
    search = _CopySearch(thumbnails, indices, video_ids, load_image)
    keys = np.where(video_ids < 0, np.arange(sample_count), sample_count + video_ids)
    copies = new_copies = search.find_copies(indices, keys)
    for _ in range(_ROUND_COUNT - 1):  # The nearest neighbors of a copy can all be in its own component.
        component_ids = find_components(sample_count, copies.pairs)
        member_indices = np.unique(new_copies.pairs)
        new_copies = search.find_copies(member_indices[video_ids[member_indices] < 0], component_ids)
        copies = concatenate_alignments([copies, new_copies])
    copies = _remove_class_patterns(_remove_transitive_frame_matches(copies, video_ids), labels)

    component_ids = find_components(sample_count, copies.pairs)
    spanning_ids = component_ids[copies.pairs[np.not_equal(*splits[copies.pairs.T]), 0]]
    member_indices = np.flatnonzero(np.isin(component_ids, spanning_ids) & (video_ids < 0))
    copies = concatenate_alignments(
        [copies, search.find_copies(member_indices, splits, np.isin(component_ids, spanning_ids))]
    )

    copies = copies.select_rows(np.argsort(-copies.scores, kind="stable"))
    matches, leaked_indices, min_errors = [], set(), np.full(sample_count, np.inf)
    for pair, warp in zip(copies.pairs.tolist(), copies.warps, strict=True):
        lower_split_sample, higher_split_sample = sorted(pair, key=splits.__getitem__)
        is_required = (
            splits[lower_split_sample] != splits[higher_split_sample] and lower_split_sample not in leaked_indices
        )
        error = search.verify_pair(pair, warp) if is_required else np.inf
        min_errors[higher_split_sample] = min(error, min_errors[higher_split_sample])
        # A near-duplicate of the source matches the copy too, but less closely than the source does.
        if is_verified := error < min(1, min_errors[higher_split_sample] + 0.4):
            leaked_indices.add(lower_split_sample)
        matches.append(Match(pair[0], pair[1], "augmented" if is_verified else "near"))
    return matches


class _CopySearch:
    """The descriptors of a dataset, and the cascade that reduces their nearest neighbors to copies."""

    def __init__(
        self, thumbnails: Thumbnails, indices: np.ndarray, video_ids: np.ndarray, load_image: ImageLoader
    ) -> None:
        self.load_image, self.failed_check_count = functools.lru_cache(4)(load_image), 0
        self.sample_errors: list[float] = []
        self.thumbnails, self.is_frame = thumbnails, video_ids >= 0
        crop_frames = descriptors.list_crop_frames()[: max(_MAX_TARGETS // len(indices), 1)]
        self.query_frames = descriptors.list_query_frames()[: max(_MAX_QUERY_FRAMES // len(indices), 1)]
        frames = np.concatenate([self.query_frames, crop_frames])
        coefficients = descriptors.compute_coefficients(thumbnails, indices, frames)
        self.indices, self.query_coefficients = indices, coefficients[:, : len(self.query_frames)].copy()
        self.targets = descriptors.orient_descriptors(coefficients[:, len(self.query_frames) :], indices, crop_frames)
        self.candidate_count = int(np.clip(_MAX_CANDIDATES // len(indices), 3, 16))
        self.probe_count = int(np.clip(60_000 // len(indices), 2, 6))

    def find_copies(self, indices: np.ndarray, keys: np.ndarray, target_mask: np.ndarray | None = None) -> Alignments:
        """Returns the best copies with other `keys` of the samples at `indices`. Scores are negative errors."""
        if not len(indices):
            return concatenate_alignments([])
        coefficients, targets = self.query_coefficients[np.searchsorted(self.indices, indices)], self.targets
        queries = descriptors.orient_descriptors(coefficients, indices, self.query_frames, is_query=True)
        if target_mask is not None:
            targets = targets.select_rows(target_mask[targets.image_indices])
        candidates = augmented_search.retrieve_candidates(
            queries, targets, keys, self.probe_count, self.candidate_count
        )

        # Sorts by minimum relative to maximum candidate distance, and stops after `_MAX_UNMATCHED_IMAGES` non-matches.
        min_distances, max_distances = np.ones(len(keys), np.float32), np.zeros(len(keys), np.float32)
        np.minimum.at(min_distances, candidates.pairs[:, 0], 1 - candidates.scores)
        np.maximum.at(max_distances, candidates.pairs[:, 0], 1 - candidates.scores)
        ordered_indices = indices[np.argsort((min_distances / np.sqrt(max_distances + 1e-3))[indices], kind="stable")]
        results, unmatched_count = [], 0
        for start in range(0, len(ordered_indices), _CHUNK_SIZE):
            is_selected = np.isin(candidates.pairs[:, 0], ordered_indices[start : start + _CHUNK_SIZE], kind="table")
            results.append(self._filter_candidates(candidates.select_rows(is_selected)))
            matched_count = len(np.unique(results[-1].pairs[:, 0]))
            unmatched_count += _CHUNK_SIZE - matched_count
            if unmatched_count >= _MAX_UNMATCHED_IMAGES and matched_count < _CHUNK_SIZE / 10:
                break
        return concatenate_alignments(results)

    def verify_pair(self, pair: list[int], warp: np.ndarray) -> float:
        return compute_copy_error([self.load_image(index) for index in pair], self.thumbnails.radii[pair], warp)

    def _filter_candidates(self, candidates: Alignments) -> Alignments:
        harmonic_map, bandpass_map = registration.create_harmonic_map(24, 21), registration.create_bandpass_map(48, 1)
        # Two videos of one subject contain similar frames, so only an exact mirrored or rotated frame is a copy.
        is_exact = is_reoriented(candidates.warps, 60) & (candidates.scores > _MIN_EXACT_SCORE)
        candidates = candidates.select_rows(is_exact | ~self.is_frame[candidates.pairs].all(axis=1))
        candidates = augmented_search.refine_alignments(candidates, self.thumbnails, harmonic_map, 1)
        for feature_map, min_score, divisor in ((harmonic_map, 0.7, 2), (bandpass_map, 0.9, 3)):
            candidates = candidates.select_rows(candidates.scores >= min_score)
            candidates = select_best_alignments(candidates, -(-self.candidate_count // divisor))
            candidates = augmented_search.refine_alignments(candidates, self.thumbnails, feature_map, 2)
        candidates = candidates.select_rows(candidates.scores >= 0.8)
        errors, is_copy, is_eligible = compare_thumbnails(self.thumbnails, candidates)
        candidates = candidates._replace(scores=-errors)
        is_frame_pair = self.is_frame[candidates.pairs].all(axis=1)
        is_copy &= ~is_frame_pair | (errors < EXACT_TOLERANCE)
        is_uncertain = is_eligible & ~is_copy & ~is_frame_pair & (errors < _MAX_UNCERTAIN_ERROR)
        is_probable = is_uncertain & (errors < _MAX_PROBABLE_ERROR)
        if self._are_probable_pairs_copies(candidates.select_rows(is_probable)):
            is_copy |= is_probable
        verified_copies = self._verify_uncertain_pairs(candidates.select_rows(is_uncertain), candidates.pairs[is_copy])
        return concatenate_alignments([candidates.select_rows(is_copy), verified_copies])

    def _are_probable_pairs_copies(self, candidates: Alignments) -> bool:
        """Verifies a sample of `candidates`. Most fail if unrelated images are similar, as in industrial inspection."""
        rows = np.random.RandomState(0).permutation(len(candidates.pairs))
        for row in rows[: _MAX_SAMPLE_CHECKS - len(self.sample_errors)]:
            self.sample_errors.append(self.verify_pair(candidates.pairs[row].tolist(), candidates.warps[row]))
        return 6 * sum(error > 2 for error in self.sample_errors) <= len(self.sample_errors)

    def _verify_uncertain_pairs(self, candidates: Alignments, accepted_pairs: np.ndarray) -> Alignments:
        """Verifies the best candidate of each unmatched image, until `_MAX_FAILED_CHECKS` have failed."""
        candidates = select_best_alignments(candidates.select_rows(~np.isin(candidates.pairs[:, 0], accepted_pairs)), 1)
        rows, checked_pairs = [], set()
        for row, pair in enumerate(candidates.pairs.tolist()):
            if self.failed_check_count < _MAX_FAILED_CHECKS and frozenset(pair) not in checked_pairs:
                checked_pairs.add(frozenset(pair))
                if self.verify_pair(pair, candidates.warps[row]) < 1:
                    rows.append(row)
                else:
                    self.failed_check_count += 1
        return candidates.select_rows(np.array(rows, int))


def _remove_class_patterns(copies: Alignments, labels: np.ndarray) -> Alignments:
    """Drops each component that contains most of a class, as a synthetic class of one pattern with noise does."""
    component_ids = find_components(len(labels), copies.pairs)
    _, inverse, member_counts = np.unique(
        component_ids * (labels.max() + 1) + labels, return_inverse=True, return_counts=True
    )
    is_pattern = member_counts[inverse] > np.maximum(np.bincount(labels)[labels] * 2 // 3, 2)
    return copies.select_rows(~np.isin(component_ids[copies.pairs[:, 0]], component_ids[is_pattern]))


def _remove_transitive_frame_matches(copies: Alignments, video_ids: np.ndarray) -> Alignments:
    """Drops the matches that would connect a copy of one video frame with the adjacent frames too."""
    copies = copies.select_rows(np.argsort(-copies.scores, kind="stable"))
    is_frame = video_ids[copies.pairs] >= 0
    rows = np.flatnonzero(is_frame.any(axis=1))
    _, first_indices, inverse = np.unique(copies.pairs[rows].ravel(), return_index=True, return_inverse=True)
    is_best = (first_indices[inverse] == np.arange(2 * len(rows))).reshape(-1, 2)
    is_redundant = (~is_best & is_frame[rows, ::-1]).any(axis=1)
    return copies.select_rows(np.delete(np.arange(len(is_frame)), rows[is_redundant]))
