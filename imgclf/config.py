"""Loads locked configs from defaults, config files and overrides, and validates combinations of settings."""

import functools
import os
import runpy
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from imgclf.errors import UserError, find_closest_match
from imgclf.settings import BACKBONE_NAMES, SETTINGS, get_setting, parse_threshold_rule

PER_LAYER_SETTINGS = ("kernel", "stride", "padding", "pool", "batch_norm")
_INHERITED_VALUES = "_inherited_values"  # The attribute with a config's values before the user's assignments.

type ConfigSource = str | os.PathLike[str] | ConfigDict | None


def default_config() -> ConfigDict:
    """Returns a locked config with the default value of every setting."""
    return create_config({})


def create_config(values: Mapping[str, Any]) -> ConfigDict:
    """Returns a locked config from `values` by dotted key, validated individually; omitted keys get their defaults."""
    # Setting.parse_value checks types with better messages than ConfigDict, and accepts a scalar for a list.
    config = ConfigDict(type_safe=False)
    for key, value in ({key: setting.default for key, setting in SETTINGS.items()} | dict(values)).items():
        section, _, name = key.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        (config[section] if section else config)[name] = get_setting(key).parse_value(key, value)
    vars(config)[_INHERITED_VALUES] = flatten_config(config)
    return config.lock()


def flatten_config(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of `config` by dotted key."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        values |= {f"{name}.{key}": item for key, item in value.items()} if hasattr(value, "items") else {name: value}
    return values


def load_config(source: ConfigSource = None, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a validated copy of `source` (a config, a file or a bundled name) with `overrides` by dotted key."""
    config = read_config(source, overrides)
    _validate_data_settings(config)
    _validate_model_settings(config)
    if config.scoring.threshold:
        parse_threshold_rule(config.scoring.threshold)
    return config


def read_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Like `load_config`, without the validation of combinations of settings."""
    path = None
    if source is None:
        source = default_config()
    elif not isinstance(source, ConfigDict):
        path = _find_config_file(os.fspath(source))
        source = run_config_file(path)
        if not isinstance(source, ConfigDict):
            raise UserError(f"{path}: get_config() must return a config; start from imgclf.default_config().")
    values = flatten_config(source)
    config = create_config(values | dict(overrides or {}))
    is_bundled = path and any(map(path.samefile, list_bundled_configs().values()))
    inherited_values = None if is_bundled else vars(source).get(_INHERITED_VALUES)
    vars(config)[_INHERITED_VALUES] = inherited_values or values
    return config


def list_assigned_keys(config: ConfigDict) -> list[str]:
    """Returns the keys whose values differ from the defaults or the bundled config that `config` derives from."""
    inherited_values = vars(config)[_INHERITED_VALUES]
    return [
        key
        for key, setting in SETTINGS.items()
        if config[key] != setting.parse_value(key, inherited_values.get(key, setting.default))
    ]


def get_source_or_default(source: ConfigSource) -> ConfigSource:
    """Returns `source`, or the path of the bundled `default` config if it is None."""
    return list_bundled_configs()["default"] if source is None else source


def run_config_file(path: Path) -> Any:
    """Returns the result of `get_config()` in the Python file `path`. Any exception becomes a one-line UserError."""
    # The file may import sibling modules. Appending prevents a file named optax.py from shadowing the library.
    sys.path.append(config_directory := str(path.absolute().parent))
    try:
        namespace = runpy.run_path(str(path))
        if "get_config" not in namespace:
            raise UserError("the file must define get_config().")
        return namespace["get_config"]()
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        raise UserError(f"{location}: {' '.join(str(error).split())}") from error
    finally:
        sys.path.remove(config_directory)


@functools.cache
def list_bundled_configs() -> dict[str, Path]:
    """Returns the path of each bundled config, by name."""
    # configs/ is inside the package directory in a wheel, and its sibling in a checkout.
    packaged_directory = Path(__file__).parent / "configs"
    config_directory = packaged_directory if packaged_directory.is_dir() else Path(__file__).parents[1] / "configs"
    return {path.stem: path for path in sorted(config_directory.glob("*.py"))}


def get_image_shape(config: ConfigDict) -> tuple[int, int, int]:
    """Returns the height, width and channel count of the model's input."""
    return config.data.size[0], config.data.size[-1], {"grey": 1, "rgb": 3, "rgba": 4}[config.data.color]


def is_pretrained(config: ConfigDict) -> bool:
    return config.model.name in BACKBONE_NAMES and config.model.module is None


def is_linear_probe(config: ConfigDict) -> bool:
    return is_pretrained(config) and not config.finetune.blocks


def get_split_seed(config: ConfigDict) -> int:
    return config.seed if config.split.seed is None else config.split.seed


def _find_config_file(name: str) -> Path:
    bundled_paths = list_bundled_configs()
    if Path(name).is_file():
        return Path(name)
    if (stem := name.removeprefix("configs/").removesuffix(".py")) in bundled_paths:
        return bundled_paths[stem]
    suggestion, choices = find_closest_match(Path(name).stem, bundled_paths), ", ".join(bundled_paths)
    raise UserError(f"Config {name} was not found. Did you mean {suggestion}? The bundled configs are {choices}.")


def _validate_data_settings(config: ConfigDict) -> None:
    if len(config.data.size) not in (1, 2):
        raise UserError("data.size must be a side length, or a height and a width, as in 64 or 48,64.")
    if len(set(config.data.classes)) < len(config.data.classes) or len(config.data.classes) == 1:
        raise UserError("data.classes must list at least 2 classes, without duplicates.")
    if config.split.folds == 1:
        raise UserError("split.folds must be at least 2, or 0 for a single split.")
    if config.split.folds and config.split.leave_one_group_out:
        raise UserError("split.folds and split.leave_one_group_out are mutually exclusive; unset either.")


def _validate_model_settings(config: ConfigDict) -> None:
    model, layer_count = config.model, len(config.model.filters)
    if config.finetune.blocks and not is_pretrained(config):
        raise UserError(f"finetune.blocks requires a pretrained model.name: {', '.join(BACKBONE_NAMES)}.")
    if is_pretrained(config) and (config.data.standardize or config.data.color == "rgba"):
        raise UserError(f"model.name={model.name} requires data.standardize=false, and data.color=rgb or grey.")
    if model.name == "residual" and not (layer_count and all(model.filters)):
        raise UserError("model.name=residual requires the width of each stage in model.filters, as in 32,64,128.")
    if model.name == "cnn" and model.module is None:
        if not layer_count:
            raise UserError("model.filters is empty; list the filter count of each layer, or set model.name=mlp.")
        if layer_count > 1 and not all(model.filters):
            raise UserError("model.filters must be at least 1 for each layer, or a single 0 for automatic layers.")
        for name in PER_LAYER_SETTINGS:
            if len(model[name]) not in (1, layer_count):
                raise UserError(
                    f"model.{name} has {len(model[name])} values for the {layer_count} layers of model.filters; "
                    "specify one value, or one per layer."
                )
