import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from imgclf.data.images.decoding import UnreadableImageError, decode_image
from imgclf.data.loading import load_dataset
from imgclf.data.preprocessing import Preprocessing
from imgclf.errors import OutOfMemoryError
from tests.data.on_disk import create_config, generate_noise, load_path, write_images, write_two_classes

PREPROCESSING = Preprocessing((8, 8, 1), "stretch", None, (0.0,), (1.0,))  # Of a model trained on 8-bit images.
LINEAR_64_IN_SRGB = 255 * (1.055 * (64 / 255) ** (1 / 2.4) - 0.055)


def create_linear_profile(mode):
    return imagecodecs.cms_profile("gray", gamma=1.0) if mode[0] in "LI" else imagecodecs.cms_profile("linearrgb")


def rename_profile(profile, description):
    """Returns `profile` with its description tag replaced by one that is appended to it."""
    text = description.encode("utf-16-be")
    tag = struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", len(text), 28) + text
    content = bytearray(profile + tag)
    struct.pack_into(">II", content, profile.index(b"desc", 128) + 4, len(profile), len(tag))
    struct.pack_into(">I", content, 0, len(content))
    return bytes(content)


@pytest.mark.parametrize(
    ("mode", "suffix"), [(mode, "png") for mode in ("L", "LA", "P", "RGB", "RGBA")] + [("L", "jpg")]
)
def test_icc_profile_is_applied_to_8_bit_image(tmp_path, mode, suffix):
    image = Image.new("RGB", (8, 8), (64, 64, 64)).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / f"a.{suffix}", icc_profile=create_linear_profile(mode))
    np.testing.assert_allclose(PREPROCESSING.read_image(tmp_path / f"a.{suffix}"), LINEAR_64_IN_SRGB, atol=1)


def test_icc_profile_is_applied_to_16_bit_image(tmp_path):
    values = np.full((8, 8, 3), 64 * 257, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", iccprofile=create_linear_profile("RGB"))
    Image.fromarray(values[..., 0]).save(tmp_path / "a.png", icc_profile=create_linear_profile("I;16"))
    for name in ("a.tif", "a.png"):
        np.testing.assert_allclose(PREPROCESSING.read_image(tmp_path / name), LINEAR_64_IN_SRGB, atol=0.1)


def test_icc_conversion_preserves_transparency_key(tmp_path):
    image = Image.fromarray(np.array([[64, 9]], np.uint8))
    image.save(tmp_path / "a.png", icc_profile=create_linear_profile("L"), transparency=9)
    np.testing.assert_allclose(decode_image(tmp_path / "a.png").composited, [[LINEAR_64_IN_SRGB, 255]], atol=1)


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (rename_profile(create_linear_profile("RGB"), "Linear sRGB"), LINEAR_64_IN_SRGB),
        (imagecodecs.cms_profile("srgb"), 64),
        (create_linear_profile("L"), 64),
        (b"corrupt", 64),
    ],
    ids=["linear sRGB", "sRGB", "other color space", "corrupt"],
)
def test_icc_profile_is_identified_by_content(tmp_path, profile, expected):
    Image.new("RGB", (8, 8), (64, 64, 64)).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_allclose(PREPROCESSING.read_image(tmp_path / "a.png"), expected, atol=1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_mistyped_exif_tag_does_not_prevent_rotation(tmp_path, suffix):
    orientation, text_resolution = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_resolution + bytes(4)
    Image.new("RGB", (24, 16)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert decode_image(tmp_path / f"a.{suffix}").composited.size == (16, 24)
    with Image.open(tmp_path / f"a.{suffix}") as image:
        image.load()
        assert (decode_image(image).composited.size, image.size) == ((16, 24), (24, 16))


@pytest.mark.parametrize("max_value", [1, 200, 4000, 4200, 65535])
def test_16_bit_scale_of_8_bit_model_is_independent_of_values(tmp_path, max_value):
    values = np.linspace(0, max_value, 64).reshape(8, 8).astype(np.uint16)
    Image.fromarray(values).save(write_two_classes(tmp_path) / "cat/a.png")
    dataset = load_path(tmp_path)
    evaluated_intensities = PREPROCESSING.compute_intensities(dataset.pixels)[dataset.paths.index("cat/a.png")]
    for intensities in (
        evaluated_intensities,
        PREPROCESSING.read_image(tmp_path / "cat/a.png"),
        PREPROCESSING.read_image(values),
    ):
        np.testing.assert_allclose(intensities[..., 0], values / 257, 1e-6)


def test_float_file_has_unit_range_and_float_array_may_have_8_bit_range(tmp_path):
    values = np.linspace(0, 1.1, 64, dtype=np.float32).reshape(8, 8, 1)
    tifffile.imwrite(tmp_path / "a.tif", values[..., 0])
    tifffile.imwrite(tmp_path / "b.tif", values[..., 0] * 200)
    np.testing.assert_allclose(PREPROCESSING.read_image(tmp_path / "a.tif"), 255 * values.clip(0, 1), 1e-6)
    with pytest.raises(UnreadableImageError, match="most values exceed 1"):
        PREPROCESSING.read_image(tmp_path / "b.tif")
    np.testing.assert_allclose(PREPROCESSING.read_image(values / 2), 255 * values / 2, 1e-6)
    np.testing.assert_allclose(PREPROCESSING.read_image(values * 200), values * 200, 1e-6)


@pytest.mark.parametrize("method", ["load", "resize"])
def test_memory_error_is_reported_with_file_name(tmp_path, monkeypatch, method):
    def raise_memory_error(*arguments, **options):
        raise MemoryError

    Image.fromarray(generate_noise(0, (9, 9))).save(write_two_classes(tmp_path) / "cat/0.png")
    monkeypatch.setattr(Image.Image, method, raise_memory_error)
    with pytest.raises(OutOfMemoryError, match=r"cat/0\.png"):
        load_path(tmp_path)
    (message,) = PREPROCESSING.read_images([tmp_path / "cat/0.png"])
    assert message.startswith("Out of memory")


def test_evaluation_clusters_duplicates_without_excluding_them(tmp_path):
    write_images(tmp_path, "a/0.png", "a/2.png", "b/0.png")
    (tmp_path / "a/1.png").write_bytes((tmp_path / "a/0.png").read_bytes())
    dataset = load_dataset(create_config(tmp_path), is_training=False)
    assert (dataset.cluster_ids == dataset.cluster_ids[0]).tolist() == [True, True, False, False]
