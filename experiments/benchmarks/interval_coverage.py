"""Measures the coverage of the 95% confidence intervals on simulated subjects with several correlated images each.

Run `python -m experiments.benchmarks.interval_coverage [REPETITIONS]`. It prints a Markdown table.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np
from scipy import special

from imgclf.scoring import metric_intervals
from imgclf.scoring.intervals import estimate_proportion
from imgclf.scoring.predictions import Predictions

_MAX_IMAGES_PER_SUBJECT = 10


class Scenario(NamedTuple):
    """Binormal scores with unit variance, of which the fraction `correlation` is shared by a subject's images."""

    subject_count: int
    correlation: float
    auc: float = 0.85
    prevalence: float = 0.4

    @property
    def separation(self) -> float:
        return float(special.ndtri(self.auc) * 2**0.5)


def simulate_predictions(scenario: Scenario, rng: np.random.Generator) -> Predictions:
    subject_count, correlation = scenario.subject_count, scenario.correlation
    subject_ids = np.repeat(np.arange(subject_count), rng.integers(1, _MAX_IMAGES_PER_SUBJECT + 1, subject_count))
    labels = (rng.random(subject_count) < scenario.prevalence).astype(int)[subject_ids]
    noise = correlation**0.5 * rng.normal(size=subject_count)[subject_ids]
    noise += (1 - correlation) ** 0.5 * rng.normal(size=len(labels))
    scores = special.expit(scenario.separation * (labels - 0.5) + noise)
    probabilities, splits = np.column_stack([1 - scores, scores]), np.full(len(labels), "test")
    return Predictions(("0", "1"), ("",) * len(labels), splits, labels, probabilities, cluster_ids=subject_ids)


def compute_true_values(scenario: Scenario) -> dict[str, float]:
    """Returns the population values in closed form. The threshold makes sensitivity and specificity equal."""
    recall, prevalence = float(special.ndtr(scenario.separation / 2)), scenario.prevalence
    predicted_rate = prevalence * recall + (1 - prevalence) * (1 - recall)
    chance_agreement = prevalence * predicted_rate + (1 - prevalence) * (1 - predicted_rate)
    return dict.fromkeys(("accuracy", "balanced_accuracy", "sensitivity", "specificity"), recall) | {
        "positive_predictive_value": prevalence * recall / predicted_rate,
        "negative_predictive_value": (1 - prevalence) * recall / (1 - predicted_rate),
        "f1": 2 * prevalence * recall / (prevalence + predicted_rate),
        "kappa": (recall - chance_agreement) / (1 - chance_agreement),
        "roc_auc": scenario.auc,
    }


def measure_coverage(scenario: Scenario, repetition_count: int) -> dict[str, float]:
    """Returns, for each statistic, the fraction of its intervals that contain the population value."""
    rng, true_values = np.random.default_rng(0), compute_true_values(scenario)
    is_covered: dict[str, list[bool]] = {name: [] for name in true_values}
    for _ in range(repetition_count):
        predictions = simulate_predictions(scenario, rng)
        intervals = metric_intervals.compute_class_intervals(predictions, 1)
        intervals["kappa_ci"] = metric_intervals.compute_kappa_interval(predictions)
        is_correct = predictions.predicted == predictions.labels
        intervals["accuracy_ci"] = estimate_proportion(is_correct, predictions.unit_ids)[0]
        for name, value in true_values.items():
            if bounds := intervals[f"{name}_ci"]:
                is_covered[name].append(bounds[0] <= value <= bounds[1])
    return {name: float(np.mean(values)) for name, values in is_covered.items()}


def print_coverage_table(repetition_count: int) -> None:
    headings = ["subjects", "correlation", "auc", *compute_true_values(Scenario(1, 0))]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for parameters in itertools.product((30, 100), (0.1, 0.5, 0.9), (0.8, 0.95)):
        coverage = measure_coverage(Scenario(*parameters), repetition_count)
        print("|", " | ".join([*map(str, parameters), *(f"{value:.1%}" for value in coverage.values())]), "|")


if __name__ == "__main__":
    print_coverage_table(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
