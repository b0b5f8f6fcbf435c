"""Import one case: decide whether its mask is accepted, validate it, and write it in the dataset's layout."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from gumpnet.data.class_names import match_names
from gumpnet.data.dataset import is_ct
from gumpnet.data.label_maps import LabelMap
from gumpnet.data.labels import IGNORED, Labels, apply_lookup_table, count_values
from gumpnet.data.mask_metadata import MaskMetadata, read_mask_metadata
from gumpnet.data.masks import LoadedMask, load_mask
from gumpnet.data.pairing import MaskSource, format_mask_source
from gumpnet.errors import GumpError
from gumpnet.files import use_temporary_path
from gumpnet.imaging.dicom.volume import has_non_ct_modality
from gumpnet.imaging.intensity import is_in_hounsfield_units
from gumpnet.imaging.io.cases import Case, check_scan
from gumpnet.imaging.io.images_2d import is_image_2d
from gumpnet.imaging.io.itk_formats import list_data_files
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import Source, prefix_errors, read_channels
from gumpnet.imaging.io.tiff import is_tiff, save_tiff
from gumpnet.imaging.io.writer import save_mask
from gumpnet.imaging.volume import Volume
from gumpnet.reporting import Reporter

MaskAcceptancePolicy = Literal["approved", "checked", "drafts"]
"""Accept approved masks only; also masks made by a person or another program; or also gumpnet's unedited drafts."""


@dataclass(frozen=True)
class ImportedCase(Case):
    """A scan to import, with its mask and that mask's review status."""

    masks: MaskSource | None = None
    """None if the scan is unlabelled."""
    is_sparse: bool = False
    """Whether the mask has unlabelled voxels, because only some slices are approved or it has an ignore label."""
    is_draft: bool = False

    def apply_policy(self, policy: MaskAcceptancePolicy) -> ImportedCase:
        """Return a copy with its review status set, and without its mask if `policy` does not accept that."""
        metadata = read_mask_metadata(self.masks) if isinstance(self.masks, Path) else MaskMetadata()
        has_ignore_label = bool(metadata.labels and metadata.labels.ignore)
        if metadata.approval:
            return replace(self, is_sparse=has_ignore_label or metadata.approval.slices is not None)
        is_draft = self.is_draft or metadata.is_unedited_draft
        if policy == "drafts" or (policy == "checked" and not is_draft):
            return replace(self, is_sparse=has_ignore_label, is_draft=is_draft)
        return replace(self, is_draft=is_draft, masks=None)

    def read_all_channels(self, channel_count: int | None = None) -> list[Volume]:
        """Read all channels. A single file may contain `channel_count` of them, as colours or along a fourth axis."""
        return self.read_channels() if self.channels[1:] else read_channels(self.channels[0], channel_count)


def infer_channel_names(first_source: Source, channels: list[Volume]) -> list[str]:
    """Infer the channel names from the format of `first_source` and the intensities of `channels`."""
    if _is_image_2d_source(first_source) and len(channels) == 3:
        return ["red", "green", "blue"]
    return ["CT" if not has_non_ct_modality(v) and is_in_hounsfield_units(v.voxels) else "image" for v in channels]


def _is_image_2d_source(source: Source) -> bool:
    return isinstance(source, Path) and is_image_2d(source)


@dataclass(frozen=True)
class CaseConverter:
    """Validates cases and writes them to `directory` in nnU-Net's layout."""

    label_map: LabelMap
    labels: Labels
    """The dataset's labels, which include the classes of `label_map` in any order."""
    channel_names: list[str]
    directory: Path
    reporter: Reporter
    unlabelled_by_case: dict[str, list[str]] = field(default_factory=dict)
    """For each labelled case that has been converted, the names of the dataset's classes that it leaves unlabelled."""

    @cached_property
    def _class_names(self) -> dict[str, str]:
        return match_names(self.label_map.source.names, self.labels.names)

    def convert(self, case: ImportedCase) -> set[str]:
        """Validate and write `case`, and return the names of the classes that occur in it."""
        channels = case.read_all_channels(len(self.channel_names))
        with prefix_errors(case.channels[0]):
            check_scan(channels, list(map(is_ct, self.channel_names)), self.labels.has_laterality)
        if case.masks is None:
            _save_scan(case, channels, self.directory / "imagesUn")
            return set()
        mask = load_mask(case.masks, self.label_map, channels[0].grid, allow_missing=True)
        for message in mask.messages:
            self.reporter.say(f"{case.name}: {message}")
        unlabelled = self._list_unlabelled_classes(case, mask)
        if unlabelled == self.labels.names:
            raise GumpError(
                f"{format_mask_source(case.masks)}: it contains none of {', '.join(self.labels.names)}. Remove it, or "
                "replace it with a mask of zeros if the scan shows none of them."
            )
        label_indices = self._to_dataset_indices(mask.labelled_indices, unlabelled)
        _save_scan(case, channels, self.directory / "imagesTr")
        # dataset.json alone names the classes of a dataset's masks, so that editing it has an effect.
        values = Volume(self.labels.to_values(label_indices), mask.grid)
        save_mask(values, self.directory / "labelsTr" / f"{case.name}{case.mask_suffix}")
        self.unlabelled_by_case[case.name] = unlabelled
        present = count_values(label_indices).keys()
        classes = zip(self.labels.names, self.labels.label_indices_by_class, strict=True)
        return {name for name, members in classes if not present.isdisjoint(members)}

    def _list_unlabelled_classes(self, case: ImportedCase, mask: LoadedMask) -> list[str]:
        source = self.label_map.source
        declared = self.label_map.unlabelled_by_case.get(case.name, ())
        missing = {c.name for c in source.classes if any({*c.values} & {*other.values} for other in declared)}
        if source.has_overlap:
            missing &= {label.name for label in declared}
        missing.update(mask.unlabelled_classes)
        labelled = {self._class_names[name] for name in source.names if name not in missing}
        return [name for name in self.labels.names if name not in labelled]

    def _to_dataset_indices(self, label_indices: np.ndarray, unlabelled: Collection[str]) -> np.ndarray:
        if self.labels.has_overlap:  # Regions are imported only with the dataset's own classes.
            return label_indices
        table = np.arange(IGNORED + 1, dtype=np.uint8)
        names = [self._class_names[name] for name in self.label_map.source.names]
        # A class is unlabelled, and so erased, also if the mask has only some of its structures.
        table[1 : len(names) + 1] = [0 if name in unlabelled else self.labels.names.index(name) + 1 for name in names]
        return apply_lookup_table(label_indices, table)


def _save_scan(case: Case, channels: list[Volume], directory: Path) -> None:
    """Write `channels` as NIfTI, or copy the files if they have no orientation.

    Without an orientation the format determines the axes, so the scan must keep the format that `predict` will see.
    """
    files = [source for source in case.channels if isinstance(source, Path)]
    if files and all(map(is_tiff, files)):  # A copy would lose the spacing in CASE.json, and a hyperstack's channels.
        for index, volume in enumerate(channels):
            save_tiff(volume, directory / f"{case.name}_{index:04d}{files[0].suffix.lower()}")
        return
    if files and not channels[0].grid.oriented and all(map(_is_self_contained, files)):
        for index, file in enumerate(files):
            with use_temporary_path(directory / f"{case.name}_{index:04d}{file.suffix.lower()}") as temporary_path:
                shutil.copyfile(file, temporary_path)
        return
    for index, volume in enumerate(channels):
        save_nifti(volume, directory / f"{case.name}_{index:04d}.nii.gz")


def _is_self_contained(file: Path) -> bool:
    return is_image_2d(file) or (file.suffix.lower() in (".nrrd", ".mha") and not list_data_files(file))
