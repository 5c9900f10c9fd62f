"""Measures the run time and peak memory of a subprocess, and formats measurements as a Markdown table."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# Keys: "task_seconds", "process_seconds", "peak_gigabytes", and optionally "accuracy" and "parameter_count".
type Measurement = dict[str, float]

IMGCLF_COMMAND = [sys.executable, "-m", "imgclf.main"]
TABLE_HEADER = f"| Case | Baseline | Task, s | Speedup | Process, s | Speedup | Peak GB | Accuracy |\n{'|---' * 8}|"


def format_setting_flags(settings: Mapping[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in settings.items()]


def measure_command(command: Sequence[object], cache_directory: Path | None = None) -> tuple[str, Measurement]:
    """Returns the standard output, wall time and peak memory of `command`. `cache_directory` sets IMGCLF_CACHE."""
    argv = list(map(str, command))
    environment = os.environ | ({"IMGCLF_CACHE": str(cache_directory)} if cache_directory else {})
    with tempfile.TemporaryFile("w+") as stderr_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=stderr_file, text=True, env=environment)
        assert process.stdout is not None
        output = process.stdout.read()
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        if wait_status:
            stderr_file.seek(0)
            raise SystemExit(f"{' '.join(argv)} failed:\n{stderr_file.read()}")
    process_seconds = time.perf_counter() - start_time
    return output, {"process_seconds": process_seconds, "peak_gigabytes": resource_usage.ru_maxrss / 1e6}


def measure_baseline(interpreter: str, script_name: str, *arguments: object) -> Measurement:
    """Measures a baseline script, and adds the measurements that it prints as JSON on its last output line."""
    output, measurement = measure_command([interpreter, Path(__file__).resolve().with_name(script_name), *arguments])
    return measurement | json.loads(output.splitlines()[-1])


def format_table_row(
    case: str, baseline_name: str, pairs: Sequence[tuple[Measurement, Measurement]], *, include_accuracy: bool
) -> str:
    """Formats the medians and speedups of `pairs`, which has one (imgclf, baseline) pair per repetition."""

    def format_medians(key: str, format_spec: str) -> str:
        medians = (statistics.median(pair[index][key] for pair in pairs) for index in range(2))
        return " / ".join(format(median, format_spec) for median in medians)

    def format_speedup(key: str) -> str:
        ratios = [baseline[key] / imgclf[key] for imgclf, baseline in pairs]
        return f"{statistics.median(ratios):.1f}×" + f" ({min(ratios):.1f}–{max(ratios):.1f})" * (len(ratios) > 1)

    cells = [
        f"`{case}`",
        baseline_name,
        format_medians("task_seconds", ".2f"),
        format_speedup("task_seconds"),
        format_medians("process_seconds", ".1f"),
        format_speedup("process_seconds"),
        format_medians("peak_gigabytes", ".1f"),
        format_medians("accuracy", ".1%") if include_accuracy else "",
    ]
    return f"| {' | '.join(cells)} |"
