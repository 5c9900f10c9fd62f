"""Retrieval and registration of candidate augmented copies.

A warp is a (2, 3) affine matrix from the coordinates of the first image of a pair to those of the second.
"""

from typing import NamedTuple

import numpy as np

from imgclf.data.duplicates import registration
from imgclf.data.duplicates.descriptors import Descriptors
from imgclf.data.duplicates.nearest_neighbors import search_inverted_index
from imgclf.data.duplicates.thumbnails import COARSE_SIDE, Thumbnails


class Alignments(NamedTuple):
    pairs: np.ndarray
    warps: np.ndarray
    scores: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> "Alignments":
        return Alignments(self.pairs[rows], self.warps[rows], self.scores[rows])


def select_best_alignments(alignments: Alignments, max_count: int) -> Alignments:
    """Returns the `max_count` alignments with the highest scores of each first image, in descending order of score."""
    order = np.argsort(-alignments.scores, kind="stable")
    return alignments.select_rows(order[_compute_ranks(alignments.pairs[order, 0]) < max_count])


def retrieve_candidates(
    queries: Descriptors, targets: Descriptors, keys: np.ndarray, probe_count: int, candidate_count: int
) -> Alignments:
    """Returns the `candidate_count` most similar distinct target images of each query image with different `keys`."""
    query_rows, target_rows, scores = search_inverted_index(
        queries.vectors, keys[queries.image_indices], targets.vectors, keys[targets.image_indices], probe_count
    )
    order = np.argsort(-scores)
    first, second = queries.image_indices[query_rows[order]], targets.image_indices[target_rows[order]]
    # A nearly symmetric image matches in several orientations, so each orientation is a separate candidate.
    query_axes, target_axes = queries.frames[query_rows[order]], targets.frames[target_rows[order]]
    orientations = (np.einsum("nik,nik->ni", query_axes[..., :2], target_axes[..., :2]) > -0.03) @ [1, 2]
    rows = np.sort(np.unique((first * len(keys) + second) * 4 + orientations, return_index=True)[1])
    rows = rows[_compute_ranks(first[rows]) < candidate_count]
    query_frames, target_frames = queries.frames[query_rows[order[rows]]], targets.frames[target_rows[order[rows]]]
    warps = registration.compose_frames(target_frames, registration.invert_frames(query_frames))
    return Alignments(np.column_stack([first[rows], second[rows]]), warps, scores[order[rows]])


def refine_alignments(
    alignments: Alignments,
    thumbnails: Thumbnails,
    feature_map: registration.FeatureMap,
    step_count: int,
) -> Alignments:
    """Registers the overlap of each pair, and scores it by its correlation. Drops implausible warps."""
    images = thumbnails.coarse if feature_map.side <= COARSE_SIDE else thumbnails.fine
    extents, scores = thumbnails.extents, alignments.scores.copy()
    first_frames = registration.compute_overlap_frames(alignments.warps, thumbnails.radii[alignments.pairs])
    frames = registration.compose_frames(alignments.warps, first_frames)
    for batch in registration.list_batches(len(frames), feature_map):
        first, second = alignments.pairs[batch].T
        templates = registration.extract_features(images[first], extents[first], first_frames[batch], feature_map)
        frames[batch], scores[batch] = registration.refine_frames(
            templates, images[second], extents[second], frames[batch], feature_map, step_count
        )
    warps = registration.compose_frames(frames, registration.invert_frames(first_frames))
    scales = np.linalg.svd(warps[..., :2], compute_uv=False)
    is_plausible = (np.abs(np.log(scales)).max(axis=1) < 0.85) & (first_frames[:, 0, 0] > 0.18)
    return Alignments(alignments.pairs, warps, scores).select_rows(is_plausible)


def concatenate_alignments(parts: list[Alignments]) -> Alignments:
    empty_alignments = Alignments(np.zeros((0, 2), int), np.zeros((0, 2, 3), np.float32), np.zeros(0, np.float32))
    return Alignments(*map(np.concatenate, zip(empty_alignments, *parts, strict=True)))


def is_reoriented(warps: np.ndarray, min_degrees: float | np.ndarray) -> np.ndarray:
    """Returns a mask of the `warps` that mirror, or rotate by more than `min_degrees`."""
    angles = np.arctan2(warps[:, 1, 0] - warps[:, 0, 1], warps[:, 0, 0] + warps[:, 1, 1])
    return (np.linalg.det(warps[..., :2]) < 0) | (np.abs(np.degrees(angles)) > min_degrees)


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Returns, for each element, the number of equal elements that precede it."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty(len(values), int)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks
