"""The config schema: the type, default, description and constraints of every setting."""

import csv
import io
import math
import numbers
import os
import re
from dataclasses import dataclass
from typing import Any

from imgclf.errors import UserError, find_closest_match

_BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string", object: "a function"}


@dataclass(frozen=True)
class Setting:
    """The schema of a config key. A tuple default makes it a list of `value_type`; a None default makes it optional."""

    value_type: type
    default: Any
    description: str
    choices: tuple[str, ...] = ()
    minimum: float = 0
    upper_bound: float = math.inf  # Exclusive.
    min_groups: int | None = None  # If set, the value is a regular expression with at least this many capture groups.

    def parse_value(self, key: str, value: Any) -> Any:
        """Converts and validates `value`, a Python value or a command-line string. Error messages name `key`."""
        if self.default is None and (value is None or str(value).lower() in ("", "none")):
            return None
        if not isinstance(self.default, tuple):
            return self._parse_scalar(key, value)
        if isinstance(value, str):
            text = value.strip()
            text = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
            fields = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
            value = [field.strip().strip("'") for field in fields if field.strip()]
        return tuple(self._parse_scalar(key, item) for item in (value if hasattr(value, "__iter__") else [value]))

    def format_value(self, value: Any) -> str:
        """Returns `value` in command-line syntax."""
        if not isinstance(value, tuple):
            return str(value)
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="").writerow(value)
        return buffer.getvalue()

    def _parse_scalar(self, key: str, value: Any) -> Any:
        try:
            value = self._convert_type(value)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise UserError(f"{key} must be {_TYPE_NAMES[self.value_type]}, not {value!r}.") from None
        if self.choices and value.lower() not in self.choices:
            suggestion, choices = find_closest_match(value, self.choices), ", ".join(self.choices)
            raise UserError(f"{key} cannot be {value!r}. Did you mean {suggestion}? The choices are {choices}.")
        if self.value_type in (int, float) and not self.minimum <= value < self.upper_bound:
            upper_bound_text = f" and below {self.upper_bound:.10g}" if self.upper_bound < math.inf else ""
            raise UserError(f"{key} must be at least {self.minimum:g}{upper_bound_text}, not {value}.")
        if self.min_groups is not None and value:
            _validate_pattern(key, value, self.min_groups)
        return value.lower() if self.choices else value

    def _convert_type(self, value: Any) -> Any:
        if self.value_type is bool:
            return _BOOLEAN_VALUES[str(value).lower()]
        if self.value_type is object:
            if not callable(value):
                raise TypeError(value)
            return value
        if self.value_type is str:
            return str(value) if isinstance(value, numbers.Real) else os.fspath(value)
        if isinstance(value, bool) or (self.value_type is int and float(value) % 1):
            raise ValueError(value)
        return self.value_type(float(value))


def _validate_pattern(key: str, pattern: str, min_groups: int) -> None:
    try:
        group_count = re.compile(pattern).groups
    except re.error as error:
        raise UserError(f"{key} is not a valid regular expression ({error}): {pattern}") from None
    if group_count < min_groups:
        raise UserError(f"{key} must contain a capture group in parentheses, as in '^([a-z]+)_'; got {pattern}")


def parse_threshold_rule(rule: str) -> tuple[str, float]:
    """Returns the criterion of a value of scoring.threshold, with its target rate or, for "fixed", the threshold."""
    if rule.lower() == "youden":
        return "youden", 0.0
    match = re.fullmatch(r"(?:(sensitivity|specificity) *[:=] *)?([0-9]*\.?[0-9]+(?:e-?[0-9]+)?)", rule.lower())
    if not match or not (0 < float(match[2]) < 1 or (match[1] and float(match[2]) == 1)):
        raise UserError(
            f"scoring.threshold cannot be {rule!r}. Use a probability between 0 and 1, youden, or a target rate such "
            "as sensitivity:0.9 or specificity:0.95."
        )
    return match[1] or "fixed", float(match[2])


def get_setting(key: str) -> Setting:
    """Returns `SETTINGS[key]`, or raises a UserError that suggests the closest valid key."""
    if key not in SETTINGS:
        candidates = [valid_key for valid_key in SETTINGS if valid_key.rpartition(".")[2] == key.rpartition(".")[2]]
        raise UserError(f"Unknown setting {key}. Did you mean {find_closest_match(key, candidates or SETTINGS)}?")
    return SETTINGS[key]


ACTIVATIONS = ("relu", "tanh", "sigmoid", "identity", "gelu")
BACKBONE_NAMES = ("dinov2_small", "resnet18", "resnet50")
INITIALIZERS = ("glorot_uniform", "he_normal", "lecun_normal", "normal", "uniform")
COMPARISON_METRICS = ("accuracy", "balanced_accuracy", "roc_auc")
# These settings determine how predictions are scored, and do not affect training.
SCORING_SETTINGS = ("data.positive_class", "scoring.threshold", "scoring.subgroups")

SETTINGS: dict[str, Setting] = {
    "seed": Setting(int, 0, "Random seed of initialization, batch order, augmentation and dropout.", upper_bound=2**31),
    # Data
    "data.path": Setting(str, "", "A directory, manifest, .npz, pixel CSV, IDX, `tfds:NAME` or `bundled:olivetti`."),
    "data.hint": Setting(str, "", "How to obtain this config's dataset; printed when `data.path` is missing."),
    "data.classes": Setting(str, (), "The classes to use, in order. Empty: all, in natural sort order."),
    "data.positive_class": Setting(str, "", "The positive class of binary metrics. Empty: inferred from the names."),
    "data.label_pattern": Setting(str, "", "Regex on the file name; capture group 1 is the label.", min_groups=1),
    "data.group_pattern": Setting(
        str, "", "Regex on the relative path; capture group 1 is the group (speaker, patient, video).", min_groups=1
    ),
    "data.path_column": Setting(str, "", "A manifest's column of paths or IDs. Empty: detected from the header."),
    "data.label_column": Setting(str, "", "A table's label column. Empty: detected from the header."),
    "data.group_column": Setting(str, "", "A table's group column. Empty: detected from the header."),
    "data.split_column": Setting(str, "", "A table's column of splits or folds. Empty: detected. `none`: no column."),
    "data.infer_groups": Setting(bool, True, "Detect subjects in table columns, paths and DICOM headers."),
    "data.encoding": Setting(str, "", "The text encoding of tables. Empty: UTF-8, UTF-16 or cp1252."),
    "data.bands": Setting(int, (), "The one or three bands to read from a multi-band TIFF, counted from 1.", minimum=1),
    "data.path_template": Setting(str, "", "Formats a manifest's IDs as paths, as in `images/cell_{:05d}.jpg`."),
    "data.labels_path": Setting(str, "", "The label file of a headerless pixel CSV, with one label per row."),
    "data.pixel_order": Setting(str, "row", "Row- or column-major (as in R) order of a pixel CSV.", ("row", "column")),
    "data.size": Setting(int, (64,), "Input size: side length, or height and width. 0: automatic.", upper_bound=4097),
    "data.color": Setting(str, "rgb", "Color mode; channel 4 of `rgba` is 0 where opaque.", ("grey", "rgb", "rgba")),
    "data.resize": Setting(str, "stretch", "Resize mode for a different aspect ratio.", ("stretch", "pad", "crop")),
    "data.standardize": Setting(bool, False, "Scale each channel to mean 0 and variance 1 on the training set."),
    "data.feed": Setting(
        str, "auto", "Input pipeline: device-resident or streamed. `auto`: by size.", ("auto", "resident", "tfdata")
    ),
    # Splits
    "split.validation": Setting(
        float, 0.15, "Validation fraction of the non-test images, unless the dataset has that split.", upper_bound=1
    ),
    "split.test": Setting(float, 0.2, "Test fraction, unless the dataset has a test split.", upper_bound=1),
    "split.test_pattern": Setting(str, "", "Regex on the relative path that selects the test set.", min_groups=0),
    "split.folds": Setting(int, 0, "Number of cross-validation folds. 0: a single split."),
    "split.leave_one_group_out": Setting(bool, False, "Cross-validate with one fold per group."),
    "split.ensure_test": Setting(bool, False, "Without a test set, test on the dataset's validation split or 5 folds."),
    "split.seed": Setting(int, None, "Random seed of the splits. None: the value of `seed`.", upper_bound=2**31),
    # Augmentation
    "augment.rotation": Setting(float, 0.0, "Maximum rotation in either direction, in degrees.", upper_bound=361),
    "augment.shift": Setting(float, 0.0, "Maximum translation, as a fraction of the width and height.", upper_bound=1),
    "augment.shear": Setting(float, 0.0, "Maximum shear in either direction, in degrees.", upper_bound=90),
    "augment.zoom": Setting(float, 0.0, "Scale each axis independently by a factor in 1 ± `zoom`.", upper_bound=1),
    "augment.flip_horizontal": Setting(bool, False, "Flip horizontally with probability 0.5."),
    "augment.flip_vertical": Setting(bool, False, "Flip vertically with probability 0.5."),
    "augment.fill": Setting(str, "nearest", "Fill mode outside the image.", ("nearest", "constant", "reflect", "wrap")),
    "augment.brightness": Setting(float, 0.0, "Scale pixel values by a factor in 1 ± `brightness`.", upper_bound=1),
    "augment.contrast": Setting(float, 0.0, "Scale deviations from the image mean by 1 ± `contrast`.", upper_bound=1),
    # Model
    "model.name": Setting(
        str,
        "cnn",
        "Architecture: `cnn`, `mlp` (dense layers only), `residual` (defined by `model.filters`), or a backbone.",
        ("cnn", "mlp", "residual", *BACKBONE_NAMES),
    ),
    "model.weights": Setting(str, "", "A directory with the backbone's model.safetensors. Empty: download the file."),
    "model.module": Setting(object, None, "Custom architecture: a function from the class count to a Linen module."),
    "model.filters": Setting(
        int, (16, 32), "Filter count of each convolution. 0: automatic layers and pooling.", upper_bound=2**20
    ),
    "model.kernel": Setting(int, (3,), "Kernel size, for all layers or per layer.", minimum=1, upper_bound=4097),
    "model.stride": Setting(int, (1,), "Stride, for all layers or per layer.", minimum=1),
    "model.padding": Setting(str, ("same",), "Padding, for all layers or per layer.", ("same", "valid")),
    "model.pool": Setting(str, ("max",), "2×2 pooling, for all layers or per layer.", ("max", "average", "none")),
    "model.batch_norm": Setting(bool, (False,), "Batch norm before the activation, for all layers or per layer."),
    "model.dense": Setting(int, (64,), "Widths of the hidden dense layers.", minimum=1, upper_bound=2**31),
    "model.dropout": Setting(float, 0.0, "Dropout rate after each hidden dense layer.", upper_bound=1),
    "model.activation": Setting(str, "relu", "Activation function of the hidden layers.", ACTIVATIONS),
    "model.initializer": Setting(
        str, "glorot_uniform", "`normal` is N(0, 0.05²), including biases; `uniform` is MXNet's U(±0.01).", INITIALIZERS
    ),
    # Fine-tuning
    "finetune.blocks": Setting(int, 0, "Number of final backbone blocks to train. 99: all. 0: a linear probe only."),
    "finetune.backbone_rate": Setting(float, 0.1, "Learning rate of the backbone, as a fraction of the head's."),
    # Optimizer
    "optimizer.name": Setting(str, "adam", "Optimization algorithm.", ("sgd", "adam", "adamw", "rmsprop")),
    "optimizer.learning_rate": Setting(float, 1e-3, "Learning rate, or its peak under a schedule.", minimum=1e-12),
    "optimizer.momentum": Setting(float, 0.0, "Momentum of `sgd` and `rmsprop`.", upper_bound=1),
    "optimizer.schedule": Setting(str, "constant", "Learning rate schedule.", ("constant", "cosine", "one_cycle")),
    "optimizer.weight_decay": Setting(float, 0.0, "Kernel decay: decoupled in `adamw`, otherwise an L2 penalty."),
    "optimizer.clip_norm": Setting(float, 0.0, "Clip the gradient to this global norm. 0: disabled."),
    # Training
    "train.epochs": Setting(int, 30, "Number of epochs. 0: from 8 to 100, decreasing with the training set size."),
    "train.batch_size": Setting(int, 32, "Number of images per step.", minimum=1),
    "train.label_smoothing": Setting(float, 0.0, "Fraction of each target spread over all classes.", upper_bound=1),
    "train.balance_classes": Setting(bool, False, "Weight the loss by inverse class frequency."),
    "train.patience": Setting(int, 0, "Stop early after this many epochs without a lower validation loss. 0: never."),
    "train.keep_best": Setting(bool, False, "Keep the weights with the lowest validation loss instead of the last."),
    "train.precision": Setting(str, "float32", "Training compute dtype; weights are float32.", ("float32", "bfloat16")),
    "train.accumulation": Setting(int, 1, "Gradient accumulation: microbatches per batch, to save memory.", minimum=1),
    "train.deterministic": Setting(
        bool, None, "On a GPU, use only kernels that give identical bits for a seed. None: true."
    ),
    "train.checkpoint_seconds": Setting(float, 60.0, "Interval between checkpoints, in seconds."),
    # Scoring
    "scoring.threshold": Setting(
        str, None, "Binary decision threshold: `0.3`, `youden`, `sensitivity:0.9` or `specificity:0.9`. None: argmax."
    ),
    "scoring.subgroups": Setting(str, (), "Table columns to stratify results by. Empty: detected. `none`: no column."),
}
