"""Preserves the results of a finished run before it is scored with other settings."""

import itertools
import shutil
from pathlib import Path

_RESULT_ENTRIES = ("config.json", "predictions.csv", "unlabelled_predictions.csv", "details")
# These are moved, because the new results may not replace every file in them.
_REPORT_ENTRIES = ("report.html", "metrics.json", "methods.md", "figures", "tables")


def archive_results(run_directory: Path) -> Path:
    """Copies the results to a new directory superseded/N, and returns it. The run is then unfinished."""
    candidates = (run_directory / "superseded" / str(archive_number) for archive_number in itertools.count(1))
    archive_directory = next(directory for directory in candidates if not directory.exists())
    archive_directory.mkdir(parents=True)
    for name in _RESULT_ENTRIES:
        if (path := run_directory / name).exists():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, archive_directory / name)
    for name in _REPORT_ENTRIES:
        if (path := run_directory / name).exists():
            path.replace(archive_directory / name)
    return archive_directory
