"""Noise images for the tiny backbones. Class 1 is brighter than class 0."""

import numpy as np

SAMPLE_COUNT = 80
LABELS = np.arange(SAMPLE_COUNT) % 2
_NOISE = np.random.default_rng(0).integers(0, 200, (SAMPLE_COUNT, 16, 16, 3))
IMAGES = (_NOISE + 12 * LABELS.reshape(-1, 1, 1, 1)).astype(np.uint8)
ARRAYS = {"images": IMAGES, "labels": LABELS}
