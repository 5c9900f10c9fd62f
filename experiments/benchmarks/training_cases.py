"""Benchmark cases for a single training run: bundled configs on real data, and untuned CNNs on random images."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from timing import (
    IMGCLF_COMMAND,
    Measurement,
    format_setting_flags,
    format_table_row,
    measure_baseline,
    measure_command,
)

DATASET_PATHS = {
    "olivetti": "olivetti/faces.npz",
    "vehicles": "vehicles",
    "fruits": "fruits-360",
    "fruits_tuned": "fruits-360",
    "planes_cars": "planes_cars",
    "planes_cars_keras": "planes_cars",
    "tongue": "ultrasound",
}
# Overrides of default_config(). train.epochs is set so that each case trains for 1 to 2 seconds.
SYNTHETIC_CASES: dict[str, dict[str, Any]] = {
    "three_blocks": {"data.size": 32, "model.filters": "32,64,128", "train.epochs": 5},
    "four_blocks_96px": {"data.size": 96, "model.filters": "16,32,64,128", "train.epochs": 1},
    "128px": {"data.size": 128, "model.filters": "16,32,32", "train.epochs": 1},
    "128_channels": {"data.size": 16, "model.filters": "64,128,128", "model.pool": "none,max,max", "train.epochs": 3},
    "even_kernels": {"data.size": 32, "model.filters": "24,48", "model.kernel": "4,2", "train.epochs": 8},
    "odd_size": {"data.size": 45, "model.filters": "12,36", "model.kernel": 5, "train.epochs": 5},
    "strides": {
        "data.size": 64,
        "model.filters": "32,64,64",
        "model.stride": 2,
        "model.pool": "none",
        "train.epochs": 4,
    },
    "batch_norm": {"data.size": 32, "model.filters": "32,64,64", "model.batch_norm": True, "train.epochs": 4},
    "batch_8": {"data.size": 32, "train.batch_size": 8, "train.epochs": 10},
    "batch_256": {"data.size": 32, "train.batch_size": 256, "train.epochs": 10},
    "1000_classes": {"data.size": 32, "model.dense": 256, "train.epochs": 4},
    "kernel_7": {"data.size": 48, "model.filters": "16,32", "model.kernel": 7, "train.epochs": 2},
    "kernel_1": {"data.size": 32, "model.filters": "48,48,96", "model.kernel": "3,1,3", "train.epochs": 5},
    "mixed_strides": {
        "data.size": 56,
        "model.filters": "20,40,80",
        "model.stride": "1,2,1",
        "model.pool": "max,none,max",
        "train.epochs": 4,
    },
    "wide_dense": {"data.size": 40, "model.dense": "1024,256", "model.dropout": 0.3, "train.epochs": 4},
    "300px": {"data.size": 300, "model.filters": "8,16,16,32", "train.batch_size": 12, "train.epochs": 1},
}
_MAX_BASELINE_EPOCHS = {"tongue": 2}  # The baseline's time for the remaining epochs is extrapolated.


def measure_imgclf(flags: list[str], run_directory: Path) -> Measurement:
    shutil.rmtree(run_directory, ignore_errors=True)
    _, measurement = measure_command([*IMGCLF_COMMAND, *flags, f"--workdir={run_directory}"])
    metrics = json.loads((run_directory / "metrics.json").read_text())
    shutil.rmtree(run_directory / "checkpoints")
    return measurement | {
        "parameter_count": metrics["parameters"],
        "task_seconds": metrics["seconds"]["train"],
        "accuracy": metrics["test"]["accuracy"],
    }


def measure_training_baseline(command: list[str], run_directory: Path, max_epochs: int | None) -> Measurement:
    """Runs `command` on a copy of `run_directory` for `max_epochs`, if set, and extrapolates to train.epochs."""
    description = json.loads((run_directory / "config.json").read_text())
    total_epochs = description["config"]["train"]["epochs"]
    description["config"]["train"]["epochs"] = measured_epochs = max_epochs or total_epochs
    baseline_directory = Path(shutil.copytree(run_directory, run_directory.with_name("baseline"), dirs_exist_ok=True))
    (baseline_directory / "config.json").write_text(json.dumps(description))
    measurement = measure_baseline(command[0], command[1], baseline_directory, *command[2:])
    extrapolated_seconds = measurement["task_seconds"] * (total_epochs / measured_epochs - 1)
    return measurement | {key: measurement[key] + extrapolated_seconds for key in ("task_seconds", "process_seconds")}


def prepare_flags(case: str, data_directory: Path, temporary_directory: Path) -> list[str]:
    """Returns imgclf's arguments for `case`, after writing the dataset and config file of a synthetic case."""
    if case in DATASET_PATHS:
        return [f"--config={case.removesuffix('_keras')}", str((data_directory / DATASET_PATHS[case]).resolve())]
    class_count, image_size = 1000 if case == "1000_classes" else 10, SYNTHETIC_CASES[case]["data.size"]
    labels = np.arange(max(1000, 3 * class_count)) % class_count
    images = np.random.default_rng(0).integers(0, 256, (len(labels), image_size, image_size, 3), np.uint8)
    data_path, config_path = temporary_directory / "random.npz", temporary_directory / "defaults.py"
    np.savez(data_path, images=images, labels=labels)
    config_path.write_text("from imgclf import default_config as get_config\n")
    return [f"--config={config_path}", str(data_path), *format_setting_flags(SYNTHETIC_CASES[case])]


def get_baseline_commands(case: str, options: argparse.Namespace) -> dict[str, list[str]]:
    torch_command = [options.torch, "training_torch.py"]
    keras_commands = {"Keras": [options.keras, "training_keras.py"]}
    if case.endswith("_keras"):
        return keras_commands
    if case in ("planes_cars", "tongue"):
        return {"PyTorch": [*torch_command, "contiguous_format"], **keras_commands}
    return {"PyTorch, NHWC": [*torch_command, "channels_last"], "PyTorch, NCHW": [*torch_command, "contiguous_format"]}


def run_case(case: str, options: argparse.Namespace, temporary_directory: Path) -> str:
    """Returns the table row of `case`, against the baseline that is fastest in the first repetition."""
    flags, run_directory = prepare_flags(case, options.data, temporary_directory), temporary_directory / "run"
    baseline_commands = get_baseline_commands(case, options)
    measure_imgclf(flags, run_directory)  # Warms the caches of decoded images and compiled programs.
    pairs = []
    for _ in range(options.repeats):
        imgclf_measurement = measure_imgclf(flags, run_directory)
        baseline_measurements = {
            name: measure_training_baseline(command, run_directory, _MAX_BASELINE_EPOCHS.get(case))
            for name, command in baseline_commands.items()
        }
        fastest_name = min(baseline_measurements, key=lambda name: baseline_measurements[name]["process_seconds"])
        pairs.append((imgclf_measurement, baseline_measurements[fastest_name]))
        baseline_commands = {fastest_name: baseline_commands[fastest_name]}
    expected_count, actual_count = (measurement["parameter_count"] for measurement in pairs[0])
    if actual_count != expected_count:
        raise SystemExit(f"{case}: the baseline has {actual_count:,} parameters, but imgclf has {expected_count:,}.")
    return format_table_row(case, fastest_name, pairs, include_accuracy=case in DATASET_PATHS)
