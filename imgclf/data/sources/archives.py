"""Extracts zip and tar archives to the cache directory."""

import contextlib
import functools
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from imgclf.errors import UserError
from imgclf.hashing import compute_digest
from imgclf.host.cache_directory import get_cache_directory

MAX_EXTRACTED_BYTES = 64 * 2**30
MAX_MEMBER_COUNT = 2_000_000
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_READ_ERRORS = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RuntimeError, KeyError)


class _Member(NamedTuple):
    name: str
    byte_count: int
    open_stream: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def extract_archive(path: Path) -> Path:
    """Returns the directory with the contents of `path`. Extracts it only if its size or modification time changed."""
    file_stat = path.stat()
    parent_directory = get_cache_directory("archives").absolute() / compute_digest(str(path.resolve()))
    directory = parent_directory / compute_digest([file_stat.st_size, file_stat.st_mtime_ns])
    if directory.is_dir():
        return directory
    try:
        parent_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for outdated_directory in set(parent_directory.glob("[!.]*")) - {directory}:
            shutil.rmtree(outdated_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=parent_directory) as temporary_directory:
            (contents_directory := Path(temporary_directory, "contents")).mkdir()
            _write_members(path, contents_directory)
            with contextlib.suppress(OSError):  # A concurrent process completed the same extraction first.
                contents_directory.rename(directory)
    except _READ_ERRORS as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{path} is not a readable archive ({reason}); download it again, or extract it.") from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be extracted to {parent_directory} ({error.strerror or error}); "
            "extract it, or set IMGCLF_CACHE."
        ) from None
    return directory


def _write_members(path: Path, directory: Path) -> None:
    """Writes only regular files, so a link cannot redirect a later member to a path outside `directory`."""
    total_bytes = 0
    for member_count, member in enumerate(_iterate_members(path), 1):
        name = PureWindowsPath(member.name)  # Recognizes both separators, and drive letters.
        if name.anchor or ".." in name.parts:
            raise UserError(f"{path} contains {member.name}, a path outside the archive; remove that member.")
        total_bytes += member.byte_count
        if total_bytes > MAX_EXTRACTED_BYTES or member_count > MAX_MEMBER_COUNT:
            raise UserError(
                f"{path} exceeds the limit of {MAX_EXTRACTED_BYTES // 2**30} GiB or {MAX_MEMBER_COUNT:,} files per "
                "archive; extract it, and set data.path to the directory."
            )
        if source := member.open_stream():
            destination = directory.joinpath(*name.parts)
            destination.parent.mkdir(parents=True, exist_ok=True)
            with source, destination.open("wb") as file:
                shutil.copyfileobj(source, file)


def _iterate_members(path: Path) -> Iterator[_Member]:
    """Yields the files. A tar hard link, which stores a repeated file, yields the content of its target member."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            for zip_info in zip_file.infolist():
                if not zip_info.filename.endswith(("/", "\\")):
                    yield _Member(
                        _decode_zip_name(zip_info), zip_info.file_size, functools.partial(zip_file.open, zip_info)
                    )
        return
    with tarfile.open(path) as tar_file:
        byte_counts: dict[str, int] = {}
        for member in tar_file:
            if member.isfile() or (member.islnk() and member.linkname in byte_counts):
                byte_counts[member.name] = byte_counts[member.linkname] if member.islnk() else member.size
                yield _Member(member.name, byte_counts[member.name], functools.partial(tar_file.extractfile, member))


def _decode_zip_name(zip_info: zipfile.ZipInfo) -> str:
    """Returns the member name. macOS writes UTF-8 names without the UTF-8 flag, which `zipfile` decodes as cp437."""
    with contextlib.suppress(UnicodeError):
        return zip_info.filename if zip_info.flag_bits & 0x800 else zip_info.filename.encode("cp437").decode()
    return zip_info.filename
