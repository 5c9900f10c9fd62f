import numpy as np
import pytest
from pydicom.data import get_testdata_file
from pydicom.pixels import get_decoder
from pydicom.uid import JPEG2000Lossless, JPEGLSLossless, RLELossless

from imgclf.data.images.decoding import DicomFrame, UnreadableImageError, decode_image, has_image_content
from imgclf.data.loading import load_dataset
from imgclf.data.preprocessing import Preprocessing, fit_preprocessing
from imgclf.data.sources.catalog import Catalog, Entry
from imgclf.data.sources.dicom import expand_dicom_entries
from tests.data.dicom_files import create_dicom_dataset, create_sequence, write_dicom
from tests.data.on_disk import create_config, generate_noise

STORED_VALUES = np.array([[0, 950, 1000, 1050, 4095]], np.uint16)
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -2000}  # The modality values are -2000, -100, 0, 100 and 6190.


def read_intensities(source):
    return Preprocessing((1, 5, 1), "stretch", None, (0.0,), (1.0,)).read_image(source).ravel()


def infer_groups(directory, labels, is_enabled=True, **identifiers):
    """Returns the groups of one file per label. `identifiers` maps each DICOM keyword to one value per file."""
    entries = []
    for file_index, label in enumerate(labels):
        attributes = {keyword: values[file_index] for keyword, values in identifiers.items()}
        entries.append(
            Entry(str(file_index), label, write_dicom(directory / f"IM{file_index}", STORED_VALUES, **attributes))
        )
    return [entry.group for entry in expand_dicom_entries(entries, is_enabled)]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"WindowCenter": [0.5, 900], "WindowWidth": [401, 10]}, [0, 0.25, 0.5, 0.75, 1]),
        ({"WindowCenter": 0, "WindowWidth": 400, "VOILUTFunction": "LINEAR_EXACT"}, [0, 0.25, 0.5, 0.75, 1]),
        ({"WindowCenter": 0, "WindowWidth": 400, "VOILUTFunction": "SIGMOID"}, [0, 0.26894, 0.5, 0.73106, 1]),
        (
            {"VOILUTSequence": create_sequence(LUTDescriptor=[2, 0, 16], LUTData=b"\x33\x33\xff\xff")},
            [0.2, 0.2, 0.2, 1, 1],
        ),
    ],
    ids=["linear", "linear exact", "sigmoid", "lookup table"],
)
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_voi_transform_follows_modality_transform(tmp_path, attributes, expected, photometric):
    path = write_dicom(tmp_path / "a.dcm", STORED_VALUES, photometric=photometric, **RESCALE, **attributes)
    expected = 1 - np.array(expected) if photometric == "MONOCHROME1" else np.array(expected)
    np.testing.assert_allclose(read_intensities(path), 255 * expected, atol=0.01)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (RESCALE, [-2000, -100, 0, 100, 6190]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 950, 1000, 1050, 4095]),
        ({"photometric": "MONOCHROME1", "bits_stored": 12}, [4095, 3145, 3095, 3045, 0]),
    ],
)
def test_file_without_valid_window_retains_modality_values(tmp_path, options, expected):
    path = write_dicom(tmp_path / "a.dcm", STORED_VALUES, **options)
    assert decode_image(path).raw_values.ravel().tolist() == expected


def test_functional_groups_define_transforms_per_frame(tmp_path):
    windows = [create_sequence(WindowCenter=center, WindowWidth=401) for center in (0.5, 100.5)]
    path = write_dicom(
        tmp_path / "a.dcm",
        np.stack([STORED_VALUES] * 2),
        SharedFunctionalGroupsSequence=create_sequence(PixelValueTransformationSequence=create_sequence(**RESCALE)),
        PerFrameFunctionalGroupsSequence=[create_sequence(FrameVOILUTSequence=window)[0] for window in windows],
    )
    np.testing.assert_allclose(read_intensities(DicomFrame(path, 0)) / 255, [0, 0.25, 0.5, 0.75, 1], atol=1e-6)
    np.testing.assert_allclose(read_intensities(DicomFrame(path, 1)) / 255, [0, 0, 0.25, 0.5, 1], atol=1e-6)


@pytest.mark.parametrize("syntax", [None, RLELossless, JPEG2000Lossless])
def test_color_file_is_decoded_losslessly(tmp_path, syntax):
    values = generate_noise("color", (40, 48, 3))
    dataset = create_dicom_dataset(values, "RGB")
    if syntax:
        dataset.compress(syntax)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.dcm").composited, values)


@pytest.mark.parametrize("is_implicit_vr", [False, True])
def test_file_without_preamble_is_decoded(tmp_path, is_implicit_vr):
    dataset = create_dicom_dataset(STORED_VALUES)
    del dataset.file_meta
    dataset.save_as(tmp_path / "IM0", implicit_vr=is_implicit_vr, little_endian=True)
    np.testing.assert_array_equal(decode_image(tmp_path / "IM0").raw_values[..., 0], STORED_VALUES)


@pytest.mark.skipif(get_decoder(JPEGLSLossless).is_available, reason="a JPEG-LS decoder is installed")
def test_missing_decoder_error_names_package():
    with pytest.raises(UnreadableImageError, match=r"JPEG-LS.*pip install pylibjpeg-libjpeg"):
        read_intensities(get_testdata_file("MR_small_jpeg_ls_lossless.dcm", download=False))


def test_content_check_accepts_extensionless_image_but_not_index(tmp_path):
    (tmp_path / "README").write_text("DICM" * 20)
    assert has_image_content(write_dicom(tmp_path / "IM0", STORED_VALUES))
    assert not has_image_content(write_dicom(tmp_path / "DICOMDIR", STORED_VALUES))
    assert not has_image_content(tmp_path / "README")


def test_frames_load_as_samples_of_one_cluster(tmp_path):
    frames = generate_noise("frames", (2, 3, 8, 8)).astype(np.uint16) * 16
    entries = [
        Entry(label, label, write_dicom(tmp_path / label, frames[file_index])) for file_index, label in enumerate("ab")
    ]
    config, entries = create_config(tmp_path), expand_dicom_entries(entries, infer_groups=False)
    dataset = load_dataset(config, Catalog(entries))
    assert dataset.paths == ("a#0", "a#1", "a#2", "b#0", "b#1", "b#2")
    assert (dataset.cluster_ids == dataset.cluster_ids[0]).tolist() == [True] * 3 + [False] * 3
    np.testing.assert_array_equal(dataset.pixels["value"][..., 0], frames.reshape(6, 8, 8))
    preprocessing = fit_preprocessing(config, dataset, np.arange(6))
    np.testing.assert_allclose(preprocessing.read_image(entries[4].source)[..., 0], frames[1, 1] / 4095 * 255, 1e-6)


@pytest.mark.parametrize(
    ("identifiers", "expected"),
    [
        ({"PatientID": ["P1", "P2", "P2", ""]}, ["P1", "P2", "P2", ""]),
        ({"PatientID": ["ANON"] * 4}, [""] * 4),
        ({"PatientID": ["P1", "P1", "P2", "P2"]}, [""] * 4),
        ({"PatientID": ["ANON"] * 4, "StudyInstanceUID": ["1.1", "1.2", "1.2", "1.3"]}, ["1.1", "1.2", "1.2", "1.3"]),
        ({"PatientID": ["ANON"] * 4, "StudyInstanceUID": ["1.1", "1.2", "1.3", "1.4"]}, [""] * 4),
    ],
    ids=["patients", "placeholder", "patient is class", "repeated study", "unique studies"],
)
def test_groups_are_inferred_from_headers(tmp_path, identifiers, expected):
    assert infer_groups(tmp_path, "aabb", **identifiers) == expected
    assert infer_groups(tmp_path, "aabb", is_enabled=False, **identifiers) == [""] * 4


def test_existing_group_and_corrupt_file_are_unchanged(tmp_path):
    paths = [
        write_dicom(tmp_path / f"{file_index}.dcm", STORED_VALUES, PatientID=f"P{file_index}")
        for file_index in range(3)
    ]
    paths[2].write_bytes(paths[2].read_bytes()[:140])
    entries = [Entry("0", "a", paths[0], "site"), Entry("1", "a", paths[1]), Entry("2", "a", paths[2])]
    assert [entry.group for entry in expand_dicom_entries(entries, True)] == ["site", "P1", ""]
    with pytest.raises(UnreadableImageError):
        decode_image(paths[2])
