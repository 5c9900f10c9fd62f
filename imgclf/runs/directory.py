"""Selects and locks the output directory of a command. A directory with other contents is never reused."""

import contextlib
import datetime
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from imgclf.errors import UserError
from imgclf.runs.description import FORMAT_VERSION, read_description
from imgclf.runs.identity import find_identity_difference
from imgclf.runs.output_guard import check_path_outside_run
from imgclf.runs.results import write_json

RUNS_DIRECTORY = Path("runs")


class CorruptFileError(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is missing or corrupt; restore it from a backup of the run.")


@contextlib.contextmanager
def lock_run_directory(workdir: str | os.PathLike[str] | None, description: Mapping[str, Any]) -> Iterator[Path]:
    """Locks and yields the directory for `description`, and writes its config.json.

    `workdir` must be new, empty or of the same identity. Without it, the directory is the latest unfinished one of this
    identity under runs/, or else a new one there. Sweep shards hold the lock only briefly, so they wait for it.
    """
    default_directories = itertools.chain(_find_unfinished_runs(description), _create_run_directories(description))
    for directory in [Path(workdir)] if workdir else default_directories:
        check_path_outside_run(directory, "--workdir")
        if directory.exists() and not directory.is_dir():
            raise UserError(f"{directory} is a file; set --workdir to a directory.")
        _check_identity(directory, description)  # Before a lock file is created in an unrelated directory.
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(directory / ".lock").acquire(blocking=description["kind"] == "sweep")
        except filelock.Timeout:
            continue
        with lock:
            _check_identity(directory, description)
            if description["kind"] in ("inspect", "sweep") or not (directory / "config.json").exists():
                write_json(directory / "config.json", {"format_version": FORMAT_VERSION, **description})
            try:
                yield directory
            except OSError as error:  # A write that fails on a full disk has no filename.
                error.filename = error.filename or f"{directory}/"
                raise
        return
    raise UserError(f"Another process has locked {workdir}. Wait for it, or choose another --workdir.")


def is_finished(directory: Path) -> bool:
    """Returns whether `directory` contains report.html, the last file that a command creates."""
    return (directory / "report.html").exists()


def _check_identity(directory: Path, description: Mapping[str, Any]) -> None:
    hint = "Nothing was changed; choose another --workdir."
    # Listed before config.json is tested, because another shard may be creating the directory.
    has_files = any(not path.name.startswith(".") for path in directory.glob("*"))
    if not (directory / "config.json").exists():
        if has_files:
            raise UserError(f"{directory} is not empty, and is not a run directory. {hint}")
        return
    stored_description = read_description(directory)
    is_repeated_inspection = stored_description["kind"] == description["kind"] == "inspect"
    if not is_repeated_inspection and (difference := find_identity_difference(stored_description, description)):
        raise UserError(f"{directory} contains another run: {difference}. {hint}")


def _find_unfinished_runs(description: Mapping[str, Any]) -> Iterator[Path]:
    for path in sorted(RUNS_DIRECTORY.glob("*/config.json"), key=lambda path: -path.stat().st_mtime):
        with contextlib.suppress(UserError):
            if not is_finished(path.parent) and not find_identity_difference(
                read_description(path.parent), description
            ):
                yield path.parent


def _create_run_directories(description: Mapping[str, Any]) -> Iterator[Path]:
    prefix = "" if description["kind"] == "train" else f"{description['kind']}-"
    stem = f"{prefix}{description['name']}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    for suffix in itertools.count(1):
        directory = RUNS_DIRECTORY / (stem if suffix == 1 else f"{stem}-{suffix}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            yield directory
