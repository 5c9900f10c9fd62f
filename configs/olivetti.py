"""LeNet on the 400 Olivetti faces, based on an MXNet tutorial that reports 39 of 40 correct predictions.

    imgclf train --config=olivetti

The dataset is bundled with imgclf. Expected accuracy: about 97% on the 40 test images, in 10 to 25 seconds on 2 cores.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.path = "bundled:olivetti"
    config.data.size = 28
    config.data.color = "grey"
    config.split.test = 0.1
    config.split.validation = 0

    config.model.filters = (20, 50)
    config.model.kernel = 5
    config.model.padding = "valid"
    config.model.dense = (500,)
    config.model.activation = "tanh"

    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.01
    config.optimizer.momentum = 0.9
    config.train.batch_size = 40
    config.train.epochs = 480
    return config
