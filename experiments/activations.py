"""Compares tanh, relu and sigmoid on the Olivetti faces, under Glorot's and MXNet's weight initialization.

    imgclf sweep --config=experiments/activations.py

The `uniform` initializer is MXNet's U(±0.01). The baseline is the unmodified olivetti config.
"""

from imgclf import Experiment


def get_config() -> Experiment:
    vary = {"model.initializer": ["glorot_uniform", "uniform"], "model.activation": ["tanh", "relu", "sigmoid"]}
    return Experiment("olivetti", vary=vary, folds=5)
