"""Batched affine registration of a disk-shaped template to an image. Frames are defined in `descriptors`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from imgclf.data.duplicates.descriptors import compute_basis, create_grid, normalize_rows

_MAX_STEP = 0.15  # In disk radii.
_BATCH_PIXELS = 2**15  # A batch of this size fits in the CPU cache.


class FeatureMap(NamedTuple):
    """A linear map from (patch count, side, side) patches to feature vectors."""

    side: int
    project_patches: Callable[[np.ndarray], np.ndarray]


@functools.cache
def create_harmonic_map(side: int, max_wavenumber: float) -> FeatureMap:
    """Returns the map to the disk harmonics up to `max_wavenumber`."""
    basis = compute_basis(create_grid(side), max_wavenumber).view(np.float32)
    return FeatureMap(side, lambda patches: patches.reshape(len(patches), side * side) @ basis)


@functools.cache
def create_bandpass_map(side: int, sigma: float) -> FeatureMap:
    """Returns the map to the difference of Gaussians of `sigma` and 2 * `sigma` pixels, within the disk."""
    narrow_blur, wide_blur = create_blur_matrix(side, sigma), create_blur_matrix(side, 2 * sigma)
    mask = (np.linalg.norm(create_grid(side), axis=1) < 1 - 2 * sigma / side).astype(np.float32)

    def project_patches(patches: np.ndarray) -> np.ndarray:
        features = narrow_blur @ patches @ narrow_blur.T
        features -= wide_blur @ patches @ wide_blur.T
        features *= mask.reshape(side, side)
        return features.reshape(len(patches), side * side)

    return FeatureMap(side, project_patches)


@functools.cache
def create_blur_matrix(side: int, sigma: float) -> np.ndarray:
    weights = np.exp(-np.minimum((np.arange(side)[:, None] - np.arange(side)) ** 2 / (2 * sigma**2), 20))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def compose_frames(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Returns the affine matrices that apply `inner`, then `outer`."""
    product = outer[..., :2] @ inner
    product[..., 2] += outer[..., 2]
    return product


def invert_frames(frames: np.ndarray) -> np.ndarray:
    inverse = np.linalg.inv(frames[..., :2])
    return np.concatenate([inverse, -inverse @ frames[..., 2:]], axis=-1)


def sample_patches(images: np.ndarray, extents: np.ndarray, frames: np.ndarray, side: int) -> np.ndarray:
    """Returns the bounding square of each frame's disk, interpolated bilinearly with replicated borders."""
    image_count, height, width = images.shape
    sizes = np.array([[width], [height]], np.float32)
    matrices = frames * (sizes / extents[..., None]).astype(np.float32)
    matrices[..., 2:] += (sizes - 1) / 2
    x, y = (matrices @ _create_homogeneous_grid(side)).transpose(1, 0, 2)
    max_x, max_y = sizes[:, 0] - 1.001
    x, y = x.clip(0, max_x), y.clip(0, max_y)  # Scalar bounds are several times faster than broadcast bounds.
    columns, rows = np.floor(x), np.floor(y)
    x -= columns
    y -= rows
    offsets = (rows * width + columns).astype(np.intp)
    offsets += np.arange(image_count)[:, None] * height * width
    pixels = images.astype(np.float32).ravel()
    top, top_right, bottom, bottom_right = (pixels[start:][offsets] for start in (0, 1, width, width + 1))
    top += (top_right - top) * x
    bottom += (bottom_right - bottom) * x
    return (top + (bottom - top) * y).reshape(image_count, side, side)


def extract_features(
    images: np.ndarray, extents: np.ndarray, frames: np.ndarray, feature_map: FeatureMap
) -> np.ndarray:
    """Returns the unit feature vector of each framed region."""
    return normalize_rows(feature_map.project_patches(sample_patches(images, extents, frames, feature_map.side)))


def list_batches(pair_count: int, feature_map: FeatureMap) -> list[slice]:
    batch_size = max(_BATCH_PIXELS // feature_map.side**2, 1)
    return [slice(start, start + batch_size) for start in range(0, pair_count, batch_size)]


def refine_frames(
    templates: np.ndarray,
    images: np.ndarray,
    extents: np.ndarray,
    frames: np.ndarray,
    feature_map: FeatureMap,
    step_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Takes `step_count` Gauss-Newton steps that fit the features of each framed region to its unit `templates` row.

    Returns the new frames, and the correlation that the linear model of the last step predicts for them.
    """
    side, pair_count = feature_map.side, len(frames)
    grid, derivative = _create_homogeneous_grid(side).reshape(3, side, side), _create_derivative_matrix(side)
    columns = np.empty((pair_count, 7, side, side), np.float32)  # Six affine parameters, then the contrast.
    for _ in range(step_count):
        columns[:, 6] = patches = sample_patches(images, extents, frames, side)
        np.multiply((patches @ derivative.T)[:, None], grid, out=columns[:, :3])
        np.multiply((derivative @ patches)[:, None], grid, out=columns[:, 3:6])
        jacobian = feature_map.project_patches(columns.reshape(-1, side, side)).reshape(pair_count, 7, -1)
        # For so few rows, dot products are faster than a matrix product.
        normal_matrix = np.vecdot(jacobian[:, None], jacobian[:, :, None]).astype(float)
        moments = jacobian @ templates[..., None]
        damping = np.diag([1, 1, 1, 1, 1, 1, 0]) * 0.03 * normal_matrix[:, 6:, 6:] + 1e-3 * np.eye(7)
        solution = np.linalg.solve(normal_matrix + damping, moments)
        steps = (solution[:, :6] / np.maximum(solution[:, 6:], 1e-9)).clip(-_MAX_STEP, _MAX_STEP).reshape(-1, 2, 3)
        frames = compose_frames(frames, (np.eye(2, 3) + steps).astype(np.float32))
    return frames, np.sqrt(np.maximum((solution * moments).sum(axis=(1, 2)), 0)) * (solution[:, 6, 0] > 0)


@functools.cache
def _create_homogeneous_grid(side: int) -> np.ndarray:
    return np.vstack([create_grid(side).T, np.ones(side * side, np.float32)])


@functools.cache
def _create_derivative_matrix(side: int) -> np.ndarray:
    return np.asarray(np.gradient(np.eye(side, dtype=np.float32), 2 / side, axis=0))


def compute_overlap_frames(warps: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Returns the largest disk, in the first image's coordinates, within both central disks of the (n, 2) `radii`."""
    second_centers = invert_frames(warps)[..., 2]
    distances = np.linalg.norm(second_centers, axis=1)
    second_radii = radii[:, 1] / np.sqrt(np.square(warps[..., :2]).sum(axis=(1, 2)) / 2)
    starts = np.maximum(distances - second_radii, -radii[:, 0])
    ends = np.minimum(distances + second_radii, radii[:, 0])
    frames = np.eye(2, 3, dtype=np.float32) * np.maximum((ends - starts) / 2, 0.01)[:, None, None]
    frames[..., 2] = second_centers * ((starts + ends) / 2 / np.maximum(distances, 1e-6))[:, None]
    return frames
