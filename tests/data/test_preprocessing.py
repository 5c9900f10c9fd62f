import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from imgclf.data.images.decoding import UnreadableImageError, decode_image
from imgclf.data.loading import load_dataset
from imgclf.data.preprocessing import Preprocessing, fit_preprocessing
from imgclf.data.sources.arrays import read_memory_catalog
from imgclf.data.sources.directories import iterate_image_files
from tests.data.on_disk import create_config, generate_noise, load_path, write_two_classes

QUADRANTS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 220]]], np.uint8)
IMAGE = QUADRANTS.repeat(16, axis=0).repeat(32, axis=1)


def create_preprocessing(height, width, channel_count=3, resize="stretch", intensity_range=None):
    mean, std = (0.0,) * channel_count, (1.0,) * channel_count
    return Preprocessing((height, width, channel_count), resize, intensity_range, mean, std)


def encode_png(width, height, bit_depth, color_type, rows=(), transparency_key=None, is_interlaced=False):
    """Returns the bytes of a PNG file. Pillow cannot write 16-bit color or 4-bit grayscale."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, is_interlaced))]
    chunks += [] if transparency_key is None else [(b"tRNS", struct.pack(">H", transparency_key))]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))
        for chunk_type, body in chunks
    )


def assert_quadrants(intensities):
    np.testing.assert_allclose(intensities[8::16, 16::32].astype(int), QUADRANTS, atol=12)


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [(suffix, "RGB") for suffix in ("JPG", "png", "bmp", "tif", "gif", "webp", "avif", "ppm", "heic")]
    + [("jpg", "CMYK"), ("tif", "CMYK"), ("png", "P")],
)
def test_supported_formats_are_decoded(tmp_path, suffix, mode):
    Image.fromarray(IMAGE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}")
    assert_quadrants(create_preprocessing(32, 64).read_image(tmp_path / f"a.{suffix}"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    transposed_image = IMAGE.swapaxes(0, 1)
    stored_images = [IMAGE, IMAGE[:, ::-1], IMAGE[::-1, ::-1], IMAGE[::-1]]
    stored_images += [transposed_image, transposed_image[::-1], transposed_image[::-1, ::-1], transposed_image[:, ::-1]]
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored_images[orientation - 1]).save(tmp_path / f"a.{suffix}", exif=exif)
    assert_quadrants(create_preprocessing(32, 64, resize="pad").read_image(tmp_path / f"a.{suffix}"))
    assert decode_image(tmp_path / f"a.{suffix}").metadata.size == "64×32"


def test_transparency_is_composited_on_white_and_stored_in_fourth_channel(tmp_path):
    rgba = np.array([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 200, 255]]], np.uint8)
    assert create_preprocessing(1, 3, 4).read_image(rgba).tolist() == [
        [[255, 255, 255, 255], [127, 127, 127, 127], [0, 0, 200, 0]]
    ]
    assert not create_preprocessing(4, 4, 4).read_image(IMAGE)[..., 3].any()
    (tmp_path / "a.png").write_bytes(encode_png(2, 1, 4, 0, [b"\x12"], transparency_key=1))
    assert create_preprocessing(1, 2, 1).read_image(tmp_path / "a.png").ravel().tolist() == [255, 34]


def test_resize_modes_produce_expected_pixels():
    wide_image = np.array([[10, 10, 20, 20, 20, 20, 30, 30]] * 4, np.uint8)
    assert (create_preprocessing(4, 4, 1, "crop").read_image(wide_image) == 20).all()
    assert create_preprocessing(8, 8, 1, "pad").read_image(wide_image)[:, 0, 0].tolist() == [0, 0, 10, 10, 10, 10, 0, 0]
    assert (create_preprocessing(8, 8, 1).read_image(wide_image)[..., 0] == wide_image[0]).all()
    stripes = np.tile(np.array([0, 255], np.uint8), (90, 45))
    np.testing.assert_allclose(create_preprocessing(7, 7, 1).read_image(stripes), 127.5, atol=10)


def test_twelve_bit_color_retains_precision(tmp_path):
    values = np.random.default_rng(0).integers(0, 4096, (4, 5, 3)).astype(">u2")
    (tmp_path / "a.png").write_bytes(encode_png(5, 4, 16, 2, [row.tobytes() for row in values]))
    np.testing.assert_allclose(
        create_preprocessing(4, 5, intensity_range=(0, 4095)).read_image(tmp_path / "a.png"), values / 4095 * 255, 1e-6
    )


def test_interlaced_16_bit_color_retains_precision(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(1, 1, 16, 2, [struct.pack(">3H", 1, 258, 65534)], is_interlaced=True))
    assert decode_image(tmp_path / "a.png").raw_values.tolist() == [[[1, 258, 65534]]]


def test_intensity_range_and_moments_use_training_samples_only():
    images = np.random.default_rng(0).uniform(-500, 900, (6, 8, 8)).astype(np.float32)
    images[5] *= 10
    config = create_config("", standardize=True)
    dataset = load_dataset(config, read_memory_catalog(config, images, list("ababab")))
    preprocessing = fit_preprocessing(config, dataset, np.arange(5))
    assert preprocessing.intensity_range == (images[:5].min(), images[:5].max())
    scaled_images = (images - images[:5].min()) / np.ptp(images[:5])
    np.testing.assert_allclose(
        preprocessing.compute_intensities(dataset.pixels)[..., 0], 255 * scaled_images.clip(0, 1), atol=1e-3
    )
    np.testing.assert_allclose(
        [*preprocessing.mean, *preprocessing.std], [scaled_images[:5].mean(), scaled_images[:5].std()], 1e-5
    )
    assert Preprocessing.from_json(json.loads(json.dumps(preprocessing.to_json()))) == preprocessing


def test_uint8_pixels_are_not_copied_and_constant_channel_is_not_scaled(tmp_path):
    dataset = load_path(write_two_classes(tmp_path), color="rgba")
    preprocessing = fit_preprocessing(create_config("", color="rgba", standardize=True), dataset, np.arange(10))
    assert preprocessing.compute_intensities(dataset.pixels) is dataset.pixels
    assert (preprocessing.mean[3], preprocessing.std[3]) == (0, 1)
    assert preprocessing.std[0] == pytest.approx(dataset.pixels[..., 0].std() / 255)


@pytest.mark.parametrize(("color", "resize"), [("grey", "stretch"), ("rgb", "crop"), ("rgba", "pad")])
def test_read_matches_training_pixels_for_mixed_bit_depths(tmp_path, color, resize):
    write_two_classes(tmp_path, 1)
    Image.fromarray(generate_noise(1, (30, 20)).astype(np.uint16) * 16).save(tmp_path / "cat/uint16.png")
    Image.fromarray(generate_noise(2, (9, 31)).astype(np.float32) * 3).save(tmp_path / "cat/float.tif")
    Image.fromarray(generate_noise(3, (17, 40, 4))).save(tmp_path / "dog/rgba.png")
    Image.fromarray(generate_noise(4, (9, 9, 3))).resize((1300, 900)).save(tmp_path / "dog/large.jpg")
    dataset = load_path(tmp_path, color=color, resize=resize)
    preprocessing = fit_preprocessing(create_config("", color=color, resize=resize), dataset, np.arange(6))
    assert preprocessing.intensity_range == (0, 4095)
    assert any("Mixed bit depths" in note for note in dataset.notes)
    np.testing.assert_array_equal(
        preprocessing.compute_intensities(dataset.pixels)[0, ..., 0], generate_noise("cat/0.png")
    )
    for path, intensities in zip(dataset.paths, preprocessing.compute_intensities(dataset.pixels), strict=True):
        np.testing.assert_array_equal(preprocessing.read_image(tmp_path / path), intensities)
        with Image.open(tmp_path / path) as image:
            np.testing.assert_array_equal(preprocessing.read_image(image), intensities)
            # A large JPEG file is downscaled during decoding, but its array is not.
            np.testing.assert_allclose(
                preprocessing.read_image(np.asarray(image)), intensities, atol=8 if "large" in path else 0
            )


def test_multi_page_file_uses_first_page_and_is_reported(tmp_path):
    first_page, second_page = (Image.fromarray(generate_noise(page)) for page in (1, 2))
    first_page.save(write_two_classes(tmp_path) / "dog/stack.tif", save_all=True, append_images=[second_page])
    dataset = load_path(tmp_path)
    assert any("dog/stack.tif (2 pages)" in note for note in dataset.notes)
    np.testing.assert_array_equal(dataset.pixels[-1, ..., 0], generate_noise(1))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_invalid_source_raises_unreadable_image_error(tmp_path):
    (tmp_path / "oversized.png").write_bytes(encode_png(12_000, 12_000, 8, 0))
    Image.fromarray(generate_noise(0, (64, 64))).save(tmp_path / "truncated.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "truncated.jpg").read_bytes()[:900])
    cases = [(tmp_path / "oversized.png", "limit"), (tmp_path / "truncated.jpg", "truncated"), (np.zeros(5), "shape")]
    for source, reason in [*cases, (tmp_path, "not a regular file")]:
        with pytest.raises(UnreadableImageError, match=reason):
            create_preprocessing(4, 4).read_image(source)


def test_real_files_match_pillow_reference(real_data):
    files = [file for file in iterate_image_files(real_data / "formats") if file.name != "rgb32bf.bmp"]
    intensities_by_name = {file.name: create_preprocessing(32, 32).read_image(file).astype(float) for file in files}
    compared_count = 0
    for file in files:
        with Image.open(file) as image:
            needs_conversion = image.has_transparency_data or "icc_profile" in image.info
            if image.mode in ("1", "L", "P", "RGB") and not needs_conversion:
                expected = ImageOps.exif_transpose(image).convert("RGB").resize((32, 32), Image.Resampling.BILINEAR)
                assert np.abs(intensities_by_name[file.name] - np.asarray(expected)).mean() < 2, file
                compared_count += 1
    assert compared_count > 50
    for name in ("Landscape", "Portrait"):
        assert all(
            np.abs(intensities_by_name[f"{name}_{orientation}.jpg"] - intensities_by_name[f"{name}_1.jpg"]).mean() < 3
            for orientation in range(9)
        )
    assert np.abs(intensities_by_name["hopper_16bit.pgm"] - intensities_by_name["hopper_8bit.pgm"]).mean() < 1
