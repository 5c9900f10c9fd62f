"""The outputs of a backbone's frozen stages, cached in memory and on disk."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from imgclf import models
from imgclf.data import cache
from imgclf.data.dataset import Dataset
from imgclf.data.preprocessing import Preprocessing
from imgclf.inference.classifier import IDENTITY_SCALING, Classifier, InputScaling, compute_outputs
from imgclf.models.backbones.hub import WeightsFile, load_weights
from imgclf.models.network import Network, Variables

_CHUNK_SIZE = 64  # Images per cache entry. An interrupt discards at most one chunk.
_MAX_MEMORY_ENTRIES = 4
_memory_cache: dict[tuple, np.ndarray] = {}
_extraction_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class CachedFeatureClassifier(Classifier):
    """Computes logits for `pixels` from their `features`, without running the frozen stages again."""

    pixels: np.ndarray
    features: np.ndarray
    last_stages: Network

    @property
    def last_stage_variables(self) -> Variables:
        shapes = self.last_stages.variable_shapes
        return {
            collection: {name: self.variables[collection][name] for name in shapes[collection]} for collection in shapes
        }

    def compute_logits(self, pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if pixels is not self.pixels or not len(indices):
            return super().compute_logits(pixels, indices)
        load_features = self.features.__getitem__
        return compute_outputs(self.last_stages, self.last_stage_variables, IDENTITY_SCALING, load_features, indices)


def extract_features(
    network: Network,
    stage_index: int,
    weights_file: WeightsFile,
    dataset: Dataset,
    preprocessing: Preprocessing,
    report_progress: Callable[[int], None],
) -> np.ndarray:
    """Returns the input of stage `stage_index` for every image, and reports the image count after each computed chunk.

    The features depend on no label and on no other image, so all folds can share them.
    """
    first_stages, scaling = network.get_stages_before(stage_index), InputScaling.from_preprocessing(preprocessing)

    def load_chunk(start_index: int, key_prefix: bytes) -> np.ndarray:
        intensities = preprocessing.compute_intensities(dataset.pixels[start_index : start_index + _CHUNK_SIZE])
        name = f"features-{hashlib.sha256(key_prefix + intensities.tobytes()).hexdigest()[:32]}"
        if entry := cache.load_entry(name):
            return entry.arrays["features"]
        variables, indices = load_weights(weights_file, network), np.arange(len(intensities))
        chunk = compute_outputs(first_stages, variables, scaling, intensities.__getitem__, indices)
        with contextlib.suppress(OSError):  # A full disk only disables the cache.
            cache.store_entry(cache.get_writable_directory(), name, {}, {"features": chunk})
        report_progress(start_index + len(chunk))
        return chunk

    memory_key = (dataset.fingerprint, preprocessing, first_stages, weights_file)
    with _extraction_lock:
        if memory_key not in _memory_cache:
            model_sources = [path.read_bytes() for path in sorted(Path(models.__file__).parent.rglob("*.py"))]
            key_prefix = repr(
                (model_sources, weights_file, stage_index, network.input_shape, jax.devices()[0].device_kind)
            ).encode()
            features = np.empty((len(dataset.pixels), *network.get_stages_from(stage_index).input_shape), np.float32)
            for start_index in range(0, len(features), _CHUNK_SIZE):
                features[start_index : start_index + _CHUNK_SIZE] = load_chunk(start_index, key_prefix)
            _memory_cache[memory_key] = features
            if len(_memory_cache) > _MAX_MEMORY_ENTRIES:
                del _memory_cache[next(iter(_memory_cache))]
        return _memory_cache[memory_key]
