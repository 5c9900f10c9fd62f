"""Runs trials on worker threads, one per device or CPU core. On an accelerator, similar trials are vmapped."""

import collections
import contextlib
import dataclasses
import itertools
import queue
import signal
import time
import traceback
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from imgclf.errors import DivergenceError, is_memory_error
from imgclf.estimators.estimator import Estimator, VmappableTraining
from imgclf.inference.classifier import Classifier
from imgclf.reporting.progress import ProgressUpdate
from imgclf.runtime.checkpoints import CheckpointManager
from imgclf.runtime.compilation import call_program, compile_program_async
from imgclf.runtime.execution import plan_worker_devices, select_vmap_size
from imgclf.runtime.signals import InterruptFlag, TrainingInterrupt
from imgclf.sweeps.trials import Trial
from imgclf.training.compiled_loop import CompiledTrainer, get_program_key
from imgclf.training.session import TrainingCallbacks, TrainingHistory, TrainingSession
from imgclf.training.step import initialize_variables

_POLL_SECONDS = 0.1


@dataclass
class _TrialJob:
    trial: Trial
    estimator: Estimator
    interrupt: InterruptFlag
    keep_going: bool
    completed_fraction: float = 0

    @property
    def callbacks(self) -> TrainingCallbacks:
        return TrainingCallbacks(CheckpointManager(self.trial.path), self.interrupt, self._record_progress)

    def save_result(self, classifier: Classifier, history: TrainingHistory, concurrency: int) -> None:
        """Dividing by `concurrency` makes the trials' seconds sum to about the wall time."""
        history.train_seconds /= concurrency
        history.compile_seconds /= concurrency
        self.trial.save_result(classifier, history)

    def handle_error(self, error: Exception) -> None:
        if not self.keep_going:
            self.interrupt.signal_number = signal.SIGTERM
            raise error
        self.trial.save_failure(error)

    def _record_progress(self, completed_epochs: float, _: TrainingHistory) -> None:
        self.completed_fraction = completed_epochs / self.trial.config.train.epochs


type _JobGroup = Sequence[tuple[_TrialJob, VmappableTraining | None]]


def run_trials(
    trials: Sequence[Trial], interrupt: InterruptFlag, update_progress: ProgressUpdate, *, keep_going: bool
) -> None:
    """Stores each trial's result. A failure is stored if `keep_going`; otherwise it stops all trials and is raised."""
    if not trials:
        return
    jobs = [_TrialJob(trial, trial.create_estimator(), interrupt, keep_going) for trial in trials]
    devices = plan_worker_devices(
        max(job.trial.dataset.pixels.nbytes + job.estimator.estimate_trial_bytes(job.trial.dataset) for job in jobs)
    )
    with jax.default_device(devices[0]):
        groups = _group_jobs(jobs, len(devices))
    idle_devices: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in devices:
        idle_devices.put(device)

    def run_group_on_idle_device(group: _JobGroup) -> None:
        device = idle_devices.get()
        try:
            with jax.default_device(device), contextlib.ExitStack() as locks:
                for job, _ in sorted(group, key=lambda item: item[0].trial.path):  # A fixed order prevents deadlock.
                    locks.enter_context(job.trial.acquire_lock(interrupt))
                _run_group(group, min(len(devices), len(groups)))
        finally:
            idle_devices.put(device)
        for job, _ in group:
            job.completed_fraction = 1

    with ThreadPoolExecutor(len(devices), "trial") as pool:
        futures = [pool.submit(run_group_on_idle_device, group) for group in groups]
        # Polling also lets the main thread run Python's signal handlers.
        while wait(futures, _POLL_SECONDS).not_done:
            update_progress(sum(job.completed_fraction for job in jobs), len(jobs), "")
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error, TrainingInterrupt))


def _group_jobs(jobs: Sequence[_TrialJob], device_count: int) -> list[_JobGroup]:
    """Groups the jobs that can share a program and a dataset, with at least one group per device."""
    similar_jobs: dict[Hashable, list] = collections.defaultdict(list)
    for job in jobs:
        job.interrupt.raise_if_interrupted()
        key: Hashable = id(job)
        if training := job.estimator.prepare_vmappable_training(job.trial.dataset, job.trial.partition):
            intensity_range = training.classifier.preprocessing.intensity_range
            key = get_program_key(training.problem), id(job.trial.dataset.pixels), intensity_range
        similar_jobs[key].append((job, training))
    groups: list[_JobGroup] = []
    for job_pairs in similar_jobs.values():
        job, training = job_pairs[0]
        max_group_size = select_vmap_size(job.estimator.estimate_trial_bytes(job.trial.dataset)) if training else 1
        group_size = -(-len(job_pairs) // max(-(-len(job_pairs) // max_group_size), device_count))
        groups += [
            job_pairs[start_index : start_index + group_size] for start_index in range(0, len(job_pairs), group_size)
        ]
    return groups


def _run_group(group: _JobGroup, worker_count: int) -> None:
    """If the vmapped program fails, retries each half of `group` after a memory error, and otherwise each trial."""
    group = [(job, training) for job, training in group if not job.trial.is_finished()]
    if len(group) < 2:
        for job, _ in group:
            _run_job(job, worker_count)
        return
    try:
        errors = _train_vmapped_group([(job, training) for job, training in group if training], worker_count)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # The frames reference the device arrays of the failed attempt.
        subgroup_size = -(-len(group) // 2) if is_memory_error(error) else 1
        for subgroup in itertools.batched(group, subgroup_size):
            group[0][0].interrupt.raise_if_interrupted()
            _run_group(subgroup, worker_count)
    else:
        for job_index, divergence_error in errors.items():
            group[job_index][0].handle_error(divergence_error)


def _run_job(job: _TrialJob, worker_count: int) -> None:
    try:
        result = job.estimator.fit_classifier(job.trial.dataset, job.trial.partition, job.callbacks)
        job.save_result(*result, worker_count)
    except Exception as error:
        job.handle_error(error)


def _train_vmapped_group(
    group: Sequence[tuple[_TrialJob, VmappableTraining]], worker_count: int
) -> dict[int, DivergenceError]:
    """Stores the result of each trial that does not diverge, and returns the errors of the others by job index."""
    start_time, network = time.perf_counter(), group[0][0].estimator.network
    compile_program_async(initialize_variables, network, np.int32(0))
    trainer = CompiledTrainer(*(training.problem for _, training in group))
    trainer.wait_for_compilation()
    compile_seconds = time.perf_counter() - start_time
    sessions = [
        TrainingSession(
            problem, job.callbacks, call_program(initialize_variables, network, problem.hyperparameters.seed)
        )
        for job, (problem, _) in group
    ]
    errors = trainer.train_sessions(sessions)
    results = {
        job_index: session.finalize_result() for job_index, session in enumerate(sessions) if job_index not in errors
    }
    for job_index, (variables, history) in results.items():
        job, training = group[job_index]
        classifier = dataclasses.replace(training.classifier, variables=variables)
        history.compile_seconds = compile_seconds
        try:
            job.estimator.check_variables_finite(classifier, history)
            job.save_result(classifier, history, worker_count * len(group))
        except DivergenceError as error:
            errors[job_index] = error
    return errors
