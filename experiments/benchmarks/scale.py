"""Measures time and memory for one epoch on 10,000 and 100,000 synthetic images, starting from an empty cache.

    python experiments/benchmarks/scale.py DIRECTORY

Writes 1 GB of images to DIRECTORY, and temporarily uses another 4.9 GB for the decoded pixels.
"""

import json
import sys
import tempfile
from pathlib import Path

from synthetic_images import create_image_directory
from timing import IMGCLF_COMMAND, format_setting_flags, measure_command

SETTINGS = {"data.size": 128, "model.filters": "8,16", "model.stride": 2, "train.epochs": 1}

if __name__ == "__main__":
    print("| Images | Loading, s | Training, s | Process, s | Peak GB |\n" + "|---" * 5 + "|")
    for image_count in (10_000, 100_000):
        image_directory = create_image_directory(Path(sys.argv[1]), image_count, (128, 128), "jpg")
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_directory = Path(temporary_directory, "run")
            flags = ["--config=scratch", *format_setting_flags(SETTINGS), f"--workdir={run_directory}"]
            _, measurement = measure_command(
                [*IMGCLF_COMMAND, image_directory, *flags], Path(temporary_directory, "cache")
            )
            seconds = json.loads((run_directory / "metrics.json").read_bytes())["seconds"]
        values = (seconds["load"], seconds["train"], measurement["process_seconds"], measurement["peak_gigabytes"])
        print(f"| {image_count:,} | {' | '.join(f'{value:.1f}' for value in values)} |", flush=True)
