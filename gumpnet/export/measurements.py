"""Measurements of each class in a mask, and their CSV tables."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.export.tables import serialize_csv
from gumpnet.files import Record
from gumpnet.imaging.components import crop_to_nonzero, label_components
from gumpnet.imaging.volume import Volume, find_nonzero_extent, offset_extent, touches_edge

_COLUMNS = (
    *("case", "class", "value", "volume_ml", "mean_intensity", "pieces", "touches_edge", "doubtful_slices"),
    *("predicted_dice", "warning", "status"),
)
_COMPONENT_COLUMNS = ("case", "class", "piece", "volume_ml", "mean_intensity", "x_mm", "y_mm", "z_mm", "touches_edge")


class Measurement(Record):
    """The measurements of one class in a mask."""

    name: str
    value: int
    volume_ml: float
    mean_intensity: float | None
    """The mean of the first channel. None if the class is absent."""
    pieces: int
    """The number of connected components."""
    touches_edge: bool
    doubtful_slices: tuple[int, ...]
    """The indices of uncertain slices, from 0 in the scan's storage order."""
    predicted_dice: float | None = None
    """The model's estimate of its Dice. None for masks from other sources, and for a model without validation."""
    warning: str | None = None
    """A sentence that explains why the class is unreliable."""


class ConnectedComponent(Record):
    """The measurements of one connected component."""

    name: str
    """The name of its class."""
    value: int
    volume_ml: float
    mean_intensity: float | None
    centre_lps_mm: tuple[float, ...]
    touches_edge: bool


def compute_finite_mean(values: np.ndarray) -> float | None:
    """Return the mean of the finite `values`, or None if there are none."""
    finite = values[np.isfinite(values)]
    return float(finite.mean(dtype=float)) if len(finite) else None


def measure_classes(
    scan: Volume, label_indices: np.ndarray, labels: Labels, uncertain_slices: Mapping[int, list[int]]
) -> list[Measurement]:
    """Measure each class of `label_indices` in `scan`. `uncertain_slices` lists slice indices by class index."""
    foreground = find_nonzero_extent(label_indices) or (slice(0, 1),) * 3
    measurements = []
    for index, label in enumerate(labels.classes):
        extent, values, component_count = None, np.empty(0), 0
        if cropped := crop_to_nonzero(labels.get_class_mask(label_indices[foreground], index)):
            extent, binary_mask = cropped
            values, component_count = scan.voxels[foreground][extent].T[binary_mask.T], label_components(binary_mask)[1]
        measurements.append(
            Measurement(
                name=label.name,
                value=label.values[0],
                volume_ml=len(values) * scan.grid.voxel_mm3 / 1000,
                mean_intensity=compute_finite_mean(values),
                pieces=component_count,
                touches_edge=bool(extent and touches_edge(offset_extent(extent, foreground), label_indices.shape)),
                doubtful_slices=tuple(sorted(uncertain_slices.get(index, ()))),
            )
        )
    return measurements


def find_runs(indices: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and last element of each run of consecutive `indices`."""
    groups = itertools.groupby(enumerate(sorted(indices)), lambda entry: entry[1] - entry[0])
    return [(run[0][1], run[-1][1]) for run in (list(group) for _, group in groups)]


def format_slice_ranges(indices: Iterable[int]) -> str:
    """Format `indices` as ranges such as 3..5, because spreadsheets parse 3-5 as a date."""
    return " | ".join(f"{first}..{last}" if last > first else str(first) for first, last in find_runs(indices))


def serialize_measurements(
    measurements_by_case: Mapping[str, Sequence[Measurement]], status_by_case: Mapping[str, str]
) -> bytes:
    """Serialize `measurements_by_case` and `status_by_case` as measurements.csv."""
    rows = [
        (
            *(case, m.name, m.value, m.volume_ml, m.mean_intensity, m.pieces, m.touches_edge),
            *(format_slice_ranges(m.doubtful_slices), m.predicted_dice, m.warning, status_by_case[case]),
        )
        for case, measurements in sorted(measurements_by_case.items())
        for m in measurements
    ]
    return serialize_csv(_COLUMNS, rows)


def serialize_components(components_by_case: Mapping[str, Sequence[ConnectedComponent]]) -> bytes:
    """Serialize `components_by_case` as pieces.csv."""
    rows = [
        (case, c.name, c.value, c.volume_ml, c.mean_intensity, *c.centre_lps_mm, c.touches_edge)
        for case, components in sorted(components_by_case.items())
        for c in components
    ]
    return serialize_csv(_COMPONENT_COLUMNS, rows)
