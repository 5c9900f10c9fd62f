"""Errors that are reported to the user as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Invalid input. The message is one line that names the file or setting, and the remedy."""


class DivergenceError(UserError):
    """The loss became non-finite. The same config and data would diverge again."""

    def __init__(self, epoch: int, learning_rate: float) -> None:
        super().__init__(
            f"The loss became non-finite in epoch {epoch}. Lower optimizer.learning_rate (now {learning_rate:g}), "
            "or set optimizer.clip_norm=1."
        )


class OutOfMemoryError(UserError):
    """An allocation failed. It may succeed on a later attempt."""


def is_memory_error(error: BaseException | None) -> bool:
    """Returns whether `error` or one of its causes is a failed allocation in Python or XLA."""
    if error is None:
        return False
    is_xla_failure = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    return isinstance(error, MemoryError) or is_xla_failure or is_memory_error(error.__cause__)


def find_closest_match(word: str, candidates: Iterable[str]) -> str:
    candidates_by_casefold = {candidate.casefold(): candidate for candidate in candidates}
    return candidates_by_casefold[difflib.get_close_matches(word.casefold(), candidates_by_casefold, n=1, cutoff=0)[0]]
