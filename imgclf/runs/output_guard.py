"""Prevents an output path from replacing an input, a file of a run, or any file that the command did not write."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from imgclf.errors import UserError
from imgclf.runs.description import read_description

# Reserved even while absent: a report.html, for example, would mark an unfinished run as finished.
_RUN_ENTRIES = {
    *("config.json", "metrics.json", "report.html", "predictions.csv", "files.csv", "history.csv", ".lock"),
    *("comparison.json", "comparison.csv", "comparison.md", "comparison.tex", "trials.csv"),
    *("unlabelled_predictions.csv", "superseded", "methods.md", "tables"),
    *("checkpoints", "details", "figures", "tensorboard", "trials"),
}


def check_path_outside_run(output_path: Path, option: str = "--output") -> None:
    resolved_path = output_path.resolve()
    for path in (resolved_path, *resolved_path.parents):
        if path.name.casefold() in _RUN_ENTRIES and _is_run_directory(path.parent):
            raise UserError(f"{output_path} belongs to the run in {path.parent}; choose another {option}.")


def check_output_file(
    output_path: Path, input_paths: Iterable[str | os.PathLike[str]], is_previous_output: Callable[[Path], bool]
) -> None:
    """Accepts a new or empty file, a device, or a file that satisfies `is_previous_output` and is not an input."""
    check_path_outside_run(output_path)
    if output_path.is_dir():
        raise UserError(f"{output_path} is a directory; set --output to a file.")
    if not output_path.is_file():
        return
    for input_path in input_paths:
        with contextlib.suppress(OSError):
            if output_path.samefile(input_path):
                raise UserError(f"{output_path} is also an input of this command; choose another --output.")
    with contextlib.suppress(ValueError):  # A file that cannot be parsed is not a previous output.
        if not output_path.stat().st_size or is_previous_output(output_path):
            return
    raise UserError(
        f"{output_path} exists, and is not an output of this command; choose another --output, or remove it."
    )


def _is_run_directory(directory: Path) -> bool:
    try:
        return bool(read_description(directory))
    except UserError:
        return False
