"""A linear probe on DINOv2-small: the config that `train` uses when --config is omitted.

    imgclf train DATA

DATA is any labelled image dataset. The first run downloads 88 MB of weights. Evaluation uses the dataset's test split,
or else its validation split, or else 5-fold cross-validation. docs/pretrained.md reports results on four datasets.

The optimizer and training settings apply only to fine-tuning, for example with --config.finetune.blocks=2.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.default_config()
    config.data.size = 0
    config.model.name = "dinov2_small"

    # The probe selects its hyperparameters by cross-validation on the training set, so no images are held out.
    config.split.validation = 0
    config.split.test = 0
    config.split.ensure_test = True

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.schedule = "one_cycle"
    config.optimizer.weight_decay = 0.05
    config.optimizer.clip_norm = 1
    config.train.batch_size = 16
    config.train.epochs = 5
    config.train.label_smoothing = 0.1
    return config
