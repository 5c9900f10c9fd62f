"""Classifies planes and cars from 12 images with an MLP, based on Bharatendra Rai's Keras tutorial (2019).

    imgclf train DATA --config=planes_cars

DATA contains p1.jpg to p6.jpg and c1.jpg to c6.jpg. The tutorial classifies both test images correctly, which a random
classifier does with probability 0.25; the report includes a warning about this.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.hint = (
        "This config requires p1.jpg to p6.jpg (planes) and c1.jpg to c6.jpg (cars) in one directory; "
        "github.com/kmaheshkulkarni/AIwithR has the tutorial's images."
    )
    config.data.label_pattern = r"^([pc])\d"
    config.data.classes = ("p", "c")
    config.data.size = 28
    config.split.test_pattern = r"[pc]6\."
    config.split.validation = 0.2

    config.model.name = "mlp"
    config.model.dense = (256, 128)

    config.optimizer.learning_rate = 0.001
    config.train.batch_size = 32
    config.train.epochs = 30
    return config
