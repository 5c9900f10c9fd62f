"""The command-line entry point. A UserError becomes one line on standard error and exit status 2."""

import argparse
import gc
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import imgclf
from imgclf.arguments import format_overview, parse_arguments
from imgclf.errors import UserError
from imgclf.host.allocator import configure_allocators
from imgclf.settings import SETTINGS

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from imgclf.commands.run import Run


def run_program() -> int:
    """Calls `main` with process-wide settings that suit a dedicated process."""
    configure_allocators()
    # On some processors, XLA logs its own tuning flags as missing features on every compilation cache hit.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # As on standard error, characters outside the encoding are escaped instead of raising an error.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        return main()
    finally:
        gc.freeze()  # Skips the garbage collection at exit.


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments in ([], ["-h"], ["--help"], ["help"]):
        print(format_overview())
        return 0
    if arguments == ["--version"]:
        print(f"imgclf {imgclf.__version__}")
        return 0
    try:
        options = parse_arguments(arguments)
        return _HANDLERS[options.command](options) or 0
    except UserError as error:
        return _report_error(str(error), 2)
    except BrokenPipeError:  # As in `imgclf predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        return _report_error(f"{prefix}{error.strerror or error}. Fix the cause, and run the same command again.", 2)
    except KeyboardInterrupt as interrupt:
        has_checkpoint = hasattr(interrupt, "exit_status")
        message = "Stopped, with progress saved. The same command resumes." if has_checkpoint else "Stopped."
        return _report_error(message, getattr(interrupt, "exit_status", 130))


def _report_error(message: str, exit_status: int) -> int:
    print(f"imgclf: {' '.join(message.splitlines())}", file=sys.stderr)
    return exit_status


def _handle_train(options: argparse.Namespace) -> None:
    from imgclf.reporting.terminal import format_result_summary

    _load_config(options)  # Reports an invalid setting before JAX is imported.
    run = imgclf.train(options.config, options.overrides, workdir=options.workdir)
    from imgclf.runtime.distributed import is_primary_process

    if is_primary_process():
        print(format_result_summary(run.metrics, run.folder))
        _export_requested_figures(options, run.folder)


def _handle_inspect(options: argparse.Namespace) -> None:
    from imgclf.reporting.terminal import format_inspection_summary

    directory = imgclf.inspect(options.config, options.overrides, workdir=options.workdir)
    print(format_inspection_summary(directory))
    _export_requested_figures(options, directory)


def _handle_summary(options: argparse.Namespace) -> None:
    from imgclf.applicability import list_user_settings, reject_unused_settings
    from imgclf.commands.summary import format_model_summary
    from imgclf.config import get_source_or_default

    config = _load_config(options)
    reject_unused_settings(list_user_settings(get_source_or_default(options.config), options.overrides), [config])
    print(format_model_summary(config))


def _handle_predict(options: argparse.Namespace) -> int:
    from imgclf.commands.predict import is_prediction_table
    from imgclf.runs.output_guard import check_output_file
    from imgclf.runs.results import stream_predictions

    if output_path := Path(options.output) if options.output else None:
        check_output_file(output_path, options.paths, is_prediction_table)
    run = _load_run(options)
    results = run.predict_files(*options.paths)
    if failure_count := stream_predictions(output_path, run.classes, results, run.operating_point):
        return _report_error(f"{failure_count:,} of the inputs could not be read; see the error column.", 1)
    return 0


def _handle_evaluate(options: argparse.Namespace) -> None:
    from imgclf.reporting.terminal import format_result_summary
    from imgclf.runs.results import read_json

    run = _load_run(options)
    directory = run.evaluate(options.data, options.overrides, threshold=options.threshold, workdir=options.workdir)
    print(format_result_summary(read_json(directory / "metrics.json"), directory))
    _export_requested_figures(options, directory)


def _handle_compare(options: argparse.Namespace) -> None:
    from imgclf.reporting.run_comparison import format_comparison_summary

    if options.overrides:
        raise UserError(f"`compare` uses the runs' settings; remove --config.{min(options.overrides)}.")
    result = imgclf.compare(*options.runs, workdir=options.workdir)
    print(format_comparison_summary(result.comparison, result.directory))
    _export_requested_figures(options, result.directory)


def _handle_figures(options: argparse.Namespace) -> None:
    if options.overrides:
        raise UserError(f"`figures` converts existing files; remove --config.{min(options.overrides)}.")
    _export_figures(Path(options.run))


def _handle_export(options: argparse.Namespace) -> None:
    output_directory = _load_run(options).export(options.output, options.format.lower())
    print(f"Exported to {output_directory}. The reloaded export matches the run's probabilities.")


def _handle_sweep(options: argparse.Namespace) -> int:
    from imgclf.reporting.comparison_text import format_sweep_summary

    vary: dict[str, str] = {}
    for key, _, values in (option.removeprefix("config.").partition("=") for option in options.vary):
        vary[key] = f"{vary[key]},{values}" if key in vary else values
    names = ("one_at_a_time", "search", "seeds", "metric", "shard", "workdir")
    keywords = {name: getattr(options, name) for name in names}
    result = imgclf.sweep(options.config, options.overrides, vary=vary, **keywords)
    print(format_sweep_summary(result.comparison, result.remaining_count, result.folder))
    if result.comparison and all(variant["failed"] for variant in result.comparison["variants"]):
        return _report_error("Every variant has a failed trial, so there is nothing to compare.", 1)
    if result.comparison:
        _export_requested_figures(options, result.folder)
    return 0


def _handle_bench(options: argparse.Namespace) -> None:
    from imgclf.reporting.bench_text import format_bench_summary

    _load_config(options)
    keywords = {name: getattr(options, name) for name in ("batch_sizes", "precisions", "devices", "seconds", "trace")}
    print(format_bench_summary(imgclf.bench(options.config, options.overrides, output=options.output, **keywords)))
    if options.output:
        print(f"Results: {options.output}\nPlot: {Path(options.output).with_suffix('.svg')}")


def _handle_settings(_: argparse.Namespace) -> None:
    from imgclf.applicability import describe_conditions

    for key, setting in SETTINGS.items():
        choices = f" One of: {', '.join(setting.choices)}." if setting.choices else ""
        text = f"{setting.description}{choices} {describe_conditions(key)}"
        description = textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    ")
        print(f"--config.{key}={setting.format_value(setting.default)}\n{description}")


def _export_requested_figures(options: argparse.Namespace, directory: Path) -> None:
    if options.figures:
        _export_figures(directory)


def _export_figures(directory: Path) -> None:
    print(f"Figures as PDF and PNG: {imgclf.export_figures(directory)[0].parent}")


def _load_config(options: argparse.Namespace) -> "ConfigDict":
    from imgclf.config import get_source_or_default, load_config

    return load_config(get_source_or_default(options.config), options.overrides)


def _load_run(options: argparse.Namespace) -> "Run":
    if options.overrides and options.command != "evaluate":
        raise UserError(f"`{options.command}` uses the run's settings; remove --config.{min(options.overrides)}.")
    return imgclf.load_run(options.run, options.config and imgclf.load_config(options.config).model.module)


_HANDLERS = {
    "train": _handle_train,
    "inspect": _handle_inspect,
    "summary": _handle_summary,
    "predict": _handle_predict,
    "evaluate": _handle_evaluate,
    "compare": _handle_compare,
    "figures": _handle_figures,
    "export": _handle_export,
    "sweep": _handle_sweep,
    "bench": _handle_bench,
    "settings": _handle_settings,
}

if __name__ == "__main__":
    sys.exit(run_program())
