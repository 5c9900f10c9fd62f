"""The fruits config with a second convolution layer and a narrower dense layer.

    imgclf train DATA --config=fruits_tuned

The dataset and the expected accuracy are the same as for the fruits config.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.load_config("fruits")
    config.model.filters = (32, 32)
    config.model.pool = ("none", "max")
    config.model.dense = (16,)
    return config
