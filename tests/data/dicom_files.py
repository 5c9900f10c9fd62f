"""Writes small DICOM files."""

import numpy as np
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid


def create_dicom_dataset(values, photometric="MONOCHROME2", bits_stored=None, **attributes):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.set_pixel_data(np.ascontiguousarray(values), photometric, bits_stored or values.itemsize * 8)
    dataset.update(attributes)
    return dataset


def create_sequence(**attributes):
    """Returns a sequence of one item."""
    item = Dataset()
    item.update(attributes)
    return [item]


def write_dicom(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    create_dicom_dataset(values, **options).save_as(path, enforce_file_format=True)
    return path
