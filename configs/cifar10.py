"""CIFAR-10 with a residual network of ten convolutions, for one or more GPUs.

    imgclf train --config=cifar10

TensorFlow Datasets downloads the images. The target is 94% accuracy in less than 60 seconds on a recent GPU; it is not
a measurement, as this config has not been run on a GPU or on CIFAR-10. On a CPU, training would take hours.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.path = "tfds:cifar10"
    config.data.size = 32
    config.data.standardize = True
    config.split.validation = 0.02

    config.augment.flip_horizontal = True
    config.augment.shift = 0.125
    config.augment.fill = "reflect"
    config.augment.brightness = 0.15
    config.augment.contrast = 0.15

    config.model.name = "residual"
    config.model.filters = (64, 128, 256, 256)
    config.model.activation = "gelu"

    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.4
    config.optimizer.momentum = 0.9
    config.optimizer.schedule = "one_cycle"
    config.optimizer.weight_decay = 5e-4
    config.train.batch_size = 512
    config.train.epochs = 30
    config.train.label_smoothing = 0.2
    config.train.precision = "bfloat16"
    return config
