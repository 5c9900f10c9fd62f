"""Batched registration of square grayscale images by translation and scaling.

A warp is a (2, 2) array: a shift and a stretch for each of the row and column axes. It maps the coordinate x of the
first image, measured from the center in image widths, to x + shift + stretch * x in the second image.
"""

import functools

import numpy as np

from imgclf.data.duplicates.descriptors import normalize_rows

_MAX_WARP = 0.3
_BORDER_FRACTION = 0.06  # Fraction of each side that is ignored, because a shifted duplicate is padded there.
_SHIFTS = np.linspace(-0.125, 0.125, 13)
# The half plane of (y, x) frequencies up to 7 cycles per image.
_FREQUENCIES = np.array([(y, x) for y in range(8) for x in range(-7, 8) if (y, x) > (0, 0) and np.hypot(y, x) < 7.5])
_RADII = np.hypot(*_FREQUENCIES.T).astype(np.float32)


def compute_spectra(images: np.ndarray) -> np.ndarray:
    """Returns one unit vector of Fourier coefficients per image, weighted by frequency to emphasize edges."""
    pixels = images.reshape(len(images), images.shape[1] ** 2)
    basis = _compute_fourier_basis(images.shape[1])
    spectra = np.empty((len(pixels), basis.shape[1]), np.float32)
    for start in range(0, len(pixels), 4096):
        batch = pixels[start : start + 4096]
        spectra[start : start + 4096] = normalize_rows((batch - batch.mean(1, np.float32, keepdims=True)) @ basis)
    return spectra.view(np.complex64)


def extract_low_frequencies(spectra: np.ndarray) -> np.ndarray:
    """Returns real unit vectors of the low frequencies of `spectra`, which are nearly invariant to small shifts."""
    is_low_frequency = _RADII < 4.3
    return normalize_rows(
        np.ascontiguousarray(spectra[:, is_low_frequency] / _RADII[is_low_frequency]).view(np.float32)
    )


def estimate_shifts(spectra: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the peak cross-correlation of each index pair over `_SHIFTS`, and the shift at that peak as a warp."""
    basis = _compute_phases(_SHIFTS, sign=1).astype(np.complex64).view(np.float32).T.copy()
    peaks, warps = np.empty(len(pairs), np.float32), np.zeros((len(pairs), 2, 2), np.float32)
    for start in range(0, len(pairs), 512):
        batch = slice(start, start + 512)
        correlations = (spectra[pairs[batch, 0]] * spectra[pairs[batch, 1]].conj()).view(np.float32) @ basis
        peaks[batch] = correlations.max(axis=1)
        warps[batch, :, 0] = _SHIFTS[np.column_stack(np.divmod(correlations.argmax(axis=1), len(_SHIFTS)))]
    return peaks, warps


def refine_warps(first_images: np.ndarray, second_images: np.ndarray, warps: np.ndarray, step_count: int) -> np.ndarray:
    """Returns `warps` after `step_count` Gauss-Newton steps on the difference of each pair of float images."""
    pair_count, side = first_images.shape[:2]
    centers = _get_pixel_centers(side)
    jacobian = np.ones((pair_count, 5, side, side), np.float32)  # The fifth parameter is a brightness offset.
    jacobian[:, 0], jacobian[:, 2] = np.gradient(first_images, 1 / side, axis=(1, 2))
    jacobian[:, 1], jacobian[:, 3] = jacobian[:, 0] * centers[:, None], jacobian[:, 2] * centers
    flat_jacobian = jacobian.reshape(pair_count, 5, -1)
    for _ in range(step_count):
        warped_images, valid_mask = _apply_warps(second_images, warps)
        masked_jacobian = flat_jacobian * valid_mask.reshape(pair_count, 1, -1)
        normal_matrix = masked_jacobian @ flat_jacobian.transpose(0, 2, 1) + np.eye(5)
        update = np.linalg.solve(
            normal_matrix, masked_jacobian @ (first_images - warped_images).reshape(pair_count, -1, 1)
        )
        warps = np.clip(warps + update[:, :4].reshape(pair_count, 2, 2), -_MAX_WARP, _MAX_WARP).astype(np.float32)
    return warps


def compare_images(
    first_images: np.ndarray, second_images: np.ndarray, warps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the correlation of the Laplacians and the RMS difference of each pair of float images, after warping."""
    warped_images, valid_mask = _apply_warps(second_images, warps)
    mask = valid_mask[:, 1:-1, 1:-1]
    edges = [
        normalize_rows((_compute_laplacian(images) * mask).reshape(len(first_images), -1))
        for images in (first_images, warped_images)
    ]
    # A 3×3 binomial filter removes most of the aliasing, which differs even between thumbnails of duplicates.
    errors = first_images - warped_images
    errors = errors[:, :-2] + 2 * errors[:, 1:-1] + errors[:, 2:]
    errors = (errors[:, :, :-2] + 2 * errors[:, :, 1:-1] + errors[:, :, 2:]) * mask / 16
    return np.einsum("np,np->n", *edges), np.sqrt(np.einsum("nyx,nyx->n", errors, errors) / mask.sum(axis=(1, 2)))


def _compute_laplacian(images: np.ndarray) -> np.ndarray:
    neighbor_sum = images[:, :-2, 1:-1] + images[:, 2:, 1:-1] + images[:, 1:-1, :-2] + images[:, 1:-1, 2:]
    laplacian = 4 * images[:, 1:-1, 1:-1] - neighbor_sum
    # Square-root compression prevents one strong common edge or caption from dominating the correlation.
    return laplacian / np.sqrt(np.abs(laplacian) + 4)


def _apply_warps(images: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `images` resampled on the first image's grid, and a mask that is 0 in the border of either image."""
    side = images.shape[1]
    coordinates = _get_pixel_centers(side) * (1 + warps[:, :, 1:]) + warps[:, :, :1]
    mask = (np.maximum(np.abs(coordinates), np.abs(_get_pixel_centers(side))) < 0.5 - _BORDER_FRACTION).astype(
        np.float32
    )
    positions = np.clip((coordinates + 0.5) * side - 0.5, 0, side - 1)
    weights = _compute_cubic_weights(side)[np.rint(positions * 32).astype(np.intp)]
    return weights[:, 0] @ images @ weights[:, 1].transpose(0, 2, 1), mask[:, 0, :, None] * mask[:, 1, None, :]


def _get_pixel_centers(side: int) -> np.ndarray:
    return (np.arange(side, dtype=np.float32) + 0.5) / side - 0.5


@functools.lru_cache(4)
def _compute_cubic_weights(side: int) -> np.ndarray:
    """Returns the (32 * side, side) Catmull-Rom interpolation weights of positions 1/32 pixel apart."""
    x = np.minimum(np.abs(np.arange(32 * side)[:, None] / 32 - np.arange(side)), 2).astype(np.float32)
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(axis=1, keepdims=True)


@functools.cache
def _compute_fourier_basis(side: int) -> np.ndarray:
    centers = _get_pixel_centers(side)
    taper = np.sin(np.pi / 2 * np.minimum((0.5 - np.abs(centers)) / 0.2, 1)) ** 2
    window = np.outer(taper, taper).reshape(-1, 1)
    basis = _compute_phases(centers, sign=-1) * _RADII
    basis -= (window * basis).sum(axis=0) / window.sum()  # Zero mean makes the spectra invariant to brightness.
    return (window * basis).astype(np.complex64).view(np.float32)


def _compute_phases(coordinates: np.ndarray, sign: int) -> np.ndarray:
    """Returns exp(sign * 2πi * p·f) for each point p of the square grid of `coordinates` and each frequency f."""
    grid = np.stack(np.meshgrid(coordinates, coordinates, indexing="ij"), axis=-1).reshape(-1, 2)
    return np.exp(sign * 2j * np.pi * grid @ _FREQUENCIES.T)
