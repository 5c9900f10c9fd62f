"""`train`: trains and evaluates a classifier, and writes its run directory."""

import dataclasses
import os
import shutil
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from imgclf.applicability import list_user_settings, reject_unused_settings
from imgclf.commands.multihost import check_distributed_job, lock_primary_directory, run_secondary_process
from imgclf.commands.outputs import ScoringOptions, SplitPredictions, predict_split, write_outputs
from imgclf.commands.preparation import MemoryData, detect_data_traits, mark_used_columns, prepare_run, scan_data
from imgclf.commands.run import Run, load_run
from imgclf.config import ConfigSource, get_source_or_default, is_linear_probe, load_config
from imgclf.data.dataset import Dataset, Partition, SplitPlan
from imgclf.data.splits.planning import plan_splits
from imgclf.estimators.estimator import Estimator
from imgclf.estimators.registry import create_estimator
from imgclf.inference.classifier import Classifier
from imgclf.reporting.progress import format_epoch_status, show_progress
from imgclf.reporting.report import write_report
from imgclf.reporting.terminal import format_data_summary
from imgclf.runs.description import create_description, read_description, read_stored_settings
from imgclf.runs.directory import CorruptFileError, is_finished
from imgclf.runs.identity import list_scoring_changes
from imgclf.runs.model_store import MODEL_PATH, load_classifier, save_classifier, save_image_signatures
from imgclf.runs.result_archive import archive_results
from imgclf.runs.results import write_files, write_history, write_json
from imgclf.runs.stored_predictions import read_metrics, read_predictions
from imgclf.runs.tensorboard import EventLog
from imgclf.runtime.checkpoints import CheckpointManager
from imgclf.runtime.distributed import initialize_distributed_runtime, is_primary_process
from imgclf.runtime.execution import configure_cpu_devices, list_devices
from imgclf.runtime.signals import InterruptFlag, defer_signals
from imgclf.scoring.decisions import validate_threshold_rule
from imgclf.scoring.positive_class import resolve_positive_class
from imgclf.scoring.subgroups import select_subgroup_columns
from imgclf.sweeps.scheduler import run_trials
from imgclf.sweeps.trials import Trial, TrialResult
from imgclf.training.session import TrainingCallbacks, TrainingHistory

_UNFINISHED_PATH = Path("checkpoints", "unfinished")


def train(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    images: Any = None,
    labels: Any = None,
    groups: Any = None,
    splits: Any = None,
    workdir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Run:
    """Trains, scores and reports. Resumes an unfinished run of the same config and data.

    If `workdir` is a finished run that differs only in its scoring settings, it is scored again without training.

    `config` is a config, a config file or a bundled config's name, and `overrides` has dotted keys. The data is at
    `data.path`, unless `images` and `labels` are given, with optional `groups` and `splits`, one value per image.
    Without `config`, the model is a linear probe on a pretrained backbone: the bundled config `default`.
    """
    start_time = time.perf_counter()
    initialize_distributed_runtime()
    configure_cpu_devices()
    verbose = verbose and is_primary_process()
    source, stored_values = get_source_or_default(config), read_stored_settings(workdir)
    requested_config = load_config(source, overrides)
    reject_unused_settings(list_user_settings(source, overrides), [requested_config], stored_values=stored_values)
    catalog = scan_data(requested_config, MemoryData(images, labels, groups, splits))
    resolved_config, dataset = prepare_run(requested_config, catalog, verbose)
    data_traits = detect_data_traits(resolved_config, catalog, dataset)
    reject_unused_settings(
        list_user_settings(source, overrides, data_traits), [requested_config], data_traits, stored_values
    )
    split_plan = plan_splits(dataset, resolved_config)
    options = ScoringOptions(
        resolve_positive_class(dataset.classes, resolved_config.data.positive_class),
        select_subgroup_columns(dataset, resolved_config.scoring.subgroups),
        resolved_config.scoring.threshold,
    )
    dataset = mark_used_columns(dataset, catalog, options.subgroups)
    validate_threshold_rule(options.threshold_rule, dataset.classes, dataset.labels, split_plan)
    estimator = create_estimator(resolved_config, len(dataset.classes))
    estimator.validate_config(split_plan)
    load_seconds = time.perf_counter() - start_time

    module, network = resolved_config.model.module, estimator.network
    description = create_description(
        "train", config, resolved_config, module and network.training_fingerprint, data_traits
    )
    description |= {
        "devices": [device.device_kind for device in list_devices()],
        "data_fingerprint": dataset.fingerprint,
    }
    if module:
        fingerprints = {"initializer": network.init_fingerprint, "inference code": network.inference_fingerprint}
        description["module_fingerprints"] = fingerprints
    check_distributed_job(description, split_plan)
    if not is_primary_process():
        return Run(run_secondary_process(estimator, dataset, split_plan), resolved_config)
    with lock_primary_directory(workdir, description) as directory:
        job = _TrainingJob(estimator, dataset, split_plan, directory, verbose)
        changed_keys = list_scoring_changes(read_description(directory), description)
        if not is_finished(directory):
            if changed_keys:
                _update_description(directory, description)
            job.complete_run(options, start_time, load_seconds)
        elif changed_keys:
            job.rescore_run(options, description, changed_keys)
        elif verbose:
            print(f"{directory} already contains this run, finished.", file=sys.stderr)
    return load_run(directory, module)


def precompute_features(
    estimator: Estimator, dataset: Dataset, partition: Partition, interrupt: InterruptFlag, verbose: bool
) -> None:
    with show_progress(
        "Computing features", "image", enabled=verbose and bool(estimator.network.backbone)
    ) as update_progress:

        def report_progress(completed_count: int, total_count: int) -> None:
            interrupt.raise_if_interrupted()
            update_progress(completed_count, total_count, "")

        estimator.precompute_features(dataset, partition, report_progress)


def _update_description(directory: Path, description: Mapping[str, Any]) -> None:
    """Records new scoring settings. The versions and devices remain those of the training."""
    changes = {key: description[key] for key in ("command", "config", "unused_settings")}
    write_json(directory / "config.json", read_description(directory) | changes)


@dataclass(frozen=True)
class _TrainingJob:
    estimator: Estimator
    dataset: Dataset
    split_plan: SplitPlan
    directory: Path
    verbose: bool

    def complete_run(self, options: ScoringOptions, start_time: float, load_seconds: float) -> None:
        estimator, dataset, split_plan, directory = self.estimator, self.dataset, self.split_plan, self.directory
        if self.verbose:
            self._print_plan()
        write_files(directory, dataset, split_plan)
        with defer_signals() as interrupt:
            feature_start_time = time.perf_counter()
            precompute_features(estimator, dataset, split_plan.final, interrupt, self.verbose)
            feature_seconds = time.perf_counter() - feature_start_time
            folds = self._train_folds(interrupt)
            if (directory / MODEL_PATH).exists():
                classifier, history = load_classifier(directory, estimator.config)
            else:
                classifier, history = self._fit_final_classifier(folds, interrupt)

        self._write_history(folds, history)
        save_image_signatures(directory, dataset, split_plan.final)
        splits, layers = self._predict_splits(classifier, folds), estimator.network.list_layers()
        split_metrics = write_outputs(directory, dataset, split_plan, classifier, splits, options, model_summary=layers)
        histories = [history, *(fold.history for fold in folds)]
        seconds = {
            "load": load_seconds,
            "compile": sum(history.compile_seconds for history in histories),
            "train": feature_seconds + sum(history.train_seconds for history in histories),
        }
        epochs = {"run": len(history.records), "kept": history.selected_epoch}
        metrics = {
            "parameters": estimator.network.parameter_count,
            "model": estimator.summarize_fit(history, [fold.history for fold in folds])
            | ({"fold_temperatures": [fold.temperature for fold in folds]} if folds else {}),
            "temperature": classifier.temperature,
            "epochs": dict.fromkeys(epochs, 0) if is_linear_probe(estimator.config) else epochs,
            "notes": [*dataset.notes, *split_plan.notes],
        }

        def write_metrics() -> None:
            # The total includes the training time before a resume.
            total_seconds = {"total": max(time.perf_counter() - start_time, sum(seconds.values()))}
            rounded_seconds = {name: round(value, 3) for name, value in (seconds | total_seconds).items()}
            write_json(directory / "metrics.json", metrics | {"seconds": rounded_seconds} | split_metrics)

        write_metrics()
        write_report(directory)
        write_metrics()
        shutil.rmtree(directory / _UNFINISHED_PATH, ignore_errors=True)

    def rescore_run(self, options: ScoringOptions, description: Mapping[str, Any], changed_keys: Sequence[str]) -> None:
        """Scores the stored probabilities of a finished run with `options`, after archiving its results."""
        dataset, split_plan, directory = self.dataset, self.split_plan, self.directory
        metrics, stored_predictions = read_metrics(directory), read_predictions(directory)
        classifier, history = load_classifier(directory, self.estimator.config)
        subsets = [(split, indices, 0) for split, indices in self._get_final_indices().items()]
        subsets += [("test", partition.test, fold) for fold, partition in enumerate(split_plan.folds, 1)]
        if not np.array_equal(
            stored_predictions.labels, np.concatenate([dataset.labels[indices] for _, indices, _ in subsets])
        ):
            raise CorruptFileError(directory / "predictions.csv")
        probability_arrays = np.split(
            stored_predictions.probabilities, np.cumsum([len(indices) for _, indices, _ in subsets])[:-1]
        )
        splits = [
            SplitPredictions(split, indices, probabilities, fold)
            for (split, indices, fold), probabilities in zip(subsets, probability_arrays, strict=True)
        ]
        if "data.positive_class" not in changed_keys:  # An earlier version may have had another default.
            options = options._replace(positive_class=metrics["positive_class"])
        archive_directory = archive_results(directory)
        _update_description(directory, description)
        note = (
            f"Scored again without training, after a change of {', '.join(changed_keys)}. The previous results are in "
            f"{archive_directory.relative_to(directory)}."
        )
        if self.verbose:
            print(f"{directory}: {note}", file=sys.stderr)
        metrics.setdefault("model", self.estimator.summarize_fit(history, []))
        metrics = {key: metrics[key] for key in ("parameters", "model", "temperature", "epochs", "seconds")}
        metrics["notes"] = [note, *dataset.notes, *split_plan.notes]
        layers = self.estimator.network.list_layers()
        metrics |= write_outputs(directory, dataset, split_plan, classifier, splits, options, model_summary=layers)
        write_json(directory / "metrics.json", metrics)
        write_report(directory)

    def _print_plan(self) -> None:
        action = "Resuming" if (self.directory / "checkpoints").exists() else "Training"
        device_count = len(list_devices())
        devices = f"{device_count} × " * (device_count > 1) + jax.default_backend().upper()
        model = f"a model of {self.estimator.network.parameter_count:,} parameters"
        if (fitted_count := self.estimator.fitted_parameter_count) < self.estimator.network.parameter_count:
            model = f"{model} ({fitted_count:,} fitted)"
        lines = format_data_summary(self.dataset, self.split_plan), f"Model: {self.estimator.describe_model()}"
        print(*lines, f"{action} {model} on {devices} in {self.directory}", sep="\n", file=sys.stderr, flush=True)

    def _train_folds(self, interrupt: InterruptFlag) -> list[TrialResult]:
        trials = [
            Trial(
                self.estimator.config, self.dataset, partition, fold, self.directory / _UNFINISHED_PATH / f"fold-{fold}"
            )
            for fold, partition in enumerate(self.split_plan.folds, 1)
        ]
        with show_progress("Cross-validating", "fold", enabled=self.verbose and bool(trials)) as update_progress:
            run_trials(trials, interrupt, update_progress, keep_going=False)
        return [trial.load_result() for trial in trials]

    def _fit_final_classifier(
        self, folds: Sequence[TrialResult], interrupt: InterruptFlag
    ) -> tuple[Classifier, TrainingHistory]:
        """Trains, calibrates and saves. A refit takes its epoch count and temperature from the folds."""
        dataset, partition = self.dataset, self.split_plan.final
        epoch_count = statistics.median_high(
            [fold.history.selected_epoch for fold in folds] or [self.estimator.config.train.epochs]
        )
        event_log = EventLog(self.directory / "tensorboard" / ("refit" if folds else ""))
        shows_progress = self.verbose and not is_linear_probe(self.estimator.config)
        with show_progress("Refitting" if folds else "Training", "epoch", enabled=shows_progress) as update_progress:

            def report_progress(completed_epochs: float, history: TrainingHistory) -> None:
                update_progress(
                    completed_epochs, epoch_count, format_epoch_status(history.records[-1]) if history.records else ""
                )
                event_log.write_history(history.records)

            checkpoints = CheckpointManager(self.directory / _UNFINISHED_PATH / "model")
            callbacks = TrainingCallbacks(checkpoints, interrupt, report_progress, epoch_count)
            classifier, history = self.estimator.fit_classifier(dataset, partition, callbacks)
        event_log.finish_history(history.records)
        if folds:
            indices = np.concatenate([partition.test for partition in self.split_plan.folds])
            logits = np.vstack([fold.test_logits for fold in folds])
        else:
            indices, logits = partition.validation, classifier.compute_logits(dataset.pixels, partition.validation)
        classifier = dataclasses.replace(
            classifier, temperature=classifier.task.fit_calibration(logits, dataset.labels[indices])
        )
        save_start_time = time.perf_counter()
        save_classifier(self.directory, classifier, history)
        history.train_seconds += time.perf_counter() - save_start_time
        return classifier, history

    def _write_history(self, folds: Sequence[TrialResult], final_history: TrainingHistory) -> None:
        rows = []
        for fold, result in enumerate(folds, 1):
            rows += [{"fold": fold, **record} for record in result.history.records]
            EventLog(self.directory / "tensorboard" / f"fold-{fold}").finish_history(result.history.records)
        write_history(
            self.directory, rows + [{"fold": 0, **record} if folds else record for record in final_history.records]
        )

    def _get_final_indices(self) -> dict[str, np.ndarray]:
        """Returns the sample indices that the saved model predicts, by split name."""
        final_partition, test_name = self.split_plan.final, "holdout" if self.split_plan.folds else "test"
        return {
            "train": final_partition.train,
            "validation": final_partition.validation,
            test_name: final_partition.test,
        }

    def _predict_splits(self, classifier: Classifier, folds: Sequence[TrialResult]) -> list[SplitPredictions]:
        splits = [predict_split(classifier, self.dataset, *item) for item in self._get_final_indices().items()]
        for fold, (partition, result) in enumerate(zip(self.split_plan.folds, folds, strict=True), 1):
            probabilities = classifier.task.compute_probabilities(result.test_logits, result.temperature)
            splits.append(SplitPredictions("test", partition.test, probabilities, fold))
        return splits
