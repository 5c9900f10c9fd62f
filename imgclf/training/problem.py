"""The inputs of gradient training, resolved from a config."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imgclf.data.dataset import Dataset, Partition
from imgclf.data.preprocessing import Preprocessing
from imgclf.inference.classifier import InputScaling
from imgclf.models.network import Network
from imgclf.runtime.execution import PADDING, ExecutionPlan, plan_execution
from imgclf.tasks.task import Task
from imgclf.training.augmentation import Augmentation
from imgclf.training.optimizers import Optimizer
from imgclf.training.step import Hyperparameters, StepSpec


class IntensityView:
    """A lazy `preprocessing.compute_intensities(pixels)`, which for high bit depths would copy the whole dataset."""

    def __init__(self, preprocessing: Preprocessing, pixels: np.ndarray) -> None:
        self._preprocessing, self._pixels = preprocessing, pixels
        self.shape, self.dtype = pixels.shape, self[np.arange(1)].dtype

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._preprocessing.compute_intensities(self._pixels[indices])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self._preprocessing.compute_intensities(np.asarray(self._pixels))


@dataclass(frozen=True)
class TrainingData:
    """Images or features, with one row per sample."""

    inputs: np.ndarray | IntensityView
    labels: np.ndarray
    scaling: InputScaling
    partition: Partition

    @classmethod
    def from_images(cls, dataset: Dataset, preprocessing: Preprocessing, partition: Partition) -> "TrainingData":
        scaling = InputScaling.from_preprocessing(preprocessing)
        return cls(IntensityView(preprocessing, dataset.pixels), dataset.labels, scaling, partition)


@dataclass(frozen=True)
class TrainingProblem:
    spec: StepSpec
    plan: ExecutionPlan
    hyperparameters: Hyperparameters
    data: TrainingData
    epoch_count: int
    early_stopping_epochs: int  # 0 disables early stopping.
    keep_best: bool
    checkpoint_seconds: float
    input_mode: str  # The value of data.feed.

    @classmethod
    def from_config(cls, config: ConfigDict, network: Network, task: Task, data: TrainingData) -> "TrainingProblem":
        train, train_indices, has_validation = config.train, data.partition.train, len(data.partition.validation) > 0
        plan = plan_execution(
            network, train.batch_size, len(train_indices), train.accumulation, train.deterministic is not False
        )
        smoothing = train.label_smoothing
        hyperparameters = Hyperparameters(
            seed=np.int32(config.seed),
            step_count=np.int32(-(-len(train_indices) // plan.batch_size) * train.epochs),
            optimizer=Optimizer.from_config(config),
            augmentation=Augmentation.from_config(config),
            scaling=data.scaling,
            class_weights=task.compute_class_weights(data.labels[train_indices], train.balance_classes),
            label_smoothing=(np.float32(1 - smoothing), np.float32(smoothing / task.class_count))
            if smoothing
            else None,
        )
        return cls(
            spec=StepSpec(network, task, train.precision),
            plan=plan,
            hyperparameters=hyperparameters,
            data=data,
            epoch_count=train.epochs,
            early_stopping_epochs=train.patience if has_validation else 0,
            keep_best=train.keep_best and has_validation,
            checkpoint_seconds=train.checkpoint_seconds,
            input_mode=config.data.feed,
        )

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.data.partition.train) // self.plan.batch_size)

    def create_epoch_batches(self, epoch_index: int) -> np.ndarray:
        """Returns the shuffled training indices with one row per step. The last row is filled with PADDING."""
        generator = np.random.default_rng([int(self.hyperparameters.seed), epoch_index])
        batch_size = self.plan.batch_size
        indices = generator.permutation(self.data.partition.train)
        return np.append(indices, np.full(-len(indices) % batch_size, PADDING)).reshape(-1, batch_size)
