"""A linear probe, followed by gradient training of the head and the backbone's last blocks."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

from imgclf.data.dataset import Dataset, Partition
from imgclf.estimators.linear_probe import HEAD_STAGE, LinearProbeEstimator, replace_params
from imgclf.formatting import format_count
from imgclf.inference.classifier import IDENTITY_SCALING, Classifier
from imgclf.models.network import Network
from imgclf.training.augmentation import Augmentation
from imgclf.training.loop import create_trainer
from imgclf.training.problem import TrainingData, TrainingProblem
from imgclf.training.session import TrainingCallbacks, TrainingHistory, copy_variables

_MAX_FEATURE_BYTES = 2**31  # Above this, the frozen blocks run in every step instead of being cached.


class FineTuningEstimator(LinearProbeEstimator):
    @property
    def _block_count(self) -> int:
        assert self.network.backbone
        return self.network.backbone.block_count

    @property
    def _first_trained_stage(self) -> int:
        """Stage 0 is the stem, which is trained together with the first block."""
        frozen_count = self._block_count - self.config.finetune.blocks
        return 1 + frozen_count if frozen_count > 0 else 0

    def describe_model(self) -> str:
        config, (height, width, _) = self.config, self.network.input_shape
        blocks = f"the last {config.finetune.blocks} of its {self._block_count} blocks"
        return (
            f"pretrained {config.model.name} at {width}×{height} pixels; a probe, then fine-tuning of "
            f"{blocks if self._first_trained_stage else 'all blocks'} for {format_count(config.train.epochs, 'epoch')}."
        )

    def summarize_fit(self, history: TrainingHistory, fold_histories: Sequence[TrainingHistory]) -> dict[str, Any]:
        blocks = {"blocks": self._block_count, "trained_blocks": min(self.config.finetune.blocks, self._block_count)}
        return {"estimator": "fine_tuning"} | self._summarize_backbone() | blocks

    @property
    def fitted_parameter_count(self) -> int:
        return self.network.get_stages_from(self._first_trained_stage).parameter_count

    def select_trainable_layers(self, network: Network) -> Network:
        trained_layers = network.get_stages_from(self._first_trained_stage).variable_shapes["params"]
        frozen_layers = tuple(name for name in network.variable_shapes["params"] if name not in trained_layers)
        return dataclasses.replace(network, frozen_layers=frozen_layers)

    def list_benchmark_notes(self, sample_count: int) -> list[str]:
        return ["The frozen blocks are timed in every step. Without augmentation, `train` runs them only once."]

    def _fit_model(
        self, dataset: Dataset, partition: Partition, callbacks: TrainingCallbacks
    ) -> tuple[Classifier, TrainingHistory]:
        probe, _ = super()._fit_model(dataset, partition, callbacks)
        classifier: Classifier
        if self._first_trained_stage in self._list_cached_stages(dataset):
            cached_classifier = self._create_classifier(
                dataset, partition, self._first_trained_stage, lambda _: callbacks.interrupt.raise_if_interrupted()
            )
            classifier = cached_classifier = replace_params(cached_classifier, probe.variables["params"])
            network, initial_variables = cached_classifier.last_stages, cached_classifier.last_stage_variables
            data = TrainingData(cached_classifier.features, dataset.labels, IDENTITY_SCALING, partition)
        else:
            classifier = Classifier(self.network, probe.variables, probe.preprocessing, dataset.classes, self.task)
            network = self.select_trainable_layers(self.network)
            initial_variables = network.freeze_variables(probe.variables)
            data = TrainingData.from_images(dataset, probe.preprocessing, partition)
        start_time = time.perf_counter()
        trainer = create_trainer(TrainingProblem.from_config(self.config, network, self.task, data))
        trainer.wait_for_compilation()
        compile_seconds = time.perf_counter() - start_time
        # Training donates its initial variables, and other folds share these.
        variables, history = trainer.train_model(copy_variables(initial_variables), callbacks)
        history.compile_seconds = compile_seconds
        return replace_params(classifier, variables["params"]), history

    def _list_cached_stages(self, dataset: Dataset) -> list[int]:
        stage_index = self._first_trained_stage
        if not stage_index or Augmentation.from_config(self.config).is_active:
            return [HEAD_STAGE]
        feature_bytes = 4 * len(dataset.labels) * math.prod(self.network.get_stages_from(stage_index).input_shape)
        return [HEAD_STAGE, stage_index] if feature_bytes <= _MAX_FEATURE_BYTES else [HEAD_STAGE]
