"""Run identity: the inputs that determine a result. Equal identities may resume or reuse each other's files."""

from collections.abc import Mapping
from typing import Any

from imgclf.config import default_config, flatten_config
from imgclf.hashing import compute_digest
from imgclf.runs.description import serialize_config
from imgclf.settings import SCORING_SETTINGS

# Data is identified by its content, and the other settings do not affect results.
_IGNORED_SETTINGS = ("data.path", "data.labels_path", "data.hint", "data.feed", "train.checkpoint_seconds")
# The settings of format 1. Any later setting enters an identity only when it differs from its default, so adding one
# does not rename stored trials. The default of such a setting must therefore reproduce the earlier behaviour.
_FORMAT_1_SETTINGS = {
    "": "seed",
    "data.": "classes positive_class label_pattern group_pattern path_column label_column group_column path_template "
    "pixel_order size color resize standardize",
    "split.": "validation test test_pattern folds leave_one_group_out ensure_test seed",
    "augment.": "rotation shift shear zoom flip_horizontal flip_vertical fill brightness contrast",
    "model.": "name weights module filters kernel stride padding pool batch_norm dense dropout activation initializer",
    "finetune.": "blocks backbone_rate",
    "optimizer.": "name learning_rate momentum schedule weight_decay clip_norm",
    "train.": "epochs batch_size label_smoothing balance_classes patience keep_best precision accumulation "
    "deterministic",
}
_FORMAT_1_KEYS = {prefix + name for prefix, names in _FORMAT_1_SETTINGS.items() for name in names.split()}


def get_run_identity(description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every input, with the defaults of the settings that `description` predates. The keys are stored names."""
    settings = _get_default_settings() | flatten_config(description["config"])
    settings["train.deterministic"] = bool(settings["train.deterministic"])  # Format 1 stores the default as False.
    return {
        "the command": description["kind"],
        **{key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS},
        "the data": description.get("data_fingerprint"),
        "the model": description.get("evaluated_checksum"),
    }


def get_compact_identity(description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the identity without the later settings that have their default."""
    optional_defaults = {key: value for key, value in _get_default_settings().items() if key not in _FORMAT_1_KEYS}
    identity = get_run_identity(description)
    return {
        key: value for key, value in identity.items() if key not in optional_defaults or value != optional_defaults[key]
    }


def get_stable_name(description: Mapping[str, Any]) -> str:
    return f"{description['kind']}-{description['name']}-{compute_digest(get_compact_identity(description))[:8]}"


def find_identity_difference(
    stored_description: Mapping[str, Any], requested_description: Mapping[str, Any]
) -> str | None:
    """Describes the first difference between the identities of two descriptions, or returns None.

    A `train` directory is reused for other scoring settings, because they do not affect its model.
    """
    stored_identity, requested_identity = get_run_identity(stored_description), get_run_identity(requested_description)
    for key in stored_identity | requested_identity:
        if key in SCORING_SETTINGS and requested_description["kind"] == "train":
            continue
        if key in requested_description.get("unused_settings", ()):
            continue
        if (stored_value := stored_identity.get(key)) != (requested_value := requested_identity.get(key)):
            values = (
                "" if key in ("the data", "the model") else f" (stored: {stored_value}, requested: {requested_value})"
            )
            return f"{key} differs{values}"
    for program, fingerprint in stored_description.get("module_fingerprints", {}).items():
        if fingerprint != requested_description["module_fingerprints"][program]:
            return f"the {program} of model.module differs"
    return None


def list_scoring_changes(stored_description: Mapping[str, Any], requested_description: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the scoring settings that differ between two descriptions."""
    stored_identity, requested_identity = get_run_identity(stored_description), get_run_identity(requested_description)
    return [key for key in SCORING_SETTINGS if stored_identity[key] != requested_identity[key]]


def _get_default_settings() -> dict[str, Any]:
    return flatten_config(serialize_config(default_config(), None))
