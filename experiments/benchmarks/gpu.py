"""Measures imgclf against PyTorch CUDA graphs on one GPU. It needs torch and timm, and no data or network.

python experiments/benchmarks/gpu.py [first_run] [recipes] [trials] [backbone]
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from timing import IMGCLF_COMMAND, measure_command

import imgclf
from imgclf.config import get_image_shape

# The training and validation image counts and the class count of each recipe's dataset. The pixels are noise.
RECIPE_SIZES = {"olivetti": (360, 0, 40), "vehicles": (2932, 713, 2), "fruits": (1158, 290, 3)}
TRIAL_COUNT = 100


def create_arrays(recipe_name: str) -> dict[str, Any]:
    train_count, validation_count, class_count = RECIPE_SIZES[recipe_name]
    splits = np.repeat(["train", "validation", "test"], [train_count, validation_count, 40])
    image_shape = get_image_shape(imgclf.load_config(recipe_name))
    images = np.random.default_rng(0).integers(0, 256, (len(splits), *image_shape), np.uint8)
    return {"images": images, "labels": np.arange(len(splits)) % class_count, "splits": splits}


def measure_baseline_seconds(recipe_name: str) -> float:
    from gpu_torch import measure_recipe_step

    config, (train_count, _, class_count) = imgclf.load_config(recipe_name), RECIPE_SIZES[recipe_name]
    height, width, channel_count = get_image_shape(config)
    step_seconds = measure_recipe_step(config.to_dict(), (train_count, channel_count, height, width), class_count)
    return step_seconds * config.train.epochs * -(-train_count // config.train.batch_size)


def print_row(case: str, value: float, baseline: float, unit: str) -> None:
    ratio = baseline / value if unit == "s" else value / baseline
    print(f"| {case} | {value:,.2f} {unit} | {baseline:,.2f} {unit} | {ratio:.2f}× |", flush=True)


def measure_first_run(directory: Path) -> None:
    """Runs `olivetti` twice with empty caches, to check determinism across compilations, then with warm caches."""
    for run_name, cache_name in (("first", "a"), ("second", "b"), ("warm", "b")):
        command = [*IMGCLF_COMMAND, "--config=olivetti", f"--workdir={directory / run_name}"]
        process_seconds = measure_command(command, directory / cache_name)[1]["process_seconds"]
        metrics, predictions = (
            imgclf.load_run(directory / run_name).metrics,
            (directory / run_name / "predictions.csv").read_bytes(),
        )
        is_identical = predictions == (directory / "first" / "predictions.csv").read_bytes()
        details = (
            f"{metrics['seconds']}, accuracy {metrics['test']['accuracy']}, identical to the first: {is_identical}"
        )
        print(f"olivetti, {run_name} run: {process_seconds:.1f} s, {details}", flush=True)


def measure_recipes(directory: Path) -> None:
    for recipe_name in RECIPE_SIZES:
        arrays, run_directory = create_arrays(recipe_name), directory / recipe_name
        run = imgclf.train(recipe_name, {"data.classes": ()}, **arrays, workdir=run_directory, verbose=False)
        print_row(
            f"`{recipe_name}`, training", run.metrics["seconds"]["train"], measure_baseline_seconds(recipe_name), "s"
        )


def measure_trials(directory: Path) -> None:
    start_time, vary = time.perf_counter(), {"optimizer.learning_rate": [0.005, 0.01]}
    result = imgclf.sweep("olivetti", vary=vary, seeds=TRIAL_COUNT // 2, workdir=directory / "sweep", verbose=False)
    total_seconds, baseline_seconds = (
        time.perf_counter() - start_time,
        TRIAL_COUNT * measure_baseline_seconds("olivetti"),
    )
    assert result.comparison
    train_seconds = sum(trial["seconds"] for variant in result.comparison["variants"] for trial in variant["trials"])
    print_row(f"{TRIAL_COUNT} trials of `olivetti`, training", train_seconds, baseline_seconds, "s")
    print_row(
        f"{TRIAL_COUNT} trials of `olivetti`, with compilation and the report", total_seconds, baseline_seconds, "s"
    )


def measure_backbone(_: Path) -> None:
    from gpu_torch import measure_backbone_rates

    overrides = {"data.size": 224, "finetune.blocks": 99, "train.precision": "bfloat16"}
    results = imgclf.bench(None, overrides, batch_sizes=[32], precisions=["bfloat16"], devices=[1], verbose=False)
    inference_rate, training_rate = measure_backbone_rates(256, 32)
    print_row("DINOv2-S features", results["inference"][0]["images_per_second"]["median"], inference_rate, "images/s")
    print_row("DINOv2-S fine-tuning", results["training"][0]["images_per_second"]["median"], training_rate, "images/s")


CASES = {
    "first_run": measure_first_run,
    "recipes": measure_recipes,
    "trials": measure_trials,
    "backbone": measure_backbone,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "IMGCLF_CACHE": f"{temporary_directory}/cache"}
        for case_name in sys.argv[1:] or CASES:
            CASES[case_name](Path(temporary_directory))
