"""A CNN trained from scratch, with input size, depth and epoch count derived from the dataset. Requires no download.

    imgclf train DATA --config=scratch

DATA is any labelled image dataset. With a few hundred images, the default config (a pretrained backbone) is much more
accurate. docs/pretrained.md reports results on the vehicle images and Fashion-MNIST.

Flips are disabled, because they can change the class of a digit or letter. If the labels are invariant to them, add
--config.augment.flip_horizontal.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.size = 0
    config.data.standardize = True
    config.split.validation = 0.1

    config.augment.shift = 0.05

    config.model.filters = 0
    config.model.batch_norm = True
    config.model.dense = (256,)
    config.model.dropout = 0.2

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.schedule = "one_cycle"
    config.optimizer.weight_decay = 0.05
    config.train.batch_size = 64
    config.train.epochs = 0
    config.train.label_smoothing = 0.1
    return config
