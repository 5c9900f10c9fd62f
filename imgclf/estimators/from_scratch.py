"""Gradient training from random initialization."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from imgclf.data.dataset import Dataset, Partition
from imgclf.data.preprocessing import fit_preprocessing
from imgclf.estimators.dual_form import DualForm, is_dual_form_applicable
from imgclf.estimators.estimator import Estimator, VmappableTraining
from imgclf.formatting import format_count
from imgclf.inference.classifier import Classifier
from imgclf.runtime import execution
from imgclf.runtime.compilation import compile_program_async
from imgclf.training.loop import create_trainer, uses_compiled_loop
from imgclf.training.problem import TrainingData, TrainingProblem
from imgclf.training.session import TrainingCallbacks, TrainingHistory
from imgclf.training.step import initialize_variables


class FromScratchEstimator(Estimator):
    def describe_model(self) -> str:
        name = "your module" if self.config.model.module else self.config.model.name
        (height, width, _) = self.network.input_shape
        return f"{name} from scratch at {width}×{height} pixels, for {format_count(self.config.train.epochs, 'epoch')}."

    def summarize_fit(self, history: TrainingHistory, fold_histories: Sequence[TrainingHistory]) -> dict[str, Any]:
        name = "module" if self.config.model.module else self.config.model.name
        return {"estimator": "from_scratch", "name": name, "fitted_parameters": self.fitted_parameter_count}

    def list_benchmark_notes(self, sample_count: int) -> list[str]:
        note = "These timings are for the primal form. For this config `train` uses the dual form, which is faster."
        return [note] if self._uses_dual_form(sample_count) else []

    def prepare_vmappable_training(self, dataset: Dataset, partition: Partition) -> VmappableTraining | None:
        if not execution.prefers_compiled_loop() or self._uses_dual_form(len(partition.train)):
            return None
        preprocessing = fit_preprocessing(self.config, dataset, partition.train)
        data = TrainingData.from_images(dataset, preprocessing, partition)
        problem = TrainingProblem.from_config(self.config, self.network, self.task, data)
        classifier = Classifier(self.network, {}, preprocessing, dataset.classes, self.task)
        return VmappableTraining(problem, classifier) if uses_compiled_loop(problem) else None

    def _fit_model(
        self, dataset: Dataset, partition: Partition, callbacks: TrainingCallbacks
    ) -> tuple[Classifier, TrainingHistory]:
        preprocessing = fit_preprocessing(self.config, dataset, partition.train)
        network, data = self.network, TrainingData.from_images(dataset, preprocessing, partition)
        start_time = compile_start_time = time.perf_counter()
        seed, dual_form = np.int32(self.config.seed), None
        initializer = compile_program_async(initialize_variables, network, seed)
        if self._uses_dual_form(len(partition.train)):
            dual_form = DualForm(network, initializer.result()(seed), data)
            network, data, compile_start_time = dual_form.network, dual_form.data, time.perf_counter()
        trainer = create_trainer(TrainingProblem.from_config(self.config, network, self.task, data))
        trainer.wait_for_compilation()
        initial_variables = dual_form.initial_variables if dual_form else initializer.result()(seed)
        compile_seconds = time.perf_counter() - compile_start_time
        variables, history = trainer.train_model(initial_variables, callbacks)
        if dual_form:
            variables = dual_form.recover_variables(variables)
            # The conversions to and from the dual form dominate the run time, so train_seconds includes them.
            history.train_seconds = max(history.train_seconds, time.perf_counter() - start_time - compile_seconds)
        history.compile_seconds = compile_seconds
        return Classifier(self.network, variables, preprocessing, dataset.classes, self.task), history

    def _uses_dual_form(self, sample_count: int) -> bool:
        return is_dual_form_applicable(self.config, self.network, sample_count)

    def _estimate_state_bytes(self, sample_count: int) -> int:
        if self._uses_dual_form(sample_count):
            return 4 * self.network.parameter_count
        return super()._estimate_state_bytes(sample_count)
