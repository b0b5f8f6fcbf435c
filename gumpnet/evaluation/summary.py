"""Scores by case and class, and summary.json in nnU-Net's layout."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gumpnet.data.labels import IGNORED, LabelClass, Labels
from gumpnet.evaluation.details import compute_detail_metrics
from gumpnet.evaluation.metrics import (
    COUNTS,
    SCORES,
    ClassMasks,
    Metrics,
    average_metrics,
    compute_case_metrics,
    compute_slice_metrics,
)
from gumpnet.files import FORMAT_VERSION, write_json
from gumpnet.imaging.components import expand_extent
from gumpnet.imaging.orientation import CanonicalOrientation, select_slice_plane
from gumpnet.imaging.units import Units, get_units, merge_units
from gumpnet.imaging.volume import Volume, find_nonzero_extent

SUMMARY_FILE = "summary.json"


def get_summary_key(label: LabelClass) -> str:
    """Return the key of `label` in summary.json: its value, or the sorted tuple of a region's values."""
    return str(tuple(sorted(label.values)) if label.values[1:] else label.values[0])


@dataclass(frozen=True)
class CaseScores:
    """The metrics of one case, by summary key."""

    reference_file: Path
    prediction_file: Path
    counted_voxels: int
    units: Units
    by_volume: dict[str, Metrics]
    by_slice: dict[str, Metrics]
    details: dict[str, Metrics]
    """All three omit the classes that neither mask has. `details` is empty unless it was requested."""
    unlabelled_keys: frozenset[str]

    def get_all_metrics(self, label: LabelClass) -> Metrics:
        """Return the volume metrics and the detailed metrics of `label`."""
        return self.get_metrics(label, per_slice=False) | self.details.get(get_summary_key(label), {})

    def get_metrics(self, label: LabelClass, *, per_slice: bool) -> Metrics:
        """Return the metrics of `label` for the volume, or as slice means if `per_slice`."""
        skipped = dict.fromkeys(SCORES, math.nan)
        if per_slice:
            return self.by_slice.get(get_summary_key(label), skipped)
        return self.by_volume.get(
            get_summary_key(label), skipped | dict.fromkeys(COUNTS, 0) | {"TN": self.counted_voxels}
        )


def score_case(
    reference: Volume,
    predicted: np.ndarray,
    labels: Labels,
    reference_file: Path,
    prediction_file: Path,
    tolerance_mm: float | None = None,
    unlabelled_classes: Collection[LabelClass] = (),
) -> CaseScores:
    """Score `predicted` against `reference`. Both contain label indices on the reference's grid.

    If `tolerance_mm` is given, the detailed metrics are computed too. A class is not scored if it has the name or the
    label values of one of `unlabelled_classes`.
    """
    grid = reference.grid
    orientation = CanonicalOrientation.from_grid(grid, select_slice_plane(grid))
    axes = list(orientation.stored_axes)
    expected, actual = reference.voxels.transpose(axes), predicted.transpose(axes)
    counted_voxels, ignored = expected.size, None
    if expected.max() == IGNORED:
        ignored = expected == IGNORED
        counted_voxels -= int(np.count_nonzero(ignored))
        expected, actual = expected * ~ignored, actual * ~ignored

    unlabelled_keys = frozenset(
        get_summary_key(label)
        for label in labels.classes
        if any(label.name == other.name or set(label.values) == set(other.values) for other in unlabelled_classes)
    )
    by_volume, by_slice, details = {}, {}, {}
    if foreground := _crop_to_foreground(expected, actual, ignored):
        for index, label in enumerate(labels.classes):
            if (key := get_summary_key(label)) in unlabelled_keys:
                continue
            first, second = (labels.get_class_mask(label_indices, index) for label_indices in foreground[:2])
            if crops := _crop_to_foreground(first, second, foreground[2]):
                masks = ClassMasks(crops[0], crops[1], grid.voxel_to_ras_mm[:3, axes], orientation.shape, crops[2])
                by_volume[key] = compute_case_metrics(masks, counted_voxels)
                by_slice[key] = compute_slice_metrics(masks)
                if tolerance_mm is not None:
                    details[key] = compute_detail_metrics(masks, grid.voxel_mm3, tolerance_mm)
    return CaseScores(
        reference_file, prediction_file, counted_voxels, get_units(grid), by_volume, by_slice, details, unlabelled_keys
    )


def _crop_to_foreground(
    first: np.ndarray, second: np.ndarray, ignored: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None] | None:
    """Crop all arguments to the nonzero voxels of `first` and `second` plus one voxel. Return None if there is none."""
    if not (bounding_box := find_nonzero_extent(first | second)):
        return None
    extent = expand_extent(bounding_box, first.shape)
    return first[extent].copy(), second[extent].copy(), None if ignored is None else ignored[extent].copy()


@dataclass(frozen=True)
class Summary:
    """The scores of all evaluated cases."""

    labels: Labels
    cases: list[CaseScores]

    @property
    def units(self) -> Units:
        """The units of the cases' distances and sizes."""
        return merge_units(case.units for case in self.cases)

    def list_scored_metrics(self, label: LabelClass) -> list[Metrics]:
        """Return the metrics of `label` for each case that has a score for it."""
        key = get_summary_key(label)
        return [case.by_volume[key] for case in self.cases if key in case.by_volume]

    def compute_mean(self, label: LabelClass, *, per_slice: bool = False) -> Metrics:
        """Return the mean over cases of the metrics of `label`, for volumes or `per_slice`."""
        keys = SCORES if per_slice else SCORES + COUNTS
        return average_metrics([case.get_metrics(label, per_slice=per_slice) for case in self.cases], keys)

    def relocate_predictions(self, directory: Path) -> Summary:
        """Return a copy whose prediction files are in `directory`."""
        cases = [replace(case, prediction_file=directory / case.prediction_file.name) for case in self.cases]
        return Summary(self.labels, cases)

    def write(self, directory: Path) -> None:
        """Write summary.json to `directory`."""
        classes = {get_summary_key(label): label for label in self.labels.classes}
        means = {key: self.compute_mean(label) for key, label in classes.items()}
        per_case = [
            {
                "reference_file": str(case.reference_file),
                "prediction_file": str(case.prediction_file),
                "metrics": {key: case.get_metrics(label, per_slice=False) for key, label in classes.items()},
                "slice_metrics": {key: case.get_metrics(label, per_slice=True) for key, label in classes.items()},
            }
            for case in self.cases
        ]
        content = {
            "format_version": FORMAT_VERSION,
            "names": {key: label.name for key, label in classes.items()},
            "distance_unit": self.units.length,
            "foreground_mean": average_metrics(list(means.values()), SCORES + COUNTS),
            "mean": means,
            "slice_mean": {key: self.compute_mean(label, per_slice=True) for key, label in classes.items()},
            "metric_per_case": per_case,
        }
        write_json(directory / SUMMARY_FILE, content)
