"""Fits a classifier to the synthetic dataset, without a run directory."""

import jax
import numpy as np

from imgclf.data.dataset import Partition
from imgclf.data.loading import load_dataset
from imgclf.data.sources.arrays import read_memory_catalog
from imgclf.estimators.registry import create_estimator
from imgclf.inference.classifier import IDENTITY_SCALING
from imgclf.runtime.checkpoints import CheckpointManager
from imgclf.training.problem import TrainingData, TrainingProblem
from imgclf.training.session import TrainingCallbacks
from tests import synthetic

PARTITION = Partition(np.arange(50), np.arange(50, 70), np.arange(70, 90))


def load_small_dataset(config, arrays=None):
    return load_dataset(config, read_memory_catalog(config, **arrays or synthetic.create_arrays()))


def fit_small_model(checkpoint_directory, config, partition=PARTITION, arrays=None, **callback_fields):
    """Returns the classifier and its training history. `callback_fields` are passed to TrainingCallbacks."""
    dataset = load_small_dataset(config, arrays)
    callbacks = TrainingCallbacks(CheckpointManager(checkpoint_directory), **callback_fields)
    return create_estimator(config, len(dataset.classes)).fit_classifier(dataset, partition, callbacks)


def create_problem(config, inputs=None, labels=None, class_count=3):
    """Returns the TrainingProblem of `config` on PARTITION. By default, the inputs and labels are zeros."""
    estimator = create_estimator(config, class_count)
    network = estimator.select_trainable_layers(estimator.network)
    inputs = np.zeros((90, *network.input_shape), np.uint8) if inputs is None else inputs
    data = TrainingData(inputs, np.zeros(90, np.int32) if labels is None else labels, IDENTITY_SCALING, PARTITION)
    return TrainingProblem.from_config(config, network, estimator.task, data)


def get_untimed_records(history):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in history.records]


def assert_variables_close(actual, expected, atol=0.0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=atol)
