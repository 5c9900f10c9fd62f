"""Creates datasets of empty image files, and reads their catalogs without decoding."""

import csv

from imgclf.data.sources.registry import read_catalog
from tests.data.on_disk import create_config


def create_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def create_directories(root, *directories, file_count=2):
    return create_files(root, *(f"{directory}/{index}.png" for directory in directories for index in range(file_count)))


def write_rows(path, rows, encoding="utf-8", delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def write_columns(root, columns):
    """Writes labels.csv with a `filename` column followed by `columns`, and one file per row."""
    names = [f"im{index}.png" for index in range(len(next(iter(columns.values()))))]
    rows = [["filename", *columns], *zip(names, *columns.values(), strict=True)]
    return write_rows(create_files(root, *names) / "labels.csv", rows).parent


def scan_path(path, **settings):
    return read_catalog(create_config(path, **settings))


def get_values(catalog, field):
    """Returns `field` of each usable entry, by path."""
    return {entry.path: getattr(entry, field) for entry in catalog.entries if not entry.error}


def get_column(catalog, field):
    return list(get_values(catalog, field).values())


def factorize_values(values):
    """Returns an integer code per value, in order of first occurrence, so that equal partitions compare equal."""
    codes = {}
    return [codes.setdefault(value, len(codes)) for value in values]
