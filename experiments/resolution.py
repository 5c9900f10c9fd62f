"""Compares input sizes of 28 and 64 pixels on the Olivetti faces.

    imgclf sweep --config=experiments/resolution.py

The layers are the same in both variants, so the output layer has more weights at 64 pixels.
"""

from imgclf import Experiment


def get_config() -> Experiment:
    return Experiment("olivetti_fast", vary={"data.size": [28, 64]}, folds=5)
