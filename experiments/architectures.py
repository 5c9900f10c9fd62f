"""Compares a CNN with an MLP on the Olivetti faces, with and without augmentation.

    imgclf sweep --config=experiments/architectures.py

The other hyperparameters were tuned for the CNN, which biases the comparison toward it.
"""

from imgclf import Experiment


def get_config() -> Experiment:
    mlp = {"model.name": "mlp", "model.dense": (256, 128)}
    no_augmentation = {
        f"augment.{name}": 0 for name in ("flip_horizontal", "rotation", "shift", "zoom", "brightness", "contrast")
    }
    variants = {
        "cnn": {},
        "mlp": mlp,
        "cnn, not augmented": no_augmentation,
        "mlp, not augmented": mlp | no_augmentation,
    }
    return Experiment("olivetti_fast", variants=variants, folds=5)
