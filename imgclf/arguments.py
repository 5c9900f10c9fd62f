"""Command-line argument parsing."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from imgclf.errors import UserError, find_closest_match
from imgclf.settings import COMPARISON_METRICS, SETTINGS

_COMMAND_DESCRIPTIONS = {
    "train": "Train a model, evaluate it and write a report; resumes an unfinished run. The default command.",
    "inspect": "Report a dataset's statistics and problems.",
    "summary": "List a model's layers, output shapes and parameter counts.",
    "predict": "Classify files or directories with a finished run, and write CSV.",
    "evaluate": "Evaluate a finished run on another labelled dataset.",
    "compare": "Compare finished runs or evaluations on the test images that they share.",
    "figures": "Write the figures of a finished directory as PDF and 300 dpi PNG.",
    "export": "Export a model that runs without imgclf.",
    "sweep": "Compare variants of a config on the same splits and seeds; resumes or extends an existing sweep.",
    "bench": "Benchmark a config on the available devices.",
    "settings": "List every setting, with its default and description.",
}
_BOOLEAN_FLAGS = ("--help", "--one-at-a-time", "--figures")  # Every other option takes a value.
_OVERRIDE_PATTERN = re.compile(r"--(?P<negated>no)?config\.(?P<key>[^=]*)(?:=(?P<value>.*))?", re.DOTALL)
_SETTINGS_HELP = "Override any setting with --config.KEY=VALUE, e.g. --config.train.epochs=5 --config.model.dense=64,32"


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns `command`, its options, and `overrides` from each --config.KEY=VALUE. Arguments may be in any order."""
    argv, overrides = _extract_overrides(argv)
    command = _pop_command(argv)
    options, unknown_arguments = _create_parser(command).parse_known_intermixed_args(argv)
    for argument in unknown_arguments:
        if argument.startswith("--") and (key := argument[2:].partition("=")[0]) in SETTINGS:
            raise UserError(f"Unknown option --{key}. Did you mean --config.{key}?")
        if command == "train" and argument.partition("=")[0] == "--threshold":
            raise UserError("Unknown option --threshold. Did you mean --config.scoring.threshold?")
        raise UserError(f"`{command}` does not accept the argument {argument}. See `imgclf {command} --help`.")
    data_path = getattr(options, "data", None)
    if data_path and overrides.setdefault("data.path", data_path) != data_path:
        raise UserError(f"DATA={data_path} conflicts with --config.data.path={overrides['data.path']}; remove either.")
    return argparse.Namespace(command=command, overrides=overrides, **vars(options))


def format_overview() -> str:
    """Returns the text of `imgclf --help`."""
    commands = "\n".join(f"  {name:<9} {description}" for name, description in _COMMAND_DESCRIPTIONS.items())
    return (
        "usage: imgclf [COMMAND] [DATA] [--config=NAME] [--workdir=DIR] [--config.KEY=VALUE ...]\n\n"
        f"{commands}\n\n{_SETTINGS_HELP}\n"
        "`imgclf COMMAND --help` lists a command's options. Example: imgclf train --config=olivetti"
    )


def _extract_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments other than --config.KEY options, and the values of those options by key."""
    other_arguments, overrides, unparsed_arguments = [], {}, list(argv)
    while unparsed_arguments:
        argument = unparsed_arguments.pop(0)
        if not (match := _OVERRIDE_PATTERN.fullmatch(argument)):
            other_arguments.append(argument)
            continue
        key, value = match["key"], match["value"]
        next_argument = unparsed_arguments[0] if unparsed_arguments else "--"
        if value is None and key in SETTINGS and SETTINGS[key].value_type is bool:
            has_explicit_value = not match["negated"] and re.fullmatch(r"(?i)((true|false),?)+", next_argument)
            value = unparsed_arguments.pop(0) if has_explicit_value else str(not match["negated"])
        elif value is None and key in SETTINGS:
            if next_argument.startswith("--"):
                raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
            value = unparsed_arguments.pop(0)
        overrides[key] = value or ""
    return other_arguments, overrides


def _pop_command(argv: list[str]) -> str:
    """Removes and returns the first positional argument of `argv` if it is a command; otherwise returns "train"."""
    takes_value = [argument[:2] == "--" and "=" not in argument and argument not in _BOOLEAN_FLAGS for argument in argv]
    is_option_value = [False, *takes_value]
    positionals = [index for index, argument in enumerate(argv) if argument[:1] != "-" and not is_option_value[index]]
    name = argv[positionals[0]] if positionals else ""
    if name in _COMMAND_DESCRIPTIONS:
        return argv.pop(positionals[0])
    if re.fullmatch(r"[a-z]+", name) and not Path(name).exists():
        suggestion = find_closest_match(name, _COMMAND_DESCRIPTIONS)
        raise UserError(f"{name} is neither a command nor an existing path. Did you mean {suggestion}?")
    return "train"


def _create_parser(command: str) -> _ArgumentParser:
    epilog = _SETTINGS_HELP if command in ("train", "inspect", "summary", "evaluate", "sweep", "bench") else None
    description = _COMMAND_DESCRIPTIONS[command]
    parser = _ArgumentParser(f"imgclf {command}", description=description, epilog=epilog, allow_abbrev=False)
    add_argument = parser.add_argument
    # A shell does not expand the ~ of --workdir=~/runs, and Path.expanduser raises an error for an unknown user.
    expand_user = os.path.expanduser
    if command in ("train", "inspect", "summary", "sweep", "bench"):
        add_argument("data", nargs="?", metavar="DATA", help="shorthand for --config.data.path")
        add_argument("--config", type=expand_user, help="a config file, or the name of a bundled config")
    if command in ("predict", "evaluate", "export"):
        add_argument("run", metavar="RUN", help="the directory of a finished run")
        add_argument("--config", type=expand_user, help="the config file that sets model.module, if the run uses it")
    if command == "predict":
        add_argument("paths", nargs="+", metavar="PATH", help="image files, directories or array files")
        add_argument("--output", type=expand_user, metavar="CSV", help="default: standard output")
    if command == "evaluate":
        add_argument("data", metavar="DATA", help="a labelled dataset, in any layout that train supports")
        threshold_help = "shorthand for --config.scoring.threshold, as in 0.3 or youden; default: the run's threshold"
        add_argument("--threshold", metavar="VALUE", help=threshold_help)
    if command == "compare":
        add_argument("runs", nargs="+", metavar="RUN", help="directories from train or evaluate; the baseline is first")
    if command == "figures":
        add_argument("run", metavar="RUN", help="a directory with a report")
    if command == "export":
        add_argument("--output", required=True, type=expand_user, metavar="PATH", help="the directory to create")
        add_argument("--format", default="stablehlo", metavar="stablehlo|savedmodel")
    if command == "sweep":
        vary_help = "values to compare, the first being the baseline; enclose a list in brackets; repeat for a grid"
        add_argument("--vary", action="append", default=[], metavar="KEY=A,B", help=vary_help)
        add_argument("--one-at-a-time", action="store_true", help="change one setting per variant, instead of a grid")
        add_argument("--search", type=int, metavar="N", help="sample N random variants; --vary accepts KEY=LOW..HIGH")
        add_argument("--seeds", type=int, metavar="N", help="default: 1 in cross-validation, otherwise 5")
        add_argument("--metric", metavar="|".join(COMPARISON_METRICS), help="the metric to compare; default: accuracy")
        add_argument("--shard", metavar="I/N", help="run only shard I of N, as in a job array")
    if command == "bench":
        add_argument("--batch-sizes", default="", metavar="A,B", help="default: train.batch_size, its half and double")
        add_argument("--precisions", default="", metavar="A,B", help="default: both; on a CPU, train.precision")
        add_argument("--devices", default="", metavar="A,B", help="device counts; default: 1, and all devices")
        add_argument("--seconds", default="1", metavar="S", help="the duration of each measurement; default: 1")
        add_argument("--output", type=expand_user, metavar="JSON", help="also write the results, and an SVG plot")
        add_argument("--trace", type=expand_user, metavar="DIR", help="also write a profiler trace of each case")
    if command in ("train", "inspect", "evaluate", "compare", "sweep"):
        add_argument("--workdir", type=expand_user, metavar="DIR", help="the output directory; default: under runs/")
        add_argument("--figures", action="store_true", help="also write the figures as PDF and 300 dpi PNG")
    return parser
