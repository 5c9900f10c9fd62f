"""Expands multi-frame DICOM files into one entry per frame, and infers groups from DICOM headers."""

import collections
from pathlib import Path
from typing import NamedTuple

from imgclf.data.images.decoding import IMAGE_DECODERS, IMAGE_SUFFIXES, DicomFrame, read_header
from imgclf.data.images.dicom import get_frame_count, has_dicom_signature
from imgclf.data.sources.catalog import Entry, check_image_count, normalize_name

_OTHER_SUFFIXES = IMAGE_SUFFIXES - set(IMAGE_DECODERS["dicom"].suffixes.split())


class _DicomHeader(NamedTuple):
    frame_count: int
    patient_id: str
    study_id: str


def expand_dicom_entries(entries: list[Entry], infer_groups: bool) -> list[Entry]:
    """Replaces each multi-frame file with the entries `path#frame_index`, which share a group.

    If `infer_groups`, an entry without a group receives its PatientID, or its StudyInstanceUID if that is unusable.
    """
    headers = {index: header for index, entry in enumerate(entries) if (header := _read_dicom_header(entry))}
    if not headers:
        return entries
    groups = _infer_groups(entries, headers) if infer_groups else {}
    expanded_entries = []
    for index, entry in enumerate(entries):
        group = entry.group or groups.get(index, "")
        if index not in headers or headers[index].frame_count == 1:
            expanded_entries.append(entry._replace(group=group))
            continue
        assert isinstance(entry.source, Path)
        check_image_count(len(expanded_entries) + headers[index].frame_count, f"With {entry.path}, the dataset")
        frames = (DicomFrame(entry.source, frame_index) for frame_index in range(headers[index].frame_count))
        expanded_entries += [
            entry._replace(path=f"{entry.path}#{frame.index}", source=frame, group=group or entry.path)
            for frame in frames
        ]
    return expanded_entries


def _read_dicom_header(entry: Entry) -> _DicomHeader | None:
    path = entry.source
    if not isinstance(path, Path) or entry.error or entry.path.rpartition(".")[2].lower() in _OTHER_SUFFIXES:
        return None
    if not has_dicom_signature(read_header(path)):
        return None
    import pydicom

    try:
        keywords = ["NumberOfFrames", "PatientID", "StudyInstanceUID"]
        dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=keywords)
        patient_id, study_id = normalize_name(dataset.get("PatientID")), normalize_name(dataset.get("StudyInstanceUID"))
        return _DicomHeader(get_frame_count(dataset), patient_id, study_id)
    except Exception:  # pydicom raises many exception types on corrupt files, which decoding reports.
        return None


def _infer_groups(entries: list[Entry], headers: dict[int, _DicomHeader]) -> dict[int, str]:
    """Returns groups by entry index."""
    patient_ids = {index: header.patient_id for index, header in headers.items() if header.patient_id}
    groups = patient_ids if _varies_within_class(entries, patient_ids) else {}
    study_ids = {index: header.study_id for index, header in headers.items() if header.study_id and index not in groups}
    has_repeated_study = len(set(study_ids.values())) < len(study_ids)
    return groups | study_ids if has_repeated_study and _varies_within_class(entries, study_ids) else groups


def _varies_within_class(entries: list[Entry], identifiers: dict[int, str]) -> bool:
    """Returns False if each class has one identifier, which is then an anonymization placeholder or the class."""
    identifiers_by_label = collections.defaultdict(set)
    for index, identifier in identifiers.items():
        identifiers_by_label[entries[index].label].add(identifier)
    return any(len(class_identifiers) > 1 for class_identifiers in identifiers_by_label.values())
