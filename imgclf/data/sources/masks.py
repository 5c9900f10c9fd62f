"""Identifies segmentation masks among the images of a directory."""

import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from imgclf.data.images.decoding import UnreadableImageError, decode_image
from imgclf.data.sources.directories import PathParts
from imgclf.data.sources.directory_tree import IMAGE_WORDS

_MASK_WORDS = r"masks?|seg|segm|segmentations?|gt|ground[-_ ]?truths?|annotations?|labels?|trimaps?"
_MASK_FILE = re.compile(rf"(.+?)[-_ .](?:{_MASK_WORDS})(?:[-_ ]?\d+)?|(?:mask|seg|gt)[-_ ](.+)|masks?", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(rf"(.*[-_ ])?({_MASK_WORDS})([-_ ].*)?|segmentation\w+", re.IGNORECASE)
_MASK_SUBSTRINGS = ("mask", "seg", "gt", "truth", "annotation", "label", "trimap")
_SAMPLE_COUNT = 5
_MAX_MASK_VALUES = 8


def find_masks(images: Mapping[PathParts, Path], classes: Sequence[str]) -> set[PathParts]:
    """Returns the `images` outside `classes` that have a mask name, and a source image or few intensities."""
    files_by_directory: dict[PathParts, list[PathParts]] = collections.defaultdict(list)
    for parts in images:
        files_by_directory[parts[:-1]].append(parts)
    prefixes = {directory[:depth] for directory in files_by_directory for depth in range(1, len(directory) + 1)}
    image_parents = {prefix[:-1] for prefix in prefixes if prefix[-1].casefold() in IMAGE_WORDS}
    masks: set[PathParts] = set()
    files_by_mask_directory: dict[PathParts, list[PathParts]] = collections.defaultdict(list)
    for directory, files in files_by_directory.items():
        depths = (
            depth for depth, name in enumerate(directory, 1) if _MASK_DIRECTORY.fullmatch(name) and name not in classes
        )
        for depth in depths:
            files_by_mask_directory[directory[:depth]] += files
        masks.update(_find_mask_files(files, images))
    candidates = {parts for files in files_by_mask_directory.values() for parts in files}
    other_files = [parts for parts in images if parts not in candidates]
    # If the other images are line drawings, the number of values does not distinguish a mask.
    uses_intensities = bool(candidates and other_files) and not _has_few_intensities(other_files, images)
    for directory, files in files_by_mask_directory.items():
        has_image_sibling = directory[:-1] in image_parents and re.fullmatch(_MASK_WORDS, directory[-1], re.IGNORECASE)
        if has_image_sibling or (uses_intensities and _has_few_intensities(files, images)):
            masks.update(files)
    return masks if len(masks) < len(images) else set()


def _find_mask_files(files: list[PathParts], images: Mapping[PathParts, Path]) -> list[PathParts]:
    """Returns the masks among the `files` of one directory."""
    names = "/".join(parts[-1] for parts in files).lower()
    if names.count(".png") in (0, len(files)) and not any(substring in names for substring in _MASK_SUBSTRINGS):
        return []  # Avoids matching each name if no file can be a mask.
    stems = {parts: parts[-1].rpartition(".")[0] for parts in files}
    matches = {parts: match for parts, stem in stems.items() if (match := _MASK_FILE.fullmatch(stem))}
    if not matches:
        return _find_png_masks(stems, images)
    if len(matches) == len(files):
        return []
    source_stems = set(stems.values())
    paired_files = [parts for parts, match in matches.items() if (match[1] or match[2]) in source_stems]
    unpaired_files = [parts for parts, match in matches.items() if (match[1] or match[2]) not in source_stems]
    other_files = [parts for parts in files if parts not in matches]
    are_masks = (
        unpaired_files
        and _has_few_intensities(unpaired_files, images)
        and not _has_few_intensities(other_files, images)
    )
    return paired_files + unpaired_files if are_masks else paired_files


def _find_png_masks(stems: Mapping[PathParts, str], images: Mapping[PathParts, Path]) -> list[PathParts]:
    """Returns the PNG files that are masks of an image with the same stem, as `x.png` is of `x.jpg`."""
    sources = {stem: parts for parts, stem in stems.items() if not parts[-1].lower().endswith(".png")}
    files = [
        parts
        for parts, stem in stems.items()
        if sources.get(stem, parts) != parts and parts[-1].lower().endswith(".png")
    ]
    are_masks = _has_few_intensities(files, images) and not _has_few_intensities(
        [sources[stems[parts]] for parts in files], images
    )
    return files if are_masks else []


def _has_few_intensities(files: Sequence[PathParts], images: Mapping[PathParts, Path]) -> bool:
    """Returns whether a few intensities cover 90% of each sampled file, which tolerates JPEG artifacts."""
    for parts in files[:: len(files) // _SAMPLE_COUNT + 1]:
        try:
            image = decode_image(images[parts], 64).composited.convert("L").resize((64, 64), Image.Resampling.NEAREST)
        except UnreadableImageError:
            return False
        if np.sort(image.histogram())[-_MAX_MASK_VALUES:].sum() < 0.9 * 64 * 64:
            return False
    return bool(files)
