"""A trial: one fold of a run or one training run of a sweep. Only its held-out logits are stored."""

import contextlib
import json
import shutil
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from imgclf.config import load_config
from imgclf.data.dataset import Dataset, Partition
from imgclf.errors import DivergenceError, UserError
from imgclf.estimators.estimator import Estimator
from imgclf.estimators.registry import create_estimator
from imgclf.inference.classifier import Classifier
from imgclf.runs.results import read_json, write_json
from imgclf.runtime.signals import InterruptFlag
from imgclf.training.session import TrainingHistory

_LOCK_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class TrialResult:
    validation_logits: np.ndarray
    test_logits: np.ndarray
    temperature: float
    history: TrainingHistory


@dataclass(frozen=True)
class Trial:
    config: ConfigDict
    dataset: Dataset
    partition: Partition
    fold: int  # From 1; 0 for a single split.
    path: Path  # The checkpoint directory, and the stem of the result and failure files.

    def create_estimator(self) -> Estimator:
        """Each fold has its own seed, so that the variance between folds includes that of initialization."""
        seed = int(np.random.default_rng([self.config.seed, self.fold]).integers(2**31))
        config = load_config(self.config, {"seed": seed}) if self.fold else self.config
        return create_estimator(config, len(self.dataset.classes))

    def save_result(self, classifier: Classifier, history: TrainingHistory) -> None:
        dataset, partition, temporary_path = self.dataset, self.partition, Path(f"{self.path}.tmp.npz")
        validation_logits = classifier.compute_logits(dataset.pixels, partition.validation)
        np.savez(
            temporary_path,
            validation_logits=validation_logits,
            test_logits=classifier.compute_logits(dataset.pixels, partition.test),
            temperature=classifier.task.fit_calibration(validation_logits, dataset.labels[partition.validation]),
            record=json.dumps(history.to_json()),
        )
        temporary_path.replace(f"{self.path}.npz")
        shutil.rmtree(self.path, ignore_errors=True)

    def load_result(self) -> TrialResult:
        with Path(f"{self.path}.npz").open("rb") as file, np.load(file) as arrays:
            history = TrainingHistory.from_json(json.loads(str(arrays["record"])))
            return TrialResult(
                arrays["validation_logits"], arrays["test_logits"], float(arrays["temperature"]), history
            )

    def is_finished(self) -> bool:
        """Returns False for a corrupt result file, so that the trial is trained again."""
        try:
            return bool(self.load_result())
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return False

    def save_failure(self, error: Exception) -> None:
        message = " ".join((str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}").split())
        write_json(
            Path(f"{self.path}.failed.json"), {"error": message, "would_recur": isinstance(error, DivergenceError)}
        )

    def load_failure(self) -> dict[str, Any] | None:
        try:
            return read_json(Path(f"{self.path}.failed.json"))
        except (OSError, ValueError):
            return None

    def is_pending(self) -> bool:
        """Only divergence is a permanent failure. Format 1 also sets `would_recur` for out-of-memory errors."""
        failure = self.load_failure()
        has_diverged = failure and failure["would_recur"] and "finite" in failure["error"]
        return not has_diverged and not self.is_finished()

    @contextlib.contextmanager
    def acquire_lock(self, interrupt: InterruptFlag) -> Iterator[None]:
        """Waits for any other process that is running this trial."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))
        while not lock.is_locked:
            interrupt.raise_if_interrupted()
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()
