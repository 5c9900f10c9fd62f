"""Descriptors of elliptical image regions that are invariant to rotation, brightness and contrast.

A frame is a (2, 3) affine matrix from the unit disk to (x, y) image coordinates, which are measured from the image
center in units of the shorter side. A descriptor consists of the Fourier-Bessel coefficients of the framed region.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy

from imgclf.data.duplicates.thumbnails import FINE_SIDE, Thumbnails

OUTER_RADIUS = 0.45  # Within the inscribed circle, so the padding of a rotated image is outside the region.
INNER_RADIUS = 0.31  # Approximately within every crop of up to 20% per side.
MAX_WAVENUMBER = 14
MIN_SIDE = 16  # Smaller images have too few pixels for a descriptor.
_CANVAS_SIDE, _CANVAS_EXTENT = 28, 1.16
_ANGLES = np.arange(64) * (2 * np.pi / 64)


class Descriptors(NamedTuple):
    """Unit vectors in a canonical orientation, with the image index and the oriented frame of each."""

    vectors: np.ndarray
    image_indices: np.ndarray
    frames: np.ndarray

    def select_rows(self, rows: np.ndarray) -> "Descriptors":
        return Descriptors(self.vectors[rows], self.image_indices[rows], self.frames[rows])


def create_frame(radius: float, x: float = 0, y: float = 0) -> np.ndarray:
    return np.array([[radius, 0, x], [0, radius, y]], np.float32)


@functools.cache
def list_crop_frames() -> np.ndarray:
    """Returns the frames that the central disk of a crop can have in its source, the most probable first."""
    frames = []
    for scale, max_shift in ((1, 1.5), (0.89, 2.3), (0.79, 3.2), (0.7, 2.3), (0.62, 1.5)):
        for x, y in np.ndindex(7, 7):
            if (shift := np.hypot(x - 3, y - 3)) <= max_shift:
                frame = create_frame(OUTER_RADIUS * scale, 0.05 * scale * (x - 3), 0.05 * scale * (y - 3))
                frames.append(((shift / max_shift) ** 2 + 3 * abs(scale - 0.82) - (scale == 1 and not shift), frame))
    return np.array([frame for _, frame in sorted(frames, key=lambda pair: pair[0])])


def list_query_frames() -> np.ndarray:
    """Returns the query frames: centered disks, ellipses for stretched images, and offset disks for crops."""
    frames = [create_frame(OUTER_RADIUS), create_frame(INNER_RADIUS)]
    for axes, degrees in (((0.49, 0.4), (0, 90, 45, 135)), ((0.52, 0.35), (0, 90))):
        frames += [np.pad(matrix * axes, ((0, 0), (0, 1))) for matrix in _create_rotations(np.radians(degrees))]
    frames += [create_frame(INNER_RADIUS, x, y) for x, y in ((0.11, 0), (-0.11, 0), (0, 0.11), (0, -0.11))]
    return np.array(frames, np.float32)


def compute_basis(points: np.ndarray, max_wavenumber: float) -> np.ndarray:
    """Returns the (point count, function count) complex disk harmonics at the (x, y) `points`, with zero mean."""
    orders, profiles = _compute_radial_profiles(max_wavenumber)
    positions = (points[:, 0] - 1j * points[:, 1]).astype(np.complex64)
    radii = np.minimum(np.abs(positions), 1)
    phases = np.vander(positions / np.maximum(np.abs(positions), 1e-6), orders.max() + 1, increasing=True)
    basis = profiles[np.rint(radii * (len(profiles) - 1)).astype(int)] * phases.astype(np.complex64)[:, orders]
    window = 1 - radii**2
    return np.ascontiguousarray(basis - np.outer(window / window.sum(), basis.sum(axis=0)))


def create_grid(side: int) -> np.ndarray:
    """Returns the (x, y) pixel centers of a square image that spans [-1, 1], in row-major order."""
    centers = (np.arange(side, dtype=np.float32) + 0.5) * (2 / side) - 1
    return np.stack(np.meshgrid(centers, centers), axis=-1).reshape(-1, 2)


def compute_coefficients(thumbnails: Thumbnails, indices: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Returns the (image count, frame count, function count) complex coefficients of the images at `indices`."""
    points = create_grid(_CANVAS_SIDE) * (_CANVAS_EXTENT / 2)
    bases = [_compute_canvas_basis(frame.tobytes()) for frame in frames]
    basis = np.concatenate(bases, axis=1).view(np.float32)
    extents, extent_ids = np.unique(thumbnails.extents[indices].round(2), return_inverse=True)
    weights = _compute_canvas_weights(points[:_CANVAS_SIDE, 0], extents)
    coefficients = np.empty((len(indices), basis.shape[1]), np.float32)
    for start in range(0, len(indices), 128):
        batch = slice(start, start + 128)
        column_weights, row_weights = weights[extent_ids[batch].T]
        canvases = row_weights @ thumbnails.fine[indices[batch]].astype(np.float32) @ column_weights.mT
        coefficients[batch] = canvases.reshape(len(canvases), -1) @ basis
    return coefficients.view(np.complex64).reshape(len(indices), len(frames), bases[0].shape[1])


def orient_descriptors(
    coefficients: np.ndarray, indices: np.ndarray, frames: np.ndarray, is_query: bool = False
) -> Descriptors:
    """Rotates each region to its dominant direction. `is_query` adds a second direction, and both reflections."""
    orders = _compute_radial_profiles(MAX_WAVENUMBER)[0]
    phases = np.exp(1j * np.outer(_ANGLES, orders)).astype(np.complex64)
    rows = normalize_rows(coefficients.reshape(-1, len(orders)).view(np.float32)).view(np.complex64)
    # The lowest radial frequency of each low angular order changes least with a frame offset.
    columns = np.searchsorted(orders, [1, 2, 3])
    templates = np.ascontiguousarray(phases[:, columns].conj() * np.array([1, 0.7, 0.4], np.float32))
    responses = np.ascontiguousarray(rows[:, columns]).view(np.float32) @ templates.view(np.float32).T
    directions = responses.argmax(axis=1)[None]
    if is_query:
        is_peak = (responses >= np.roll(responses, 1, axis=1)) & (responses >= np.roll(responses, -1, axis=1))
        is_adjacent = np.cos(_ANGLES[:, None] - _ANGLES) > 0.95
        responses += is_peak
        responses[is_adjacent[directions[0]]] = -np.inf
        directions = np.stack([directions[0], responses.argmax(axis=1)])
    rows, rotations = rows * phases[directions], _create_rotations(_ANGLES)
    if is_query:
        rows, directions = np.concatenate([rows, rows.conj()]), np.concatenate([directions, directions + len(_ANGLES)])
        rotations = np.concatenate([rotations, rotations * np.array([1, -1], np.float32)])
    oriented_frames = np.repeat(frames[:, None], len(rotations), axis=1)
    oriented_frames[..., :2] = oriented_frames[..., :2] @ rotations
    return Descriptors(
        rows.reshape(-1, len(orders)).view(np.float32),
        np.tile(indices.repeat(len(frames)), len(directions)),
        oriented_frames[np.tile(np.arange(len(frames)), len(indices)), directions].reshape(-1, 2, 3),
    )


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scales each row to unit norm. Rows of constant images, whose norm is near 0, become 0."""
    norms = np.sqrt(np.einsum("np,np->n", vectors, vectors))
    return vectors / np.where(norms > 0.05, norms, np.inf)[:, None]


def _create_rotations(angles: np.ndarray) -> np.ndarray:
    cosines, sines = np.cos(angles), np.sin(angles)
    return np.stack([cosines, -sines, sines, cosines], axis=-1).reshape(-1, 2, 2).astype(np.float32)


@functools.cache
def _compute_canvas_basis(frame_bytes: bytes) -> np.ndarray:
    frame, points = np.frombuffer(frame_bytes, np.float32).reshape(2, 3), create_grid(_CANVAS_SIDE) * _CANVAS_EXTENT / 2
    return compute_basis((points - frame[:, 2]) @ np.linalg.inv(frame[:, :2]).T, MAX_WAVENUMBER)


def _compute_canvas_weights(coordinates: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """Returns, for each of `extents`, the Gaussian weights that resample one thumbnail axis at `coordinates`."""
    extents = extents[:, None, None]
    centers = ((np.arange(FINE_SIDE) + 0.5) / FINE_SIDE - 0.5) * extents
    distances = np.clip(coordinates[:, None], -extents / 2, extents / 2) - centers
    weights = np.exp(-np.minimum((distances * (_CANVAS_SIDE / _CANVAS_EXTENT / 0.7)) ** 2, 20))
    return (weights / weights.sum(axis=2, keepdims=True)).astype(np.float32)


@functools.cache
def _compute_radial_profiles(max_wavenumber: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the angular order of each disk harmonic, in ascending order, and its values at 257 radii from 0 to 1."""
    zeros = [(order, zero) for order in range(int(max_wavenumber)) for zero in scipy.special.jn_zeros(order, 8)]
    orders, wavenumbers = np.array([pair for pair in zeros if pair[1] <= max_wavenumber]).T
    profiles = scipy.special.jv(orders, np.linspace(0, 1, 257)[:, None] * wavenumbers)
    # The amplitude spectrum of a photograph is inversely proportional to the wavenumber, so this factor whitens it.
    profiles *= wavenumbers / max_wavenumber / np.abs(scipy.special.jv(orders + 1, wavenumbers))
    profiles[:, orders == 0] /= 2**0.5  # Every other order also represents its negative.
    profiles[-1] = 0
    return orders.astype(int), (profiles / 16).astype(np.float32)
