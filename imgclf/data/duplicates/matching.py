"""Classification of candidate pairs as duplicates, verified at full resolution, or near-duplicates."""

import functools
import hashlib
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from imgclf.data.duplicates.candidates import MAX_DUPLICATE_RESIDUAL, MIN_NEAR_DUPLICATE_SIMILARITY, find_candidates
from imgclf.data.duplicates.sequences import compute_adjacent_distances
from imgclf.data.duplicates.signatures import compute_distances
from imgclf.data.duplicates.verification import compute_aligned_error, compute_unaligned_error

# "duplicate": re-encoded or resized. "shifted": shifted or cropped. "augmented": also mirrored, rotated or changed in
# intensity. "near": not verified at full resolution.
MatchKind = Literal["duplicate", "shifted", "augmented", "near"]
ImageLoader = Callable[[int], Image.Image]  # Sample index -> full-resolution L or RGB image.

MAX_DUPLICATE_DISTANCE = 5.0  # RMS intensity difference between unaligned thumbnails.
_MAX_REENCODING_DISTANCE = 0.8  # Consecutive video frames differ by more.
_MAX_OPTIONAL_CHECKS = 30  # Verifications that affect only the report, because the pair shares a cluster regardless.


class Match(NamedTuple):
    first: int
    second: int
    kind: MatchKind


def find_identical_images(thumbnails: np.ndarray, load_image: ImageLoader) -> np.ndarray:
    """Returns, for each sample, the lowest index of a sample with identical pixels."""
    indices_by_thumbnail: dict[bytes, list[int]] = {}
    for index, thumbnail in enumerate(thumbnails):
        indices_by_thumbnail.setdefault(thumbnail.tobytes(), []).append(index)
    original_indices = np.arange(len(thumbnails))
    index_by_digest: dict[bytes, int] = {}
    for index in (index for indices in indices_by_thumbnail.values() if len(indices) > 1 for index in indices):
        image = load_image(index).convert("RGB")
        digest = hashlib.sha256(str(image.size).encode() + image.tobytes()).digest()
        original_indices[index] = index_by_digest.setdefault(digest, index)
    return original_indices


def find_matches(
    thumbnails: np.ndarray,
    load_image: ImageLoader,
    splits: np.ndarray,
    labels: np.ndarray,
    series_ids: np.ndarray,
    video_ids: np.ndarray,
) -> list[Match]:
    """Returns the matches among pairwise non-identical images, in descending order of similarity.

    A possible duplicate whose `splits` or `labels` differ is always verified at full resolution.
    """
    strata = splits * (labels.max() + 1) + labels
    pairs, similarities, residuals, warps, is_discriminative = find_candidates(thumbnails, strata, video_ids)
    distances = compute_distances(thumbnails, *pairs.T)
    adjacent_distances = compute_adjacent_distances(thumbnails, series_ids, pairs)
    is_video_frame = video_ids[pairs] >= 0
    is_frame = is_video_frame | (adjacent_distances <= MAX_DUPLICATE_DISTANCE)
    # Consecutive frames can be as similar as duplicates, so a duplicate must be much closer than the adjacent frames.
    max_distances = np.minimum(
        adjacent_distances.min(axis=1) / 3, np.where(is_video_frame.all(1), _MAX_REENCODING_DISTANCE, np.inf)
    )
    is_frame_pair = is_frame.all(axis=1) & (distances > max_distances)
    has_low_residual = residuals <= MAX_DUPLICATE_RESIDUAL
    is_close = (distances <= MAX_DUPLICATE_DISTANCE) | (has_low_residual & (np.abs(warps).max(axis=(1, 2)) < 0.01))
    is_near_duplicate = (is_discriminative & (similarities >= MIN_NEAR_DUPLICATE_SIMILARITY)) | (
        is_frame.any(axis=1) & is_close
    )

    load_image = functools.lru_cache(4)(load_image)
    verified_pairs: list[tuple[float, int, MatchKind]] = []  # Error, pair index and kind.
    optional_check_count = 0
    for index in np.flatnonzero(is_close | (~is_frame_pair & has_low_residual)).tolist():
        first, second = pairs[index].tolist()
        spans_splits = splits[first] != splits[second]
        # Frames of one video have equal sizes, so a different size indicates a resized duplicate.
        if is_frame_pair[index] and not (spans_splits and load_image(first).size != load_image(second).size):
            continue
        is_required = spans_splits or not is_discriminative
        is_optional = not is_required and is_near_duplicate[index] and labels[first] == labels[second]
        optional_check_count += bool(is_optional and is_close[index])
        if is_close[index] and (not is_optional or optional_check_count <= _MAX_OPTIONAL_CHECKS):
            error = compute_unaligned_error(load_image(first), load_image(second), strict=is_frame[index].any())
            if error < 1:
                verified_pairs.append((error, index, "duplicate"))
                continue
        if is_required and (error := compute_aligned_error(load_image(first), load_image(second), warps[index])) < 1:
            verified_pairs.append((1 + error, index, "shifted"))

    # A duplicate of one frame also matches the adjacent frames; only its match with the lowest error keeps its kind.
    kinds: dict[int, MatchKind] = dict.fromkeys(np.flatnonzero(is_near_duplicate).tolist(), "near")
    matched_samples: set[int] = set()
    for _, index, kind in sorted(verified_pairs):
        frame_duplicates = set(pairs[index, is_frame[index, ::-1]].tolist())
        kinds[index] = "near" if frame_duplicates & matched_samples else kind
        matched_samples |= frame_duplicates
    return [Match(int(pairs[index, 0]), int(pairs[index, 1]), kind) for index, kind in sorted(kinds.items())]
