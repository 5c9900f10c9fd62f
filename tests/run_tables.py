"""Reads the tables of a run directory."""

import numpy as np

from imgclf.runs.tables import read_table


def read_split_rows(path, split):
    return [row for row in read_table(path) if row["split"] == split]


def parse_probabilities(rows, classes):
    return np.array([[float(row[f"p_{class_name}"]) for class_name in classes] for row in rows])


def read_stored_predictions(run):
    """Returns the image paths and probabilities in predictions.csv."""
    rows = list(read_table(run.folder / "predictions.csv"))
    return [row["path"] for row in rows], parse_probabilities(rows, run.classes)
