"""config.json: the description of a run, with the settings, command and versions that reproduce it."""

import importlib.metadata
import os
import platform
import shlex
import subprocess
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from imgclf.applicability import DataTraits, list_unused_settings
from imgclf.config import ConfigSource, flatten_config, get_source_or_default, is_linear_probe, load_config
from imgclf.errors import UserError
from imgclf.runs.results import read_json
from imgclf.settings import SETTINGS

FORMAT_VERSION = 1
_LIBRARIES = ("imgclf", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def create_description(
    kind: str,
    source: ConfigSource,
    config: ConfigDict,
    module: str | None = None,
    data_traits: DataTraits | None = None,
) -> dict[str, Any]:
    """`config` is `source` with its overrides. `module` is the fingerprint that represents model.module.

    The description of a model lists the settings that have no effect on it. That of a linear probe also omits their
    values, except those of the data and the splits.
    """
    unused_keys = list_unused_settings(config, data_traits) if kind != "inspect" else []
    sections = serialize_config(config, module)
    for section, _, name in (key.partition(".") for key in unused_keys if kind in ("train", "evaluate")):
        if is_linear_probe(config) and section not in ("data", "split"):
            del sections[section][name]
    config_file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    file_values = flatten_config(load_config(get_source_or_default(config_file)))
    flags = [
        f"--config.{key}={SETTINGS[key].format_value(value)}"
        for key, value in flatten_config(config).items()
        if value != file_values[key] and key not in ("model.module", "data.hint") and not (value and key in unused_keys)
    ]
    return {
        "kind": kind,
        "name": Path(config_file).stem if config_file else Path(config.data.path).stem.replace(":", "-") or "images",
        "command": shlex.join(["imgclf", kind, *([f"--config={config_file}"] if config_file else []), *flags]),
        "config": sections,
        **({"unused_settings": unused_keys} if kind in ("train", "evaluate") else {}),
        "versions": {"python": platform.python_version(), **_get_library_versions()},
        "devices": [],
        "git_commit": _get_git_commit(),
    }


def serialize_config(config: ConfigDict, module: str | None) -> dict[str, Any]:
    """Returns `config` in JSON types."""
    sections = config.to_dict()
    sections["model"]["module"] = module
    for section in sections.values():
        if isinstance(section, dict):
            section.update({name: list(value) for name, value in section.items() if isinstance(value, tuple)})
    return sections


def read_description(directory: Path) -> dict[str, Any]:
    path = directory / "config.json"
    if not path.is_file():
        raise UserError(
            f"{directory} is not a run directory: it has no config.json. Specify a directory created by `train`."
        )
    try:
        description = read_json(path)
        version, _, _ = description["format_version"] + 0, description["kind"], description["config"].keys()
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is corrupt or is not from imgclf. Restore it, or use another directory.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{directory} has format {version}, and this imgclf reads up to {FORMAT_VERSION}; upgrade it.")
    return description


def read_stored_settings(workdir: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Returns the settings of the run in `workdir` by dotted key, or an empty dictionary if it contains no run."""
    has_run = workdir and Path(workdir, "config.json").is_file()
    return flatten_config(read_description(Path(workdir))["config"]) if workdir and has_run else {}


def _get_library_versions() -> dict[str, str]:
    distributions = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {name: distribution.version for name, distribution in distributions.items() if distribution}


def _get_git_commit() -> str | None:
    """Returns the commit of the working directory's repository, with "-dirty" if tracked files are modified."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
