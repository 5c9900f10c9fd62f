"""Three classes of Fruits-360 with one convolution layer, based on a Keras tutorial.

    imgclf train DATA --config=fruits

DATA contains Training/ and Test/, each with one directory per class. Expected accuracy: at least 99%. Each class is a
video of a single rotating fruit, so the accuracy does not measure generalization to other specimens.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.hint = (
        "This config requires the Training and Test directories of Fruits-360 by Horea Muresan and Mihai Oltean; "
        "github.com/aparande/Fruit-Classification has a copy."
    )
    config.data.classes = ("Kiwi", "Banana", "Apricot")
    config.data.size = 20
    config.split.validation = 0.2

    config.augment.flip_horizontal = True
    config.augment.flip_vertical = True
    config.augment.rotation = 45
    config.augment.zoom = 0.25

    config.model.filters = (32,)
    config.model.dense = (32,)

    config.optimizer.learning_rate = 0.001
    config.train.batch_size = 32
    config.train.epochs = 30
    return config
