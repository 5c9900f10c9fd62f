"""Runs imgclf and a PyTorch or Keras baseline alternately on the same task, and prints a Markdown table.

    python experiments/benchmarks/compare.py --torch=PYTHON --keras=PYTHON [--data=DIRECTORY] [CASE ...]

Each PYTHON is the interpreter of a separate environment: --torch needs torch, transformers, scikit-learn and Pillow;
--keras needs keras, tensorflow-cpu and Pillow. DIRECTORY contains the datasets, at the relative paths listed in
training_cases.py and command_cases.py. Synthetic images are also written there.
"""

import argparse
import tempfile
from pathlib import Path

import command_cases
import training_cases
from timing import TABLE_HEADER

CASE_RUNNERS = {
    **dict.fromkeys([*training_cases.DATASET_PATHS, *training_cases.SYNTHETIC_CASES], training_cases.run_case),
    **dict.fromkeys(command_cases.CASE_FACTORIES, command_cases.run_case),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASE_RUNNERS), metavar="CASE", help=", ".join(CASE_RUNNERS))
    parser.add_argument("--torch", required=True, metavar="PYTHON")
    parser.add_argument("--keras", required=True, metavar="PYTHON")
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIRECTORY")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for unknown_case in set(options.cases) - set(CASE_RUNNERS):
        parser.error(f"unknown case {unknown_case}")
    print(TABLE_HEADER)
    for case in options.cases:
        with tempfile.TemporaryDirectory() as temporary_directory:
            print(CASE_RUNNERS[case](case, options, Path(temporary_directory)), flush=True)


if __name__ == "__main__":
    main()
