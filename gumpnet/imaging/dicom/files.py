"""DICOM files on disk or in a zip archive, which is read without extraction."""

import hashlib
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from gumpnet.errors import GumpError
from gumpnet.imaging.io.formats import is_hidden


@lru_cache(4)  # Reopening the archive for each member would take quadratic time.
def _open_zip(archive: Path, _version: tuple[int, int, int]) -> zipfile.ZipFile:
    return zipfile.ZipFile(archive)


def _get_cached_zip(archive: Path) -> zipfile.ZipFile:
    status = archive.stat()
    return _open_zip(archive.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@dataclass(frozen=True)
class ZipMember:
    """A file in a zip archive, with the subset of the `Path` interface that the DICOM readers use."""

    archive: Path
    member: str

    def __str__(self) -> str:
        return f"{self.archive}/{self.member}"

    @property
    def name(self) -> str:
        """The last component of the member's path."""
        return PurePosixPath(self.member).name

    @property
    def parent(self) -> Path:
        """The member's directory, as a virtual path below `archive`."""
        return self.archive / PurePosixPath(self.member.lstrip("/")).parent

    def open(self, mode: str) -> Any:
        """Open the member for binary reading. `mode` is ignored."""
        return _get_cached_zip(self.archive).open(self.member)


DicomFile = Path | ZipMember


def list_zip_members(archive: Path) -> list[ZipMember]:
    """Return the files in `archive` that are not hidden, sorted by name."""
    try:
        members = _get_cached_zip(archive).infolist()
    except zipfile.BadZipFile, OSError, ValueError, NotImplementedError:
        raise GumpError("the zip archive is truncated or unreadable. Copy it again.") from None
    if any(member.flag_bits & 1 or member.compress_type not in (0, zipfile.ZIP_DEFLATED) for member in members):
        raise GumpError("the zip archive is encrypted or uses an unsupported compression method. Extract it.")
    names = sorted({member.filename for member in members if not member.filename.endswith("/")})
    return [ZipMember(archive, name) for name in names if not any(map(is_hidden, PurePosixPath(name).parts))]


def hash_dicom_file(file: DicomFile) -> str:
    """Return the SHA-256 hex digest of `file`."""
    stream: Any
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
