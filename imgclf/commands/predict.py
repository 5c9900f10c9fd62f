"""`predict`: expands input paths into images, and validates the output file."""

import csv
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from imgclf.data.images.decoding import UnreadableImageError
from imgclf.data.sources.registry import is_dataset_file, iterate_image_entries, read_unlabelled_entries
from imgclf.errors import UserError

_MAX_HEADER_LENGTH = 2**24


def iterate_named_sources(paths: Iterable[str | os.PathLike[str]], config: ConfigDict) -> Iterator[tuple[str, Any]]:
    """Yields the images of files, directories, array files and manifests. An invalid input yields its exception."""
    for path in paths:
        try:
            entries = read_unlabelled_entries(path, config) if is_dataset_file(path) else iterate_image_entries(path)
        except UserError as error:
            yield str(path), UnreadableImageError(str(error))
            continue
        entry = None
        for entry in entries:
            yield entry.path, UnreadableImageError(entry.error) if entry.source is None else entry.source
        if entry is None:
            yield str(path), UnreadableImageError("it contains no images")


def is_prediction_table(path: Path) -> bool:
    """Returns whether the header of `path` has exactly the columns that `predict` writes."""
    with path.open(encoding="utf-8", newline="") as file:
        try:
            header = next(csv.reader([file.readline(_MAX_HEADER_LENGTH)]))
        except csv.Error:
            return False
    return [name for name in header if not name.startswith("p_")] == ["path", "predicted", "confidence", "error"]
