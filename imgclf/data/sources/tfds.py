"""Reads TensorFlow Datasets, by extracting the encoded images to files in the cache directory."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from imgclf.data.sources.catalog import Catalog, Entry, check_image_count, match_split, normalize_name
from imgclf.data.tensorflow_import import import_tensorflow
from imgclf.errors import UserError, find_closest_match
from imgclf.formatting import format_list
from imgclf.host.cache_directory import get_cache_directory

PREFIX = "tfds:"


def is_prepared(path: str) -> bool:
    return _create_builder(path).is_prepared()


def read_tfds(path: str) -> Catalog:
    """Reads `tfds:NAME` with its splits and class names, downloading it if necessary."""
    builder = _create_builder(path)
    image_key, label_key = (_find_feature_key(builder, path, type_name) for type_name in ("Image", "ClassLabel"))
    if not builder.is_prepared():
        with _wrap_errors(f"{path} could not be downloaded"):
            builder.download_and_prepare()
    all_splits = list(builder.info.splits)
    splits = list(filter(match_split, all_splits)) if "train" in all_splits else all_splits
    check_image_count(sum(builder.info.splits[split].num_examples for split in splits), path)
    classes = [normalize_name(name) for name in builder.info.features[label_key].names]
    entries, unused_splits = [], all_splits.copy()
    for split in sorted(splits, key=lambda split: (split != "train", match_split(split) == "test", split)):
        directory = _extract_split(builder, split, image_key, label_key)
        class_indices = json.loads((directory / "labels.json").read_bytes())
        if max(class_indices, default=-1) >= 0:  # Unlabelled examples have the class index -1.
            unused_splits.remove(split)
            for index, class_index in enumerate(class_indices):
                label = classes[class_index] if class_index >= 0 else ""
                entries.append(Entry(f"{split}#{index}", label, directory / str(index), split=match_split(split)))
    notes = [f"Images and labels are read from {builder.info.full_name} in TensorFlow Datasets."]
    if unused_splits:
        notes.append(f"Ignored splits (no labels, or not train, validation or test): {format_list(unused_splits)}.")
    return Catalog(entries, notes)


def _import_tfds() -> Any:
    import_tensorflow()
    import tensorflow_datasets

    return tensorflow_datasets


def _create_builder(path: str) -> Any:
    tfds, name = _import_tfds(), path.removeprefix(PREFIX)
    with _wrap_errors(f"{path} cannot be opened"):
        with contextlib.suppress(tfds.core.registered.DatasetNotFoundError):
            return tfds.builder(name)
        registered_names = tfds.list_builders(with_community_datasets=False)
    raise UserError(
        f"TensorFlow Datasets has no dataset {name}. Did you mean {find_closest_match(name, registered_names)}? "
        "For a custom dataset, set TFDS_DATA_DIR to the directory in which it was prepared."
    )


def _find_feature_key(builder: Any, path: str, type_name: str) -> str:
    """Returns the key of the only feature of type `type_name`, using `supervised_keys` to select among several."""
    features, feature_type = builder.info.features, getattr(_import_tfds().features, type_name)
    keys = [key for key, feature in features.items() if isinstance(feature, feature_type)]
    keys = [key for key in keys if key in (builder.info.supervised_keys or ())] or keys
    if len(keys) != 1:
        raise UserError(
            f"{path} must have exactly one {type_name} feature; its features are {format_list(features.keys(), 8)}. "
            "Use another dataset, or save its images in class directories."
        )
    return keys[0]


def _extract_split(builder: Any, split: str, image_key: str, label_key: str) -> Path:
    """Returns a cache directory with labels.json and one encoded image file per example, named by its index."""
    info_path = Path(builder.data_dir, "dataset_info.json")
    mtime = info_path.stat().st_mtime_ns if info_path.exists() else 0  # `data_dir` may be a cloud storage URL.
    cache_key = hashlib.sha256(repr((builder.data_dir, mtime, split)).encode()).hexdigest()[:16]
    directory = get_cache_directory("tfds") / f"{builder.name}-{cache_key}"
    if not directory.exists():
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            staging_directory, class_indices = Path(temporary_directory, "split"), []
            staging_directory.mkdir()
            for index, example in enumerate(_iterate_examples(builder, split, image_key)):
                (staging_directory / str(index)).write_bytes(example[image_key])
                class_indices.append(int(example[label_key]))
            (staging_directory / "labels.json").write_text(json.dumps(class_indices))
            with contextlib.suppress(OSError):  # A concurrent process has already created `directory`.
                staging_directory.rename(directory)
    return directory


def _iterate_examples(builder: Any, split: str, image_key: str) -> Iterator[dict[str, Any]]:
    tfds = _import_tfds()
    decoders = {image_key: tfds.decode.SkipDecoding()}
    with _wrap_errors(f"The {split} split in {builder.data_dir} cannot be read"):
        if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            yield from builder.as_data_source(split, decoders=decoders)
        else:
            read_config = tfds.ReadConfig(try_autocache=False)
            yield from builder.as_dataset(split, decoders=decoders, read_config=read_config).as_numpy_iterator()


@contextlib.contextmanager
def _wrap_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Dataset builders raise arbitrary exception types.
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{message} ({reason}). Fix the error, or set data.path to a copy of the images.") from error
