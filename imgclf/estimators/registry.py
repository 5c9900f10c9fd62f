"""Selects the estimator for a config."""

from ml_collections import ConfigDict

from imgclf.config import is_pretrained
from imgclf.estimators.estimator import Estimator
from imgclf.estimators.fine_tuning import FineTuningEstimator
from imgclf.estimators.from_scratch import FromScratchEstimator
from imgclf.estimators.linear_probe import LinearProbeEstimator


def create_estimator(config: ConfigDict, class_count: int) -> Estimator:
    if not is_pretrained(config):
        return FromScratchEstimator(config, class_count)
    return (FineTuningEstimator if config.finetune.blocks else LinearProbeEstimator)(config, class_count)
