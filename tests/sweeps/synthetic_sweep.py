"""Runs sweeps on the synthetic dataset."""

import imgclf
from imgclf.runs.tables import read_table
from tests import synthetic

LEARNING_RATES = {"optimizer.learning_rate": [1e-6, 0.01, 0.03]}


def run_sweep(workdir, config, **options):
    return imgclf.sweep(config, **synthetic.create_arrays(), **options, workdir=workdir, verbose=False)


def run_reference_sweep(workdir, **options):
    """Runs 3 learning rates × 2 seeds × 3 folds, unless `options` replace `vary` or `seeds`."""
    return run_sweep(workdir, synthetic.create_config(split__folds=3), **{"vary": LEARNING_RATES, "seeds": 2} | options)


def read_untimed_tables(directory):
    rows = (row for name in ("comparison.csv", "trials.csv") for row in read_table(directory / name))
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]
