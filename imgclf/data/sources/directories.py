"""Lists the images and other files under a directory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from imgclf.data.images.decoding import IMAGE_SUFFIXES, has_image_content
from imgclf.data.sources.catalog import check_image_count, get_natural_sort_key
from imgclf.errors import UserError

# Unsupported image formats are inputs too, so that they are reported as skipped.
_UNSUPPORTED_IMAGE_FORMATS = "nii jp2 jxl svg psd exr tga dng cr2 cr3 nef arw orf raf rw2"
_IGNORED_FORMATS = (
    "txt lst md csv tsv json xml yaml yml ini db log pdf html py r xls xlsx ods doc docx zip tar tgz gz npz npy mat "
    "mp4 avi mov"
)
_IMAGE_SUFFIXES = IMAGE_SUFFIXES | set(_UNSUPPORTED_IMAGE_FORMATS.split())
_IGNORED_SUFFIXES = frozenset(_IGNORED_FORMATS.split())
_SYSTEM_DIRECTORIES = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")

type PathParts = tuple[str, ...]


class DirectoryScan(NamedTuple):
    """Files by their path relative to the scanned directory, in natural sort order."""

    images: dict[PathParts, Path]
    other_files: dict[PathParts, Path]


def iterate_image_files(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the images under `path` recursively in natural sort order, or `path` itself if it is not a directory."""
    path = Path(path)
    if path.is_dir():
        yield from (Path(file) for _, file in _walk_files(path, (), (path.resolve(),)) if is_image(file))
    else:
        yield path


def list_directory(directory: str | Path) -> list[os.DirEntry[str]]:
    """Returns the children of `directory` in natural sort order, excluding hidden and system files."""
    try:
        with os.scandir(directory) as children:
            visible_children = [
                child for child in children if child.name[0] != "." and child.name not in _SYSTEM_DIRECTORIES
            ]
    except OSError as error:
        raise UserError(f"Cannot read the directory {directory} ({error.strerror}); check its permissions.") from None
    return sorted(visible_children, key=lambda child: get_natural_sort_key(child.name))


def is_image(file: os.DirEntry[str]) -> bool:
    """Checks the suffix first, so that corrupt images count as inputs; checks the content if the suffix is unknown."""
    suffix = file.name.rpartition(".")[2].lower() if "." in file.name else ""
    if suffix in _IMAGE_SUFFIXES:
        return True
    if suffix in _IGNORED_SUFFIXES or not os.path.isfile(file):  # noqa: PTH113
        return False
    return has_image_content(Path(file))


def escape_file_name(name: str) -> str:
    """Replaces the bytes of `name` that are not valid UTF-8 with backslash escapes."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def has_image_suffix(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in _IMAGE_SUFFIXES


def scan_directory(root: Path) -> DirectoryScan:
    scan = DirectoryScan({}, {})
    for parts, file in _walk_files(root, (), (root.resolve(),)):
        (scan.images if is_image(file) else scan.other_files)[parts] = Path(file.path)
        check_image_count(len(scan.images), root)
    return scan


def _walk_files(
    directory: str | Path, parts: PathParts, ancestors: tuple[Path, ...]
) -> Iterator[tuple[PathParts, os.DirEntry[str]]]:
    """Yields (relative path parts, file). `ancestors` are the resolved parent paths, to detect symlink cycles."""
    children = list_directory(directory)
    if parts and {"config.json", "files.csv"} <= {child.name for child in children}:
        return  # An imgclf run directory.
    for child in children:
        # DirEntry.is_dir raises on a self-referential symlink; os.path.isdir returns False.
        if not (os.path.isdir(child) if child.is_symlink() else child.is_dir()):  # noqa: PTH112
            yield (*parts, escape_file_name(child.name)), child
            continue
        resolved_path = Path(child).resolve()
        if not any(ancestor.is_relative_to(resolved_path) for ancestor in ancestors):
            yield from _walk_files(child.path, (*parts, escape_file_name(child.name)), (*ancestors, resolved_path))
