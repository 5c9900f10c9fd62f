"""Training on several CPU devices and processes, and detection of a cluster."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import imgclf
from imgclf.runs.tables import read_table
from imgclf.runtime.distributed import initialize_distributed_runtime
from tests.runtime import worker_process
from tests.training.small_model import assert_variables_close

STREAMING = {"data__feed": "tfdata"}
ACCUMULATION = {"train__accumulation": 2}


def start_worker(jobs, **environment):
    arguments = [json.dumps(job, default=str) for job in jobs]
    return subprocess.Popen(
        [sys.executable, "-m", "tests.runtime.worker_process", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def collect_statuses(*processes):
    """Waits for the workers, and returns the status lines of each."""
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [[line for line in output.splitlines() if not line.startswith("[Gloo]")] for output in outputs]


def read_history(run):
    rows = read_table(run.folder / "history.csv")
    return [[float(value) for key, value in row.items() if key != "seconds"] for row in rows]


def assert_run_matches(run_directory, expected):
    actual = imgclf.load_run(run_directory)
    assert_variables_close(actual.classifier.variables, expected.classifier.variables, atol=1e-5)
    np.testing.assert_allclose(read_history(actual), read_history(expected), atol=1e-5)
    assert actual.metrics["test"]["confusion"] == expected.metrics["test"]["confusion"]


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    return worker_process.train_run(tmp_path_factory.mktemp("single_device"), {})


@pytest.fixture
def recorded_calls(monkeypatch):
    """Mocks `jax.distributed.initialize`, and records the keyword arguments of each call."""
    calls, traceback_limit = [], jax.config.jax_traceback_in_locations_limit
    monkeypatch.setattr(jax.distributed, "initialize", lambda **kwargs: calls.append(kwargs))
    yield calls
    jax.config.update("jax_traceback_in_locations_limit", traceback_limit)


def test_four_device_run_matches_and_resumes_on_single_device(tmp_path, single_device_run, monkeypatch):
    jobs = [
        (tmp_path / "complete", {}, 0),
        (tmp_path / "interrupted", {}, 0.1),
        (tmp_path / "accumulated", ACCUMULATION | STREAMING, 0),
        (tmp_path / "folds", {"split__folds": 2}, 0),
    ]
    (statuses,) = collect_statuses(start_worker(jobs, JAX_NUM_CPU_DEVICES="4"))
    assert statuses == ["finished", "TrainingInterrupt: 15", "finished", "finished"]
    assert len(json.loads((tmp_path / "complete" / "config.json").read_text())["devices"]) == 4
    assert_run_matches(tmp_path / "complete", single_device_run)
    assert_run_matches(tmp_path / "accumulated", worker_process.train_run(tmp_path / "reference", ACCUMULATION))

    (checkpoint,) = (tmp_path / "interrupted" / "checkpoints" / "unfinished" / "model").iterdir()
    assert checkpoint.name == "1"
    # With a different initializer seed, the results match only if training resumes from the checkpoint.
    monkeypatch.setattr(
        "imgclf.estimators.from_scratch.initialize_variables",
        lambda network, _: network.init_variables(jax.random.key(9)),
    )
    assert_run_matches(worker_process.train_run(tmp_path / "interrupted", {}).folder, single_device_run)


def test_two_process_run_matches_single_device_and_only_primary_writes(tmp_path, single_device_run):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Gloo would listen on a non-loopback address")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def start_process(process_index):
        run_directory = tmp_path / str(process_index)
        jobs = [
            (run_directory, {}, 1.1 if process_index == 0 else 0),  # Only the primary process receives SIGTERM.
            (run_directory, STREAMING, 0),
            (run_directory, {}, 0),
            (run_directory, {"seed": 1}, 0),
            (run_directory, {"seed": process_index}, 0),
            (run_directory, {"split__folds": 2}, 0),
        ]
        coordinator = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
        return start_worker(jobs, **coordinator, IMGCLF_PROCESSES="2", IMGCLF_PROCESS=str(process_index))

    primary_statuses, secondary_statuses = collect_statuses(start_process(0), start_process(1))
    assert primary_statuses == secondary_statuses
    expected_errors = ["contains another run", "differ in their config", "Cross-validation"]
    assert primary_statuses[:3] == ["TrainingInterrupt: 15", "finished", "finished"]
    for status, expected_error in zip(primary_statuses[3:], expected_errors, strict=True):
        assert expected_error in status
    assert not (tmp_path / "1").exists()
    assert_run_matches(tmp_path / "0", single_device_run)


FOUR_GPU_NODES = {"SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.mark.parametrize(
    ("environment", "expected_calls"),
    [
        ({}, []),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}, []),
        ({"SLURM_STEP_NUM_TASKS": "1"}, []),
        ({"SLURM_STEP_NUM_TASKS": "4"}, [{}]),
        ({"SLURM_STEP_NUM_TASKS": "4", "IMGCLF_PROCESSES": "1"}, []),
        (FOUR_GPU_NODES | {"SLURM_STEP_NUM_TASKS": "2"}, [{"local_device_ids": [0, 1, 2, 3]}]),
        (FOUR_GPU_NODES | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}, [{"local_device_ids": [2, 3]}]),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, [{"local_device_ids": [0]}]),
        ({"TPU_ML_PLATFORM": "JAX"}, [{}]),
        ({"TPU_ML_PLATFORM": "Tensorflow"}, []),  # Importing TensorFlow sets this value on any host.
    ],
)
def test_initialization_requires_cluster_environment(monkeypatch, recorded_calls, environment, expected_calls):
    monkeypatch.setattr(os, "environ", environment)
    initialize_distributed_runtime()
    assert recorded_calls == expected_calls


def test_incomplete_launch_environment_raises_user_error(monkeypatch, recorded_calls):
    monkeypatch.setattr(os, "environ", {"IMGCLF_PROCESSES": "2"})
    with pytest.raises(imgclf.UserError, match="JAX_COORDINATOR_ADDRESS"):
        initialize_distributed_runtime()
    assert not recorded_calls


def test_absent_coordinator_raises_user_error(monkeypatch, recorded_calls):
    with socket.socket() as unused_socket:  # Bound without listening, so that connections are refused.
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        environment = {"JAX_COORDINATOR_ADDRESS": address, "IMGCLF_PROCESSES": "2", "IMGCLF_PROCESS": "1"}
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr("imgclf.runtime.distributed._COORDINATOR_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(imgclf.UserError, match=f"no process listens at JAX_COORDINATOR_ADDRESS={address}"):
            initialize_distributed_runtime()
    assert not recorded_calls
