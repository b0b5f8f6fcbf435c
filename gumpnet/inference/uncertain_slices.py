"""Find the slices that a person should review first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gumpnet.inference.assembly import LevelSet
from gumpnet.initialization.boxes import Box

UncertaintyReason = Literal["gap in the track", "low confidence", "contour still moving"]
_MIN_CONFIDENCE = 0.5
_MAX_CHANGED_FRACTION = 0.1
# Contours below this fraction of their class's largest area are ignored: a few pixels change them a lot.
_MIN_RELATIVE_AREA = 0.05


@dataclass(frozen=True)
class UncertainSlice:
    """A class on a canonical slice whose segmentation is uncertain."""

    slice_index: int
    class_index: int
    reason: UncertaintyReason
    weight: float
    """The priority, from 0 to 1."""


@dataclass(frozen=True)
class ContourStatistics:
    """The values that are needed from a level set after it has been discarded."""

    class_index: int
    area_px: int
    changed_fraction: float

    @staticmethod
    def from_level_set(level_set: LevelSet) -> ContourStatistics:
        """Summarize `level_set`."""
        return ContourStatistics(
            level_set.class_index, int(np.count_nonzero(level_set.phi < 0)), level_set.changed_fraction
        )


def find_uncertain_slices(
    boxes: Sequence[Sequence[Box]], contours: Sequence[Sequence[ContourStatistics]]
) -> list[UncertainSlice]:
    """Return the highest-weighted entry per slice and class, in descending order, from `boxes` and `contours`."""
    max_area_px: dict[int, int] = {}
    for contour in (contour for slice_contours in contours for contour in slice_contours):
        max_area_px[contour.class_index] = max(max_area_px.get(contour.class_index, 0), contour.area_px)
    classes_by_slice = [
        {contour.class_index for contour in slice_contours if contour.area_px} for slice_contours in contours
    ]
    entries = []
    for index, (slice_boxes, slice_contours) in enumerate(zip(boxes, contours, strict=True)):
        for box in slice_boxes:
            if box.bridges_gap:
                entries.append(UncertainSlice(index, box.class_index, "gap in the track", 0.9))
            elif box.confidence < _MIN_CONFIDENCE and box.class_index in classes_by_slice[index]:
                entries.append(UncertainSlice(index, box.class_index, "low confidence", 1 - box.confidence))
        for contour in slice_contours:
            is_small = contour.area_px < _MIN_RELATIVE_AREA * max_area_px[contour.class_index]
            if contour.changed_fraction > _MAX_CHANGED_FRACTION and not is_small:
                weight = min(1, 0.5 + contour.changed_fraction)
                entries.append(UncertainSlice(index, contour.class_index, "contour still moving", weight))
    for class_index in max_area_px:
        entries += [
            UncertainSlice(index, class_index, "gap in the track", 1)
            for index in find_gaps(classes_by_slice, class_index)
        ]
    entries.sort(key=lambda entry: entry.weight)
    strongest = {(entry.slice_index, entry.class_index): entry for entry in entries}
    return sorted(strongest.values(), key=lambda entry: (-entry.weight, entry.slice_index, entry.class_index))


def find_gaps(classes_by_slice: Sequence[set[int]], class_index: int) -> list[int]:
    """Return the slices that interrupt `class_index`. A gap longer than both adjacent runs separates two objects."""
    runs = [
        list(run)
        for _, run in itertools.groupby(range(len(classes_by_slice)), lambda n: class_index in classes_by_slice[n])
    ]
    return [
        index
        for before, run, after in zip(runs, runs[1:], runs[2:], strict=False)
        if class_index not in classes_by_slice[run[0]] and len(run) <= max(len(before), len(after))
        for index in run
    ]
