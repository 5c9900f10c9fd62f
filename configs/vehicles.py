"""Binary vehicle classification with one convolution layer, based on a Keras tutorial that reports about 87.5%.

    imgclf train DATA --config=vehicles

DATA contains train/, validation/ and test/ with one directory per class, or a CSV manifest per split. Expected
accuracy: about 88%. The learning rate is close to the stability limit, so accuracy varies by several percentage points
between seeds.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.hint = (
        "This config requires the GTI and KITTI vehicle images, with one directory per class; "
        "github.com/udacity/CarND-Vehicle-Detection links to them."
    )
    config.data.size = 64
    config.data.color = "grey"

    config.augment.rotation = 15
    config.augment.shift = 0.1
    config.augment.shear = 0.1
    config.augment.zoom = 0.1

    config.model.filters = (14,)
    config.model.dense = (32,)
    config.model.initializer = "normal"

    config.optimizer.learning_rate = 0.01
    config.train.batch_size = 32
    config.train.epochs = 30
    return config
