"""The DICOM decoder, which applies the modality and VOI transforms of PS3.3 section C.11."""

import io
import logging
import re
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from imgclf.data.images.conversion import convert_8_bit_image, convert_high_bit_depth, create_image
from imgclf.data.images.decoded import (
    DecodedImage,
    DecodeOptions,
    ImageMetadata,
    UnreadableImageError,
    limit_decoded_pixels,
)
from imgclf.data.images.intensity import invert_values

if TYPE_CHECKING:
    from pydicom import Dataset

# A file without a preamble starts with a low-numbered element of group 0002 or 0008, in little-endian byte order.
_FIRST_ELEMENT = re.compile(rb"[\x02\x08]\0[\0-\x20]\0(UL|UI|CS|OB|[\0-\x40]\0\0\0)")
# The transfer syntaxes JPEG Extended, JPEG Lossless and JPEG-LS. Their decoder is optional, because it is GPLv3.
_LIBJPEG_TRANSFER_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{suffix}" for suffix in (51, 57, 70, 80, 81))

# pydicom's messages on nonconforming elements omit the file name.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").disabled = True


def has_dicom_signature(header: bytes) -> bool:
    return header[128:132] == b"DICM" or bool(_FIRST_ELEMENT.match(header))


def decode_dicom(content: bytes, options: DecodeOptions) -> DecodedImage:
    """Decodes the first frame."""
    dataset = parse_dicom(content)
    image = decode_dicom_frame(dataset, 0)
    return image._replace(metadata=image.metadata._replace(page_count=get_frame_count(dataset)))


def parse_dicom(content: bytes) -> "Dataset":
    import pydicom

    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):  # Absent from files without a preamble.
        is_implicit_vr, _ = dataset.original_encoding
        syntax = pydicom.uid.ImplicitVRLittleEndian if is_implicit_vr else pydicom.uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def get_frame_count(dataset: "Dataset") -> int:
    return max(1, int(dataset.get("NumberOfFrames") or 1))


def decode_dicom_frame(dataset: "Dataset", frame_index: int) -> DecodedImage:
    from pydicom.pixels import apply_color_lut

    if not any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImageError("a DICOM file without pixel data")
    with limit_decoded_pixels(dataset.Rows * dataset.Columns):
        values, mode = _read_stored_values(dataset, frame_index), dataset.PhotometricInterpretation
        bit_depth = 1 if values.dtype.kind == "f" else min(dataset.BitsStored, 16)
        if mode == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)[..., :3]
            values, bit_depth = (values, 8) if values.dtype == np.uint8 else (values / 257, 0)
        elif values.ndim == 2:
            values, bit_depth = _transform_grayscale(values, bit_depth, dataset, frame_index)
        metadata = ImageMetadata(f"{dataset.Columns}×{dataset.Rows}", mode, "DICOM")
        if values.dtype == np.uint8 and bit_depth == 8:
            return convert_8_bit_image(create_image(np.atleast_3d(values)), metadata)
        return convert_high_bit_depth(np.atleast_3d(values), metadata, bit_depth)


def _read_stored_values(dataset: "Dataset", frame_index: int) -> np.ndarray:
    """Returns one frame, with YBR converted to RGB."""
    from pydicom.pixels import get_decoder, pixel_array

    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise UnreadableImageError(f"no decoder supports the DICOM transfer syntax {syntax.name}") from None
    try:
        return pixel_array(dataset, index=frame_index)
    except RuntimeError:
        if syntax not in _LIBJPEG_TRANSFER_SYNTAXES or "pylibjpeg" in decoder.available_plugins:
            raise
        raise UnreadableImageError(
            f"the DICOM transfer syntax {syntax.name} needs an optional decoder: pip install pylibjpeg-libjpeg"
        ) from None


def _transform_grayscale(
    values: np.ndarray, bit_depth: int, dataset: "Dataset", frame_index: int
) -> tuple[np.ndarray, int]:
    """Returns the values, in which higher is brighter, and their `DecodedImage.bit_depth`."""
    modality = _find_frame_attributes(dataset, frame_index, "PixelValueTransformationSequence")
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    voi = _find_frame_attributes(dataset, frame_index, "FrameVOILUTSequence")
    brightness = _apply_voi_transform(_apply_modality_transform(values, modality), voi)
    if brightness is not None:
        return 255 * (1 - brightness if is_inverted else brightness), 0
    if is_inverted:
        values = invert_values(values, dataset.get("BitsStored", 1))
    return _apply_modality_transform(values, modality), bit_depth


def _find_frame_attributes(dataset: "Dataset", frame_index: int, keyword: str) -> "Dataset":
    """Returns the functional group `keyword` of an enhanced multi-frame file, or else `dataset`."""
    frame_groups = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[frame_index : frame_index + 1]
    groups = [*frame_groups, *(dataset.get("SharedFunctionalGroupsSequence") or [])]
    return next((group.get(keyword)[0] for group in groups if group.get(keyword)), dataset)


def _apply_modality_transform(values: np.ndarray, attributes: "Dataset") -> np.ndarray:
    from pydicom.pixels import apply_modality_lut

    if attributes.get("ModalityLUTSequence"):
        return apply_modality_lut(values, attributes)
    slope, intercept = float(attributes.get("RescaleSlope") or 1), float(attributes.get("RescaleIntercept") or 0)
    return values if (slope, intercept) == (1, 0) else values * slope + intercept


def _apply_voi_transform(values: np.ndarray, attributes: "Dataset") -> np.ndarray | None:
    """Maps `values` to [0, 1] with the first VOI lookup table or window. Returns None if there is neither."""
    from pydicom.pixels import apply_voi

    if (tables := attributes.get("VOILUTSequence")) and tables[0].get("LUTData"):
        return apply_voi(np.rint(values).astype(np.int64), attributes) / (2 ** tables[0].LUTDescriptor[2] - 1)
    center, width = (_get_first_number(attributes.get(keyword)) for keyword in ("WindowCenter", "WindowWidth"))
    if center is None or width is None or width <= 0:
        return None
    # pydicom's apply_windowing has an output range that depends on other elements, which functional groups lack.
    function = attributes.get("VOILUTFunction")
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - center) / width)
    if function != "LINEAR_EXACT" and width > 1:
        center, width = center - 0.5, width - 1
    return np.clip((values - center) / width + 0.5, 0, 1)


def _get_first_number(value: Any) -> float | None:
    numbers = np.ravel([] if value in (None, "") else value)
    return float(numbers[0]) if numbers.size else None
