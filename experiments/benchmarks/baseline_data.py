"""Reads the config and splits of an imgclf run for the baseline scripts, decoding the images without imgclf."""

import csv
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Split = tuple[np.ndarray, np.ndarray]  # uint8 NHWC images, and class indices.


def read_config(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / "config.json").read_text())["config"]


def list_convolution_layers(model_config: dict[str, Any]) -> list[dict[str, Any]]:
    names = ("filters", "kernel", "stride", "padding", "pool", "batch_norm")
    layer_indices = range(len(model_config["filters"]) if model_config["name"] == "cnn" else 0)
    return [
        {name: model_config[name][layer_index % len(model_config[name])] for name in names}
        for layer_index in layer_indices
    ]


def read_images(
    run_directory: Path, preprocess: Callable[[Image.Image], np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns the images that the run used, and the corresponding rows of files.csv as one array per column."""
    with (run_directory / "files.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "used"]
    data_path = Path(read_config(run_directory)["data"]["path"])
    image_array = np.load(data_path)["images"] if data_path.is_file() else None

    def read_image(path: str) -> np.ndarray:
        if image_array is None:
            return preprocess(Image.open(data_path / path))
        return preprocess(Image.fromarray(image_array[int(path.split("#")[-1])]))

    with ThreadPoolExecutor() as pool:
        images = np.stack(list(pool.map(read_image, (row["path"] for row in rows))))
    return images, {name: np.array([row[name] for row in rows]) for name in rows[0]}


def preprocess_image(image: Image.Image, data_config: dict[str, Any]) -> np.ndarray:
    mode, image_size = {"grey": "L", "rgb": "RGB", "rgba": "RGBA"}[data_config["color"]], data_config["size"]
    pixels = np.array(image.convert(mode).resize((image_size[-1], image_size[0]), Image.Resampling.BILINEAR))
    if mode == "RGBA":
        pixels[..., 3] = 255 - pixels[..., 3]
    return pixels.reshape(*pixels.shape[:2], -1)


def read_splits(run_directory: Path) -> tuple[dict[str, Split], int]:
    """Returns the run's splits by name, and its class count."""
    data_config = read_config(run_directory)["data"]
    images, columns = read_images(run_directory, lambda image: preprocess_image(image, data_config))
    class_names, labels = np.unique(columns["label"], return_inverse=True)
    masks = {name: columns["split"] == name for name in set(columns["split"].tolist())}
    return {name: (images[mask], labels[mask]) for name, mask in masks.items()}, len(class_names)
