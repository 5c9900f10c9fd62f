"""Computes the contents of comparison.json from a sweep's trial results."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from imgclf.data.dataset import SplitPlan
from imgclf.estimators.estimator import Estimator
from imgclf.hashing import compute_digest
from imgclf.runs.details import select_spaced_indices
from imgclf.scoring.comparison import PairedDesign
from imgclf.scoring.estimates import Estimate, average_estimates
from imgclf.scoring.intervals import compute_independent_units
from imgclf.scoring.metric_intervals import estimate_metric
from imgclf.scoring.predictions import Predictions
from imgclf.settings import COMPARISON_METRICS
from imgclf.sweeps.experiment import Variant
from imgclf.sweeps.trials import Trial, TrialResult
from imgclf.tasks.task import Task

_MAX_CURVE_POINTS = 100


@dataclass(frozen=True)
class VariantTrials:
    """A variant and its `trials`, whose order of seeds and folds is equal in all variants."""

    variant: Variant
    estimator: Estimator
    trials: Sequence[Trial]


@dataclass(frozen=True)
class _TrialScorer:
    """Scores one result per trial of `trials`. The folds of a seed are pooled, as in `train`; seeds are averaged."""

    trials: Sequence[Trial]
    task: Task
    design: PairedDesign
    metric: str
    positive_class: str

    def score_test_sets(self, results: Sequence[TrialResult]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Returns each metric with its interval, and each trial's per-image scores of `metric`."""
        seeds = itertools.groupby(range(len(results)), lambda index: self.trials[index].config.seed)
        pooled_predictions = [self._pool_predictions(results, list(indices), "test") for _, indices in seeds]
        scores: dict[str, Any] = {}
        is_correct = np.concatenate([predictions.predicted == predictions.labels for predictions in pooled_predictions])
        image_scores = is_correct
        boundaries = np.cumsum([len(trial.partition.test) for trial in self.trials])[:-1]
        scores["accuracy"], scores["accuracy_ci"] = self.design.estimate_accuracy(np.split(is_correct, boundaries))
        for metric in COMPARISON_METRICS[1:]:
            estimates = [
                estimate
                for predictions in pooled_predictions
                if (estimate := self._estimate_metric(predictions, metric))
            ]
            mean = average_estimates(estimates) if len(estimates) == len(pooled_predictions) else None
            scores |= {metric: mean and mean.value, f"{metric}_ci": mean and mean.compute_interval()}
            if metric == self.metric and mean:
                image_scores = mean.pseudo_values
        return scores, np.split(image_scores, boundaries)

    def score_trial(self, results: Sequence[TrialResult], trial_index: int, split: str, metric: str) -> float | None:
        if not len(getattr(self.trials[trial_index].partition, split)):
            return None
        estimate = self._estimate_metric(self._pool_predictions(results, [trial_index], split), metric)
        return estimate.value if estimate else None

    def _estimate_metric(self, predictions: Predictions, metric: str) -> Estimate | None:
        return estimate_metric(predictions, metric, self.positive_class)

    def _pool_predictions(self, results: Sequence[TrialResult], trial_indices: list[int], split: str) -> Predictions:
        dataset = self.trials[0].dataset
        indices = np.concatenate([getattr(self.trials[index].partition, split) for index in trial_indices])
        probabilities = [
            self.task.compute_probabilities(getattr(results[index], f"{split}_logits"), results[index].temperature)
            for index in trial_indices
        ]
        splits, cluster_ids = np.full(len(indices), split), self.design.cluster_ids[indices]
        labels, paths = dataset.labels[indices], ("",) * len(indices)
        return Predictions(dataset.classes, paths, splits, labels, np.vstack(probabilities), cluster_ids=cluster_ids)


class _VariantResults:
    """The scores and the history of a variant's trials. The logits are not retained."""

    def __init__(self, variant_trials: VariantTrials, scorer: _TrialScorer) -> None:
        self.variant, self.trials = variant_trials.variant, variant_trials.trials
        self.parameter_count = variant_trials.estimator.network.parameter_count
        results: list[Any] = [trial.load_result() if trial.is_finished() else None for trial in self.trials]
        self.rows: list[dict[str, Any]] = []
        for index, (trial, result) in enumerate(zip(self.trials, results, strict=True)):
            row = {"seed": trial.config.seed, "fold": trial.fold or None, "n": len(trial.partition.test)}
            if not result:
                self.rows.append(
                    row | {"error": (trial.load_failure() or {}).get("error", "The result file is missing.")}
                )
                continue
            for metric in dict.fromkeys(("accuracy", scorer.metric)):
                row[metric] = scorer.score_trial(results, index, "test", metric)
                row[f"validation_{metric}"] = scorer.score_trial(results, index, "validation", metric)
            row["seconds"] = round(result.history.train_seconds, 3)
            self.rows.append(row | {"file": f"trials/{trial.path.name}.npz"})
        self.failure_count = sum(result is None for result in results)
        keys = [key for metric in COMPARISON_METRICS for key in (metric, f"{metric}_ci")]
        self.scores: dict[str, Any] = dict.fromkeys([*keys, "validation_accuracy", "mean", "std", "seconds"])
        self.curves: dict[str, list[float]] = {}
        if self.failure_count:
            return
        scores, self.image_scores = scorer.score_test_sets(results)
        validation_sizes = np.array([len(trial.partition.validation) for trial in self.trials])
        # A trial whose validation metric is undefined adds the same total, 0, to every variant.
        self.validation_totals = validation_sizes * [row[f"validation_{scorer.metric}"] or 0 for row in self.rows]
        correct_count = np.round(validation_sizes * [row["validation_accuracy"] or 0 for row in self.rows]).sum()
        values = [row[scorer.metric] for row in self.rows if row[scorer.metric] is not None]
        self.scores |= scores | {
            "validation_accuracy": float(correct_count / validation_sizes.sum()) if validation_sizes.any() else None,
            "mean": float(np.mean(values)) if values else None,
            "std": float(np.std(values, ddof=1)) if len(values) > 1 else None,
            "seconds": round(float(np.mean([row["seconds"] for row in self.rows])), 3),
        }
        self.curves = _average_curves([result.history.records for result in results])
        self.logits_digest = compute_digest([float(np.abs(result.test_logits).sum(dtype=float)) for result in results])


def compare_variants(
    variants: Sequence[VariantTrials], split_plan: SplitPlan, metric: str, positive_class: str
) -> dict[str, Any]:
    """Returns comparison.json. A variant with a failed trial has no score, because its other trials are biased."""
    trials = variants[0].trials
    dataset = trials[0].dataset
    design = PairedDesign([trial.partition for trial in trials], compute_independent_units(dataset))
    scorer = _TrialScorer(trials, variants[0].estimator.task, design, metric, positive_class)
    labels = np.concatenate([dataset.labels[trial.partition.test] for trial in trials])
    all_results = [_VariantResults(variant, scorer) for variant in variants]
    baseline, complete_results = all_results[0], [results for results in all_results if not results.failure_count]

    rows = []
    for results in all_results:
        row = {"name": results.variant.name, "changes": results.variant.changes, "parameters": results.parameter_count}
        row |= results.scores | {"difference": None}
        if is_paired := results is not baseline and not results.failure_count and not baseline.failure_count:
            comparison_count = len(complete_results) - 1
            difference = design.estimate_difference(results.image_scores, baseline.image_scores, comparison_count)
            row["difference"] = vars(difference)
        row["same_as_baseline"] = is_paired and results.logits_digest == baseline.logits_digest
        rows.append(row | {"failed": results.failure_count, "trials": results.rows, "curves": results.curves})
    return {
        "metric": metric,
        "seeds": len({trial.config.seed for trial in trials}),
        "folds": len(split_plan.folds),
        "splits": int(design.split_ids.max()) + 1,
        "images": len(np.unique(np.concatenate([trial.partition.test for trial in trials]))),
        "clusters": design.cluster_count,
        "unused_test_images": len(split_plan.final.test) if split_plan.folds else 0,
        "majority_share": float(np.bincount(labels).max() / len(labels)),
        "notes": [*dataset.notes, *split_plan.notes],
        "winner": _select_best_variant(scorer, complete_results),
        "variants": rows,
    }


def _select_best_variant(scorer: _TrialScorer, candidates: Sequence[_VariantResults]) -> dict[str, Any] | None:
    """Returns the best variant on validation, with the scores of repeating that selection for each test set."""
    if len(candidates) < 2 or not all(len(partition.validation) for partition in scorer.design.partitions):
        return None
    best_results = max(candidates, key=lambda results: round(results.validation_totals.sum(), 6))
    totals = [list(results.validation_totals) for results in candidates]
    selected_results = [candidates[index] for index in scorer.design.select_variants(totals)]
    scores, _ = scorer.score_test_sets(
        [results.trials[index].load_result() for index, results in enumerate(selected_results)]
    )
    return {
        "name": best_results.variant.name,
        **scores,
        "chosen": [results.variant.name for results in selected_results],
    }


def _average_curves(histories: Sequence[Sequence[dict[str, Any]]]) -> dict[str, list[float]]:
    """Averages over the trials, for the epochs that all of them completed."""
    indices = select_spaced_indices(min(map(len, histories)), _MAX_CURVE_POINTS)
    keys = [key for key in ("epoch", "loss", "validation_accuracy") if all(key in records[0] for records in histories)]
    return {
        key: np.mean([[records[index][key] for index in indices] for records in histories], axis=0).tolist()
        for key in keys
    }
