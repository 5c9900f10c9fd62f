"""The Python interface of a finished run. Loading a run reads data, and never executes code."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from imgclf.commands.predict import iterate_named_sources
from imgclf.config import create_config, flatten_config
from imgclf.errors import UserError
from imgclf.inference.classifier import Classifier
from imgclf.inference.export import export_classifier
from imgclf.inference.prediction import NamedResult, predict_images
from imgclf.models.registry import build_network
from imgclf.runs.description import read_description
from imgclf.runs.model_store import MODEL_PATH, load_classifier
from imgclf.runs.output_guard import check_path_outside_run
from imgclf.runs.stored_predictions import read_metrics
from imgclf.scoring.operating_point import OperatingPoint

type ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray


class Run:
    """A finished run, as returned by `train` and `load_run`."""

    def __init__(self, directory: Path, config: ConfigDict) -> None:
        self.folder = directory
        self.config = config

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of metrics.json."""
        return read_metrics(self.folder)

    @functools.cached_property
    def operating_point(self) -> OperatingPoint | None:
        """The decision threshold from scoring.threshold, or None if the most probable class is predicted."""
        return OperatingPoint.from_metrics(self.metrics) if self.config.scoring.threshold else None

    @functools.cached_property
    def classifier(self) -> Classifier:
        return load_classifier(self.folder, self.config)[0]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.classifier.classes

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> np.ndarray:
        """Returns calibrated probabilities, with a row per image and a column per entry of `classes`.

        `images` is an image file, a PIL image, an array, or a sequence of them. An unreadable image raises UserError.
        """
        is_single = isinstance(images, str | os.PathLike | Image.Image) or self._is_single_array(images)
        sources: Any = [images] if is_single else images
        named_sources = (
            (str(source) if isinstance(source, str | os.PathLike) else f"Image {image_index}", source)
            for image_index, source in enumerate(sources)
        )
        probability_rows = []
        for name, result in predict_images(self.classifier, named_sources):
            if isinstance(result, str):
                raise UserError(f"{name} cannot be read: {result}.")
            probability_rows.append(result)
        return np.array(probability_rows, np.float32).reshape(-1, len(self.classes))

    def predict_classes(self, images: ImageInput | Iterable[ImageInput]) -> list[str]:
        """Returns the class name of each image, using the run's decision threshold if it has one."""
        probabilities, operating_point = self.predict(images), self.operating_point
        return [
            self.classes[class_index]
            for class_index in (
                operating_point.predict_labels(probabilities) if operating_point else probabilities.argmax(1)
            )
        ]

    def predict_files(self, *paths: str | os.PathLike[str]) -> Iterator[NamedResult]:
        """Yields the path of each image in these files and directories, with its probabilities or an error message."""
        return predict_images(self.classifier, iterate_named_sources(paths, self.config))

    def evaluate(
        self,
        data: str | os.PathLike[str],
        overrides: Mapping[str, Any] | None = None,
        *,
        threshold: float | str | None = None,
        workdir: str | os.PathLike[str] | None = None,
        verbose: bool = True,
    ) -> Path:
        """Scores the model on labelled `data`, and returns a directory with its metrics.json and report.

        `overrides` holds the `data.` settings for reading `data` that differ from those of the training data, and
        any `scoring.` settings. `threshold` is shorthand for scoring.threshold.
        """
        from imgclf.commands.evaluate import evaluate_run  # Imports SciPy, which `predict` does not need.

        overrides = {**(overrides or {}), **({} if threshold is None else {"scoring.threshold": threshold})}
        return evaluate_run(self.folder, self.config, self.classifier, data, overrides, workdir, verbose)

    def export(self, output: str | os.PathLike[str], format: str = "stablehlo") -> Path:
        """Writes the model as "stablehlo" or "savedmodel", and checks that the export gives the same probabilities."""
        check_path_outside_run(Path(output))
        network = build_network(self.config, len(self.classes), "xla")
        return export_classifier(self.classifier, network, Path(output), format, self.operating_point)

    def _is_single_array(self, images: Any) -> bool:
        shape: tuple[int, ...] = getattr(images, "shape", ())
        image_size = self.classifier.preprocessing.shape[:2]
        return len(shape) == 2 or (len(shape) == 3 and shape[-1] <= 4 and shape[1:] != image_size)


def load_run(folder: str | os.PathLike[str], module: Callable[[int], Any] | None = None) -> Run:
    """Opens a finished run. A run that was trained with `model.module` needs the same `module`."""
    directory = Path(folder)
    description = read_description(directory)
    if description["kind"] != "train":
        raise UserError(
            f"{directory} is from `{description['kind']}` and has no model. Specify a directory from `train`."
        )
    if not (directory / MODEL_PATH).exists():
        raise UserError(
            f"{directory} has no checkpoints/model. Restore it from a backup, or resume the interrupted run: "
            f"{description['command']}"
        )
    settings = flatten_config(description["config"])
    if settings["model.module"] and module is None:
        raise UserError(
            f"{directory} was trained with your own module, {settings['model.module'].split()[0]}, and stores no code. "
            "Add --config=FILE with the config that sets model.module, or in Python use load_run(folder, module)."
        )
    return Run(directory, create_config(settings | {"model.module": settings["model.module"] and module}))
