"""Formats the results of `bench` as a table and a chart."""

import itertools
from collections.abc import Mapping
from typing import Any

from imgclf.formatting import format_count, format_percent, format_table, join_lines
from imgclf.reporting.charts import COLORS, GREY, Axis, Series, render_line_chart

_CASE_COLUMNS = ("devices", "precision", "batch")
_MEASUREMENT_COLUMNS = ("compile s", "images/s (range)", "input/s", "GFLOP/s", "of peak", "MB")


def format_bench_summary(results: Mapping[str, Any]) -> str:
    data, startup_seconds = results["data"], results["startup_seconds"]
    image_noun = "synthetic image" if data["synthetic"] else "training image"
    lines = [
        f"{_format_title(results)}: {results['parameters']:,} parameters, "
        f"{format_count(data['training_images'], image_noun)} of {'×'.join(map(str, data['shape']))}.",
        f"Startup: {', '.join(f'{stage} {seconds:.2f} s' for stage, seconds in startup_seconds.items())}.",
    ]
    for precision, rate in results["matmul_flops_per_second"].items():
        lines.append(f"Matrix multiplication on one device, {precision}: {_format_rate(rate, 1e9)} GFLOP/s.")
    if results["training"]:
        pipelines = sorted({row["feed"] for row in results["training"] if "feed" in row})
        table = [(*_CASE_COLUMNS, *_MEASUREMENT_COLUMNS, "limit"), *map(_format_row, results["training"])]
        lines += [f"Training (feed: {', '.join(pipelines) or 'none'}):", *format_table(table, indent="  ")]
    lines += [
        f"Inference on {format_count(row['devices'], 'device')}, in batches of {row['batch_size']}: "
        f"{_format_rate(row['images_per_second'])} images/s, after {row['compile_seconds']:.2f} s of compilation."
        for row in results["inference"]
    ]
    if peak_memory_texts := [
        f"{location} {byte_count / 1e6:,.0f} MB" for location, byte_count in results["peak_bytes"].items() if byte_count
    ]:
        lines.append(f"Peak memory: {', '.join(peak_memory_texts)}.")
    return join_lines(*lines, *(f"Note: {note}" for note in results["notes"]))


def render_bench_chart(results: Mapping[str, Any]) -> str:
    """Returns an SVG chart of throughput against batch size. Translucent lines show the minimum and maximum."""
    timed_rows = [row for row in results["training"] if "images_per_second" in row]
    cases = dict.fromkeys((row["devices"], row["precision"]) for row in timed_rows)
    series = []
    for (device_count, precision), color in zip(cases, itertools.cycle(COLORS)):
        rows = [row for row in timed_rows if (row["devices"], row["precision"]) == (device_count, precision)]
        rows.sort(key=lambda row: row["batch_size"])
        name = f"{precision}, {format_count(device_count, 'device')}"
        series += [Series("", *_get_coordinates(rows, bound), color, "translucent") for bound in ("min", "max")]
        series.append(Series(name, *_get_coordinates(rows), color, "line_markers"))
    series = series or [Series("inference", *_get_coordinates(results["inference"]), GREY, "markers")]
    x_axis = Axis("Batch size", 0, max(max(line.x) for line in series), "integer")
    y_axis = Axis("Images per second", 0, max(max(line.y) for line in series))
    return render_line_chart(_format_title(results), x_axis, y_axis, series, show_title=True)


def _format_title(results: Mapping[str, Any]) -> str:
    devices, processor = results["devices"], results["processor"]
    accelerators = "" if results["backend"] == "cpu" else f"{len(devices)} × {devices[0]}, with "
    return f"{results['name']} on {accelerators}{format_count(processor['cores'], 'core')} of {processor['name']}"


def _get_coordinates(rows: list[Any], statistic: str = "median") -> tuple[list[float], list[float]]:
    return [row["batch_size"] for row in rows], [row["images_per_second"][statistic] for row in rows]


def _format_row(row: Mapping[str, Any]) -> tuple[str, ...]:
    case = str(row["devices"]), row["precision"], str(row["batch_size"])
    if row["limit"] == "memory":
        return (*case, *["-"] * len(_MEASUREMENT_COLUMNS), "memory")
    return (
        *case,
        f"{row['compile_seconds']:.2f}",
        _format_rate(row["images_per_second"]),
        f"{row['input_images_per_second']['median']:,.0f}",
        f"{row['flops_per_second'] / 1e9:,.1f}",
        format_percent(row["share_of_peak"]),
        f"{row['step_bytes'] / 1e6:,.0f}",
        row["limit"],
    )


def _format_rate(rate: Mapping[str, float], unit: float = 1) -> str:
    decimals = int(rate["median"] / unit < 100)
    median, minimum, maximum = (f"{rate[key] / unit:,.{decimals}f}" for key in ("median", "min", "max"))
    return f"{median} ({minimum}–{maximum})"
