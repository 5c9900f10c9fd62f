import json

import numpy as np
import pytest
import tifffile

from imgclf.data.images.decoding import UnreadableImageError, decode_image
from imgclf.data.preprocessing import Preprocessing, fit_preprocessing
from imgclf.errors import UserError
from tests.data.on_disk import create_config, generate_noise, load_path, write_two_classes

BANDS = generate_noise("bands", (20, 24, 6))


def decode_values(path, bands=()):
    image = decode_image(path, bands=bands)
    return np.atleast_3d(image.composited) if image.raw_values is None else image.raw_values


def write_bands(path, values, **options):
    """Writes `values` of shape (height, width, bands) as one page, by default without a color interpretation."""
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(path, np.moveaxis(values, -1, 0) if options["planarconfig"] == "separate" else values, **options)
    return path


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "i2", "u4", "f2", ">f4", "f8"])
@pytest.mark.parametrize("planar_config", ["contig", "separate"])
@pytest.mark.parametrize(("photometric", "compression"), [("rgb", "lzw"), ("minisblack", None), ("rgb", "zstd")])
def test_three_bands_retain_values(tmp_path, dtype, planar_config, photometric, compression):
    values = (BANDS[..., :3] * 7.25).astype(int).astype(dtype)
    options = {"photometric": photometric, "planarconfig": planar_config, "compression": compression}
    np.testing.assert_array_equal(decode_values(write_bands(tmp_path / "a.tif", values, **options)), values)


@pytest.mark.parametrize(("dtype", "white_level"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_min_is_white_is_inverted(tmp_path, dtype, white_level):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, white_level]], dtype), photometric="miniswhite")
    assert decode_values(tmp_path / "a.tif").ravel().tolist() == [white_level, 0]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_high_bit_depth_orientation_matches_8_bit_orientation(tmp_path, orientation):
    for dtype in ("u1", "u2"):
        tifffile.imwrite(tmp_path / dtype, BANDS[..., 0].astype(dtype), extratags=[(274, "H", 1, orientation)])
    np.testing.assert_array_equal(decode_values(tmp_path / "u2"), decode_values(tmp_path / "u1"))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("options", [{}, {"photometric": "rgb", "extrasamples": ["unspecified"]}])
def test_fourth_band_without_alpha_tag_is_reported_and_not_composited(tmp_path, dtype, options):
    path = write_bands(write_two_classes(tmp_path) / "cat/a.tif", BANDS[..., :4].astype(dtype), **options)
    np.testing.assert_array_equal(decode_values(path), BANDS[..., :3])
    assert any("not alpha" in note and "cat/a.tif" in note for note in load_path(tmp_path).notes)


@pytest.mark.parametrize(("alpha_type", "red"), [("unassalpha", 255), ("assocalpha", 51)])
@pytest.mark.parametrize(("dtype", "scale"), [("u1", 1), ("u2", 257)])
def test_declared_alpha_is_composited(tmp_path, alpha_type, red, dtype, scale):
    values = np.array([[[red, 0, 0, 51], [0, 0, 0, 255]]], dtype) * scale
    path = write_bands(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[alpha_type])
    assert decode_values(path).tolist() == [[[255, 204, 204], [0, 0, 0]]]


@pytest.mark.parametrize("layout", ["contig", "separate", "page per row", "imagej", "ome"])
def test_more_than_four_bands_require_selection(tmp_path, layout):
    path, values = tmp_path / "a.tif", BANDS.astype(np.uint16)
    if layout == "page per row":
        tifffile.imwrite(path, values)
    elif layout in ("imagej", "ome"):
        tifffile.imwrite(path, np.moveaxis(values, -1, 0), metadata={"axes": "CYX"}, **{layout: True})
    else:
        write_bands(path, values, planarconfig=layout)
    with pytest.raises(UnreadableImageError, match=r"has 6 bands.*data\.bands"):
        decode_image(path)
    with pytest.raises(UnreadableImageError, match=r"band 7.*band count is 6"):
        decode_image(path, bands=(7,))
    np.testing.assert_array_equal(decode_values(path, (6, 1, 2)), values[..., [5, 0, 1]])
    np.testing.assert_array_equal(decode_values(path, (4,)), values[..., [3]])


def test_selected_bands_apply_to_cache_and_stored_preprocessing(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        write_bands(tmp_path / label / "0.tif", generate_noise(label, (8, 8, 5)))
    for band in (2, 5):
        dataset, expected = load_path(tmp_path, bands=(band,)), generate_noise("b", (8, 8, 5))[..., [band - 1]]
        np.testing.assert_array_equal(dataset.pixels[1], expected)
        record = fit_preprocessing(create_config(tmp_path, bands=(band,)), dataset, np.arange(2)).to_json()
        restored_preprocessing = Preprocessing.from_json(json.loads(json.dumps(record)))
        np.testing.assert_array_equal(restored_preprocessing.read_image(tmp_path / "b/0.tif"), expected)
    with pytest.raises(UserError, match=r"data\.bands lists 2 bands"):
        load_path(tmp_path, bands=(1, 2))


@pytest.mark.parametrize("byte_count", [6, 100, 900])
def test_truncated_file_raises_unreadable_image_error(tmp_path, byte_count):
    path = write_bands(tmp_path / "a.tif", BANDS[..., :3].astype(np.float32))
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_image(path)
