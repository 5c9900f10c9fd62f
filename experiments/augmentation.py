"""Compares the vehicles config with and without augmentation.

    imgclf sweep DATA --config=experiments/augmentation.py

DATA is the dataset of the vehicles config. Its predefined splits are used, so the seeds affect only training.
"""

from imgclf import Experiment


def get_config() -> Experiment:
    no_augmentation = {"augment.rotation": 0, "augment.shift": 0, "augment.shear": 0, "augment.zoom": 0}
    return Experiment("vehicles", variants={"augmented": {}, "not augmented": no_augmentation}, seeds=5)
