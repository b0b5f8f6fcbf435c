"""Find the DICOM volumes among files, and report each file that belongs to none."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gumpnet.imaging.dicom.files import DicomFile, ZipMember
from gumpnet.imaging.dicom.mask_references import DicomMaskReference
from gumpnet.imaging.dicom.slices import PREAMBLE_BYTES, DicomSlice, FileContent, read_file_content
from gumpnet.imaging.dicom.stacks import group_by, group_into_series, split_into_stacks
from gumpnet.imaging.io.formats import DICOM_SUFFIXES

# Files without the preamble start with an element of group 0002 or 0008.
_NO_PREAMBLE_PREFIXES = (b"\x02\x00", b"\x08\x00")
_DAMAGED_MESSAGE = "is truncated or damaged. Copy the series again."


@dataclass(frozen=True)
class DicomSeries:
    """One stack of slices."""

    name: str
    directory: Path
    """The directory or zip archive that contains the series."""
    modality: str
    slices: tuple[DicomSlice, ...]
    error: str | None = None
    """The error of an unusable file that may be one of the slices."""

    def __str__(self) -> str:
        return f"{self.directory} (series {self.name})"

    @property
    def files(self) -> list[DicomFile]:
        """The distinct files that contain the slices."""
        return list(dict.fromkeys(dicom_slice.file for dicom_slice in self.slices))

    @cached_property
    def series_uids(self) -> frozenset[str]:
        """The series UIDs of the slices: one, unless an anonymizer gave each slice its own."""
        return frozenset(dicom_slice.series.uid for dicom_slice in self.slices)


@dataclass
class DicomInventory:
    """The series and masks among a list of files, and the reason for each rejected or skipped file."""

    series: list[DicomSeries] = field(default_factory=list)
    masks: dict[Path, DicomMaskReference] = field(default_factory=dict)
    rejected: list[tuple[DicomFile, str]] = field(default_factory=list)
    skipped: list[tuple[DicomFile, str]] = field(default_factory=list)
    dicom_files: set[DicomFile] = field(default_factory=set)
    """The files that are DICOM, or may be."""


@dataclass(frozen=True)
class _UnreadableFile:
    file: DicomFile
    cause: str
    is_known_scan: bool


def _inspect_file(file: DicomFile) -> FileContent | _UnreadableFile | None:
    """Return the content of `file` or the reason that it is unreadable, or None if it is not a regular file."""
    suffix = Path(file.name).suffix.lower()
    has_dicom_suffix = suffix in DICOM_SUFFIXES
    try:
        if isinstance(file, Path) and file.exists() and not file.is_file():  # Reading a pipe would block.
            return None
        with file.open("rb") as stream:
            prefix = stream.read(PREAMBLE_BYTES + 4)
    except OSError as error:
        is_link = isinstance(error, FileNotFoundError)
        cause = "is a broken symbolic link." if is_link else f"cannot be read ({error.strerror})."
        return _UnreadableFile(file, f"{cause} Restore or remove it.", has_dicom_suffix or not suffix[1:].isalpha())
    except Exception:  # A damaged zip archive raises various error types.
        return _UnreadableFile(file, _DAMAGED_MESSAGE, True)
    is_known_dicom = has_dicom_suffix or prefix[PREAMBLE_BYTES:] == b"DICM"
    if not (is_known_dicom or prefix[:2] in _NO_PREAMBLE_PREFIXES):
        return _UnreadableFile(file, _DAMAGED_MESSAGE, False)
    try:
        return read_file_content(file)
    except Exception:  # pydicom has no single error type for a malformed file.
        return _UnreadableFile(file, _DAMAGED_MESSAGE, is_known_dicom)


def _get_name_pattern(file: DicomFile) -> str:
    return re.sub(r"[0-9A-Fa-f.-]*[0-9][0-9A-Fa-f.-]*", "#", file.name)


def _is_named_like(file: DicomFile, slices: list[DicomFile]) -> bool:
    """Return whether `file` has the numbering pattern of `slices`, or the length and form of their random names."""
    suffix = Path(file.name).suffix
    if (
        not slices
        or not re.search("[0-9]", file.name)
        or (suffix[1:].isalpha() and suffix != Path(slices[0].name).suffix)
    ):
        return False
    name_shapes = {(len(other.name), other.name.isalnum()) for other in (file, *slices)}
    return len(name_shapes) == 1 or _get_name_pattern(file) in map(_get_name_pattern, slices)


def find_series(files: list[DicomFile]) -> DicomInventory:
    """Classify `files` by content, and group the DICOM slices among them into series."""
    inventory = DicomInventory()
    contents: dict[DicomFile, FileContent] = {}
    unreadable, files_by_directory = [], defaultdict(list)
    for file in files:
        content = _inspect_file(file)
        if isinstance(content, _UnreadableFile):
            unreadable.append(content)
        elif content:
            contents[file] = content
            if content.slices:
                files_by_directory[file.parent].append(file)
    inventory.dicom_files.update(contents)
    inventory.masks = {file: item.mask for file, item in contents.items() if item.mask and isinstance(file, Path)}
    inventory.skipped += [(file, "it is a screenshot or a report") for file in contents if contents[file].is_screenshot]

    error_by_directory: dict[Path, str] = {}
    for failure in unreadable:
        sibling_files = files_by_directory[failure.file.parent]
        if failure.is_known_scan or _is_named_like(failure.file, sibling_files):
            inventory.dicom_files.add(failure.file)
            if not sibling_files or failure.file.parent in error_by_directory:
                inventory.rejected.append((failure.file, f"it {failure.cause}"))
            else:
                error_by_directory[failure.file.parent] = f"{failure.file.name} {failure.cause}"
        elif sibling_files:
            inventory.skipped.append((failure.file, "it is not a DICOM file"))

    slices = [dicom_slice for content in contents.values() for dicom_slice in content.slices]
    stacked_uids = {dicom_slice.series.uid for dicom_slice in slices}
    error_by_uid: dict[str, str] = {}
    invalid_files = [(file, content) for file, content in contents.items() if content.error]
    for (file, content), *others in group_by(invalid_files, lambda entry: (entry[1].series.uid, entry[0].parent)):
        error = f"{content.error}" + f" The same applies to {len(others)} more files of its series." * bool(others)
        if content.series.uid in stacked_uids:
            error_by_uid[content.series.uid] = f"{file.name}: {error}"
        else:
            inventory.rejected.append((file, error))

    for series in group_into_series(slices):
        stacks = split_into_stacks(series)
        inventory.skipped += dict.fromkeys((dicom_slice.file, reason) for dicom_slice, reason in stacks.skipped)
        errors = (error_by_uid.get(s.series.uid) or error_by_directory.get(s.file.parent) for s in series)
        name, directory = _derive_name_and_directory(series)
        first_error = next(filter(None, errors), None)
        for suffix, stack in stacks.by_suffix:
            modality = stack[0].series.modality
            inventory.series.append(DicomSeries(name + suffix, directory, modality, tuple(stack), first_error))
    inventory.series.sort(key=lambda series: series.name)
    return inventory


def _derive_name_and_directory(slices: list[DicomSlice]) -> tuple[str, Path]:
    directory = min(s.file.archive if isinstance(s.file, ZipMember) else s.file.parent for s in slices)
    title = directory.resolve().name if directory.is_dir() else directory.stem
    uid, number = min(s.series.uid for s in slices), min(s.series.number for s in slices)
    return f"{title}_{number}_{hashlib.sha256(uid.encode(errors='replace')).hexdigest()[:8]}", directory
