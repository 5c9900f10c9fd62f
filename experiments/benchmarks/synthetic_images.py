"""Distinct synthetic images for benchmarks: smooth color fields plus noise, which compress like photographs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

_CLASS_COUNT = 10


def create_image_directory(parent_directory: Path, image_count: int, image_size: tuple[int, int], suffix: str) -> Path:
    """Returns a dataset of `image_count` images in class directories, reusing one that exists in `parent_directory`."""
    image_directory = parent_directory / f"{image_count}-{image_size[0]}x{image_size[1]}-{suffix}"
    if image_directory.exists():
        return image_directory
    temporary_directory = image_directory.with_suffix(".tmp")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 16, image_size[::-1], np.uint8)).convert("RGB")

    def write_image(image_index: int) -> None:
        color_field = Image.fromarray(np.random.default_rng(image_index).integers(0, 240, (12, 16, 3), np.uint8))
        path = temporary_directory / f"class{image_index % _CLASS_COUNT}" / f"{image_index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        ImageChops.add(color_field.resize(image_size, Image.Resampling.BILINEAR), noise).save(path, quality=90)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_image, range(image_count)))
    return temporary_directory.rename(image_directory)
