"""A ridge head on the features of a frozen backbone."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from imgclf.data.dataset import Dataset, Partition, SplitPlan
from imgclf.data.preprocessing import fit_preprocessing
from imgclf.estimators.estimator import Estimator
from imgclf.estimators.features import CachedFeatureClassifier, extract_features
from imgclf.estimators.ridge import fit_ridge_head
from imgclf.hashing import compute_digest
from imgclf.inference.classifier import Classifier
from imgclf.models.backbones.backbone import HEAD_LAYER
from imgclf.models.backbones.hub import BACKBONES, WeightsFile, load_weights
from imgclf.models.network import Network, Variables
from imgclf.training.session import TrainingCallbacks, TrainingHistory

HEAD_STAGE = -1


class LinearProbeEstimator(Estimator):
    def describe_model(self) -> str:
        height, width, _ = self.network.input_shape
        return (
            f"a linear probe on pretrained {self.config.model.name} at {width}×{height} pixels, fitted by ridge "
            "regression; --config.finetune.blocks=2 would train the backbone too."
        )

    def summarize_fit(self, history: TrainingHistory, fold_histories: Sequence[TrainingHistory]) -> dict[str, Any]:
        record = history.records[0]
        summary: dict[str, Any] = {key: record[key] for key in ("penalty", "is_penalty_selected") if key in record}
        if fold_histories:
            summary["fold_penalties"] = [fold.records[0]["penalty"] for fold in fold_histories]
        return {"estimator": "linear_probe"} | self._summarize_backbone() | summary

    @property
    def fitted_parameter_count(self) -> int:
        return self.network.get_stages_from(HEAD_STAGE).parameter_count

    def validate_config(self, split_plan: SplitPlan) -> None:
        load_weights(WeightsFile.from_config(self.config), self.network)
        super().validate_config(split_plan)

    def precompute_features(
        self, dataset: Dataset, partition: Partition, report_progress: Callable[[int, int], None]
    ) -> None:
        stages, image_count = self._list_cached_stages(dataset), len(dataset.labels)
        for index, stage_index in enumerate(stages):

            def report_total_progress(completed_count: int, offset: int = index * image_count) -> None:
                report_progress(offset + completed_count, len(stages) * image_count)

            self._create_classifier(dataset, partition, stage_index, report_total_progress)

    def select_trainable_layers(self, network: Network) -> Network | None:
        return None

    def get_weights_fingerprint(self) -> str | None:
        return (
            compute_digest(WeightsFile.from_config(self.config).file_signature) if self.config.model.weights else None
        )

    def estimate_trial_bytes(self, dataset: Dataset) -> float:
        """Returns infinity to disable concurrent trials on one device, because a backbone uses every core."""
        return math.inf

    def list_benchmark_notes(self, sample_count: int) -> list[str]:
        return ["A linear probe has no training steps; its run time is dominated by one inference pass."]

    def _fit_model(
        self, dataset: Dataset, partition: Partition, callbacks: TrainingCallbacks
    ) -> tuple[Classifier, TrainingHistory]:
        start_time = time.perf_counter()
        probe = self._create_classifier(
            dataset, partition, HEAD_STAGE, lambda _: callbacks.interrupt.raise_if_interrupted()
        )
        head = fit_ridge_head(
            probe.features,
            dataset,
            partition.train,
            self.task,
            balance=self.config.train.balance_classes,
            seed=self.config.seed,
        )
        classifier = replace_params(probe, jax.device_put({HEAD_LAYER: {"kernel": head.kernel, "bias": head.bias}}))
        record: dict[str, float] = {"epoch": 1}
        for prefix, indices in (("", partition.train), ("validation_", partition.validation)):
            if len(indices):
                logits = classifier.compute_logits(dataset.pixels, indices)
                record |= self.task.score_logits(logits, dataset.labels[indices], prefix)
        seconds = time.perf_counter() - start_time
        record |= {
            "penalty": head.penalty,
            "is_penalty_selected": head.is_penalty_selected,
            "seconds": round(seconds, 4),
        }
        return classifier, TrainingHistory([record], selected_epoch=1, train_seconds=seconds)

    def _summarize_backbone(self) -> dict[str, Any]:
        model = self.config.model
        weights = "a local file" if model.weights else BACKBONES[model.name].repository
        return {"name": model.name, "weights": weights, "fitted_parameters": self.fitted_parameter_count}

    def _list_cached_stages(self, dataset: Dataset) -> list[int]:
        return [HEAD_STAGE]

    def _create_classifier(
        self, dataset: Dataset, partition: Partition, stage_index: int, report_progress: Callable[[int], None]
    ) -> CachedFeatureClassifier:
        """Returns the pretrained network without a head, with the features before `stage_index`."""
        weights_file = WeightsFile.from_config(self.config)
        preprocessing = fit_preprocessing(self.config, dataset, partition.train)
        return CachedFeatureClassifier(
            self.network,
            load_weights(weights_file, self.network),
            preprocessing,
            dataset.classes,
            self.task,
            pixels=dataset.pixels,
            features=extract_features(self.network, stage_index, weights_file, dataset, preprocessing, report_progress),
            last_stages=self.network.get_stages_from(stage_index),
        )


def replace_params[T: Classifier](classifier: T, params: Variables) -> T:
    variables = classifier.variables
    return dataclasses.replace(classifier, variables=variables | {"params": variables["params"] | params})
