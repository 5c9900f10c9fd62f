"""Exports of a classifier that run without imgclf."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from imgclf.data.tensorflow_import import import_tensorflow
from imgclf.errors import UserError, find_closest_match
from imgclf.inference.classifier import Classifier
from imgclf.models.network import Network
from imgclf.scoring.operating_point import OperatingPoint

type ExportedFunction = Callable[[np.ndarray], Any]

_PLATFORMS = ("cpu", "cuda", "tpu")
_TOLERANCE = 1e-4


def export_classifier(
    classifier: Classifier,
    portable_network: Network,
    output_directory: Path,
    format: str,
    operating_point: OperatingPoint | None = None,
) -> Path:
    """Creates `output_directory` atomically. The export maps float32 NHWC images from 0 to 255 to probabilities."""
    if format not in EXPORT_WRITERS:
        raise UserError(
            f"There is no export format {format}. Did you mean {find_closest_match(format, EXPORT_WRITERS)}?"
        )
    if output_directory.exists() and (output_directory.is_file() or any(output_directory.iterdir())):
        raise UserError(f"{output_directory} already exists; choose another --output, or remove it.")
    weights, structure = jax.tree.flatten(jax.device_get(classifier.variables))

    def compute_probabilities(images: jax.Array, *weights: jax.Array) -> jax.Array:
        logits = portable_network.compute_logits(jax.tree.unflatten(structure, weights), classifier.scaling(images))
        return classifier.task.apply_activation(logits / classifier.temperature)

    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export", dir=output_directory.parent) as temporary_directory:
        directory = Path(temporary_directory) / "model"
        directory.mkdir()
        with jax.default_matmul_precision("float32"):
            exported_function = EXPORT_WRITERS[format](
                compute_probabilities, weights, classifier, operating_point, directory
            )
        _check_round_trip(classifier, exported_function)
        metadata = json.dumps(_create_metadata(classifier, operating_point), indent=2)
        (directory / "model.json").write_text(metadata, encoding="utf-8")
        directory.replace(output_directory)
    return output_directory


def _write_stablehlo(
    function: Callable, weights: list, classifier: Classifier, operating_point: OperatingPoint | None, directory: Path
) -> ExportedFunction:
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *classifier.preprocessing.shape), np.float32)
    # The weights are stored separately, because the program's format is limited to 2 GB and is slow to parse.
    exported_program = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(images, *weights)
    (directory / "model.stablehlo").write_bytes(exported_program.serialize())
    np.savez(directory / "weights.npz", *weights)

    loaded_model = jax.export.deserialize(bytearray((directory / "model.stablehlo").read_bytes()))
    with np.load(directory / "weights.npz") as archive:
        loaded_weights = list(archive.values())
    return lambda images: loaded_model.call(images, *loaded_weights)


def _write_saved_model(
    function: Callable, weights: list, classifier: Classifier, operating_point: OperatingPoint | None, directory: Path
) -> ExportedFunction:
    tf = import_tensorflow()
    from jax.experimental import jax2tf

    converted_function = jax2tf.convert(
        function,
        polymorphic_shapes=["batch, ...", *[None] * len(weights)],
        with_gradient=False,
        native_serialization_platforms=_PLATFORMS,
    )
    module = tf.Module()
    module.weights = [tf.Variable(weight, trainable=False) for weight in weights]
    module.classes = tf.Variable(list(classifier.classes), trainable=False)
    signature = [tf.TensorSpec((None, *classifier.preprocessing.shape), tf.float32, "images")]

    @tf.function(input_signature=signature, autograph=False)
    def classify_images(images: Any) -> dict[str, Any]:
        probabilities = converted_function(images, *module.weights)
        if operating_point:
            is_positive = probabilities[:, operating_point.positive_index] >= operating_point.threshold
            class_indices = tf.where(is_positive, operating_point.positive_index, 1 - operating_point.positive_index)
        else:
            class_indices = tf.argmax(probabilities, 1)
        return {"probabilities": probabilities, "predicted": tf.gather(module.classes, class_indices)}

    module.serve = classify_images
    tf.saved_model.save(module, str(directory), signatures=classify_images)
    loaded_model = tf.saved_model.load(str(directory))
    return lambda images: loaded_model.serve(images)["probabilities"]


# Each writer saves the function in a directory, and returns it as loaded from there.
EXPORT_WRITERS = {"stablehlo": _write_stablehlo, "savedmodel": _write_saved_model}


def _check_round_trip(classifier: Classifier, exported_function: ExportedFunction) -> None:
    """A run stores no images, so the inputs are noise of several amplitudes."""
    noise = np.random.default_rng(0).uniform(-127.5, 127.5, (8, *classifier.preprocessing.shape))
    images = (127.5 + np.linspace(0.05, 1, 8).reshape(-1, 1, 1, 1) * noise).astype(np.float32)
    expected = classifier.compute_probabilities(images)
    outputs = [np.asarray(exported_function(images[:batch_size])) for batch_size in (1, 8)]
    max_difference = np.max([np.abs(actual - expected[: len(actual)]).max() for actual in outputs])
    if not max_difference <= _TOLERANCE:
        raise UserError(
            f"The export's probabilities differ from the run's by {max_difference:.2g}, which exceeds the "
            f"tolerance of {_TOLERANCE:g}, so it was discarded."
        )


def _create_metadata(classifier: Classifier, operating_point: OperatingPoint | None) -> dict[str, Any]:
    preprocessing = classifier.preprocessing
    return {
        "classes": list(classifier.classes),
        "input": "float32 (batch, height, width, channels), from 0 (black) to 255 (white); scaling is built in",
        "output": "float32 (batch, classes): calibrated probabilities",
        "shape": list(preprocessing.shape),
        "resize": preprocessing.resize,
        "deep_range": preprocessing.intensity_range,
        "temperature": classifier.temperature,
        **(
            {
                "positive_class": classifier.classes[operating_point.positive_index],
                "threshold": operating_point.threshold,
            }
            if operating_point
            else {}
        ),
    }
