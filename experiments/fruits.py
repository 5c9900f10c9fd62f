"""Compares the fruits and fruits_tuned configs.

    imgclf sweep DATA --config=experiments/fruits.py

DATA is the dataset of the fruits config.
"""

from imgclf import Experiment


def get_config() -> Experiment:
    return Experiment("fruits", variants={"fruits": "fruits", "fruits_tuned": "fruits_tuned"}, seeds=5)
