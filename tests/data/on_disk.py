"""Creates and loads small datasets on disk."""

import zlib

import numpy as np
from PIL import Image

from imgclf.config import load_config
from imgclf.data.loading import load_dataset


def generate_noise(name, shape=(8, 8)):
    """Returns a random uint8 array, seeded by `name`."""
    return np.random.default_rng(zlib.crc32(str(name).encode())).integers(0, 256, shape, np.uint8)


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_noise(name)).save(root / name, "PNG")
    return root


def write_two_classes(root, image_count=5):
    return write_images(root, *(f"{label}/{index}.png" for label in ("cat", "dog") for index in range(image_count)))


def create_config(path, **settings):
    """`size=4` sets data.size; `split__test_pattern="x"` sets split.test_pattern."""
    overrides = {key.replace("__", ".") if "__" in key else f"data.{key}": value for key, value in settings.items()}
    return load_config(None, {"data.path": str(path), "data.size": 8, "data.color": "grey"} | overrides)


def load_path(path, **settings):
    return load_dataset(create_config(path, **settings))


def get_label_names(dataset):
    return [dataset.classes[class_index] for class_index in dataset.labels]


def get_skip_reasons(dataset):
    return {skipped.path: skipped.reason for skipped in dataset.skipped}
