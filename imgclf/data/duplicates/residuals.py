"""The difference between two registered patches that an intensity curve, blur and noise do not explain."""

import functools
from typing import NamedTuple

import numpy as np

from imgclf.data.duplicates.descriptors import create_grid
from imgclf.data.duplicates.registration import create_blur_matrix

_SIGMA = 1.5  # Of the blur, in patch pixels.
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class Residuals(NamedTuple):
    """Statistics of one pair in intensity units (0 to 255) after a blur."""

    structure: float  # RMS residual.
    noise: float  # RMS residual expected from the high frequencies of the residual, if they are white noise.
    peak: float  # Largest absolute residual, discounted at edges.
    detail: float  # Typical absolute band-pass response.
    minor_ratio: float  # RMS gradient of the residual relative to the patch's, along the dominant edge direction.


class _Regression(NamedTuple):
    """The result of `_fit_luminance`. The first axis of each array is the pair index."""

    planes: np.ndarray  # The regressors, then the target luminance, before the blur.
    weights: np.ndarray  # The linear combination of `planes` that is the residual.
    mask: np.ndarray  # This array and the next two have one column per disk pixel.
    blurred_errors: np.ndarray
    bandpass: np.ndarray
    structure: np.ndarray
    detail: np.ndarray


def compute_relative_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the RMS residual, relative to the detail, of each pair of (pair count, side, side) grayscale patches."""
    forward, backward, is_forward = _fit_both_directions(first[:, None], second[:, None], is_resampled=True)
    forward_errors, backward_errors = ((fit.structure + 0.01) / fit.detail for fit in (forward, backward))
    return np.where(is_forward, forward_errors, backward_errors)


def compute_residuals(first: np.ndarray, second: np.ndarray, is_resampled: bool) -> Residuals:
    """Compares two (1, channel count, side, side) patches within their disk. Channel counts are 1 or 3.

    Unless `is_resampled`, a difference in sharpness counts as a residual.
    """
    forward, backward, is_forward = _fit_both_directions(first, second, is_resampled)
    fit, side = forward if is_forward[0] else backward, first.shape[-1]
    blur, disk_indices = create_blur_matrix(side, _SIGMA), _list_disk_indices(side)
    errors = (fit.weights @ fit.planes.reshape(1, -1, side * side)).reshape(1, side, side)
    target_and_errors = blur @ np.stack([fit.planes[:, -1], errors]) @ blur.T
    return Residuals(
        structure=fit.structure.item(),
        # The median excludes interpolation errors, which are confined to edges.
        noise=float(np.median(np.abs(errors.take(disk_indices) - fit.blurred_errors))) / 2,
        peak=float((np.abs(fit.blurred_errors) - fit.bandpass / 4).max(where=fit.mask, initial=0)),
        detail=fit.detail.item(),
        minor_ratio=_compute_minor_ratios(target_and_errors, disk_indices, fit.mask).item(),
    )


def compute_luminance(patches: np.ndarray) -> np.ndarray:
    return patches[:, 0] if patches.shape[1] == 1 else np.einsum("ncyx,c->nyx", patches, _LUMINANCE_WEIGHTS)


@functools.cache
def _list_disk_indices(side: int) -> np.ndarray:
    return np.flatnonzero(np.linalg.norm(create_grid(side), axis=1) < 1 - 3 * _SIGMA / side)


def _fit_both_directions(
    first: np.ndarray, second: np.ndarray, is_resampled: bool
) -> tuple[_Regression, _Regression, np.ndarray]:
    """Returns the regression of `first` on `second`, the converse, and whether the former has the lower residual.

    Both are required, because a clipped image is a function of its source, but not conversely.
    """
    # Resampling does not commute with clipping, so the neighborhood of a region clipped in one patch is ignored.
    blur, disk_indices = create_blur_matrix(first.shape[-1], _SIGMA), _list_disk_indices(first.shape[-1])
    is_clipped = (_find_saturated_pixels(first) != _find_saturated_pixels(second)).any(axis=1)
    mask = (blur @ is_clipped.astype(np.float32) @ blur.T).reshape(len(first), -1).take(disk_indices, axis=1) < 0.02
    mask |= mask.mean(axis=1, keepdims=True) < 0.2
    forward, backward = (
        _fit_luminance(*pair, disk_indices, mask, is_resampled) for pair in ((first, second), (second, first))
    )
    return forward, backward, forward.structure / forward.detail <= backward.structure / backward.detail


def _find_saturated_pixels(patches: np.ndarray) -> np.ndarray:
    """Returns a mask of the pixels at the minimum or the maximum of a patch, if many pixels have that intensity."""
    values = patches.reshape(len(patches), -1)
    masks = values > values.max(axis=1, keepdims=True) - 5, values < values.min(axis=1, keepdims=True) + 2
    is_bright, is_dark = (mask & (mask.mean(axis=1, keepdims=True) > 0.005) for mask in masks)
    return (is_bright | is_dark).reshape(patches.shape)


def _fit_luminance(
    target_patches: np.ndarray,
    source_patches: np.ndarray,
    disk_indices: np.ndarray,
    mask: np.ndarray,
    is_resampled: bool,
) -> _Regression:
    """Regresses the blurred luminance of each target patch on a polynomial of each channel of its source patch.

    Only the pixels at the flat indices `disk_indices` whose `mask` is true are fitted.
    """
    target, (pair_count, _, side, _) = compute_luminance(target_patches), target_patches.shape
    narrow_blur, blur, wide_blur = (create_blur_matrix(side, _SIGMA * factor) for factor in (0.5, 1, 2))
    values = source_patches - source_patches.mean(axis=(2, 3), keepdims=True)
    values /= values.std(axis=(1, 2, 3), keepdims=True) + 1
    squares, luminance = values * values, compute_luminance(values)[:, None]
    smoothed_luminance = narrow_blur @ luminance @ narrow_blur.T
    # A quartic approximates clipping and gamma; the other terms absorb differences in sharpness and registration.
    terms = [
        values,
        squares,
        squares * values,
        squares * squares,
        (luminance - smoothed_luminance) * is_resampled,
        *np.gradient(smoothed_luminance, axis=(2, 3)),
    ]
    planes = np.concatenate([*terms, np.ones_like(smoothed_luminance), target[:, None]], axis=1)
    blurred = (blur @ planes @ blur.T).reshape(pair_count, -1, side * side).take(disk_indices, axis=2)
    design = (blurred * mask[:, None]).astype(float)
    products = np.vecdot(design[:, :-1, None], design[:, None])  # The normal matrix, then the moments as a column.
    weights = np.linalg.solve(products[..., :-1] + 1e-3 * np.eye(products.shape[1]), products[..., -1:])
    weights = np.concatenate([-weights, np.ones((pair_count, 1, 1))], axis=1).mT.astype(np.float32)
    blurred_errors = (weights @ blurred)[:, 0]
    wide_target = (wide_blur @ target @ wide_blur.T).reshape(pair_count, -1).take(disk_indices, axis=1)
    bandpass = np.abs(blurred[:, -1] - wide_target)
    structure = np.sqrt(np.mean(blurred_errors**2, axis=1, where=mask))
    # The median alone is 0 on a uniform background.
    detail = np.maximum(np.median(bandpass, axis=1), bandpass.mean(axis=1) / 2) + 1e-3
    return _Regression(planes, weights, mask, blurred_errors, bandpass, structure, detail)


def _compute_minor_ratios(targets_and_errors: np.ndarray, disk_indices: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns `Residuals.minor_ratio`. Any two straight edges can be registered, so it is measured along the edge."""
    gradients = np.stack(np.gradient(targets_and_errors, axis=(2, 3)), axis=2)
    gradients = gradients.reshape(2, len(mask), 2, -1).take(disk_indices, axis=3) * mask[:, None]
    target_tensors, error_tensors = (gradients @ gradients.mT).astype(float)
    energies, directions = np.linalg.eigh(target_tensors)
    error_energies = np.einsum("ni,nij,nj->n", directions[..., 0], error_tensors, directions[..., 0])
    return np.sqrt(np.abs(error_energies) / (np.abs(energies[:, 0]) + 1e-3))
