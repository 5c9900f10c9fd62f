"""Defers SIGINT and SIGTERM until training can save a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


class TrainingInterrupt(KeyboardInterrupt):
    """Training stopped on a signal, after saving its progress."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


@dataclass
class InterruptFlag:
    """The signal received, or 0. All training threads of a command share one flag."""

    signal_number: int = 0

    def raise_if_interrupted(self) -> None:
        if self.signal_number:
            raise TrainingInterrupt(self.signal_number)


@contextlib.contextmanager
def defer_signals() -> Iterator[InterruptFlag]:
    """Records the first signal in the flag. A second signal goes to the original handler."""
    interrupt = InterruptFlag()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    original_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers}

    def restore_handlers() -> None:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _: Any) -> None:
        interrupt.signal_number = signal_number
        restore_handlers()

    for signal_number in signal_numbers:
        signal.signal(signal_number, record_signal)
    try:
        yield interrupt
    finally:
        restore_handlers()
