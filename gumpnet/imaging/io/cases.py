"""Group the files of a directory into named cases, with one source for each channel."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import hash_values
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.dicom.volume import require_ct_modality
from gumpnet.imaging.intensity import require_hounsfield_units
from gumpnet.imaging.io.formats import IMAGE_SUFFIXES, get_dicom_mask_stem
from gumpnet.imaging.io.images_2d import COLOUR_CHANNEL_COUNTS, find_palette_conflicts, is_image_2d
from gumpnet.imaging.io.inventory import Inventory, build_inventory, is_results_directory, skip_colour_images
from gumpnet.imaging.io.reader import Source, hash_source, prefix_errors, read_channels, read_volume
from gumpnet.imaging.io.writer import get_mask_suffix
from gumpnet.imaging.volume import Volume
from gumpnet.reporting import NULL_REPORTER, Reporter

type InputPaths = Path | Sequence[Path]
"""A file or directory of scans, or several of them."""


@dataclass(frozen=True)
class Case:
    """A named scan, with one file or DICOM series for each channel."""

    name: str
    channels: tuple[Source, ...]
    colour_count: int = field(default=1, kw_only=True)
    """Greater than 1 if the only source is a 2D image whose colour bands are the channels."""

    @property
    def mask_suffix(self) -> str:
        """The file suffix of a mask for this case."""
        return get_mask_suffix(self.channels[0])

    @property
    def source_path(self) -> Path:
        """The first file, or the directory or zip archive of the series."""
        first = self.channels[0]
        return first if isinstance(first, Path) else first.directory

    def compute_content_hash(self) -> str:
        """Return a hash of the file contents of all channels."""
        return hash_values([hash_source(source) for source in self.channels])

    def read_channels(self) -> list[Volume]:
        """Read all channels, aligned with the grid of the first."""
        if self.colour_count > 1:
            return read_channels(self.channels[0], self.colour_count)
        return align_channels([read_volume(source) for source in self.channels], self.channels)


def list_input_paths(paths: InputPaths) -> list[Path]:
    """Return the distinct entries of `paths`."""
    return [paths] if isinstance(paths, Path) else list(dict.fromkeys(paths))


def count_colour_channels(files: Sequence[Path], channel_count: int) -> int:
    """Return `channel_count` if `files` is one 2D image that can supply 3 or 4 channels, as in nnU-Net; else 1."""
    return channel_count if channel_count in COLOUR_CHANNEL_COUNTS and len(files) == 1 and is_image_2d(files[0]) else 1


def align_channels(volumes: Sequence[Volume], sources: Iterable[object]) -> list[Volume]:
    """Align `volumes` with the grid of the first. `sources` name them in error messages."""
    channels = list(volumes[:1])
    for volume, source in list(zip(volumes, sources, strict=True))[1:]:
        with prefix_errors(source):
            voxels = align_to_grid(volume, volumes[0].grid, allow_cropped=False)
            channels.append(replace(volume, voxels=voxels, grid=volumes[0].grid))
    return channels


def check_scan(channels: Sequence[Volume], is_ct: Sequence[bool], requires_laterality: bool) -> None:
    """Raise GumpError unless `channels` are valid input for training or inference.

    `is_ct` marks the channels that must be in Hounsfield units. `requires_laterality` demands an orientation.
    """
    if len(channels) != len(is_ct):
        raise GumpError(f"it has {len(channels)} channels, and the model needs {len(is_ct)}.")
    if requires_laterality and not channels[0].grid.oriented:
        raise GumpError(
            "its header has no orientation, or an inconsistent one, so left and right cannot be determined. Convert "
            "it again from the original images: NIfTI needs an sform or qform code, NRRD a patient space with "
            "directions, and MetaImage a TransformMatrix. A 2D image never has an orientation."
        )
    for index, (volume, is_ct_channel) in enumerate(zip(channels, is_ct, strict=True)):
        if is_ct_channel:
            require_ct_modality(volume)
            require_hounsfield_units(volume.voxels, f"channel {index} of the scan" if channels[1:] else "the scan")


def list_volume_files(directory: Path) -> list[tuple[str, Path]]:
    """Return (stem, path) for the volume files directly in `directory`, ignoring errors.

    Use `build_inventory` for a user's directory, whose errors must be reported.
    """
    return build_inventory(directory, recursive=False).volumes


def find_masks(directory: Path, *, allow_scans: bool = False) -> Inventory:
    """Find the masks in `directory`: files, or subdirectories with one file for each structure.

    With `allow_scans`, DICOM slices are not errors, and a SEG or a structure set may be at any depth.
    """
    inventory = build_inventory(directory, recursive=False)
    dcm_files = [file for file in inventory.files if file.suffix.lower() == ".dcm"]
    for file in [series.files[0] for series in inventory.series] or dcm_files:
        if not (allow_scans or file in inventory.rejected or file in inventory.dicom_masks):
            inventory.reject_file(file, "a DICOM mask must be a SEG or RTSTRUCT. Convert it to NIfTI, or move it away.")
    nested = {path: build_inventory(path) for path in inventory.directories}
    if allow_scans:
        nested = {path: child for path, child in nested.items() if not is_results_directory(path)}
        inventory.dicom_masks |= {file: mask for child in nested.values() for file, mask in child.dicom_masks.items()}
    if any(child.series or child.dicom_masks for child in nested.values()):
        for searched in (inventory, *nested.values()):
            skip_colour_images(searched)
    inventory.directories = [
        path for path, child in nested.items() if child.volumes or child.errors or (child.series and not allow_scans)
    ]
    inventory.volumes += [(get_dicom_mask_stem(file), file) for file in inventory.dicom_masks]
    palette_conflicts = find_palette_conflicts(file for _, file in inventory.volumes)
    for file, cause in palette_conflicts.items():
        inventory.reject_file(file, cause)
    inventory.volumes = [entry for entry in inventory.volumes if entry[1] not in palette_conflicts]
    # Among scans, DICOM masks are identified by the series that they reference, not by name.
    exempt = inventory.dicom_masks if allow_scans else {}
    inventory.errors += find_name_conflicts([entry for entry in inventory.list_named_paths() if entry[1] not in exempt])
    return inventory


def find_name_conflicts(named_sources: Sequence[tuple[str, object]]) -> list[str]:
    """Return an error for each name that is repeated in `named_sources`, ignoring case as Windows and macOS do."""
    sources = defaultdict(list)
    for name, source in named_sources:
        sources[name.casefold()].append(str(source))
    return [f"{' and '.join(s)} would get the same case name. Rename one." for s in sources.values() if s[1:]]


def group_channels(
    named_sources: Sequence[tuple[str, Path]], channel_count: int, mask_names: Collection[str] = ()
) -> tuple[list[Case], list[str]]:
    """Group files named CASE_0000, CASE_0001, ... into cases of `channel_count` channels; also return the errors.

    The digits number cases instead if there is no channel 0, or if one of `mask_names` includes them.
    """
    files_by_case: dict[str, list[tuple[int, str, Path]]] = defaultdict(list)
    cases, errors = [], []
    for stem, path in named_sources:
        if match := re.fullmatch(r"(.+)_(\d{4})", stem):
            files_by_case[match[1]].append((int(match[2]), stem, path))
        elif count_colour_channels([path], channel_count) == channel_count:
            cases.append(Case(stem, (path,), colour_count=channel_count))
        else:
            errors.append(f"{path}: there are {channel_count} channels, so name the files {stem}_0000 and so on.")
    for name, files in files_by_case.items():
        channel_indices, stems, paths = zip(*sorted(files), strict=True)
        is_each_complete = all(count_colour_channels([path], channel_count) == channel_count for path in paths)
        has_own_masks = any(channel_indices) and any(stem in mask_names for stem in stems)
        if is_each_complete and (0 not in channel_indices or has_own_masks):
            cases += [Case(stem, (path,), colour_count=channel_count) for stem, path in zip(stems, paths, strict=True)]
        elif channel_indices == tuple(range(channel_count)):
            cases.append(Case(name, paths))
        elif is_each_complete and set(channel_indices) == {0}:  # Two formats of one scan give a name conflict.
            cases += [Case(name, (path,), colour_count=channel_count) for path in paths]
        else:
            errors.append(
                f"{paths[0]}: case {name} has the channel files {list(channel_indices)}, but needs "
                f"{list(range(channel_count))}. If the digits number cases, add _0000 to each name."
            )
    return cases, errors


def _build_joint_inventory(
    paths: Sequence[Path], channel_count: int, excluded_directories: Collection[Path]
) -> Inventory:
    inventory = Inventory()
    for path in paths:
        if not path.exists():
            raise GumpError(f"{path}: no such file or directory. Check the path.")
        part = build_inventory(path, channel_count=channel_count, excluded_directories=excluded_directories)
        for name, values in vars(part).items():
            collected = getattr(inventory, name)
            (collected.extend if isinstance(collected, list) else collected.update)(values)
    return inventory


def discover_cases(
    paths: InputPaths,
    channel_count: int,
    excluded_directories: Collection[Path] = (),
    mask_names: Collection[str] = (),
) -> tuple[list[Case], Inventory]:
    """Return the cases in the files or directories `paths`, and an inventory with the rejected and skipped inputs.

    DICOM series are searched recursively, except in `excluded_directories`. For `mask_names`, see `group_channels`.
    """
    path = ", ".join(map(str, list_input_paths(paths)))
    inventory = _build_joint_inventory(list_input_paths(paths), channel_count, excluded_directories)
    cases, errors = group_channels(inventory.volumes, channel_count, mask_names)
    inventory.errors += errors
    used_files = {source for case in cases for source in case.channels if isinstance(source, Path)}
    inventory.rejected += [file for _, file in inventory.volumes if file not in used_files]
    for series in inventory.series:
        if channel_count == 1:
            cases.append(Case(series.name, (series,)))
        else:
            inventory.errors.append(f"{series}: one series is one channel of {channel_count}. Convert each to NIfTI.")
    raise_if_errors(find_name_conflicts([(case.name, case.channels[0]) for case in cases]), path)
    if not cases and not inventory.errors:
        remedy = f"Expected DICOM slices, or files with one of the suffixes {', '.join(IMAGE_SUFFIXES)}."
        raise GumpError("\n".join([f"{path}: no scan found. {remedy}", *inventory.messages[:10]]))
    return sorted(cases, key=lambda case: case.name), inventory


def find_single_case(path: Path, channel_count: int, reporter: Reporter = NULL_REPORTER) -> Case:
    """Return the only case at `path`. If `channel_count` exceeds 1, any one channel file selects its case."""
    if path.is_file() and channel_count > 1:
        for case in group_channels(list_volume_files(path.parent), channel_count)[0]:
            if path in case.channels:
                return case
    cases, inventory = discover_cases(path, channel_count)
    raise_if_errors(inventory.errors, path)
    if cases[1:]:
        names = ", ".join(case.name for case in cases[:10])
        raise GumpError(f"{path} contains {len(cases)} scans ({names}). Pass one file, or a directory with one series.")
    for message in inventory.messages:
        reporter.say(message)
    return cases[0]
