"""The one rule that pairs masks with scans: by name, or for DICOM masks by the series that they reference."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.mask_sources import find_source_series
from gumpnet.imaging.dicom.series import DicomSeries
from gumpnet.imaging.io.cases import Case, InputPaths, discover_cases, find_masks, list_input_paths
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.images_2d import is_image_2d
from gumpnet.imaging.io.inventory import Inventory
from gumpnet.imaging.io.reader import Source, is_dicom_mask, normalize_name, read_segment_values

MASK_WORDS = "labels?|masks?|segs?|segmentations?|gt|annotations?"
MASK_FILE_WORDS = f"{MASK_WORDS}|preds?|predictions?"
SCAN_WORDS = "images?|imgs?|scans?|volumes?|ct"

type MaskSource = Path | tuple[Path, ...]
"""A mask file, a directory with a file for each structure, or DICOM files that each have some of the structures."""


def list_mask_files(source: MaskSource) -> tuple[Path, ...]:
    """Return the paths that `source` consists of."""
    return (source,) if isinstance(source, Path) else source


def format_mask_source(source: MaskSource) -> str:
    """Return the paths of `source` for an error message."""
    return " and ".join(map(str, list_mask_files(source)))


@dataclass
class Pairing:
    """The mask of each case that has exactly one, the ambiguities as errors, and the masks that match no case."""

    source_by_case: dict[str, MaskSource] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    unmatched_masks: list[Path] = field(default_factory=list)

    @cached_property
    def mask_by_case(self) -> dict[str, Path]:
        """The path of each case's mask, which is the first if the mask has several."""
        return {name: list_mask_files(source)[0] for name, source in self.source_by_case.items()}


def strip_role_suffix(stem: str, role_pattern: str = MASK_FILE_WORDS) -> str:
    """Remove a suffix such as `_seg` from `stem`, or with `SCAN_WORDS` as `role_pattern` one such as `_ct`."""
    return re.sub(rf"(?i)(?<=.)[_.-]({role_pattern})$", "", stem)


def list_scan_stems(name: str, scan: Source, root: Path) -> list[str]:
    """Return the case `name`, and for a series also the name of its top-level directory or zip file under `root`."""
    if isinstance(scan, Path) or not scan.directory.is_relative_to(root):
        return [name]
    return [name, *(part.removesuffix(".zip") for part in scan.directory.relative_to(root).parts[:1])]


def _format_ambiguity(file: Path, case_names: Iterable[str]) -> str:
    return f"{file} matches the scans {' and '.join(sorted(case_names))}. Name it after one."


def match_masks(
    case_names: Iterable[str],
    masks: Iterable[tuple[str, Path]],
    stems_by_case: Mapping[str, Sequence[str]] | None = None,
) -> Pairing:
    """Assign each (name, file) of `masks` to one of `case_names`.

    A mask matches a case's name or any of its `stems_by_case`, and either may have a role suffix or `_0000`. An equal
    name takes precedence.
    """
    case_names, cases_by_alias = list(case_names), defaultdict(set)
    for case_name in case_names:
        for stem in (stems_by_case or {}).get(case_name, [case_name]):
            bare_stem = stem.removesuffix("_0000")
            for alias in (stem, bare_stem, strip_role_suffix(bare_stem, SCAN_WORDS), strip_role_suffix(stem)):
                cases_by_alias[alias].add(case_name)
            cases_by_alias[strip_role_suffix(stem, SCAN_WORDS).removesuffix("_0000")].add(case_name)
    cases_by_alias.update({name: {name} for name in case_names})
    pairing, files_by_case = Pairing(), defaultdict(list)
    for name, file in masks:
        stem = strip_role_suffix(name)
        matches = cases_by_alias[name] or cases_by_alias[stem] or cases_by_alias[stem.removesuffix("_0000")]
        if len(matches) == 1:
            files_by_case[min(matches)].append(file)
        elif matches:
            pairing.errors.append(_format_ambiguity(file, matches))
        else:
            pairing.unmatched_masks.append(file)
    for name, files in files_by_case.items():
        if not files[1:]:
            pairing.source_by_case[name] = files[0]
        elif _has_distinct_structures(files):
            pairing.source_by_case[name] = tuple(sorted(files))
        else:
            pairing.errors.append(f"{' and '.join(map(str, files))} are masks of one scan. Keep or give only one.")
    return pairing


def _has_distinct_structures(files: Sequence[Path]) -> bool:
    """Return whether `files` are DICOM masks that name no structure twice, and so are parts of one mask."""
    with suppress(GumpError):
        if all(file.is_file() and is_dicom_mask(file) for file in files):
            names = [name for file in files for name in set(map(normalize_name, read_segment_values(file)))]
            return len(set(names)) == len(names)
    return False


def find_structure_case(
    directory: Path,
    inventory: Inventory,
    case_names: Collection[str],
    stems_by_case: Mapping[str, Sequence[str]] | None = None,
) -> str | None:
    """Return the name to pair `directory` by if it is one case's mask, with a file for each structure, or else None.

    It is if none of the files in its `inventory` is named after a case, and either it is or there is only one case.
    """
    files = inventory.list_named_paths()
    if not (files and directory.is_dir()) or inventory.directories or inventory.dicom_masks:
        return None
    if len(match_masks(case_names, files, stems_by_case).unmatched_masks) < len(files):
        return None
    if not match_masks(case_names, [(directory.resolve().name, directory)], stems_by_case).unmatched_masks:
        return directory.resolve().name
    # The masks of other 2D images would fit this one, whereas those of other volumes are rejected for their grids.
    if len(case_names) == 1 and files[1:] and not any(is_image_2d(file) for _, file in files):
        return min(case_names).removesuffix("_0000")
    return None


def list_named_masks(
    directory: Path,
    inventory: Inventory,
    scans: Sequence[tuple[str, Source]],
    stems_by_case: Mapping[str, Sequence[str]],
) -> list[tuple[str, Path]]:
    """Return each mask in `inventory`, which lists `directory`, with the name by which it pairs with `scans`.

    The errors of ambiguous DICOM masks are added to `inventory`.
    """
    if name := find_structure_case(directory, inventory, stems_by_case, stems_by_case):
        return [(name, directory)]
    series = [scan for _, scan in scans if isinstance(scan, DicomSeries)]
    scan_files = {os.path.abspath(scan) for _, scan in scans if isinstance(scan, Path)}
    masks = []
    for name, file in inventory.list_named_paths():
        if sources := find_source_series(inventory.dicom_masks.get(file), series):
            # If its UIDs fit several series, its name decides.
            names = [source.name for source in sources]
            matches = list(match_masks(names, [(name, file)], stems_by_case).source_by_case) or names
            if matches[1:]:
                inventory.errors.append(_format_ambiguity(file, matches))
            else:
                masks.append((matches[0], file))
        elif os.path.abspath(file) not in scan_files:
            masks.append((name, file))
        elif (stem := strip_role_suffix(name)) != name:  # Among scans, only its suffix identifies a mask.
            masks.append((stem, file))
    return masks


def list_mask_names(masks: Path, scans: InputPaths = ()) -> set[str]:
    """Return the case names that the files in `masks` are named after. `scans` may be in the same directory."""
    directories = {path.resolve() for path in list_input_paths(scans)}
    files, is_shared = masks.glob("*") if masks.is_dir() else [masks], masks.resolve() in directories
    stems = [get_volume_stem(file) or file.name for file in files]
    return {strip_role_suffix(stem) for stem in stems if not is_shared or strip_role_suffix(stem) != stem}


def infer_channel_count(source: InputPaths, mask_names: Collection[str] = ()) -> int:
    """Infer the channel count from the files CASE_0000, CASE_0001 and so on in `source`.

    Where one of `mask_names` includes the digits, they number cases and not channels.
    """
    channels_by_case, numbered_cases = defaultdict(set), set[str]()
    for file in (file for path in list_input_paths(source) for file in (path.glob("*") if path.is_dir() else [path])):
        if match := re.fullmatch(r"(.+)_(\d{4})", get_volume_stem(file) or ""):
            channels_by_case[match[1]].add(int(match[2]))
            numbered_cases.update([match[1]] if match[0] in mask_names else ())
    channels = [indices for name, indices in channels_by_case.items() if name not in numbered_cases]
    return max((len(indices) for indices in channels if max(indices) < len(indices)), default=1)


def find_scans(source: Path, masks: Path) -> list[Case]:
    """Return the cases in `source`, with the channel count inferred from its file names and those in `masks`."""
    mask_names = list_mask_names(masks, source)
    return discover_cases(source, infer_channel_count(source, mask_names), mask_names=mask_names)[0]


def pair_masks(cases: Sequence[Case], root: Path, masks: Path) -> Pairing:
    """Pair the `cases` found in `root` with the files in `masks`. One case and one file pair whatever their names."""
    if not masks.exists():
        raise GumpError(f"{masks}: no such file or directory. Check the path.")
    if masks.is_file() and len(cases) == 1:
        return Pairing({cases[0].name: masks})
    inventory = find_masks(masks, allow_scans=True)
    scans = [(case.name, source) for case in cases for source in case.channels]
    stems_by_case = {case.name: list_scan_stems(case.name, case.channels[0], root) for case in cases}
    pairing = match_masks(stems_by_case, list_named_masks(masks, inventory, scans, stems_by_case), stems_by_case)
    pairing.errors[:0] = inventory.errors
    return pairing
