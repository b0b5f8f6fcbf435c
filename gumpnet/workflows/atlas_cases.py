"""Find the labelled scans that can serve as atlases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gumpnet.data.dataset import LabelledCase, RawDataset, find_raw_dataset
from gumpnet.data.label_maps import LabelMap, infer_label_map, is_named
from gumpnet.data.labels import IGNORED, Labels
from gumpnet.data.masks import read_mask
from gumpnet.data.metadata import read_ignore_value
from gumpnet.errors import GumpError, UsageError, raise_if_errors
from gumpnet.imaging.intensity import is_in_hounsfield_units
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.reader import is_dicom_mask, read_volume
from gumpnet.parallel import get_scan_thread_count, map_collecting_errors
from gumpnet.paths import DataDirectories


def resolve_atlases(
    directories: DataDirectories, dataset: str | None, images: Sequence[Path], mask_file: Path | None
) -> RawDataset:
    """Return the cases of `dataset`, or the single atlas in `images` and `mask_file`."""
    if dataset is not None and not images and mask_file is None:
        return find_raw_dataset(directories, dataset)
    if dataset is None and images and mask_file:
        return build_single_atlas_dataset(images, mask_file)
    raise UsageError("Give either -d, or both --atlas and --atlas-labels.")


def build_single_atlas_dataset(images: Sequence[Path], mask_file: Path) -> RawDataset:
    """Build a dataset of one atlas from `images` and `mask_file`.

    Its classes are the names, or else the values, that occur in the mask. A channel in Hounsfield units is CT.
    """
    channels, label_map = list(map(read_volume, images)), infer_label_map([mask_file])
    labels, label_indices = label_map.source, read_mask(mask_file, label_map, channels[0].grid).label_indices
    # The values of a mask in a dataset's labelsTr are declared in that dataset.
    ignore = labels.ignore if is_named(labels) else read_ignore_value(mask_file.absolute().parent.parent)
    classes = tuple(
        label
        for index, label in enumerate(labels.classes)
        if ignore not in label.values and labels.get_class_mask(label_indices, index).any()
    )
    if not classes:
        raise GumpError(f"{mask_file}: it labels nothing. Pass the mask of the atlas with --atlas-labels.")
    names = ["CT" if is_in_hounsfield_units(channel.voxels) else "image" for channel in channels]
    case = LabelledCase(get_volume_stem(mask_file) or "atlas", tuple(images), mask_file)
    return RawDataset(mask_file.parent, names, Labels(classes=classes, ignore=ignore), [case], [])


def select_fully_labelled_cases(raw: RawDataset) -> tuple[RawDataset, list[str]]:
    """Drop the cases of `raw` with unlabelled voxels or classes, which would vote for background there.

    Also return a message for each of them. Raise if no case is left.
    """
    errors = list(raw.errors)
    results = list(
        map_collecting_errors(
            lambda case: (case, _describe_missing_labels(case, raw.labels)), raw.cases, get_scan_thread_count(), errors
        )
    )
    raise_if_errors(errors, raw.directory)
    causes = [f"{case.label_file}: {cause}." for case, cause in results if cause]
    if not (cases := [case for case, cause in results if not cause]):
        problem = "unlabelled_classes" if all(case.unlabelled_classes for case in raw.cases) else "missing labels"
        summary = f"{raw.directory}: every case has {problem}, and an atlas needs all voxels and classes labelled."
        raise GumpError("\n  ".join([f"{summary} Complete one mask, and approve its whole scan.", *causes]))
    return replace(raw, cases=cases), [f"Not used as an atlas: {cause}" for cause in causes]


def _describe_missing_labels(case: LabelledCase, labels: Labels) -> str | None:
    if case.unlabelled_classes:
        return f"it does not label {', '.join(labels.names[index] for index in case.unlabelled_classes)}"
    grid = case.read_channels()[0].grid if is_dicom_mask(case.label_file) else None
    mask = read_mask(case.label_file, LabelMap(labels, is_explicit=True), grid)
    if mask.unlabelled_classes:
        return f"it does not label {', '.join(mask.unlabelled_classes)}"
    if (mask.label_indices == IGNORED).any():
        return "some of its voxels have the ignore label"
    return "only some of its slices are approved" if (mask.labelled_indices == IGNORED).any() else None
