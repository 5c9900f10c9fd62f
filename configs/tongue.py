"""Tongue shapes in ultrasound with a 472-million-parameter MLP, based on a Keras tutorial (76 of 80 correct).

    imgclf train DATA --config=tongue

DATA is a set of class directories or a manifest, with any class names. Set data.group_pattern to capture the speaker;
otherwise the same speakers occur in the training and test sets. The first layer is trained in dual form, in seconds.
The checkpoint size is 1.9 GB.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.hint = (
        "This config was designed for the ultrasound images of King and Ferragne (Interspeech 2019). No public copy "
        "is known: contact the authors, or use your own images."
    )
    config.data.size = 480
    config.data.color = "rgba"
    config.split.test = 0.2
    config.split.validation = 0.2

    config.model.name = "mlp"
    config.model.dense = (512, 256, 256)
    config.model.dropout = 0.1

    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.01
    config.train.batch_size = 16
    config.train.epochs = 30
    return config
