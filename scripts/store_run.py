"""Stores tiny run and sweep directories in the current format, as fixtures that every later version must open.

python -m scripts.store_run
"""

import contextlib
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image

import imgclf
from imgclf.config import create_config
from imgclf.runs.description import FORMAT_VERSION
from imgclf.runs.tensorboard import EventLog
from tests.models.custom_modules import Flat
from tests.models.tiny_backbones import install_tiny_backbone

FIXTURE_DIRECTORY = Path(__file__).resolve().parent.parent / "tests" / "stored_runs"
# Both convolution layouts, with and without batch norm, on non-square images.
CNN_SETTINGS = {
    "data.path": "images",
    "data.size": (8, 12),
    "data.standardize": True,
    "model.filters": (8, 4),
    "model.batch_norm": (False, True),
    "model.dense": 6,
    "model.activation": "tanh",
    "optimizer.learning_rate": 0.01,
    "train.epochs": 20,
}
_SHORT_TRAINING = {"data.path": "images", "train.epochs": 3, "train.batch_size": 8, "optimizer.clip_norm": 1}
_VIT_PROBE = {"data.path": "images", "model.name": "dinov2_small", "model.weights": "dinov2_small", "data.size": 16}
_VIT = _VIT_PROBE | _SHORT_TRAINING
_RESNET = _VIT | {"model.name": "resnet18", "model.weights": "resnet18", "finetune.blocks": 1}
_MLP = _SHORT_TRAINING | {"model.name": "mlp", "model.dense": 4, "data.size": 8}
_SGD = {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "optimizer.weight_decay": 0.01, "train.keep_best": True}
RUN_SETTINGS: dict[str, dict[str, Any]] = {
    "run": CNN_SETTINGS,
    "vit_probe": _VIT_PROBE | {"split.folds": 2},
    "resnet_fine_tuned": _RESNET,
}
# Each is stored after an interrupt as NAME, and uninterrupted as NAME_finished.
INTERRUPTED_SETTINGS: dict[str, dict[str, Any]] = {
    "interrupted_cnn": CNN_SETTINGS | _SHORT_TRAINING | _SGD | {"augment.shift": 0.1, "model.dropout": 0.1},
    "interrupted_vit": _VIT | {"finetune.blocks": 1, "augment.flip_horizontal": True, "optimizer.name": "adamw"},
}
SWEEP_SETTINGS: dict[str, dict[str, Any]] = {"sweep": _MLP, "module_sweep": _MLP | {"model.module": Flat}}
SWEEP_OPTIONS: dict[str, Any] = {"vary": {"optimizer.learning_rate": [0.001, 0.01]}, "seeds": 2, "verbose": False}


def write_images(directory: Path, seeds: range) -> None:
    for seed in seeds:
        pixels = np.random.default_rng(seed).integers(0, 200, (10, 14, 3), np.uint8)
        pixels[..., seed % 3] += 20
        path = directory / ("red", "green", "blue")[seed % 3] / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def train_model(settings: dict[str, Any], workdir: str) -> imgclf.Run:
    return imgclf.train(imgclf.default_config(), settings, workdir=workdir, verbose=False)


def write_fixtures(monkeypatch: pytest.MonkeyPatch) -> None:
    write_images(Path("images"), range(30))
    write_images(Path("new_images"), range(24, 42))
    for name in ("dinov2_small", "resnet18"):
        install_tiny_backbone(monkeypatch, Path(name), name)
    for name, settings in RUN_SETTINGS.items():
        train_model(settings, name)
    imgclf.load_run("run").evaluate("new_images", workdir="evaluation", verbose=False)
    for name, settings in SWEEP_SETTINGS.items():
        # Stored trial names depend on model.name and model.dense, which are rejected as overrides with model.module.
        imgclf.sweep(create_config(settings), workdir=name, **SWEEP_OPTIONS)
    for name, settings in INTERRUPTED_SETTINGS.items():
        train_model(settings, f"{name}_finished")
    monkeypatch.setattr(
        EventLog, "write_history", lambda _, records: signal.raise_signal(signal.SIGINT) if records else None
    )
    for name, settings in INTERRUPTED_SETTINGS.items():
        with contextlib.suppress(KeyboardInterrupt):
            train_model(settings, name)
    for marker_path in Path().rglob("commit_success.txt"):  # Orbax writes the absolute path into these.
        marker_path.write_text("")


def main() -> None:
    archive_path = FIXTURE_DIRECTORY / f"format_{FORMAT_VERSION}_all.zip"
    if archive_path.exists():
        raise SystemExit(
            f"{archive_path} exists, and a stored fixture is never replaced. Increment FORMAT_VERSION first."
        )
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
        write_fixtures(patch)
        shutil.make_archive(str(archive_path.with_suffix("")), "zip")


if __name__ == "__main__":
    main()
