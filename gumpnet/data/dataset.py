"""A raw dataset in nnU-Net's layout: its metadata, labelled cases and unlabelled scans."""

import os
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from gumpnet.data.label_maps import LabelMap
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.data.masks import load_mask
from gumpnet.data.metadata import METADATA_FILE, DatasetMetadata
from gumpnet.data.pairing import match_masks
from gumpnet.errors import GumpError
from gumpnet.files import hash_values, read_json, write_json
from gumpnet.imaging.io.cases import (
    Case,
    check_scan,
    count_colour_channels,
    find_masks,
    find_name_conflicts,
    group_channels,
    list_volume_files,
)
from gumpnet.imaging.io.inventory import build_inventory
from gumpnet.imaging.io.reader import hash_source, normalize_name, prefix_errors
from gumpnet.imaging.io.writer import get_mask_suffix
from gumpnet.imaging.volume import Volume
from gumpnet.paths import DataDirectories, find_dataset
from gumpnet.transactions import get_directory_version, recover_directory

UNLABELLED_DIRECTORY = "imagesUn"


def is_ct(channel_name: str) -> bool:
    """Return whether `channel_name` denotes CT."""
    return normalize_name(channel_name).strip(".") == "ct"


@dataclass(frozen=True)
class LabelledCase(Case):
    """A case with a reference mask."""

    label_file: Path
    unlabelled_classes: tuple[int, ...] = ()
    """The indices of the classes that are not annotated in this case."""

    def compute_content_hash(self) -> str:
        """Return a hash of the scan, the mask and the unlabelled classes."""
        return hash_values(super().compute_content_hash(), hash_source(self.label_file), *self.unlabelled_classes)


@dataclass(frozen=True)
class RawDataset:
    """The contents of a raw dataset's directory."""

    directory: Path
    channel_names: list[str]
    labels: Labels
    cases: list[LabelledCase]
    errors: list[str]
    """Errors for files that belong to no case, and for cases that lack a file."""
    messages: list[str] = field(default_factory=list)
    """Messages about skipped files."""
    unlabelled: list[Case] = field(default_factory=list)

    @property
    def is_ct(self) -> list[bool]:
        """For each channel, whether it is CT."""
        return [is_ct(name) for name in self.channel_names]

    def load_scan(self, case: Case) -> list[Volume]:
        """Read and validate the channels of `case`."""
        channels = case.read_channels()
        with prefix_errors(case.channels[0]):
            check_scan(channels, self.is_ct, self.labels.has_laterality)
        return channels

    def load_case(self, case: LabelledCase) -> tuple[list[Volume], np.ndarray]:
        """Return the validated channels of `case`, and label indices on their grid. Report both files' errors."""
        errors, channels = [], []
        try:
            channels = self.load_scan(case)
        except GumpError as error:
            errors.append(str(error))
        try:
            # Sides are checked on the fingerprint, which is cached.
            label_map, grid = LabelMap(self.labels, is_explicit=True), channels[0].grid if channels else None
            label_indices = load_mask(case.label_file, label_map, grid, check_sides=False).labelled_indices
            with prefix_errors(case.label_file):
                self._validate_unlabelled_classes(case, label_indices)
                if self.labels.ignore is None and label_indices.max() == IGNORED:
                    raise GumpError(
                        "it is labelled only in part. Add an ignore label to dataset.json, or use gump import."
                    )
            if not errors:
                return channels, label_indices
        except GumpError as error:
            errors.append(str(error))
        raise GumpError("\n    ".join(errors))

    def _validate_unlabelled_classes(self, case: LabelledCase, label_indices: np.ndarray) -> None:
        if not case.unlabelled_classes:
            return
        for label_index, combination in enumerate(self.labels.label_combinations, 1):
            if set(combination.class_indices) <= set(case.unlabelled_classes) and (label_indices == label_index).any():
                raise GumpError(
                    f'it contains "{self.labels.names[combination.class_indices[0]]}", which dataset.json lists under '
                    f"unlabelled_classes.{case.name}. Remove the class from that list, or erase it from the mask."
                )


def find_raw_dataset(directories: DataDirectories, dataset: str) -> RawDataset:
    """Open the raw dataset in `directories` whose id or name is `dataset`."""
    remedy = "Set GUMP_RAW to the directory that contains it, or create it with gump import."
    return open_dataset(find_dataset(directories.raw, dataset, remedy))


def open_dataset(directory: Path) -> RawDataset:
    """Read the metadata and list the cases in `directory`. Errors of single cases are collected, not raised."""
    while True:  # Repeated only if an update of the dataset overlaps the reading.
        version = get_directory_version(directory, METADATA_FILE)
        recover_directory(directory)
        dataset = _read_dataset(directory)
        if version == get_directory_version(directory, METADATA_FILE):
            return dataset


def _read_dataset(directory: Path) -> RawDataset:
    file = directory / METADATA_FILE
    if not file.is_file():
        raise GumpError(f"{file} is missing. Write one, or create the dataset with gump import.")
    metadata = read_json(file, DatasetMetadata)
    with prefix_errors(file):
        labels, unlabelled_by_case = metadata.to_labels(), metadata.get_unlabelled_classes()
        if sorted(metadata.channel_names) != list(range(len(metadata.channel_names))):
            raise GumpError("channel_names must be numbered 0, 1, 2 and so on, without a gap.")
    channel_names = [name for _, name in sorted(metadata.channel_names.items())]
    if metadata.dataset is None:
        cases, errors, messages = _find_labelled_cases(directory, len(channel_names))
    else:
        cases, errors, messages = [], [], []
        for name, entry in metadata.dataset.items():
            label, *images = (directory / _expand_path(path) for path in (entry.label, *entry.images))
            colours = count_colour_channels(images, len(channel_names))
            cases.append(LabelledCase(name, tuple(images), label, colour_count=colours))
    errors += find_name_conflicts([(case.name, case.channels[0]) for case in cases])
    if not cases and not errors:
        errors.append("it has no labelled case. Put scans in imagesTr and their masks in labelsTr.")
    if unknown_names := unlabelled_by_case.keys() - {case.name for case in cases}:
        test_masks = find_masks(directory / "labelsTs").list_named_paths() if (directory / "labelsTs").is_dir() else []
        errors += [
            f'{file}: unlabelled_classes has the key "{name}", which is not a labelled case. Correct or remove it.'
            for name in sorted(unknown_names.difference(name for name, _ in test_masks))
        ]
    cases = [
        replace(case, unlabelled_classes=tuple(map(labels.classes.index, unlabelled_by_case.get(case.name, ()))))
        for case in cases
    ]
    unlabelled: list[Case] = []
    if (directory / UNLABELLED_DIRECTORY).is_dir():
        unlabelled, scan_errors, scan_messages = _find_scans(directory / UNLABELLED_DIRECTORY, len(channel_names))
        errors += scan_errors + find_name_conflicts([(case.name, case.channels[0]) for case in unlabelled])
        messages += scan_messages
    get_name = attrgetter("name")
    return RawDataset(
        directory,
        channel_names,
        labels,
        sorted(cases, key=get_name),
        errors,
        messages,
        sorted(unlabelled, key=get_name),
    )


def _expand_path(path: str) -> str:
    return os.path.expanduser(os.path.expandvars(path))


def write_dataset_metadata(directory: Path, channel_names: list[str], value_by_name: dict[str, int]) -> None:
    """Write an nnU-Net compatible dataset.json for a new dataset whose masks are already in `directory`."""
    masks = list_volume_files(directory / "labelsTr")
    content = {
        "channel_names": dict(enumerate(channel_names)),
        "labels": value_by_name,
        "numTraining": len(masks),
        "file_ending": get_mask_suffix(masks[0][1] if masks else None),
    }
    write_json(directory / METADATA_FILE, content)


def _find_scans(directory: Path, channel_count: int) -> tuple[list[Case], list[str], list[str]]:
    """Return the scans in `directory`, the errors and the messages."""
    inventory = build_inventory(directory, recursive=False, channel_count=channel_count)
    scans, errors = group_channels(inventory.list_named_paths(), channel_count)
    errors += inventory.errors
    errors += [f"{series}: put each DICOM series in a directory named after its case." for series in inventory.series]
    return scans, errors, inventory.messages


def _find_labelled_cases(directory: Path, channel_count: int) -> tuple[list[LabelledCase], list[str], list[str]]:
    """Return the cases in imagesTr and labelsTr of `directory`, the errors and the messages."""
    if missing := [
        f"{directory / name} is missing." for name in ("imagesTr", "labelsTr") if not (directory / name).is_dir()
    ]:
        return [], missing, []
    scans, errors, messages = _find_scans(directory / "imagesTr", channel_count)
    masks = find_masks(directory / "labelsTr")
    errors += masks.errors
    pairing = match_masks([scan.name for scan in scans], dict(masks.list_named_paths()).items())
    cases = []
    for scan in scans:
        if label_file := pairing.mask_by_case.get(scan.name):
            cases.append(LabelledCase(scan.name, scan.channels, label_file, colour_count=scan.colour_count))
        else:
            errors.append(f"{scan.channels[0]} has no mask named {scan.name} in labelsTr. Add one, or use imagesUn.")
    errors += [f"{file} has no scan in imagesTr. Add or remove it." for file in pairing.unmatched_masks]
    return cases, errors, messages + masks.messages
