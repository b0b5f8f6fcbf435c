"""The median sizes of a dataset's scans and connected components, relative to the slice plane."""

from dataclasses import dataclass

import numpy as np

from gumpnet.imaging.orientation import PLANE_ACROSS_AXIS, select_slice_axis
from gumpnet.planning.fingerprint import Fingerprint


def round_significant(value: float) -> float:
    """Round `value` to three significant digits."""
    return float(f"{value:.3g}")


def normalize_weights(weights: dict[str, float]) -> dict[str, float]:
    """Scale `weights` to a sum of 1, and round each to three significant digits."""
    return {name: round_significant(weight / sum(weights.values())) for name, weight in weights.items()}


@dataclass(frozen=True)
class ClassSizes:
    """The sizes of one class, as medians over the scans that contain it."""

    component_count: float
    component_ml: float
    min_volume_ml: float
    """The minimum over the scans, not the median, of the total volume of the class."""
    component_width_mm: float
    component_length_mm: float
    """The extent along the slice axis."""
    thickness_mm: float
    """The shorter mean chord within the slices."""


class DatasetSizes:
    """The slice plane, the median scan geometry and the class sizes of `fingerprint`."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        cases = [case for case in fingerprint.cases.values() if case.classes]  # Empty cases may show any body part.
        spacing_mm = np.median([case.spacing_mm for case in cases], axis=0)
        shape = np.median([case.shape for case in cases], axis=0)
        axis = select_slice_axis(shape, spacing_mm)
        self.plane = PLANE_ACROSS_AXIS[axis]
        self.is_3d = bool(shape[axis] > 1)
        self.slice_mm = float(spacing_mm[axis])
        self.native_pixel_mm = float(np.delete(spacing_mm, axis).min())
        self.length_mm = float(np.median([case.extent_mm[axis] for case in cases]))
        self.width_mm = float(np.median([np.delete(case.extent_mm, axis).max() for case in cases]))
        self.classes: dict[str, ClassSizes] = {}
        for name in fingerprint.labels.names:
            statistics = [entry.pieces for entry in fingerprint.get_class_fingerprints(name)]
            box_mm = np.median([entry.box_mm for entry in statistics], axis=0)
            self.classes[name] = ClassSizes(
                component_count=float(np.median([entry.count for entry in statistics])),
                component_ml=float(np.median([entry.volume_ml for entry in statistics])),
                min_volume_ml=min(entry.volume_ml for entry in fingerprint.get_class_fingerprints(name)),
                component_width_mm=float(np.delete(box_mm, axis).max()),
                component_length_mm=float(box_mm[axis]),
                thickness_mm=float(np.delete(np.median([entry.chord_mm for entry in statistics], axis=0), axis).min()),
            )
        self.min_thickness_mm = min(sizes.thickness_mm for sizes in self.classes.values())
        self.max_component_width_mm = max(sizes.component_width_mm for sizes in self.classes.values())
        self.min_component_length_mm = min(sizes.component_length_mm for sizes in self.classes.values())
