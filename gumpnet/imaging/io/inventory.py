"""Classify every file in an input directory: part of a case, rejected or skipped with a message, or not an image."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gumpnet.errors import GumpError
from gumpnet.files import RECORDS_DIRECTORY
from gumpnet.imaging.dicom.files import DicomFile, list_zip_members
from gumpnet.imaging.dicom.mask_references import DicomMaskReference
from gumpnet.imaging.dicom.series import DicomSeries, find_series
from gumpnet.imaging.io.formats import (
    DETACHED_SUFFIXES,
    get_dicom_mask_stem,
    get_volume_stem,
    is_hidden,
    is_unsupported_format,
)
from gumpnet.imaging.io.images_2d import COLOUR_CHANNEL_COUNTS, is_colour_image, is_image_2d
from gumpnet.imaging.io.itk_formats import list_data_files
from gumpnet.transactions import recover_directory

# The sidecar files that gump writes next to a mask.
_SIDECAR_PATTERN = re.compile(
    r"(.+?)(\.(preview|energy|slice\d+\.\w+))?\.png|(.+)\.(npz|seg\.dcm|rtstruct\.dcm|fields|viewers|pieces)", re.S
)
_NOT_UTF8_MESSAGE = "its name is not UTF-8, so it cannot be written to a table or record. Rename it."


@dataclass
class Inventory:
    """The classified contents of an input file or directory."""

    volumes: list[tuple[str, Path]] = field(default_factory=list)
    """The stem and path of each top-level volume file and 2D image."""
    series: list[DicomSeries] = field(default_factory=list)
    dicom_masks: dict[Path, DicomMaskReference] = field(default_factory=dict)
    directories: list[Path] = field(default_factory=list)
    """The top-level directories and zip archives, if the search was not recursive."""
    files: list[Path] = field(default_factory=list)
    """All files that were visited."""
    rejected: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)

    def reject_file(self, file: DicomFile, cause: str) -> None:
        """Record `file` as rejected, with the error message `cause`."""
        self.rejected.append(file if isinstance(file, Path) else file.archive)
        self.errors.append(f"{file}: {cause}")

    def list_named_paths(self) -> list[tuple[str, Path]]:
        """Return the name and path of each of `volumes` and `directories`, sorted by name."""
        return sorted([*self.volumes, *((f.name if f.is_dir() else f.stem, f) for f in self.directories)])

    def skip_file(self, file: DicomFile, reason: str) -> None:
        """Record a message that `file` was skipped for `reason`."""
        self.messages.append(f"Skipped {file}: {reason}.")


def build_inventory(
    path: Path, *, recursive: bool = True, channel_count: int = 1, excluded_directories: Collection[Path] = ()
) -> Inventory:
    """Classify the file `path`, or the files in the directory `path` outside `excluded_directories`.

    Unless `recursive` is set, subdirectories and zip archives are only listed, to be read as one case each.
    Colour images among volumes are skipped unless `channel_count` is 3 or 4.
    """
    recover_directory(path.absolute().parent)  # `path` may be a dataset's imagesTr or labelsTr.
    inventory = Inventory()
    if path.is_dir():
        _walk_directory(path, inventory, recursive, {other.resolve() for other in excluded_directories})
    else:
        inventory.files.append(path)
    data_files = _find_detached_data_files(inventory.files)
    other_files: list[DicomFile] = []
    for file in (file for file in inventory.files if file not in data_files):
        stem, is_top_level = get_volume_stem(file), path in (file, file.parent)
        if stem and is_top_level:
            if _is_utf8(stem):
                inventory.volumes.append((stem, file))
            else:
                inventory.reject_file(file, _NOT_UTF8_MESSAGE)
        elif file.suffix.lower() != ".zip":
            other_files.append(file)
        elif not recursive:
            inventory.directories.append(file)
        else:
            try:
                other_files += list_zip_members(file)
            except GumpError as error:
                inventory.reject_file(file, str(error))
    _classify_files(other_files, inventory)
    has_volumes = inventory.series or inventory.dicom_masks or not all(is_image_2d(f) for _, f in inventory.volumes)
    if has_volumes and channel_count not in COLOUR_CHANNEL_COUNTS:
        skip_colour_images(inventory)
    for directory in [directory for directory in inventory.directories if not _is_utf8(directory.name)]:
        inventory.directories.remove(directory)
        inventory.reject_file(directory, _NOT_UTF8_MESSAGE)
    return inventory


def list_visible_files(directory: Path) -> list[Path]:
    """Return all files below `directory`, except hidden files and those in hidden directories."""
    inventory = Inventory()
    _walk_directory(directory, inventory, True, set())
    if inventory.errors:
        raise GumpError(inventory.errors[0])
    return [file for file in inventory.files if file.is_file()]


def _is_utf8(name: str) -> bool:
    return not re.search("[\ud800-\udfff]", name)


def _walk_directory(root: Path, inventory: Inventory, recursive: bool, visited: set[Path]) -> None:
    pending = [root]
    visited.add(root.resolve())
    while pending:
        directory = pending.pop()
        try:
            entries = _remove_sidecars(sorted(e for e in directory.iterdir() if not is_hidden(e.name)), inventory)
            subdirectories = {entry for entry in entries if entry.is_dir()}
        except OSError as error:
            inventory.reject_file(directory, f"the directory cannot be read ({error.strerror}). Check its permissions.")
            continue
        inventory.files += [entry for entry in entries if entry not in subdirectories]
        for subdirectory in sorted(subdirectories):
            if subdirectory.resolve() in visited:  # Links can form a loop.
                continue
            if not recursive:
                inventory.directories.append(subdirectory)
            elif is_results_directory(subdirectory):
                inventory.skip_file(subdirectory, "it contains results of gump")
            else:
                visited.add(subdirectory.resolve())
                pending.append(subdirectory)
    inventory.files.sort()


def is_results_directory(directory: Path) -> bool:
    """Return whether `directory` contains gump's output records."""
    with suppress(OSError):
        return (directory / RECORDS_DIRECTORY).is_dir()
    return False


def _remove_sidecars(entries: list[Path], inventory: Inventory) -> list[Path]:
    primary_by_stem: dict[str | None, Path] = {}
    for entry in sorted(entries, key=lambda entry: entry.suffix != ".png", reverse=True):
        primary_by_stem.setdefault(get_volume_stem(entry), entry)
    for entry in (entry for entry in entries if entry.name.endswith(".seg.dcm")):
        primary_by_stem.setdefault(get_dicom_mask_stem(entry), entry)
    retained = []
    for entry in entries:
        match = _SIDECAR_PATTERN.fullmatch(entry.name)
        primary = primary_by_stem.get(match[1] or match[4], entry) if match else entry
        if primary == entry:
            retained.append(entry)
        else:
            inventory.skip_file(entry, f"it is a sidecar file of {primary.name}")
    return retained


def _find_detached_data_files(files: list[Path]) -> set[Path]:
    data_files: set[Path] = set()
    for header in (file for file in files if file.suffix.lower() in DETACHED_SUFFIXES):
        with suppress(GumpError, OSError, ValueError):  # Reading the case reports the error.
            data_files.update(list_data_files(header))
    return data_files


def _classify_files(files: list[DicomFile], inventory: Inventory) -> None:
    """Identify DICOM among `files` by content, and other images by name."""
    dicom = find_series([file for file in files if not get_volume_stem(Path(file.name))])
    inventory.dicom_masks = dicom.masks
    for series in dicom.series:
        if _is_utf8(series.name):
            inventory.series.append(series)
        else:
            inventory.reject_file(series.directory, _NOT_UTF8_MESSAGE)
    for file, cause in dicom.rejected:
        inventory.reject_file(file, cause)
    for file, reason in dicom.skipped:
        inventory.skip_file(file, reason)
    for file in files:
        name = Path(file.name)
        if file in dicom.dicom_files:
            continue
        if is_image_2d(name) and dicom.dicom_files:
            inventory.skip_file(file, "a 2D image among DICOM directories is treated as a thumbnail")
        elif get_volume_stem(name):
            inventory.reject_file(
                file, "only DICOM is read from subdirectories and zips. Move it up, or pass its directory."
            )
        elif is_unsupported_format(name) or name.suffix.lower() == ".zip":
            inventory.reject_file(file, "this format is not supported. Extract it, convert it to NIfTI, or move it.")


def skip_colour_images(inventory: Inventory) -> None:
    """Skip the colour images in `inventory` as screenshots. Call this only if they were found among 3D data."""
    for stem, file in [entry for entry in inventory.volumes if is_image_2d(entry[1]) and is_colour_image(entry[1])]:
        inventory.volumes.remove((stem, file))
        inventory.skip_file(file, "a colour image among volumes is treated as a screenshot")
