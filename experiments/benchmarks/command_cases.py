"""Benchmark cases for loading, prediction, cross-validation, sweeps and transfer learning.

"task_seconds" measures imgclf's Python API call, excluding imports; "process_seconds" measures the equivalent command.
"""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from synthetic_images import create_image_directory
from timing import (
    IMGCLF_COMMAND,
    Measurement,
    format_setting_flags,
    format_table_row,
    measure_baseline,
    measure_command,
)

_API_SCRIPT_TEMPLATE = """
import time, imgclf
from imgclf.data.loading import load_dataset
imgclf.{function_name}  # Triggers the lazy import before the measurement.
start_time = time.perf_counter()
{api_call}
print(time.perf_counter() - start_time)
"""
_OLIVETTI_OVERRIDES = {"train.epochs": 40}


@dataclass(frozen=True)
class CommandCase:
    """An imgclf command, the equivalent Python API call, and the baseline script that performs the same task."""

    command: str
    baseline: tuple[object, ...]  # The environment ("torch" or "keras"), the script name, and the script's arguments.
    config: str = "default"
    settings: dict[str, object] = field(default_factory=dict)
    arguments: tuple[object, ...] = ()
    keywords: dict[str, object] = field(default_factory=dict)  # The equivalent of `arguments` in `api_call`.
    api_call: str = "imgclf.{command}({config!r}, {settings!r}, workdir={workdir!r}, verbose=False, **{keywords!r})"
    cold_cache: bool = False
    include_accuracy: bool = False


def create_loading_case(
    image_count: int,
    source_size: tuple[int, int],
    suffix: str,
    input_size: int,
    cold_cache: bool,
    data_directory: Path,
    _: Path,
) -> CommandCase:
    image_directory = create_image_directory(data_directory, image_count, source_size, suffix)
    baseline = ("keras", "loading_keras.py", image_directory, input_size)
    api_call = "load_dataset(imgclf.load_config({config!r}, {settings!r}))"
    settings: dict[str, object] = {"data.path": str(image_directory), "data.size": input_size}
    return CommandCase("inspect", baseline, settings=settings, api_call=api_call, cold_cache=cold_cache)


def create_prediction_case(image_count: int, data_directory: Path, temporary_directory: Path) -> CommandCase:
    image_directory = create_image_directory(data_directory, image_count, (64, 64), "png")
    run_directory = _train_olivetti(temporary_directory)
    arguments = (run_directory, image_directory)
    api_call = f"list(imgclf.load_run({str(run_directory)!r}).predict_files({str(image_directory)!r}))"
    return CommandCase("predict", ("torch", "predict_torch.py", *arguments), arguments=arguments, api_call=api_call)


def create_cross_validation_case(_: Path, temporary_directory: Path) -> CommandCase:
    baseline = ("torch", "training_torch.py", _train_olivetti(temporary_directory), "channels_last", 10)
    return CommandCase("train", baseline, "olivetti", _OLIVETTI_OVERRIDES | {"split.folds": 10})


def create_sweep_case(_: Path, temporary_directory: Path) -> CommandCase:
    baseline = ("torch", "training_torch.py", _train_olivetti(temporary_directory), "channels_last", 20)
    key, values = "optimizer.learning_rate", [0.005, 0.01, 0.02, 0.04]
    arguments = (f"--vary={key}={','.join(map(str, values))}",)
    return CommandCase("sweep", baseline, "olivetti", dict(_OLIVETTI_OVERRIDES), arguments, {"vary": {key: values}})


def create_transfer_case(
    dataset_path: str, method: str, overrides: dict[str, object], data_directory: Path, temporary_directory: Path
) -> CommandCase:
    baseline = ("torch", "backbone_torch.py", method, temporary_directory / "command")
    settings = {"data.path": str((data_directory / dataset_path).resolve()), **overrides}
    return CommandCase("train", baseline, settings=settings, cold_cache=True, include_accuracy=True)


_SMALL_PNGS, _LARGE_JPEGS = (5000, (64, 64), "png", 64), (500, (4000, 3000), "jpg", 224)
_FINE_TUNING_OVERRIDES = {"model.name": "resnet18", "finetune.blocks": 99, "data.size": 128}
# Each factory takes the data directory and a temporary directory.
CASE_FACTORIES: dict[str, Callable[[Path, Path], CommandCase]] = {
    "small_pngs": partial(create_loading_case, *_SMALL_PNGS, True),
    "small_pngs_cached": partial(create_loading_case, *_SMALL_PNGS, False),
    "large_jpegs": partial(create_loading_case, *_LARGE_JPEGS, True),
    "large_jpegs_cached": partial(create_loading_case, *_LARGE_JPEGS, False),
    "predict_1": partial(create_prediction_case, 1),
    "predict_10000": partial(create_prediction_case, 10_000),
    "ten_folds": create_cross_validation_case,
    "twenty_trials": create_sweep_case,
    "probe_hymenoptera": partial(create_transfer_case, "hymenoptera", "probe", {}),
    "probe_ultrasound": partial(create_transfer_case, "ultrasound", "probe", {}),
    "probe_olivetti": partial(create_transfer_case, "olivetti/faces.npz", "probe", {"split.folds": 10}),
    "fine_tune": partial(create_transfer_case, "hymenoptera", "fine_tune", _FINE_TUNING_OVERRIDES),
}


def run_case(case_name: str, options: argparse.Namespace, temporary_directory: Path) -> str:
    """Returns the table row of the case `case_name`."""
    case = CASE_FACTORIES[case_name](options.data, temporary_directory)
    environment_name, script_name, *arguments = case.baseline
    interpreter = getattr(options, str(environment_name))
    if case.command in ("inspect", "predict") and not case.cold_cache:
        _measure_imgclf(case, temporary_directory, "warm-up")
    pairs = []
    for repetition in range(options.repeats):
        imgclf_measurement = _measure_imgclf(case, temporary_directory, str(repetition))
        pairs.append((imgclf_measurement, measure_baseline(interpreter, str(script_name), *arguments)))
    baseline_name = "Keras" if environment_name == "keras" else "PyTorch"
    return format_table_row(case_name, baseline_name, pairs, include_accuracy=case.include_accuracy)


def _measure_imgclf(case: CommandCase, temporary_directory: Path, repetition_id: str) -> Measurement:
    run_directory = temporary_directory / "command"
    if run_directory.exists():
        run_directory.rename(temporary_directory / f"before-{repetition_id}")
    api_cache, command_cache = (
        temporary_directory / f"cache-{repetition_id}-{name}" if case.cold_cache else None
        for name in ("api", "command")
    )
    api_call = case.api_call.format(**vars(case), workdir=str(temporary_directory / f"api-{repetition_id}"))
    function_name = "load_run" if case.command == "predict" else case.command
    script = _API_SCRIPT_TEMPLATE.format(function_name=function_name, api_call=api_call)
    api_output, _ = measure_command([sys.executable, "-c", script], api_cache)
    flags = [] if case.command == "predict" else _format_flags(case.config, case.settings, run_directory)
    _, measurement = measure_command([*IMGCLF_COMMAND, case.command, *case.arguments, *flags], command_cache)
    if case.include_accuracy:
        measurement["accuracy"] = json.loads((run_directory / "metrics.json").read_bytes())["test"]["accuracy"]
    return measurement | {"task_seconds": float(api_output)}


def _format_flags(config: str, settings: Mapping[str, object], run_directory: Path) -> list[str]:
    return [f"--config={config}", *format_setting_flags(settings), f"--workdir={run_directory}"]


def _train_olivetti(temporary_directory: Path) -> Path:
    """Returns the directory of a short run, which provides the baseline's config and split. Warms the program cache."""
    data_path = Path(__file__).resolve().parents[2] / "imgclf" / "data" / "olivetti.npz"
    run_directory = temporary_directory / "olivetti"
    measure_command([*IMGCLF_COMMAND, data_path, *_format_flags("olivetti", _OLIVETTI_OVERRIDES, run_directory)])
    return run_directory
