"""Writes TensorBoard event files without importing TensorFlow."""

import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_TAGS = {
    "loss": "loss/train",
    "validation_loss": "loss/validation",
    "accuracy": "accuracy/train",
    "validation_accuracy": "accuracy/validation",
    "learning_rate": "learning_rate",
}
_WRITE_INTERVAL_SECONDS = 10


class EventLog:
    """Writes the history of one model to `log_directory`. A resumed run replaces the directory's contents."""

    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        self._writer: Any = None
        self._written_row_count = 0
        self._next_write_time = time.monotonic() + _WRITE_INTERVAL_SECONDS

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        if time.monotonic() >= self._next_write_time:
            self._write_events(history)
            self._next_write_time = time.monotonic() + _WRITE_INTERVAL_SECONDS

    def finish_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        self._write_events(history)
        self._writer.close()

    def _write_events(self, history: Sequence[Mapping[str, Any]]) -> None:
        # EventsWriter is synchronous; SummaryWriter passes each scalar through a queue, which is slower.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        if self._writer is None:
            shutil.rmtree(self._log_directory, ignore_errors=True)
            self._log_directory.mkdir(parents=True)
            self._writer = EventsWriter(str(self._log_directory.resolve() / "events"))
        for row in history[self._written_row_count :]:
            values = [Summary.Value(tag=tag, simple_value=row[key]) for key, tag in _TAGS.items() if key in row]
            self._writer.write_event(Event(wall_time=time.time(), step=row["epoch"], summary=Summary(value=values)))
        self._writer.flush()
        self._written_row_count = len(history)
