"""Atomic, checksummed Orbax checkpoints of a pytree of arrays and a JSON record."""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import xxhash

from imgclf.errors import OutOfMemoryError, UserError, is_memory_error

# Orbax uses a process-global save counter, so this lock serializes its use across threads.
_orbax_lock = threading.Lock()
# Orbax reads brackets in a path as a pattern and backslashes as separators, and fails on bytes that are not UTF-8.
_UNSUPPORTED_PATH_CHARACTERS = re.compile(r"[\[\\\udc80-\udcff]")


class CorruptCheckpointError(UserError):
    def __init__(self, directory: Path) -> None:
        super().__init__(f"The checkpoint {directory} is missing or corrupt. Restore it from a backup, or train again.")


def save_checkpoint(directory: Path, arrays: Any, record: dict[str, Any]) -> None:
    # With several processes, Orbax rejects a device array that exists in only one of them.
    leaves = _flatten_named_leaves(jax.device_get(arrays) if jax.process_count() > 1 else arrays)
    record = {"checksum": _sum_words(leaves), "array_digest": _hash_arrays(leaves), **record}
    arguments = ocp.args.Composite(
        arrays=ocp.args.PyTreeSave(leaves, ocdbt_target_data_file_size=2**26),
        record=ocp.args.JsonSave(record | {"record_digest": _hash_record(record)}),
    )
    directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _lock_orbax_path(directory) as path:
            _create_checkpointer().save(path, args=arguments, force=True)
    except ValueError as error:  # TensorStore reports a failed write as a ValueError.
        if not (match := re.search(r"os_error_code='(\d+)", str(error))):
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1])), str(directory)) from error


def read_checkpoint_record(directory: Path) -> dict[str, Any]:
    try:
        record = json.loads((directory / "record" / "metadata").read_bytes())
        # The earliest checkpoints of format 1 have neither digest.
        if {"array_digest", "record_digest"} & record.keys() and record.pop("record_digest") != _hash_record(record):
            raise CorruptCheckpointError(directory)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise CorruptCheckpointError(directory) from error
    return record


def restore_checkpoint(directory: Path, template: Any) -> Any:
    """Returns the saved arrays on the default device. They must have the structure and shapes of `template`."""
    record, template_leaves = read_checkpoint_record(directory), _flatten_named_leaves(template)
    array_arguments = ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=jax.device_put(0).sharding)
    arguments = ocp.args.PyTreeRestore(template_leaves, restore_args=dict.fromkeys(template_leaves, array_arguments))
    try:
        with _lock_orbax_path(directory) as path:
            leaves = _create_checkpointer().restore(path, args=ocp.args.Composite(arrays=arguments))["arrays"]
    except Exception as error:  # Orbax and TensorStore raise many types, including plain Exception.
        if is_memory_error(error):
            raise OutOfMemoryError(f"Out of memory while loading {directory}; free memory and retry.") from error
        raise CorruptCheckpointError(directory) from error
    key, compute_checksum = ("array_digest", _hash_arrays) if "array_digest" in record else ("checksum", _sum_words)
    if compute_checksum(leaves) != record.get(key) or any(
        leaves[name].shape != template_leaves[name].shape for name in template_leaves
    ):
        raise CorruptCheckpointError(directory)
    return jax.tree.unflatten(jax.tree.structure(template), [leaves[name] for name in template_leaves])


class CheckpointManager:
    """Keeps the two latest checkpoints of an unfinished run, so that the older is a fallback for a corrupt one."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def save_step(self, step: int, arrays: Any, record: dict[str, Any]) -> None:
        save_checkpoint(self.directory / str(step), arrays, record)
        for path in [path for path in self._list_checkpoints() if int(path.name) < step][1:]:
            shutil.rmtree(path)

    def restore_latest_checkpoint(self, template: Any) -> tuple[Any, dict[str, Any]] | None:
        """Returns the arrays and record of the latest valid checkpoint, or None."""
        for path in self._list_checkpoints():
            with contextlib.suppress(CorruptCheckpointError):
                return restore_checkpoint(path, template), read_checkpoint_record(path)
        return None

    def _list_checkpoints(self) -> list[Path]:
        """Returns the checkpoint directories in descending order of step."""
        paths = (path for path in self.directory.glob("*") if path.name.isdecimal())
        return sorted(paths, key=lambda path: -int(path.name))


@contextlib.contextmanager
def _lock_orbax_path(directory: Path) -> Iterator[Path]:
    """Holds the Orbax lock, disables its logging, and yields a path to `directory` that it supports."""
    path, logger = directory.resolve(), logging.getLogger("absl")
    with _orbax_lock, contextlib.ExitStack() as stack:
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        if _UNSUPPORTED_PATH_CHARACTERS.search(path.as_posix()):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "link")
            link.symlink_to(path.parent, target_is_directory=True)
            path = link / path.name
        yield path


def _create_checkpointer() -> Any:
    # Only one process saves and restores, so Orbax must not synchronize with the others.
    process_options = ocp.options.MultiprocessingOptions(jax.process_index(), {jax.process_index()})
    # Parameters compress poorly, and compression would take most of the time of a large save.
    array_handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=process_options)
    record_handler = ocp.JsonCheckpointHandler(multiprocessing_options=process_options)
    options = ocp.CompositeOptions(multiprocessing_options=process_options)
    handler = ocp.CompositeCheckpointHandler(arrays=array_handler, record=record_handler, composite_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=process_options)


def _flatten_named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _hash_arrays(leaves: dict[str, Any]) -> str:
    """Orbax does not detect changed or reordered bytes."""
    digest = xxhash.xxh3_64()
    for leaf in leaves.values():
        digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8))
    return digest.hexdigest()


def _hash_record(record: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True).encode())


def _sum_words(leaves: dict[str, Any]) -> int:
    """Returns the checksum that identifies a model in the description of an evaluation."""
    words = (np.asarray(leaf).reshape(-1).view(f"u{leaf.dtype.itemsize}") for leaf in leaves.values())
    return sum(int(array.sum(dtype=array.dtype)) for array in words)
