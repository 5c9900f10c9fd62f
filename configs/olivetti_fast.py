"""The Olivetti faces with a small CNN, batch normalization, augmentation and a short learning rate schedule.

    imgclf train --config=olivetti_fast --config.split.folds=10

Expected accuracy: about 99%, in about 2 seconds per fold on 2 cores. The hyperparameters were tuned on the same 400
images, with split seeds 100 to 102, so this overestimates the accuracy on new images.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.load_config("olivetti")
    config.data.size = 32
    config.data.standardize = True

    config.augment.flip_horizontal = True
    config.augment.rotation = 10
    config.augment.shift = 0.08
    config.augment.zoom = 0.1
    config.augment.brightness = 0.15
    config.augment.contrast = 0.15

    config.model.filters = (16, 32)
    config.model.kernel = 3
    config.model.padding = "same"
    config.model.batch_norm = True
    config.model.dense = ()
    config.model.activation = "relu"

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 0.006
    config.optimizer.momentum = 0
    config.optimizer.schedule = "one_cycle"
    config.optimizer.weight_decay = 0.01
    config.train.label_smoothing = 0.1
    config.train.epochs = 40
    return config
