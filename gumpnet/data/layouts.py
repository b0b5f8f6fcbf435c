"""Detect a source dataset's layout, and list its scans with their masks."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel

from gumpnet.data.dataset import open_dataset
from gumpnet.data.label_maps import LabelMap, read_class_names
from gumpnet.data.metadata import DatasetMetadata, read_unlabelled_classes
from gumpnet.data.pairing import (
    MASK_WORDS,
    SCAN_WORDS,
    MaskSource,
    list_mask_files,
    list_named_masks,
    list_scan_stems,
    match_masks,
    strip_role_suffix,
)
from gumpnet.errors import GumpError, UsageError, raise_if_errors
from gumpnet.files import read_json
from gumpnet.imaging.io.cases import find_masks, find_name_conflicts, list_volume_files
from gumpnet.imaging.io.formats import get_dicom_mask_stem, get_volume_stem, is_hidden, is_unsupported_format
from gumpnet.imaging.io.inventory import Inventory, build_inventory, list_visible_files
from gumpnet.imaging.io.reader import Source, is_dicom_mask, prefix_errors

CTPELVIC1K_LABELS = "sacrum=1,right_hip=2,left_hip=3,background=4"
PENGWIN_LABELS = "sacrum=1-10,left_hip=11-20,right_hip=21-30"
TOTALSEGMENTATOR_PELVIS = "sacrum+vertebrae_S1,hip_left,hip_right"


@dataclass(frozen=True)
class ImportOptions:
    """The options of `gump import` that describe the source."""

    labels: str | None = None
    structures: str | None = None
    masks: Path | None = None
    channel: str | None = None
    layout: str | None = None
    default_label_map: LabelMap | None = None
    """The classes of masks in plain directories, if neither `labels` nor `structures` is given."""


@dataclass(frozen=True)
class SourceCase:
    """A scan of the source with its masks."""

    name: str
    scan: Source
    masks: MaskSource


@dataclass(frozen=True)
class SourceDataset:
    """The cases, labels and errors found in a source directory."""

    name: str
    channel_names: list[str] | None
    label_map: LabelMap
    cases: list[SourceCase]
    errors: list[str] = field(default_factory=list)
    unlabelled: list[Source] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    drafts: Collection[str] = ()
    """The cases whose masks the source declares unreviewed."""


@dataclass
class _SourceFiles:
    scans: list[tuple[str, Source]] = field(default_factory=list)
    masks: list[tuple[str, Path]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    stems_by_case: dict[str, list[str]] = field(default_factory=dict)


def _pair_files(name: str, channels: list[str] | None, label_map: LabelMap, files: _SourceFiles) -> SourceDataset:
    """Pair the scans and masks in `files`. A labelled case is named after its mask."""
    pairing = match_masks(dict(files.scans), files.masks, files.stems_by_case)
    masks, name_by_mask = pairing.source_by_case, {file: stem for stem, file in files.masks}
    name_by_mask |= {file: strip_role_suffix(stem) for stem, file in files.masks if not is_dicom_mask(file)}
    cases = [
        SourceCase(name_by_mask[list_mask_files(masks[stem])[0]], scan, masks[stem])
        for stem, scan in files.scans
        if stem in masks
    ]
    unlabelled = [scan for stem, scan in files.scans if stem not in masks]
    named_scans = [(case.name, case.scan) for case in cases] + [
        (strip_role_suffix(stem, SCAN_WORDS).removesuffix("_0000"), scan)
        for stem, scan in files.scans
        if stem not in masks
    ]
    errors = list(dict.fromkeys(files.errors + find_name_conflicts(named_scans) + pairing.errors))
    errors += [f"{file} has no scan of the same name. Add or remove it." for file in pairing.unmatched_masks]
    return SourceDataset(name, channels, label_map, cases, errors, unlabelled, files.messages)


def _list_masks_among_scans(scans: Inventory) -> Inventory:
    dicom_files = [(get_dicom_mask_stem(file), file) for file in scans.dicom_masks]
    return replace(scans, volumes=[*scans.volumes, *dicom_files])  # It shares the list of errors.


def _find_scans_and_masks(root: Path, options: ImportOptions) -> _SourceFiles:
    def find_subdirectories(role_pattern: str) -> list[Path]:
        pattern = re.compile(rf"(.*[\W_])?({role_pattern})(tr|[\W_].*)?", re.IGNORECASE)
        return sorted(entry for entry in root.iterdir() if entry.is_dir() and pattern.fullmatch(entry.name))

    mask_directories = [options.masks] if options.masks else find_subdirectories(MASK_WORDS)
    scan_directories = (
        [root] if options.masks else [f for f in find_subdirectories(SCAN_WORDS) if f not in mask_directories]
    )
    masks = {directory: find_masks(directory, allow_scans=True) for directory in mask_directories}
    # Masks may lie beside their scans: an RTSTRUCT beside its slices, or a_seg beside a.
    scan_directories = scan_directories if masks else [root]
    scans = {d: build_inventory(d, excluded_directories=mask_directories) for d in scan_directories}
    files = _SourceFiles(messages=[message for inventory in scans.values() for message in inventory.messages])
    for directory, inventory in scans.items():
        named_scans: list[tuple[str, Source]] = [*inventory.volumes, *((s.name, s) for s in inventory.series)]
        files.scans += named_scans
        files.stems_by_case |= {name: list_scan_stems(name, scan, directory) for name, scan in named_scans}
    for directory, inventory in (masks or {root: _list_masks_among_scans(scans[root])}).items():
        files.masks += list_named_masks(directory, inventory, files.scans, files.stems_by_case)
    mask_files = {file.absolute() for _, file in files.masks}
    files.scans = [(name, s) for name, s in files.scans if not (isinstance(s, Path) and s.absolute() in mask_files)]
    if (
        masks or files.masks or scans[root].dicom_masks
    ):  # Otherwise the layout is unknown, which is the error to report.
        files.errors = [error for inventory in (*scans.values(), *masks.values()) for error in inventory.errors]
    return files


def _open_directories(root: Path, options: ImportOptions) -> SourceDataset:
    files = _find_scans_and_masks(root, options)
    label_map = None if options.labels is None else LabelMap.parse(options.labels)
    if options.structures:
        label_map = LabelMap.from_structures(options.structures, label_map)
    if not (label_map := label_map or options.default_label_map):
        names = [read_class_names(file) for _, file in files.masks]
        if not (names and all(names)):
            raise UsageError("Name the masks' label values, as in --labels sacrum=1,left_hip=2,right_hip=3.")
        with prefix_errors(options.masks or root):
            label_map = LabelMap.from_names(names)
    return _pair_files(root.resolve().name, None, label_map, files)


def _open_pengwin(root: Path, options: ImportOptions) -> SourceDataset:
    return _pair_files(
        "PENGWIN", ["CT"], LabelMap.parse(options.labels or PENGWIN_LABELS), _find_scans_and_masks(root, options)
    )


def _find_ctpelvic1k_files(root: Path, suffix: str) -> list[tuple[str, Path]]:
    stems = [(get_volume_stem(file) or "", file) for file in list_visible_files(root)]
    return [(re.sub(r"^dataset\d+_", "", s.removesuffix(suffix)), file) for s, file in stems if s.endswith(suffix)]


def _open_ctpelvic1k(root: Path, options: ImportOptions) -> SourceDataset:
    scans, masks = _find_ctpelvic1k_files(root, "_data"), _find_ctpelvic1k_files(options.masks or root, "_mask_4label")
    files = _SourceFiles([*scans], masks)
    used_files = {file for _, file in scans + masks}
    for file in (file for file in list_visible_files(root) if file not in used_files):
        if get_volume_stem(file) or is_unsupported_format(file):
            files.messages.append(f"Skipped {file}: it is not a volume named *_data or *_mask_4label.")
    return _pair_files("CTPelvic1K", ["CT"], LabelMap.parse(options.labels or CTPELVIC1K_LABELS), files)


class _DecathlonPair(BaseModel):
    image: Path
    label: Path


class _DecathlonMetadata(DatasetMetadata):
    name: str | None = None
    training: list[_DecathlonPair] | None = None
    drafts: list[str] = []  # noqa: RUF012


def _open_decathlon(root: Path, options: ImportOptions) -> SourceDataset:
    metadata = read_json(root / "dataset.json", _DecathlonMetadata)
    if metadata.training is None:
        return _open_raw_dataset(root, options, metadata.drafts)
    with prefix_errors(root / "dataset.json"):
        label_map = LabelMap.parse(options.labels) if options.labels else LabelMap.from_values(metadata.labels)
    cases = [
        SourceCase(get_volume_stem(p.image) or p.image.name, root / p.image, root / p.label) for p in metadata.training
    ]
    channels = [name for _, name in sorted(metadata.channel_names.items())]
    errors = find_name_conflicts([(case.name, case.scan) for case in cases])
    return SourceDataset(metadata.name or root.resolve().name, channels, label_map, cases, errors)


def _open_raw_dataset(root: Path, options: ImportOptions, drafts: list[str]) -> SourceDataset:
    """Open a dataset that is in nnU-Net's layout already, so that it can be joined with another."""
    dataset = open_dataset(root)
    with prefix_errors(root / "dataset.json"):
        label_map = LabelMap.parse(options.labels) if options.labels else LabelMap(dataset.labels, is_explicit=True)
    label_map = replace(label_map, unlabelled_by_case=read_unlabelled_classes(root))
    cases = [SourceCase(case.name, case.channels[0], case.label_file) for case in dataset.cases]
    other_files = [file for case in dataset.cases for file in case.channels[1:]]
    other_files += [file for scan in dataset.unlabelled for file in scan.channels]
    name = re.sub(r"^Dataset\d+_", "", root.resolve().name)
    return SourceDataset(
        name, dataset.channel_names, label_map, cases, dataset.errors, other_files, dataset.messages, drafts
    )


def _find_totalsegmentator_subjects(root: Path) -> list[Path]:
    return sorted(file.parent for file in root.glob("*/ct.nii.gz") if (file.parent / "segmentations").is_dir())


def _open_totalsegmentator(root: Path, options: ImportOptions) -> SourceDataset:
    if options.labels:
        raise UsageError("TotalSegmentator's masks have no values to name. Choose with --structures.")
    subjects = _find_totalsegmentator_subjects(root)
    names_by_subject = {s: {name for name, _ in list_volume_files(s / "segmentations")} for s in subjects}
    available = set[str]().union(*names_by_subject.values())
    # The first release has no separate S1.
    default = (
        TOTALSEGMENTATOR_PELVIS if "vertebrae_S1" in available else TOTALSEGMENTATOR_PELVIS.replace("+vertebrae_S1", "")
    )
    label_map = LabelMap.from_structures(options.structures or default, None)
    classes = [label_map.selected_structures[name] for name in label_map.source.names]
    if unknown := [name for names in classes for name in names if name not in available]:
        raise GumpError(f"{root} has no structure {', '.join(unknown)}. It has: {', '.join(sorted(available))}.")

    # A class that lacks one of its structures would be incomplete, so it is unlabelled.
    incomplete = {
        subject.name: tuple(
            c for c, names in zip(label_map.source.classes, classes, strict=True) if set(names) - present
        )
        for subject, present in names_by_subject.items()
    }
    cases = [SourceCase(subject.name, subject / "ct.nii.gz", subject / "segmentations") for subject in subjects]
    other_directories = [
        e for e in sorted(root.iterdir()) if e.is_dir() and e not in subjects and not is_hidden(e.name)
    ]
    errors = [
        f"{e} has segmentations but no ct.nii.gz. Add or remove it."
        for e in other_directories
        if (e / "segmentations").is_dir()
    ]
    label_map = replace(label_map, unlabelled_by_case=incomplete)
    return SourceDataset("TotalSegmentator", ["CT"], label_map, cases, errors, [*other_directories])


_READERS: dict[str, Callable[[Path, ImportOptions], SourceDataset]] = {
    "folders": _open_directories,
    "decathlon": _open_decathlon,
    "ctpelvic1k": _open_ctpelvic1k,
    "pengwin": _open_pengwin,
    "totalsegmentator": _open_totalsegmentator,
}


def detect_layout(root: Path, options: ImportOptions) -> str:
    """Return the name of the layout of `root`. Raise if no layout or several layouts match."""
    is_match_by_layout = {
        "decathlon": (root / "dataset.json").is_file() and options.masks is None,
        "ctpelvic1k": any((options.masks or root).rglob("*_mask_4label.nii*")),
        "totalsegmentator": bool(_find_totalsegmentator_subjects(root)),
    }
    matches = [layout for layout, is_match in is_match_by_layout.items() if is_match]
    if len(matches) > 1:
        raise GumpError(f"{root} matches the layouts {' and '.join(matches)}. Choose one with --layout.")
    if matches:
        return matches[0]
    files = _find_scans_and_masks(root, options)
    if not (files.scans and files.masks):
        raise_if_errors(files.errors, root)
        raise GumpError(
            f"{root} has no supported layout. Give a directory that contains the directories images and labels, "
            "DICOM series with their SEG or RTSTRUCT files, or the directory of scans together with --masks."
        )
    names = [file.name for _, file in (*files.scans, *files.masks)]
    is_pengwin = options.labels is None and all(re.fullmatch(r"\d{3}\.mha", name) for name in names)
    return "pengwin" if is_pengwin else "folders"


def open_source(root: Path, layout: str, options: ImportOptions) -> SourceDataset:
    """List the cases of `root`, which has the named `layout`, according to `options`."""
    if options.structures and layout not in ("totalsegmentator", "folders"):
        raise UsageError("--structures is for masks that name their structures. Choose classes with --labels.")
    return _READERS[layout](root, options)
