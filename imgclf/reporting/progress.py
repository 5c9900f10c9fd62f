"""Reports progress on standard error: a progress bar on a terminal, otherwise periodic log lines."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from imgclf.formatting import format_percent

ProgressUpdate = Callable[[float, float, str], None]  # Takes the completed amount, the total and a status message.

_LOG_INTERVAL_SECONDS = 5


@contextlib.contextmanager
def show_progress(task: str, unit: str, *, enabled: bool = True) -> Iterator[ProgressUpdate]:
    if not enabled:
        yield lambda completed, total, status: None
    elif sys.stderr.isatty():
        with _show_progress_bar(task, unit) as update_progress:
            yield update_progress
    else:
        yield _ProgressLogger(task, unit).log_progress


def format_epoch_status(row: Mapping[str, Any]) -> str:
    accuracy = row.get("validation_accuracy")
    return f"loss {row['loss']:.4f}" + ("" if accuracy is None else f", validation accuracy {format_percent(accuracy)}")


@contextlib.contextmanager
def _show_progress_bar(task: str, unit: str) -> Iterator[ProgressUpdate]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    count_column = TextColumn(f"{unit} {{task.fields[count]}}")
    status_column = TextColumn("{task.description}", markup=False)
    columns = TextColumn(task), BarColumn(bar_width=20), count_column, TimeRemainingColumn(), status_column
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        task_id = progress.add_task("", total=None, count="")
        yield lambda completed, total, status: progress.update(
            task_id, completed=completed, total=total, description=status, count=f"{int(completed):,}/{int(total):,}"
        )


class _ProgressLogger:
    def __init__(self, task: str, unit: str) -> None:
        self._task, self._unit = task, unit
        self._samples: list[tuple[float, float]] = []  # (time, completed) at the first update and the first increase.
        self._last_log_time = 0.0

    def log_progress(self, completed: float, total: float, status: str) -> None:
        now = time.monotonic()
        if not self._samples or (len(self._samples) == 1 and completed > self._samples[0][1]):
            self._samples.append((now, completed))
        if len(self._samples) == 1 or now - max(self._samples[0][0], self._last_log_time) < _LOG_INTERVAL_SECONDS:
            return
        fields = [f"{self._task}: {self._unit} {int(completed):,}/{int(total):,}", status]
        # The rate excludes the first increase, which includes compilation and any progress restored from a checkpoint.
        start_time, initial_completed = self._samples[1]
        if completed > initial_completed and now - start_time >= _LOG_INTERVAL_SECONDS:
            remaining_seconds = round((total - completed) * (now - start_time) / (completed - initial_completed))
            fields.append(f"{datetime.timedelta(seconds=remaining_seconds)} remaining")
        print(", ".join(filter(None, fields)), file=sys.stderr, flush=True)
        self._last_log_time = now
