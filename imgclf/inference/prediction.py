"""Streaming prediction in constant memory."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from imgclf.inference.classifier import Classifier
from imgclf.runtime.execution import plan_inference

type NamedResult = tuple[str, np.ndarray | str]  # An image's name, with its values or an error message.

# A chunk contains many paths, to amortize starting the decoding workers, but few in-memory images.
_PATHS_PER_CHUNK = 2**15
_IMAGES_PER_CHUNK = 64


def predict_images(classifier: Classifier, named_sources: Iterable[tuple[str, Any]]) -> Iterator[NamedResult]:
    """Yields the probabilities or the error of each image, in input order."""
    plan = plan_inference(classifier.network)
    for batch in itertools.batched(_decode_images(classifier, named_sources), plan.batch_size * plan.batches_per_call):
        images = [result for _, result in batch if not isinstance(result, str)]
        probabilities = iter(classifier.compute_probabilities(np.stack(images)) if images else [])
        yield from ((name, result if isinstance(result, str) else next(probabilities)) for name, result in batch)


def _decode_images(classifier: Classifier, named_sources: Iterable[tuple[str, Any]]) -> Iterator[NamedResult]:
    for chunk in _split_chunks(named_sources):
        names, sources = [name for name, _ in chunk], [source for _, source in chunk]
        yield from zip(names, classifier.preprocessing.read_images(sources), strict=True)


def _split_chunks(named_sources: Iterable[tuple[str, Any]]) -> Iterator[list[tuple[str, Any]]]:
    chunk, cost = [], 0
    for name, source in named_sources:
        chunk.append((name, source))
        cost += 1 if isinstance(source, str | os.PathLike) else _PATHS_PER_CHUNK // _IMAGES_PER_CHUNK
        if cost >= _PATHS_PER_CHUNK:
            yield chunk
            chunk, cost = [], 0
    yield chunk
