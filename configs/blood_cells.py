"""Classifies four white blood cell types by fine-tuning all of ResNet-18.

    imgclf train DATA --config=blood_cells

DATA contains labels.csv and Original_Images/, as in github.com/dhruvp/wbc-classification. A linear probe has low
accuracy here, because the cell covers a small fraction of the image. docs/pretrained.md reports the result and how the
hyperparameters were selected.
"""

from ml_collections import ConfigDict

import imgclf


def get_config() -> ConfigDict:
    config = imgclf.load_config("default")
    config.data.hint = "This config requires labels.csv and Original_Images/ from github.com/dhruvp/wbc-classification."
    config.data.path_template = "Original_Images/BloodImage_{:05d}.jpg"
    config.data.classes = ("NEUTROPHIL", "EOSINOPHIL", "MONOCYTE", "LYMPHOCYTE")
    config.data.size = (120, 160)
    config.split.folds = 5

    config.augment.flip_horizontal = True
    config.augment.flip_vertical = True
    config.augment.shift = 0.1
    config.augment.fill = "reflect"

    config.model.name = "resnet18"
    config.finetune.blocks = 99
    config.finetune.backbone_rate = 0.35  # At 0.7, the training loss can diverge at the peak learning rate.
    config.optimizer.learning_rate = 1e-3
    config.train.epochs = 18
    return config
