"""Multi-process initialization and collectives. Every process must call the collectives in the same order."""

import contextlib
import json
import os
import socket
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from imgclf.errors import UserError

_COORDINATOR_TIMEOUT_SECONDS = 300
_LAUNCH_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "IMGCLF_PROCESSES", "IMGCLF_PROCESS")


def initialize_distributed_runtime() -> None:
    """Connects to the other processes of the job, if any. Must be called before JAX initializes its backend."""
    if jax.distributed.is_initialized() or (arguments := _read_launch_arguments()) is None:
        return
    # The primary process traces from a different call stack, and CPU collectives hang if programs record that stack.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        if arguments.get("process_id"):
            _wait_for_coordinator(os.environ["JAX_COORDINATOR_ADDRESS"])
        jax.distributed.initialize(**arguments)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Distributed initialization failed ({str(error).splitlines()[0]}). "
            "To run a single process, set IMGCLF_PROCESSES=1."
        ) from error


def _read_launch_arguments() -> dict[str, Any] | None:
    """Returns the arguments of `jax.distributed.initialize`, or None for a single process."""
    address, process_count, process_index = (os.environ.get(name, "") for name in _LAUNCH_VARIABLES)
    if process_count == "1":
        return None
    if process_count:
        if not (
            ":" in address
            and process_count.isdecimal()
            and process_index.isdecimal()
            and int(process_index) < int(process_count)
        ):
            raise UserError(
                "To launch several processes manually, set JAX_COORDINATOR_ADDRESS=HOST:PORT, "
                "IMGCLF_PROCESSES to the process count, and IMGCLF_PROCESS to each process's index, from 0."
            )
        return {
            "num_processes": int(process_count),
            "process_id": int(process_index),
            "cluster_detection_method": "deactivate",
        }
    # srun sets SLURM_STEP_NUM_TASKS, and sbatch does not. Importing JAX on a TPU sets TPU_ML_PLATFORM.
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return {"local_device_ids": device_ids} if (device_ids := _select_slurm_devices()) else {}
    return {} if os.environ.get("TPU_ML_PLATFORM") == "JAX" else None


def _select_slurm_devices() -> list[int]:
    """Divides a node's visible GPUs among its tasks. JAX by default gives each task only one."""
    device_count = len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    task_count = -(-int(os.environ["SLURM_STEP_NUM_TASKS"]) // int(os.environ.get("SLURM_STEP_NUM_NODES", "1")))
    if "SLURM_GPUS_PER_TASK" in os.environ or device_count < task_count:  # Slurm has already bound the devices.
        return list(range(device_count))
    return np.array_split(np.arange(device_count), task_count)[
        int(os.environ.get("SLURM_LOCALID", "0")) % task_count
    ].tolist()


def _wait_for_coordinator(address: str) -> None:
    """Raises RuntimeError on timeout. JAX would abort the process instead."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + _COORDINATOR_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), timeout=5):
            return
        time.sleep(0.2)
    raise RuntimeError(f"no process listens at JAX_COORDINATOR_ADDRESS={address}; start IMGCLF_PROCESS=0 on it")


def is_primary_process() -> bool:
    """Returns whether this process reads and writes the run directory. Not a collective."""
    return jax.process_index() == 0


def compute_global_max(value: int) -> int:
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def broadcast_arrays(tree: Any) -> Any:
    """Returns the primary process's arrays. The other processes pass arrays of the same shapes."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(jax.device_get(tree))


def broadcast_json(value: Any) -> Any:
    """Returns the primary process's JSON-serializable value."""
    if jax.process_count() == 1:
        return value
    encoded_json = json.dumps(value).encode()
    padded_bytes = np.frombuffer(encoded_json.ljust(compute_global_max(len(encoded_json))), np.uint8)
    return json.loads(broadcast_arrays(padded_bytes).astype(np.uint8).tobytes())
