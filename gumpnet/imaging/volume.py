"""The volume type: voxels indexed (i, j, k), and an affine from indices to patient coordinates."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.series_reference import SeriesReference

MAX_VOXELS = 5_000_000_000
SPACING_RANGE_MM = (1e-6, 100.0)
# Thick slices make one axis much coarser than the others. One that is much finer has the wrong unit.
_MAX_FINEST_AXIS_RATIO = 50
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
# Volume of the cell spanned by the three unit axes; a gantry tilt of 30 degrees gives 0.87.
_MIN_AXIS_INDEPENDENCE = 0.3
# Headers store float32, in which 1e-6 is slightly less than 1e-6.
_HEADER_ROUNDING_TOLERANCE = 1e-5
# The thickness by which nnU-Net marks a 2D image.
_2D_MARKER_SPACING_MM = 999


@dataclass(frozen=True, eq=False)
class Geometry:
    """A regular grid of points in patient coordinates (RAS, in mm)."""

    shape: tuple[int, ...]
    voxel_to_ras_mm: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel spacing along each axis."""
        return np.linalg.norm(self.voxel_to_ras_mm[:3, :3], axis=0)

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return float(abs(np.linalg.det(self.voxel_to_ras_mm[:3, :3])))

    @property
    def diagonal_mm(self) -> float:
        """The length of the diagonal of the grid."""
        return float(np.linalg.norm(self.spacing_mm * self.shape))

    def to_ras_mm(self, indices: np.ndarray) -> np.ndarray:
        """Convert voxel `indices`, (i, j, k) on the last axis, to RAS coordinates."""
        return indices @ self.voxel_to_ras_mm[:3, :3].T + self.voxel_to_ras_mm[:3, 3]


@dataclass(frozen=True, eq=False)
class Grid(Geometry):
    """The geometry of a file. It is validated on construction, so readers create it before they allocate voxels."""

    oriented: bool = True
    """False if the header does not specify the patient orientation."""
    nifti_header: Any = None
    """The header of a NIfTI input, so that its mask can copy the geometry bit for bit."""
    qform_to_ras_mm: np.ndarray | None = None
    """A second, rigid affine for the same voxels. ITK-based programs may use it, also for the masks they write."""
    series: SeriesReference | None = None

    def __post_init__(self) -> None:
        size = " x ".join(map(str, self.shape))
        if len(self.shape) != 3 or min(self.shape) < 1:
            raise GumpError(f"its shape is {size}, not one 3D volume. Save each volume as a separate file.")
        if math.prod(self.shape) > MAX_VOXELS:
            raise GumpError(f"its shape of {size} exceeds the limit of {MAX_VOXELS:,} voxels. Crop or resample it.")
        if not np.isfinite(self.voxel_to_ras_mm).all():
            raise GumpError("its position or orientation is not finite. Export the scan again.")
        (min_mm, max_mm), tolerance = SPACING_RANGE_MM, _HEADER_ROUNDING_TOLERANCE
        finest_mm, median_mm, coarsest_mm = sorted(self.spacing_mm)
        spacing = " x ".join(f"{mm:g}" for mm in self.spacing_mm)
        remedy = "Correct the spacing or its unit in the header."
        if finest_mm < min_mm * (1 - tolerance) or coarsest_mm > max_mm * (1 + tolerance):
            raise GumpError(f"its spacing of {spacing} mm is outside {min_mm:g} to {max_mm:g} mm. {remedy}")
        if min(self.shape) > 1 and median_mm > _MAX_FINEST_AXIS_RATIO * finest_mm:
            raise GumpError(f"its spacing of {spacing} mm is far finer along one axis than along the others. {remedy}")
        if self.voxel_mm3 < _MIN_AXIS_INDEPENDENCE * self.spacing_mm.prod():
            raise GumpError("its axes are nearly parallel, so its header is damaged. Export the scan again.")


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D array of voxels with its grid."""

    voxels: np.ndarray
    grid: Grid

    def __post_init__(self) -> None:
        if self.voxels.shape != self.grid.shape:
            raise ValueError(f"voxels.shape={self.voxels.shape} does not match grid.shape={self.grid.shape}.")


def replace_2d_marker_spacing(shape: tuple[int, ...], voxel_to_ras_mm: np.ndarray) -> np.ndarray:
    """Return `voxel_to_ras_mm` with the in-plane spacing as thickness if it and `shape` mark a 2D nnU-Net image."""
    spacing_mm = np.linalg.norm(voxel_to_ras_mm[:3, :3], axis=0)
    if shape[2:] == (1,) and np.isclose(spacing_mm[2], _2D_MARKER_SPACING_MM):
        return voxel_to_ras_mm @ np.diag([1, 1, spacing_mm[0] / _2D_MARKER_SPACING_MM, 1])
    return voxel_to_ras_mm


def find_nonzero_extent(voxels: np.ndarray) -> tuple[slice, ...] | None:
    """Return the bounding box of the nonzero `voxels` as slices, or None if all are zero."""
    slow_axis = int(np.argmax(np.abs(voxels.strides)))
    extent, projection = [], voxels
    for axis in sorted(range(voxels.ndim), key=lambda axis: axis != slow_axis):
        nonzero_indices = np.flatnonzero(
            projection.max(axis=tuple(other for other in range(voxels.ndim) if other != axis))
        )
        if not len(nonzero_indices):
            return None
        extent.append((axis, slice(int(nonzero_indices[0]), int(nonzero_indices[-1]) + 1)))
        projection = projection[(slice(None),) * axis + (extent[-1][1],)].max(axis=axis, keepdims=True)
    return tuple(bounds for _, bounds in sorted(extent))


def offset_extent(extent: tuple[slice, ...], outer: tuple[slice, ...]) -> tuple[slice, ...]:
    """Convert `extent`, which is relative to the extent `outer`, to indices of the full array."""
    return tuple(slice(s.start + offset.start, s.stop + offset.start) for s, offset in zip(extent, outer, strict=True))


def touches_edge(extent: tuple[slice, ...], shape: tuple[int, ...]) -> bool:
    """Return whether `extent` touches the border of an array of `shape`, ignoring singleton axes."""
    return any(
        size > 1 and (bounds.start == 0 or bounds.stop == size) for bounds, size in zip(extent, shape, strict=True)
    )
