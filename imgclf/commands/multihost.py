"""Multi-process `train`: the primary process owns the run directory, and the others only compute gradients."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from imgclf.data.dataset import Dataset, SplitPlan
from imgclf.errors import UserError
from imgclf.estimators.estimator import Estimator
from imgclf.hashing import compute_digest
from imgclf.runs.directory import is_finished, lock_run_directory
from imgclf.runs.identity import get_run_identity
from imgclf.runs.model_store import MODEL_PATH
from imgclf.runtime.checkpoints import CheckpointManager
from imgclf.runtime.distributed import broadcast_json, compute_global_max
from imgclf.runtime.signals import defer_signals
from imgclf.training.session import TrainingCallbacks


def check_distributed_job(description: Mapping[str, Any], split_plan: SplitPlan) -> None:
    """Raises UserError in every process if `description` differs between processes, or `split_plan` has folds."""
    if jax.process_count() == 1:
        return
    digest = compute_digest([get_run_identity(description), description["config"]["data"]["feed"]])
    if compute_global_max(broadcast_json(digest) != digest):
        raise UserError(
            "The processes of this job differ in their config or data. Use identical inputs, or set IMGCLF_PROCESSES=1 "
            "to run each separately."
        )
    if split_plan.folds:
        raise UserError(
            "Cross-validation runs in one process. Set split.folds=0 and split.test, or divide the folds among hosts "
            "with `sweep --shard`."
        )


@contextlib.contextmanager
def lock_primary_directory(workdir: str | os.PathLike[str] | None, description: Mapping[str, Any]) -> Iterator[Path]:
    """Calls `lock_run_directory`, broadcasts its result, and synchronizes with the other processes on exit."""
    with contextlib.ExitStack() as stack:
        try:
            directory = stack.enter_context(lock_run_directory(workdir, description))
        except (UserError, OSError) as error:
            broadcast_json({"error": str(error)})
            raise
        is_trained = is_finished(directory) or (directory / MODEL_PATH).exists()
        broadcast_json({"directory": str(directory), "is_trained": is_trained})
        yield directory
    broadcast_json(None)


def run_secondary_process(estimator: Estimator, dataset: Dataset, split_plan: SplitPlan) -> Path:
    """Trains with the primary process, and returns its run directory once it has finished."""
    status = broadcast_json(None)
    if "error" in status:
        raise UserError(status["error"])
    directory = Path(status["directory"])
    if not status["is_trained"]:
        with defer_signals() as interrupt:
            estimator.fit_classifier(
                dataset, split_plan.final, TrainingCallbacks(CheckpointManager(directory), interrupt)
            )
    broadcast_json(None)  # JAX aborts a job whose processes exit minutes apart.
    return directory
