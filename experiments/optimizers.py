"""Compares four optimizers on the olivetti config, with a quarter of its epochs.

    imgclf sweep --config=experiments/optimizers.py

Each optimizer uses its conventional learning rate, without tuning.
"""

from imgclf import Experiment


def get_config() -> Experiment:
    adaptive_settings = {"optimizer.learning_rate": 0.001, "optimizer.momentum": 0}
    variants = {
        "momentum": {},
        "sgd": {"optimizer.momentum": 0},
        "adam": {"optimizer.name": "adam", **adaptive_settings},
        "rmsprop": {"optimizer.name": "rmsprop", **adaptive_settings},
    }
    return Experiment("olivetti", {"train.epochs": 120}, variants=variants, folds=5)
