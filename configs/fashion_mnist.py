"""Fashion-MNIST with a small CNN with batch normalization.

    imgclf train --config=fashion_mnist

TensorFlow Datasets downloads the images. Alternatively, pass a directory with the four IDX files as DATA.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.path = "tfds:fashion_mnist"
    config.data.size = 28
    config.data.color = "grey"
    config.data.standardize = True
    config.split.validation = 0.05

    config.model.filters = (16, 48)
    config.model.batch_norm = True
    config.model.dense = (128,)
    config.model.dropout = 0.3

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.schedule = "one_cycle"
    config.optimizer.weight_decay = 0.05
    config.train.batch_size = 64
    config.train.epochs = 6
    config.train.label_smoothing = 0.1
    return config
