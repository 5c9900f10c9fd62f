"""Reads image arrays from .npz files, IDX files and memory."""

import gzip
import itertools
import math
import os
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Sequence, Sized
from pathlib import Path
from typing import IO, Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from imgclf.config import get_image_shape
from imgclf.data.images.intensity import narrow_values_to_uint8
from imgclf.data.sources.catalog import (
    Catalog,
    Entry,
    Layout,
    MissingLabelsError,
    check_image_count,
    normalize_name,
    parse_split,
    search_split,
)
from imgclf.data.sources.unlabelled import separate_unlabelled
from imgclf.errors import UserError
from imgclf.formatting import format_list

MEMORY_SOURCE_NAME = "images"  # Replaces the file name in the entry paths of in-memory arrays.
MAX_ARRAY_BYTES = 64 * 2**30
_MAX_IN_MEMORY_BYTES = 2**28
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_NAME = re.compile(r".*(idx\d?[-.]?u?byte|\.idx\d?)(\.gz)?", re.IGNORECASE)
_IMAGES_TOKEN = re.compile(r"(?<![a-z])(images?|pixels|data|x)(?![a-z])", re.IGNORECASE)
# In order of precedence: if `labels` exists, `y` may be a coordinate.
_NPZ_ALIASES = {"images": "images x", "labels": "labels y target targets", "groups": "groups", "splits": "splits"}
_READ_ERRORS = (OSError, EOFError, ValueError, struct.error, zlib.error, zipfile.BadZipFile, RuntimeError)


def create_array_entries(
    name: str, images: Any, labels: Any = None, groups: Any = None, splits: Any = None, start_index: int = 0
) -> list[Entry]:
    """Returns one entry per image, with the path `name#index`."""
    check_image_count(len(images), name)
    sources = [_convert_to_source(image) for image in images]
    if labels is not None and np.ndim(labels) == 2 and np.shape(labels)[1] > 1:
        labels = np.asarray(labels)
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise UserError(f"{name}: labels has shape {labels.shape}; expected one label or one-hot row per image.")
        labels = labels.argmax(axis=1)
    columns = []
    for role, values in (("labels", labels), ("groups", groups), ("splits", splits)):
        column = [""] * len(images) if values is None else list(map(normalize_name, np.asarray(values, object).ravel()))
        if len(column) != len(images):
            raise UserError(f"{name} has {len(images):,} images but {len(column):,} {role}; expected one per image.")
        columns.append(column)
    return [
        Entry(f"{name}#{index}", label, source, group, parse_split(split, f"{name}#{index}"))
        for index, (source, label, group, split) in enumerate(zip(sources, *columns, strict=True), start_index)
    ]


def read_memory_catalog(
    config: ConfigDict, images: Any, labels: Any, groups: Any = None, splits: Any = None
) -> Catalog:
    """`images` is one array, or a list of arrays, PIL images or paths, which may differ in size."""
    if isinstance(images, str) or not isinstance(images, Sized):
        raise UserError(
            f"images must be an array or a list of images, not {type(images).__name__}; for a directory, set data.path."
        )
    if hasattr(images, "shape") and (array := np.asarray(images)).dtype != object:
        images = convert_to_images(array, MEMORY_SOURCE_NAME, config)
    entries = create_array_entries(MEMORY_SOURCE_NAME, images, labels, groups, splits)
    catalog = Catalog(entries, source_name=MEMORY_SOURCE_NAME, layout=Layout(source="arrays in memory"))
    return separate_unlabelled(catalog, config.data.classes)


def convert_to_images(values: np.ndarray, name: str, config: ConfigDict) -> np.ndarray:
    """Validates `values`, reshapes flattened rows to images, and converts 8-bit intensities to uint8."""
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3, 4):
        raise UserError(
            f"{name}: images must be a numeric array of shape (images, height, width) or (images, height, width, "
            f"channels), not {values.dtype} {values.shape}."
        )
    if values.ndim == 2:
        if not (shape := infer_image_shape(values.shape[1], config)):
            raise UserError(
                f"{name}: cannot reshape {values.shape[1]:,} values per row to a square image; set data.size to the "
                "image height and width, as in 48,64."
            )
        column_major = config.data.pixel_order == "column"
        values = values.reshape(-1, *shape[::-1]).transpose(0, 3, 2, 1) if column_major else values.reshape(-1, *shape)
    return narrow_values_to_uint8(values, peak_threshold=127)


def infer_image_shape(value_count: int, config: ConfigDict) -> tuple[int, int, int] | None:
    """Returns the shape with `value_count` elements: data.size if it matches, else a square, else None."""
    height, width, _ = get_image_shape(config)
    gray_side, rgb_side = math.isqrt(value_count), math.isqrt(value_count // 3)
    shapes = ((height, width, 1), (height, width, 3), (gray_side, gray_side, 1), (rgb_side, rgb_side, 3))
    return next((shape for shape in shapes if value_count and math.prod(shape) == value_count), None)


def find_labels_file(images_path: Path, config: ConfigDict) -> Path | None:
    """Returns data.labels_path if set, else the corresponding file, such as `faces_y.csv` for `faces_X.csv`."""
    if labels_path := config.data.labels_path:
        for path in (Path(os.path.expanduser(labels_path)), images_path.parent / labels_path):  # noqa: PTH111
            if path.is_file():
                return path
        raise UserError(f"data.labels_path {labels_path} is not a file; set it to the labels file.")
    name = images_path.name.replace("idx3", "idx1")
    tokens = ("labels", "label", "y", "Y", "targets", "target") if _IMAGES_TOKEN.search(name) else ()
    return next(filter(Path.is_file, (images_path.with_name(_IMAGES_TOKEN.sub(token, name)) for token in tokens)), None)


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def read_npz(path: Path, config: ConfigDict, require_labels: bool, name: str = "") -> Catalog:
    """Reads `images` and `labels`, or one pair per split (`x_train`, `y_train`). `name` overrides the file name."""
    arrays_by_split: dict[str, dict[str, np.ndarray]] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}
            for (split, role), key in _select_npz_keys(members).items():
                with archive.open(members[key]) as stream:
                    arrays_by_split.setdefault(split, {})[role] = _read_npy(stream, f"{path}: {key}")
    except _READ_ERRORS as error:
        raise UserError(f"{path} is not a readable .npz file ({error}); save it again with numpy.savez.") from None
    has_images = arrays_by_split and all("images" in arrays for arrays in arrays_by_split.values())
    unlabelled_splits = {split for split, arrays in arrays_by_split.items() if "labels" not in arrays}
    has_labels = unlabelled_splits <= {"test"} and unlabelled_splits != arrays_by_split.keys()
    if not has_images or (require_labels and not has_labels):
        raise MissingLabelsError(
            f"{path} must contain the arrays images and labels; found {format_list(members, 6) or 'none'}."
        )
    entries: list[Entry] = []
    for split in ("", "train", "validation", "test"):
        if arrays := arrays_by_split.get(split):
            images = convert_to_images(arrays.pop("images"), str(path), config)
            split_entries = create_array_entries(name or path.name, images, **arrays, start_index=len(entries))
            entries += [entry._replace(split=split) for entry in split_entries] if split else split_entries
    return Catalog(entries)


def is_idx(path: Path) -> bool:
    return bool(_IDX_NAME.fullmatch(path.name))


def read_idx(path: Path, config: ConfigDict, require_labels: bool) -> Catalog:
    labels_path = find_labels_file(path, config) if require_labels else None
    if require_labels and labels_path is None:
        raise MissingLabelsError(
            f"No labels file found for {path}; set data.path to the images file and set data.labels_path."
        )
    images = convert_to_images(_read_idx_array(path), str(path), config)
    return Catalog(create_array_entries(path.name, images, _read_idx_array(labels_path) if labels_path else None))


def _read_idx_array(path: Path) -> np.ndarray:
    try:
        stream: Any
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            magic_prefix, dtype_code, ndim = struct.unpack(">HBB", stream.read(4))
            if magic_prefix or dtype_code not in _IDX_DTYPES or not ndim:
                raise ValueError("invalid header")
            shape = struct.unpack(f">{ndim}I", stream.read(4 * ndim))
            return _read_array(stream, np.dtype(_IDX_DTYPES[dtype_code]), shape, str(path))
    except _READ_ERRORS as error:
        raise UserError(f"{path} is not a readable IDX file ({error}); download it again.") from None


def _select_npz_keys(keys: Iterable[str]) -> dict[tuple[str, str], str]:
    """Returns the array key for each (split, role)."""
    selected_keys: dict[tuple[str, str], str] = {}
    for role, aliases in _NPZ_ALIASES.items():
        for alias, key in itertools.product(aliases.split(), keys):
            split, tokens = search_split(key), key.lower().split("_")
            if len(tokens) == 1 + bool(split) and alias in tokens:
                selected_keys.setdefault((split, role), key)
    return selected_keys


def _convert_to_source(image: Any) -> Any:
    if isinstance(image, str | Path):
        return Path(image)
    return image if isinstance(image, Image.Image) else np.asarray(image)


def _read_npy(stream: IO[bytes], name: str) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        raise UserError(f"{name} has dtype object, which is unsafe to load; save it with a numeric or string dtype.")
    return _read_array(stream, dtype, shape[::-1], name).T if fortran_order else _read_array(stream, dtype, shape, name)


def _read_array(stream: IO[bytes], dtype: np.dtype, shape: Sequence[int], name: str) -> np.ndarray:
    """Arrays larger than `_MAX_IN_MEMORY_BYTES` are copied to a temporary file and memory-mapped."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count > MAX_ARRAY_BYTES:
        raise UserError(f"{name} exceeds the limit of {MAX_ARRAY_BYTES // 2**30} GiB per array; use image files.")
    if byte_count <= _MAX_IN_MEMORY_BYTES:
        if len(content := stream.read(byte_count)) < byte_count:
            raise EOFError("truncated data")
        return np.frombuffer(content, dtype).reshape(shape)
    with tempfile.TemporaryFile() as file:
        while block := stream.read(min(2**24, byte_count - file.tell())):
            file.write(block)
        if file.tell() < byte_count:
            raise EOFError("truncated data")
        file.flush()
        return np.memmap(file, dtype, "r", shape=tuple(shape))
