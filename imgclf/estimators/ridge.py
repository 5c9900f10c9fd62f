"""Ridge regression on encoded targets, scaled into logits.

One eigendecomposition gives the solution for every penalty, so cross-validating the penalty is cheap.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from imgclf.data.dataset import Dataset
from imgclf.data.splits.stratification import assign_partitions, compute_fold_quotas
from imgclf.tasks.task import Task

PENALTIES = np.geomspace(100, 0.01, 9)  # Per feature, on standardized features.
_SCALES = np.geomspace(0.5, 500, 49, dtype=np.float32)
_DEFAULT_PENALTY_INDEX, _DEFAULT_SCALE = 4, 4.0  # Used if fewer than two classes have a held-out sample.
_FOLD_COUNT = 5
_MAX_HELD_OUT_COUNT = 2000


@dataclass(frozen=True)
class RidgeHead:
    kernel: np.ndarray
    bias: np.ndarray
    penalty: float
    is_penalty_selected: bool


def fit_ridge_head(
    features: np.ndarray, dataset: Dataset, indices: np.ndarray, task: Task, *, balance: bool, seed: int
) -> RidgeHead:
    """Selects the penalty and scale, and fits the head, using only the samples at `indices`."""
    labels = dataset.labels[indices]
    weights = task.compute_class_weights(labels, balance)[labels]

    def solve_subset(subset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return solve_ridge_path(features[indices[subset]], task.encode_targets(labels[subset]), weights[subset])

    held_out_folds, scores = [], []
    for training_offsets, held_out_offsets in _iterate_inner_folds(dataset, indices, seed):
        kernels, biases = solve_subset(training_offsets)
        held_out_folds.append(held_out_offsets)
        scores.append(features[indices[held_out_offsets]] @ kernels + biases[:, None])
    penalty_index, scale = _DEFAULT_PENALTY_INDEX, _DEFAULT_SCALE
    if is_selected := len({label for held_out_offsets in held_out_folds for label in labels[held_out_offsets]}) > 1:
        held_out_offsets, path_scores = np.concatenate(held_out_folds), np.concatenate(scores, axis=1)
        losses = np.array(
            [_compute_losses(scores, labels[held_out_offsets], weights[held_out_offsets]) for scores in path_scores]
        )
        penalty_index, scale = int(losses.min(axis=1).argmin()), float(_SCALES[losses.argmin() % len(_SCALES)])
    kernels, biases = solve_subset(np.arange(len(indices)))
    return RidgeHead(
        scale * kernels[penalty_index], scale * biases[penalty_index], float(PENALTIES[penalty_index]), is_selected
    )


def solve_ridge_path(x: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel and a bias for each of PENALTIES, with the standardization of `x` folded in."""
    normalized_weights, root_weights = weights / weights.sum(), np.sqrt(weights)[:, None]
    feature_mean, target_mean = normalized_weights @ x, normalized_weights @ targets
    x = (x - feature_mean) * root_weights
    variance = np.einsum("nf,nf->f", x, x) / weights.sum()
    # The variance floor prevents a nearly constant feature from dominating on new images.
    divisor = np.sqrt((variance + 0.01 * variance.mean() + 1e-8) * x.shape[1])
    x /= divisor
    targets = (targets - target_mean) * root_weights

    use_gram_matrix = len(x) < x.shape[1]  # x·xᵀ is then the smaller matrix, and gives the same solution.
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T if use_gram_matrix else x.T @ x)
    projected_targets = eigenvectors.T @ (targets if use_gram_matrix else x.T @ targets)
    kernels = eigenvectors @ (projected_targets / (eigenvalues + PENALTIES.astype("f")[:, None])[..., None])
    kernels = (x.T @ kernels if use_gram_matrix else kernels) / divisor[:, None]
    return kernels, target_mean - feature_mean @ kernels


def _iterate_inner_folds(dataset: Dataset, indices: np.ndarray, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields training and held-out offsets into `indices`. Splitting a cluster would favour a weak penalty."""
    labels = dataset.labels[indices].astype(int)
    quotas = compute_fold_quotas(np.bincount(labels, minlength=len(dataset.classes)), _FOLD_COUNT)
    generator = np.random.default_rng(seed)
    folds = assign_partitions(labels, dataset.cluster_ids[indices], dataset.sequence_ids[indices], quotas, generator)
    held_out_count = 0
    for fold in range(_FOLD_COUNT):
        training_offsets = np.flatnonzero(folds != fold)
        held_out_offsets = np.flatnonzero((folds == fold) & np.isin(labels, labels[training_offsets]))
        if (
            len(held_out_offsets)
            and len(np.unique(labels[training_offsets])) > 1
            and held_out_count < _MAX_HELD_OUT_COUNT
        ):
            held_out_count += len(held_out_offsets)
            yield training_offsets, held_out_offsets


def _compute_losses(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> list[float]:
    """Returns the log loss at each of _SCALES, with targets smoothed by 1 / (n + 2) as in Platt scaling."""
    scores, smoothing = scores - scores.max(axis=1, keepdims=True), 1 / (len(labels) + 2)
    label_scores = scores[np.arange(len(labels)), labels]
    targets = (1 - smoothing) * label_scores + smoothing * (scores.sum(axis=1) - label_scores) / (scores.shape[1] - 1)
    return [weights @ (np.log(np.exp(scale * scores).sum(axis=1)) - scale * targets) for scale in _SCALES]
