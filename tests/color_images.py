"""Writes class directories of small noise images. Each class has a different dominant color channel."""

import numpy as np
from PIL import Image

CLASSES = ("=red", "green", "blü e")
SETTINGS = {"data.size": 12, "model.filters": "8,4", "model.dense": 8, "train.epochs": 3, "data.standardize": True}


def write_dataset(directory, classes=CLASSES, images_per_class=12, seed=0):
    generator = np.random.default_rng(seed)
    for class_name in classes:
        (directory / class_name).mkdir(parents=True, exist_ok=True)
        for image_index in range(images_per_class):
            pixels = generator.integers(0, 200, (20, 24, 3))
            pixels[..., CLASSES.index(class_name) if class_name in CLASSES else 0] += 50
            Image.fromarray(pixels.astype(np.uint8)).save(directory / class_name / f"{seed}-{image_index}.png")
    return directory
