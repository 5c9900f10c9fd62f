"""Decides whether a registered pair is an image and its augmented copy, or two similar images."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from imgclf.data.duplicates import registration
from imgclf.data.duplicates.augmented_search import Alignments, is_reoriented
from imgclf.data.duplicates.residuals import compute_luminance, compute_relative_errors, compute_residuals
from imgclf.data.duplicates.thumbnails import Thumbnails

_MIN_LARGE_SIDE, _MIN_TEXTURED_SIDE = 96, 48  # In pixels, of the larger image of a pair.
_MAX_MINOR_RATIO = 0.75
_THUMBNAIL_PATCH_SIDE, _MAX_PATCH_SIDE = 48, 128
# Maximum RMS residual between thumbnails, relative to their detail, for a match without verification.
_TOLERANCE, EXACT_TOLERANCE = 0.2, 0.06


class ThumbnailComparison(NamedTuple):
    errors: np.ndarray  # RMS residual relative to the image detail; infinite if no value would be a match.
    is_copy: np.ndarray
    is_eligible: np.ndarray  # False if the pair cannot be distinguished from two similar images at any resolution.


def compare_thumbnails(thumbnails: Thumbnails, alignments: Alignments) -> ThumbnailComparison:
    first_frames = registration.compute_overlap_frames(alignments.warps, thumbnails.radii[alignments.pairs])
    frame_pairs = np.stack([first_frames, registration.compose_frames(alignments.warps, first_frames)])
    errors, is_eligible = np.full(len(first_frames), np.inf, np.float32), np.empty(len(first_frames), bool)
    sides, is_aligned = thumbnails.min_sides[alignments.pairs].max(axis=1), is_pixel_aligned(alignments.warps)
    is_exact_warp = is_aligned & is_reoriented(alignments.warps, 45)
    for start in range(0, len(errors), 16):
        batch = slice(start, start + 16)
        pairs, warps = alignments.pairs[batch], alignments.warps[batch]
        first, second = (
            registration.sample_patches(thumbnails.fine[rows], thumbnails.extents[rows], frames, _THUMBNAIL_PATCH_SIDE)
            for rows, frames in zip(pairs.T, frame_pairs[:, batch], strict=True)
        )
        is_transformed = _has_visible_transform(first, second, warps, sides[batch])
        is_simple = is_simple_content(first, sides[batch])
        is_eligible[batch] = ~is_simple & (is_transformed | is_aligned[batch] | (sides[batch] >= _MIN_LARGE_SIDE))
        if len(rows := np.flatnonzero(is_eligible[batch] | is_exact_warp[batch])):
            errors[start + rows] = compute_relative_errors(first[rows], second[rows])
    is_exact = (errors < EXACT_TOLERANCE) & is_exact_warp
    return ThumbnailComparison(errors, is_exact | (is_eligible & (errors < _TOLERANCE)), is_eligible)


def compute_copy_error(images: list[Image.Image], radii: np.ndarray, warp: np.ndarray) -> float:
    """Returns a value below 1 if two L or RGB images differ only by approximately `warp`, intensity and noise."""
    first_frame = registration.compute_overlap_frames(warp[None], radii[None])
    frames = [first_frame, registration.compose_frames(warp, first_frame)]
    min_sides = np.array([min(image.size) for image in images])
    diameters = 2 * min_sides * np.abs(np.linalg.det(np.concatenate(frames)[..., :2])) ** 0.5
    side = int(np.clip(diameters.min() // 8 * 8, 16, _MAX_PATCH_SIDE))
    first, second = map(_reduce_image, images, 1.25 * side / diameters)
    extents = [np.array([image.size]) / min(image.size) for image in images]
    feature_map = registration.create_bandpass_map(side, 1)
    template = registration.extract_features(compute_luminance(first[None]), extents[0], frames[0], feature_map)
    frames[1], _ = registration.refine_frames(
        template, compute_luminance(second[None]), extents[1], frames[1], feature_map, step_count=2
    )
    first, second = (
        registration.sample_patches(channels, extent.repeat(len(channels), axis=0), frame, side)[None]
        for channels, extent, frame in zip((first, second), extents, frames, strict=True)
    )
    is_resampled = min_sides[0] != min_sides[1] or not is_pixel_aligned(warp[None], tolerance=0.01)[0]
    structure, noise, peak, detail, minor_ratio = compute_residuals(first, second, is_resampled)
    excess_residual = max(structure**2 - noise**2, 0) ** 0.5
    # The next scan or frame of a subject has the same orientation, and usually the same scale and intensity.
    sides = min_sides.max(keepdims=True)
    is_transformed = _has_visible_transform(compute_luminance(first), compute_luminance(second), warp[None], sides)[0]
    tolerance = 0.22 if is_reoriented(warp[None], 10)[0] else 0.14 if is_transformed else 0.02
    return max(
        excess_residual / (tolerance * (detail + 1)),
        peak / (5 * noise + 2 * detail + 1),
        minor_ratio / _MAX_MINOR_RATIO,
    )


def _reduce_image(image: Image.Image, scale: float) -> np.ndarray:
    """Returns the (channel, row, column) pixels of `image`, reduced by `scale` if that is below 1."""
    size = np.maximum(np.round(np.array(image.size) * min(scale, 1)), 2).astype(int).tolist()
    return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3))).transpose(2, 0, 1)


def is_simple_content(patches: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Returns a mask of low-resolution and binary images, which can match unrelated images after registration."""
    minima, maxima = patches.min(axis=(1, 2), keepdims=True), patches.max(axis=(1, 2), keepdims=True)
    extreme_fractions = np.mean(np.minimum(patches - minima, maxima - patches) < 3, axis=(1, 2))
    return (sides < _MIN_TEXTURED_SIDE) | (extreme_fractions > 0.8)


def is_pixel_aligned(warps: np.ndarray, tolerance: float | np.ndarray = 0.003) -> np.ndarray:
    """Returns a mask of the `warps` that are the identity, or only mirror or rotate by a right angle."""
    return (np.abs(warps - warps.round()) * [0.375, 0.375, 1]).max(axis=(1, 2)) < tolerance


def has_geometric_transform(warps: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Returns whether each warp is larger than that between two photographs of a static subject."""
    scale_changes = np.abs(np.log(np.linalg.svd(warps[..., :2], compute_uv=False))).max(axis=1)
    return is_reoriented(warps, 3 * _get_threshold_factors(sides)) | (
        scale_changes > 0.04 * _get_threshold_factors(sides)
    )


def _has_visible_transform(first: np.ndarray, second: np.ndarray, warps: np.ndarray, sides: np.ndarray) -> np.ndarray:
    gain_changes = np.abs(np.log((first.std(axis=(1, 2)) + 1) / (second.std(axis=(1, 2)) + 1)))
    offsets = np.abs((first - second).mean(axis=(1, 2)))
    return has_geometric_transform(warps, sides) | (
        np.maximum(gain_changes / 0.04, offsets / 4) > _get_threshold_factors(sides)
    )


def _get_threshold_factors(sides: np.ndarray) -> np.ndarray:
    """Returns threshold multipliers by `sides`: at low resolution, a small transform matches a second photograph."""
    return np.where(sides >= _MIN_LARGE_SIDE, 1, 4)
