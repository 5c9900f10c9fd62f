"""The conditions under which each setting has an effect, and the rejection of a setting that has none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from imgclf.config import ConfigSource, is_linear_probe, is_pretrained, list_assigned_keys, read_config
from imgclf.errors import UserError
from imgclf.formatting import truncate_text
from imgclf.settings import SETTINGS


class DataTraits(NamedTuple):
    """The properties of a dataset that conditions depend on. The defaults satisfy every condition."""

    has_table: bool = True
    has_array_file: bool = True
    has_tiff: bool = True
    has_file_name_labels: bool = True
    has_test_split: bool = False
    has_validation_split: bool = False


class Condition(NamedTuple):
    requirement: str  # Completes "KEY requires".
    is_satisfied: Callable[[ConfigDict, DataTraits], Any]


def _create_model_condition(*names: str) -> Condition:
    return Condition(f"model.name={' or '.join(names)}", lambda config, _: config.model.name in names)


def _is_cross_validated(config: ConfigDict) -> bool:
    return bool(config.split.folds or config.split.leave_one_group_out)


_UNKNOWN_DATA = DataTraits()
_TABLE_CONDITION = Condition("a dataset with a table", lambda _, data_traits: data_traits.has_table)
_ARRAY_FILE_CONDITION = Condition("a pixel table or an array file", lambda _, data_traits: data_traits.has_array_file)
_NO_MODULE_CONDITION = Condition(
    "a bundled model instead of model.module", lambda config, _: config.model.module is None
)
_CNN_CONDITIONS = _NO_MODULE_CONDITION, _create_model_condition("cnn")
_FEEDFORWARD_CONDITIONS = _NO_MODULE_CONDITION, _create_model_condition("cnn", "mlp")
_SCRATCH_CONDITIONS = _NO_MODULE_CONDITION, _create_model_condition("cnn", "mlp", "residual")
_GRADIENT_CONDITION = Condition(
    "training from scratch, or finetune.blocks of at least 1 instead of a linear probe",
    lambda config, _: not is_linear_probe(config),
)
_PRETRAINED_CONDITION = Condition("a pretrained model.name", lambda config, _: is_pretrained(config))

# A setting has an effect if all its conditions are satisfied. The other settings have no condition.
CONDITIONS: dict[str, tuple[Condition, ...]] = {
    **{key: (_GRADIENT_CONDITION,) for key in SETTINGS if key.startswith(("augment.", "optimizer."))},
    **{
        f"train.{name}": (_GRADIENT_CONDITION,)
        for name in ("epochs", "batch_size", "label_smoothing", "patience", "keep_best")
    },
    **{f"train.{name}": (_GRADIENT_CONDITION,) for name in ("precision", "accumulation", "checkpoint_seconds")},
    **{f"data.{name}_column": (_TABLE_CONDITION,) for name in ("path", "label", "group", "split")},
    **{f"model.{name}": _CNN_CONDITIONS for name in ("kernel", "stride", "padding", "batch_norm")},
    "data.encoding": (_TABLE_CONDITION,),
    "data.path_template": (_TABLE_CONDITION,),
    "data.labels_path": (_ARRAY_FILE_CONDITION,),
    "data.pixel_order": (_ARRAY_FILE_CONDITION,),
    "data.bands": (Condition("TIFF images", lambda _, data_traits: data_traits.has_tiff),),
    "data.label_pattern": (
        Condition("a directory of image files", lambda _, data_traits: data_traits.has_file_name_labels),
    ),
    "data.feed": (_GRADIENT_CONDITION,),
    "split.test": (
        Condition("a single split instead of cross-validation", lambda config, _: not _is_cross_validated(config)),
        Condition("a dataset without a test split", lambda _, data_traits: not data_traits.has_test_split),
    ),
    "split.validation": (
        Condition(
            "cross-validation, or a dataset without a validation split",
            lambda config, data_traits: _is_cross_validated(config) or not data_traits.has_validation_split,
        ),
    ),
    "augment.fill": (
        _GRADIENT_CONDITION,
        Condition(
            "augment.rotation, shift, shear or zoom",
            lambda config, _: any(config.augment[name] for name in ("rotation", "shift", "shear", "zoom")),
        ),
    ),
    "model.name": (_NO_MODULE_CONDITION,),
    "model.weights": (_NO_MODULE_CONDITION, _PRETRAINED_CONDITION),
    "model.filters": (_NO_MODULE_CONDITION, _create_model_condition("cnn", "residual")),
    "model.pool": (
        *_CNN_CONDITIONS,
        Condition("model.filters other than 0", lambda config, _: all(config.model.filters)),
    ),
    "model.dense": _FEEDFORWARD_CONDITIONS,
    "model.dropout": (
        *_FEEDFORWARD_CONDITIONS,
        Condition("a layer in model.dense", lambda config, _: config.model.dense),
    ),
    "model.activation": (
        *_SCRATCH_CONDITIONS,
        Condition("a hidden layer", lambda config, _: config.model.name != "mlp" or config.model.dense),
    ),
    "model.initializer": _SCRATCH_CONDITIONS,
    "finetune.blocks": (_PRETRAINED_CONDITION,),
    "finetune.backbone_rate": (Condition("finetune.blocks of at least 1", lambda config, _: config.finetune.blocks),),
    "optimizer.momentum": (
        _GRADIENT_CONDITION,
        Condition("optimizer.name=sgd or rmsprop", lambda config, _: config.optimizer.name in ("sgd", "rmsprop")),
    ),
}


def find_unmet_requirement(key: str, config: ConfigDict, data_traits: DataTraits = _UNKNOWN_DATA) -> str | None:
    conditions = CONDITIONS.get(key, ())
    return next(
        (condition.requirement for condition in conditions if not condition.is_satisfied(config, data_traits)), None
    )


def list_unused_settings(config: ConfigDict, data_traits: DataTraits | None = None) -> list[str]:
    return [key for key in SETTINGS if find_unmet_requirement(key, config, data_traits or _UNKNOWN_DATA)]


def list_user_settings(
    source: ConfigSource, overrides: Mapping[str, Any] | None, data_traits: DataTraits = _UNKNOWN_DATA
) -> list[str]:
    """Returns the keys of `overrides`, and those that the user assigned in `source` and that have no effect there.

    An override may therefore disable a setting of `source`, as may a predefined split of the dataset.
    """
    config, data_traits = read_config(source), data_traits._replace(has_test_split=False, has_validation_split=False)
    unused_keys = [key for key in list_assigned_keys(config) if find_unmet_requirement(key, config, data_traits)]
    return [*(overrides or {}), *unused_keys]


def reject_unused_settings(
    keys: Sequence[str],
    configs: Sequence[ConfigDict],
    data_traits: DataTraits = _UNKNOWN_DATA,
    stored_values: Mapping[str, Any] | None = None,
) -> None:
    """Raises UserError for the first of `keys` that has no effect in any of `configs`.

    A value that disables its feature, such as 0, is accepted. So is a value in `stored_values`, the settings of the
    directory that is resumed.
    """
    for key in keys:
        requirements = [find_unmet_requirement(key, config, data_traits) for config in configs]
        value = next((config[key] for config in configs if config[key] and str(config[key]).lower() != "none"), None)
        is_stored = (stored_values or {}).get(key) == (list(value) if isinstance(value, tuple) else value)
        if all(requirements) and value and not is_stored:
            raise UserError(
                f"{key}={truncate_text(SETTINGS[key].format_value(value), 80)} has no effect: it requires "
                f"{requirements[0]}. Remove the setting, or meet that requirement."
            )


def describe_conditions(key: str) -> str:
    """Returns a sentence that lists the conditions of `key`, or "" if it has none."""
    conditions = CONDITIONS.get(key, ())
    # A condition on model.name implies the absence of model.module.
    requirements = [
        condition.requirement for condition in conditions if condition != _NO_MODULE_CONDITION or key == "model.name"
    ]
    return f"Requires {'; '.join(requirements)}." if requirements else ""
