"""The dataset statistics that the planner uses.

All triples are in patient axes: left-right, anterior-posterior, superior-inferior.
"""

import cc3d
import numpy as np

from gumpnet.data.labels import IGNORED, Labels
from gumpnet.files import Document, Record
from gumpnet.imaging.components import label_components
from gumpnet.imaging.intensity import sample_voxels
from gumpnet.imaging.orientation import CanonicalOrientation, get_orientation_code
from gumpnet.imaging.volume import Volume, find_nonzero_extent

FOREGROUND_PERCENTILES = (0.5, 50, 99.5)
_MAX_INTENSITY_SAMPLES = 50_000
_MAIN_VOLUME_FRACTION = 0.9
FINGERPRINT_VERSION = 2


class ComponentStatistics(Record):
    """Statistics of the connected components of one class in one scan."""

    count: int
    """The number of largest components that make up `_MAIN_VOLUME_FRACTION` of the volume, ignoring small ones."""
    volume_ml: float
    box_mm: tuple[float, ...]
    """Both describe the typical component: the one that holds the median voxel when components are sorted by size."""
    chord_mm: tuple[float, ...]
    """The mean length of a run of voxels. It is short for a ring or a plate, however large its box."""


class ClassFingerprint(Record):
    """The size, position and intensity of one class in one scan."""

    volume_ml: float
    box_mm: tuple[float, ...]
    left_of_centre_mm: tuple[float, ...]
    """Deciles 1 to 9 of the voxels' offsets from the scan's centre, positive towards the patient's left."""
    pieces: ComponentStatistics
    centre_mm: tuple[float, ...]
    """The centroid, relative to the centre of the body."""
    intensity: list[tuple[float, ...]]
    """For each channel, `FOREGROUND_PERCENTILES` of its voxels. Empty if none is finite."""


class CaseFingerprint(Record):
    """The geometry of one scan, and the statistics of each class that it contains."""

    content_hash: str
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    orientation: str
    classes: dict[str, ClassFingerprint]

    @property
    def extent_mm(self) -> np.ndarray:
        """The physical size of the scan along each axis."""
        return np.multiply(self.shape, self.spacing_mm)


class Fingerprint(Document):
    """The content of dataset_fingerprint.json."""

    format_version: int = FINGERPRINT_VERSION
    channel_names: list[str]
    labels: Labels
    cases: dict[str, CaseFingerprint]
    raw_splits_hash: str | None

    @property
    def hash_by_case(self) -> dict[str, str]:
        """The content hash of each case, by name."""
        return {name: case.content_hash for name, case in self.cases.items()}

    def get_class_fingerprints(self, name: str) -> list[ClassFingerprint]:
        """Return the statistics of the class `name` in each case that contains it."""
        return [case.classes[name] for case in self.cases.values() if name in case.classes]


def _measure_components(binary_mask: np.ndarray, spacing_mm: np.ndarray) -> ComponentStatistics:
    statistics = cc3d.statistics(label_components(binary_mask)[0])
    counts = statistics["voxel_counts"][1:]
    largest_first = np.argsort(-counts.astype(np.int64), kind="stable")
    cumulative_fractions = counts[largest_first].cumsum() / counts.sum()
    median_index = largest_first[np.searchsorted(cumulative_fractions, 0.5)]
    box_shape = [extent.stop - extent.start for extent in statistics["bounding_boxes"][median_index + 1]]
    axis_views = (np.moveaxis(binary_mask, axis, 0) for axis in range(3))
    run_counts = [np.count_nonzero(rows[0]) + np.count_nonzero(rows[1:] > rows[:-1]) for rows in axis_views]
    return ComponentStatistics(
        count=int(np.searchsorted(cumulative_fractions, _MAIN_VOLUME_FRACTION)) + 1,
        volume_ml=float(f"{counts[median_index] * spacing_mm.prod() / 1000:.5g}"),
        box_mm=_to_patient_axes(spacing_mm * box_shape),
        chord_mm=_to_patient_axes(counts.sum() / np.array(run_counts) * spacing_mm),
    )


def _to_patient_axes(lengths_mm: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{mm:.4g}") for mm in lengths_mm[::-1])


def _compute_centroid(binary_mask: np.ndarray) -> np.ndarray:
    by_slice_and_row = binary_mask.sum(axis=2, dtype=np.int32)
    profiles = by_slice_and_row.sum(axis=1), by_slice_and_row.sum(axis=0), binary_mask.sum(axis=(0, 1), dtype=np.int32)
    return np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])


def _estimate_body_centre(stack: np.ndarray) -> np.ndarray:
    """Return the centroid of the voxels of `stack` that are at least as bright as its mean."""
    steps = np.maximum(np.array(stack.shape) // 48, 1)
    sample = np.nan_to_num(stack[:: steps[0], :: steps[1], :: steps[2]].astype(np.float32), posinf=0, neginf=0)
    return _compute_centroid(sample >= min(sample.mean(), sample.max())) * steps


def _measure_intensity(stacks: list[np.ndarray], binary_mask: np.ndarray) -> list[tuple[float, ...]]:
    flat_indices = np.flatnonzero(binary_mask)
    coordinates = np.unravel_index(flat_indices[:: 1 + len(flat_indices) // _MAX_INTENSITY_SAMPLES], binary_mask.shape)
    samples = [sample_voxels(stack[coordinates]) for stack in stacks]
    if not all(len(sample) for sample in samples):
        return []
    return [tuple(np.percentile(sample, FOREGROUND_PERCENTILES).tolist()) for sample in samples]


def _fill_ignored_slices(label_indices: np.ndarray) -> np.ndarray:
    """Fill fully ignored slices between labelled ones from the nearest, so that sparse labels give a 3D shape."""
    for axis in range(3):
        labelled_indices = np.flatnonzero(label_indices.min(axis=tuple({0, 1, 2} - {axis})) != IGNORED)
        if 0 < len(labelled_indices) < label_indices.shape[axis]:
            source_indices = np.arange(label_indices.shape[axis])
            interior = source_indices[labelled_indices[0] : labelled_indices[-1]]
            interior[:] = labelled_indices[np.abs(interior[:, None] - labelled_indices).argmin(axis=1)]
            label_indices = label_indices.take(source_indices, axis)
    return label_indices


def compute_case_fingerprint(
    channels: list[Volume], label_indices: np.ndarray, labels: Labels, content_hash: str
) -> CaseFingerprint:
    """Measure the scan in `channels` and each class of `labels` in its mask `label_indices`."""
    grid = channels[0].grid
    orientation = CanonicalOrientation.from_grid(grid, "axial")
    stack, images = orientation.get_view(label_indices), [orientation.get_view(volume.voxels) for volume in channels]
    spacing_mm, body_centre = np.array(orientation.spacing_mm), _estimate_body_centre(images[0])
    extent = find_nonzero_extent(stack) or (slice(0, 1),) * 3
    original, classes = np.ascontiguousarray(stack[extent]), {}
    filled = original if labels.ignore is None else _fill_ignored_slices(original)
    for index, name in enumerate(labels.names):
        if not (box := find_nonzero_extent(binary_mask := labels.get_class_mask(filled, index))):
            continue
        binary_mask = np.ascontiguousarray(binary_mask[box])
        corner = np.array([outer.start + inner.start for outer, inner in zip(extent, box, strict=True)])
        column_counts = np.count_nonzero(binary_mask, axis=(0, 1))
        deciles = np.searchsorted(column_counts.cumsum(), np.arange(1, 10) / 10 * column_counts.sum())
        left_offsets_mm = (deciles + corner[2] - (stack.shape[2] - 1) / 2) * spacing_mm[2]
        classes[name] = ClassFingerprint(
            volume_ml=float(f"{column_counts.sum() * grid.voxel_mm3 / 1000:.5g}"),
            box_mm=_to_patient_axes(spacing_mm * binary_mask.shape),
            left_of_centre_mm=tuple(float(f"{mm:.5g}") for mm in left_offsets_mm),
            pieces=_measure_components(binary_mask, spacing_mm),
            centre_mm=_to_patient_axes((corner + _compute_centroid(binary_mask) - body_centre) * spacing_mm),
            intensity=_measure_intensity(
                [image[extent][box] for image in images], labels.get_class_mask(original[box], index)
            ),
        )
    return CaseFingerprint(
        content_hash=content_hash,
        shape=orientation.shape[::-1],
        spacing_mm=orientation.spacing_mm[::-1],
        orientation=get_orientation_code(grid),
        classes=classes,
    )
