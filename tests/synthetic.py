"""A synthetic dataset, and a config that trains on it quickly without reaching 100% accuracy."""

import numpy as np

import imgclf
from imgclf import config as config_module

SETTINGS = {"data.size": 8, "data.color": "grey", "model.name": "mlp", "model.dense": 8, "train.epochs": 4}


def create_config(**overrides):
    """`train__epochs=2` sets train.epochs. All values count as inherited, so those without an effect are accepted."""
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return imgclf.load_config(config_module.create_config(SETTINGS | {"optimizer.learning_rate": 0.03} | overrides))


def create_arrays(sample_count=90):
    """Returns noise images of three classes. In class k, the rows with index k modulo 3 are brighter."""
    labels = np.arange(sample_count) % 3
    row_mask = np.arange(8)[:, None] % 3 == labels[:, None, None]
    images = np.random.default_rng(0).integers(0, 200, (sample_count, 8, 8)) + 40 * row_mask
    return {"images": images.astype(np.uint8), "labels": labels}


def train_run(workdir, config=None, **arrays):
    """Trains on the synthetic dataset. `arrays` replace or extend its images and labels."""
    return imgclf.train(config or create_config(), **create_arrays() | arrays, workdir=workdir, verbose=False)
