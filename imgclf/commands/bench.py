"""`bench`: measures the throughput of a config on the available devices, without saving or downloading a model."""

import contextlib
import dataclasses
import itertools
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from ml_collections import ConfigDict

from imgclf.applicability import list_user_settings, reject_unused_settings
from imgclf.commands.preparation import prepare_run, resolve_image_size, scan_data
from imgclf.config import ConfigSource, get_image_shape, get_source_or_default, load_config
from imgclf.data.dataset import Partition
from imgclf.data.preprocessing import fit_preprocessing
from imgclf.data.sources.registry import is_available_locally
from imgclf.data.splits.planning import plan_splits
from imgclf.errors import OutOfMemoryError, UserError
from imgclf.estimators.estimator import Estimator, translate_memory_errors
from imgclf.estimators.registry import create_estimator
from imgclf.host.cpu import get_core_count, get_processor_name
from imgclf.inference.classifier import InputScaling
from imgclf.models.registry import build_network
from imgclf.reporting.bench_text import render_bench_chart
from imgclf.reporting.progress import show_progress
from imgclf.runs.description import create_description
from imgclf.runs.output_guard import check_output_file, check_path_outside_run
from imgclf.runs.results import read_json, write_json
from imgclf.runs.tables import open_atomic_writer
from imgclf.runtime.execution import configure_cpu_devices, is_cpu_backend, list_devices
from imgclf.runtime.mesh import DeviceMesh
from imgclf.settings import SETTINGS, Setting
from imgclf.training import profiling
from imgclf.training.problem import TrainingData, TrainingProblem

_SYNTHETIC_BATCH_COUNT = 64
_SYNTHETIC_BYTES = 2**27
_SYNTHETIC_CLASS_COUNT = 10
_MAX_STEP_COUNT = 2**30


def bench(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    batch_sizes: Sequence[int] | str = (),
    precisions: Sequence[str] | str = (),
    devices: Sequence[int] | str = (),
    seconds: float | str = 1.0,
    output: str | os.PathLike[str] | None = None,
    trace: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> dict[str, Any]:
    """Measures every combination of `batch_sizes`, `precisions` and counts of `devices`, for `seconds` each.

    Returns the results, and writes them to `output` as JSON with an SVG plot. `trace` is a directory for the profiler.
    """
    requested_config = load_config(get_source_or_default(config), overrides)
    reject_unused_settings(list_user_settings(get_source_or_default(config), overrides), [requested_config])
    if output:
        _check_output_paths(Path(output))
    if trace:
        check_path_outside_run(Path(trace), "--trace")
    seconds = Setting(float, 1.0, "", minimum=1e-3, upper_bound=3600).parse_value("--seconds", seconds)
    startup_seconds, start_time = {"imports": _measure_import_seconds()}, time.perf_counter()
    configure_cpu_devices()
    available_device_count = len(list_devices())
    startup_seconds["devices"], batch_size = time.perf_counter() - start_time, requested_config.train.batch_size
    requested_batch_sizes = _parse_list("--batch-sizes", "train.batch_size", batch_sizes) or sorted(
        {max(batch_size // 2, 1), batch_size, 2 * batch_size}
    )
    default_dtypes = [requested_config.train.precision] if is_cpu_backend() else SETTINGS["train.precision"].choices
    dtypes = _parse_list("--precisions", "train.precision", precisions) or default_dtypes
    device_counts = _parse_list("--devices", "train.batch_size", devices) or sorted({1, available_device_count})
    if max(device_counts) > available_device_count:
        raise UserError(
            f"--devices includes {max(device_counts)}; set it to at most {available_device_count}, the device count."
        )

    start_time = time.perf_counter()
    has_data = "data.path" in (overrides or {}) or is_available_locally(requested_config.data.path)
    estimator, training_data = (
        _load_data(requested_config, verbose)
        if has_data
        else _create_synthetic_data(requested_config, max(requested_batch_sizes))
    )
    startup_seconds["data"] = time.perf_counter() - start_time
    resolved_config = estimator.config
    network = estimator.network
    results: dict[str, Any] = create_description(
        "bench", config, resolved_config, resolved_config.model.module and network.training_fingerprint
    ) | {
        "backend": jax.default_backend(),
        "devices": [device.device_kind for device in list_devices()],
        "processor": {"name": get_processor_name(), "cores": get_core_count()},
        "data": {
            "synthetic": not has_data,
            "training_images": len(training_data.partition.train),
            "shape": network.input_shape,
        },
        "parameters": network.parameter_count,
        "notes": estimator.list_benchmark_notes(len(training_data.partition.train)),
        "startup_seconds": startup_seconds,
    }
    options = {
        "batch-sizes": requested_batch_sizes,
        "precisions": dtypes,
        "devices": device_counts,
        "seconds": [seconds],
    }
    results["command"] += "".join(f" --{name}={','.join(map(str, values))}" for name, values in options.items())
    meshes = {device_count: DeviceMesh.from_devices(list_devices()[:device_count]) for device_count in device_counts}
    effective_sizes = dict.fromkeys(
        min(batch_size, len(training_data.partition.train)) for batch_size in requested_batch_sizes
    )
    cases = list(itertools.product(meshes.values(), dtypes, effective_sizes))
    with _disable_compilation_cache(), translate_memory_errors(resolved_config):
        peak_flops = {dtype: profiling.measure_peak_flops(dtype, seconds) for dtype in dtypes}
        results["matmul_flops_per_second"] = peak_flops
        results["inference"] = [
            {"devices": device_count} | profiling.measure_inference(network, training_data, mesh, seconds)
            for device_count, mesh in meshes.items()
        ]
        results["training"] = _measure_cases(estimator, training_data, cases, peak_flops, seconds, trace, verbose)
    results["peak_bytes"] = _get_peak_bytes()
    if output:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(output), results)
        with open_atomic_writer(Path(output).with_suffix(".svg")) as file:
            file.write(render_bench_chart(results))
    return results


def _check_output_paths(json_path: Path) -> None:
    def is_bench_result(path: Path) -> bool:
        return path.is_file() and isinstance(results := read_json(path), dict) and results.get("kind") == "bench"

    if json_path.suffix != ".json":
        raise UserError(f"--output must name a .json file, not {json_path}.")
    check_output_file(json_path, (), is_bench_result)
    check_output_file(
        json_path.with_suffix(".svg"),
        (),
        lambda path: is_bench_result(json_path) and b"Batch size" in path.read_bytes(),
    )


def _measure_cases(
    estimator: Estimator,
    training_data: TrainingData,
    cases: Sequence[tuple[DeviceMesh, str, int]],
    peak_flops: Mapping[str, profiling.Rate],
    seconds: float,
    trace: str | os.PathLike[str] | None,
    verbose: bool,
) -> list[dict[str, Any]]:
    network = estimator.select_trainable_layers(estimator.network)
    portable_network = estimator.select_trainable_layers(
        build_network(estimator.config, estimator.task.class_count, "xla")
    )
    if network is None or portable_network is None:
        return []
    rows, flops_per_image = [], profiling.count_flops_per_image(portable_network)
    with show_progress("Timing", "case", enabled=verbose) as update_progress:
        for case_index, (mesh, dtype, batch_size) in enumerate(cases):
            update_progress(case_index, len(cases), "")
            epoch_count = _MAX_STEP_COUNT // len(training_data.partition.train)
            overrides = {"train.batch_size": batch_size, "train.precision": dtype, "train.epochs": epoch_count}
            config = load_config(estimator.config, overrides)
            problem = TrainingProblem.from_config(config, network, estimator.task, training_data)
            if problem.plan.shard_count == 1:
                problem = dataclasses.replace(problem, plan=dataclasses.replace(problem.plan, mesh=mesh))
            row: dict[str, Any] = {"devices": mesh.device_count, "precision": dtype, "batch_size": batch_size}
            trace_directory = Path(trace, f"{mesh.device_count}-{dtype}-{batch_size}") if trace else None
            try:
                with translate_memory_errors(config):
                    row |= profiling.measure_training(problem, seconds, trace_directory)
                row["flops_per_second"] = flops_per_image * row["images_per_second"]["median"]
                row["share_of_peak"] = row["flops_per_second"] / (mesh.device_count * peak_flops[dtype]["median"])
            except OutOfMemoryError:
                row["limit"] = "memory"
            rows.append(row)
    return rows


def _parse_list(option: str, setting_key: str, values: Sequence[Any] | str) -> list[Any]:
    """Parses each of `values` like the setting `setting_key`, and removes duplicates."""
    return list(dict.fromkeys(dataclasses.replace(SETTINGS[setting_key], default=()).parse_value(option, values)))


def _load_data(config: ConfigDict, verbose: bool) -> tuple[Estimator, TrainingData]:
    config, dataset = prepare_run(config, scan_data(config), verbose)
    partition = plan_splits(dataset, config).final
    data = TrainingData.from_images(dataset, fit_preprocessing(config, dataset, partition.train), partition)
    return create_estimator(config, len(dataset.classes)), data


def _create_synthetic_data(config: ConfigDict, batch_size: int) -> tuple[Estimator, TrainingData]:
    config = resolve_image_size(load_config(config, {"data.path": ""}), None)
    shape, class_count = get_image_shape(config), len(config.data.classes) or _SYNTHETIC_CLASS_COUNT
    batch_count = min(max(_SYNTHETIC_BYTES // (batch_size * math.prod(shape)), 1), _SYNTHETIC_BATCH_COUNT)
    indices = np.arange(batch_size * batch_count)
    scaling = InputScaling(np.float32(255), np.zeros(shape[2], np.float32), np.ones(shape[2], np.float32))
    images = np.random.default_rng(0).integers(0, 256, (len(indices), *shape), np.uint8)
    data = TrainingData(images, indices % class_count, scaling, Partition(indices, indices[:0], indices[:0]))
    return create_estimator(config, class_count), data


def _measure_import_seconds() -> float:
    """Uses a subprocess, because this process has already imported the modules."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import imgclf.commands.train"], check=True)
    return time.perf_counter() - start_time


def _get_peak_bytes() -> dict[str, int | None]:
    peak_bytes = {"device": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"), "process": None}
    if sys.platform != "win32":
        import resource

        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak_bytes["process"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    return peak_bytes


@contextlib.contextmanager
def _disable_compilation_cache() -> Iterator[None]:
    """Disables the persistent cache, so that the measured time includes compilation."""
    was_enabled = jax.config.jax_enable_compilation_cache
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()
