import numpy as np
import pytest

import imgclf
from imgclf.data.tensorflow_import import import_tensorflow
from tests.data.on_disk import generate_noise, get_label_names, load_path

CLASS_NAMES = ["zebra", "ant", "moth"]
SPLIT_SIZES = {"train": 24, "test": 9, "unlabelled": 3}


def generate_image(split, index):
    return generate_noise(f"{split} {index}", (8, 8, 1))


@pytest.fixture(scope="module", params=["tfrecord", "array_record"])
def tfds_path(request, tmp_path_factory):
    """Prepares a dataset on disk without registering its builder, so TFDS loads it from its files."""
    import_tensorflow()
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(shape=(8, 8, 1)), "label": tfds.features.ClassLabel(names=CLASS_NAMES)}
    splits = {
        split: [
            (index, {"image": generate_image(split, index), "label": -1 if split == "unlabelled" else index % 3})
            for index in range(example_count)
        ]
        for split, example_count in SPLIT_SIZES.items()
    }
    data_directory, name = tmp_path_factory.mktemp("tfds"), f"synthetic_{request.param}"
    with tfds.core.registered.skip_registration():

        class SyntheticBuilder(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, _):
                return {split: self._generate_examples(split) for split in splits}

            def _generate_examples(self, split):
                yield from splits[split]

    SyntheticBuilder.name = name
    download_config = tfds.download.DownloadConfig(try_download_gcs=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(tfds.core.constants, "DATA_DIR", str(data_directory))  # TFDS_DATA_DIR is read on import.
        SyntheticBuilder(data_dir=data_directory, file_format=request.param).download_and_prepare(
            download_config=download_config
        )
        yield f"tfds:{name}"


def test_tfds_preserves_splits_and_labels(tfds_path):
    dataset = load_path(tfds_path)
    actual = {
        (split, label, pixels.tobytes())
        for split, label, pixels in zip(
            dataset.predefined_splits, get_label_names(dataset), dataset.pixels, strict=True
        )
    }
    assert actual == {
        (split, CLASS_NAMES[index % 3], generate_image(split, index).tobytes())
        for split in ("train", "test")
        for index in range(SPLIT_SIZES[split])
    }
    assert any(note.startswith("Ignored splits") and note.endswith(": unlabelled.") for note in dataset.notes)


def test_bundled_config_trains_on_tfds_dataset(tfds_path, tmp_path):
    settings = {"data.path": tfds_path, "data.size": 8, "train.epochs": 1}
    run = imgclf.train("fashion_mnist", settings, workdir=tmp_path, verbose=False)
    assert (sorted(run.classes), run.metrics["test"]["n"]) == (sorted(CLASS_NAMES), SPLIT_SIZES["test"])
    assert np.isfinite(run.metrics["test"]["loss"])


def test_unknown_tfds_name_suggests_closest_match(tfds_path):
    with pytest.raises(imgclf.UserError, match="Did you mean fashion_mnist"):
        load_path("tfds:fashon_mnist")
