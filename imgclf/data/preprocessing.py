"""Input preprocessing, shared by training, evaluation and prediction."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from imgclf.data.dataset import Dataset
from imgclf.data.images.decoded import DecodedImage, UnreadableImageError
from imgclf.data.images.decoding import DicomFrame, ImageSource, create_memory_error, decode_image
from imgclf.data.images.intensity import fit_intensity_range, narrow_values_to_uint8, scale_intensities
from imgclf.data.images.parallel import map_items_in_parallel
from imgclf.data.images.resizing import Geometry
from imgclf.errors import OutOfMemoryError

_VALUES_PER_CHUNK = 2**20
_NOMINAL_SCALES = np.array([1, *(255 / (2**bit_depth - 1) for bit_depth in range(1, 17))], np.float32)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """A model's input is `(intensities / 255 - mean) / std`."""

    shape: tuple[int, int, int]
    resize: str
    intensity_range: tuple[float, float] | None  # Of high-bit-depth images; None if the training set had none.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bands: tuple[int, ...] = ()  # The one-based bands to read from TIFF files.

    def to_json(self) -> dict[str, Any]:
        """Returns the record stored with a model. Its keys are part of the run format."""
        return {
            "shape": list(self.shape),
            "resize": self.resize,
            "deep_range": self.intensity_range and list(self.intensity_range),
            "mean": list(self.mean),
            "std": list(self.std),
        } | ({"bands": list(self.bands)} if self.bands else {})

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Preprocessing":
        shape, mean, std = tuple(record["shape"]), tuple(record["mean"]), tuple(record["std"])
        intensity_range = record["deep_range"] and tuple(record["deep_range"])
        return cls(shape, record["resize"], intensity_range, mean, std, tuple(record.get("bands", ())))

    def compute_intensities(self, pixels: np.ndarray) -> np.ndarray:
        """Returns one or more images of `Dataset.pixels` in [0, 255]: uint8 unchanged, other data as float32."""
        if pixels.dtype == np.uint8:
            return pixels
        values, bit_depths = np.asarray(pixels["value"]), np.asarray(pixels["bit_depth"])
        if self.intensity_range is not None:
            return np.where(bit_depths > 0, scale_intensities(values, *self.intensity_range), values)
        # The model was trained on 8-bit images only, so the range is that of the data type, independent of the values.
        return np.clip(values * _NOMINAL_SCALES[bit_depths], 0, 255)

    def read_image(self, source: str | os.PathLike[str] | Image.Image | np.ndarray) -> np.ndarray:
        """Returns the intensities of one image, processed as in training. Raises UnreadableImageError."""
        image_source = self._convert_source(source)
        geometry = Geometry(self.shape, self.resize, self.bands)
        try:
            image = decode_image(image_source, geometry.min_decoded_side, self.bands)
            if self.intensity_range is None:
                _check_nominal_range(image)
            return self.compute_intensities(geometry.resize_image(image))
        except MemoryError:
            raise create_memory_error(image_source) from None

    def read_images(self, sources: Sequence[Any]) -> Iterator[np.ndarray | str]:
        """Yields the intensities or the error message of each source. A source may be an UnreadableImageError."""
        return map_items_in_parallel(self._read_image_or_error, sources, math.prod(self.shape))

    def _read_image_or_error(self, source: Any) -> np.ndarray | str:
        try:
            return str(source) if isinstance(source, UnreadableImageError) else self.read_image(source)
        except (UnreadableImageError, OutOfMemoryError) as error:
            return str(error)

    def _convert_source(self, source: Any) -> ImageSource:
        if isinstance(source, DicomFrame | Image.Image):
            return source
        if isinstance(source, str | os.PathLike):
            return Path(source)
        try:
            array = np.asarray(source)
        except ValueError:
            raise UnreadableImageError("its rows differ in length") from None
        return narrow_values_to_uint8(array, peak_threshold=1) if self.intensity_range is None else array


def _check_nominal_range(image: DecodedImage) -> None:
    """Rejects an `image` of which most values would be clipped to white by the nominal range of its type."""
    white_level = 2**image.bit_depth - 1
    if image.raw_values is not None and white_level and (image.raw_values > white_level).mean() > 0.5:
        raise UnreadableImageError(
            f"most values exceed {white_level:,}, the white level of a model trained on 8-bit images; "
            "convert it to 8 bits"
        )


def fit_preprocessing(config: ConfigDict, dataset: Dataset, train_indices: np.ndarray) -> Preprocessing:
    """Fits the intensity range and the channel statistics on the samples at `train_indices` only."""
    geometry = Geometry.from_config(config)
    shape, chunk_size = geometry.shape, max(1, _VALUES_PER_CHUNK // dataset.pixels[0].size)
    chunks = np.split(np.sort(train_indices), range(chunk_size, len(train_indices), chunk_size))
    intensity_range = None if dataset.pixels.dtype == np.uint8 else _fit_dataset_range(dataset.pixels, chunks)
    identity = Preprocessing(
        shape, geometry.resize, intensity_range, (0.0,) * shape[2], (1.0,) * shape[2], geometry.bands
    )
    if not config.data.standardize:
        return identity
    sums, squared_sums = np.zeros((2, shape[2]))
    for indices in chunks:
        intensities = identity.compute_intensities(dataset.pixels[indices])
        channels = np.ascontiguousarray(intensities.reshape(-1, shape[2]).T, np.float64)
        sums += channels.sum(axis=1)
        squared_sums += np.einsum("cn,cn->c", channels, channels)
    pixel_count = len(train_indices) * shape[0] * shape[1]
    mean = sums / pixel_count / 255
    std = np.sqrt(np.maximum(squared_sums / pixel_count / 255**2 - mean**2, 0))
    return dataclasses.replace(identity, mean=tuple(mean.tolist()), std=tuple(np.where(std < 1e-6, 1.0, std).tolist()))


def _fit_dataset_range(pixels: np.ndarray, index_chunks: list[np.ndarray]) -> tuple[float, float] | None:
    low, high = np.inf, -np.inf
    for chunk in (pixels[indices] for indices in index_chunks):
        values = chunk["value"][chunk["bit_depth"] > 0]
        low, high = float(values.min(initial=low)), float(values.max(initial=high))
    return fit_intensity_range(low, high) if low <= high else None
