"""The canonical orientation: any stored axis order as (slice, row, column), in the radiological convention."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from nibabel import orientations

from gumpnet.imaging.volume import Grid

Plane = Literal["axial", "coronal", "sagittal"]
# The directions in which the slice, row and column indices increase.
AXIS_CODES: dict[Plane, str] = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}
PLANE_ACROSS_AXIS: tuple[Plane, ...] = ("sagittal", "coronal", "axial")


@dataclass(frozen=True)
class CanonicalOrientation:
    """The axis permutation and flips from a stored array to (slice, row, column) order."""

    stored_axes: tuple[int, ...]
    """The stored axis of each of the slice, row and column axes."""
    flipped: tuple[bool, ...]
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]

    @staticmethod
    def from_grid(grid: Grid, plane: Plane) -> CanonicalOrientation:
        """Return the orientation that slices `grid` in `plane`."""
        stored_orientation = orientations.io_orientation(grid.voxel_to_ras_mm)
        transform = orientations.ornt_transform(stored_orientation, orientations.axcodes2ornt(tuple(AXIS_CODES[plane])))
        axes = tuple(int(axis) for axis in np.argsort(transform[:, 0]))
        return CanonicalOrientation(
            stored_axes=axes,
            flipped=tuple(bool(transform[axis, 1] < 0) for axis in axes),
            shape=tuple(grid.shape[axis] for axis in axes),
            # NIfTI stores float32, so the same scan differs in the last digits between formats.
            spacing_mm=tuple(float(f"{grid.spacing_mm[axis]:.5g}") for axis in axes),
        )

    def get_view(self, voxels: np.ndarray) -> np.ndarray:
        """Return a view of the stored `voxels` in canonical order. Writing to it modifies `voxels`."""
        steps = tuple(slice(None, None, -1 if flip else 1) for flip in self.flipped)
        return voxels.transpose(self.stored_axes)[steps]

    def from_stored(self, indices: np.ndarray) -> np.ndarray:
        """Convert stored (i, j, k) `indices` to (slice, row, column)."""
        permuted = indices[..., self.stored_axes]
        return np.where(self.flipped, np.array(self.shape) - 1 - permuted, permuted)

    def to_stored(self, indices: np.ndarray) -> np.ndarray:
        """Convert (slice, row, column) `indices` to stored (i, j, k)."""
        unflipped = np.where(self.flipped, np.array(self.shape) - 1 - indices, indices)
        return unflipped[..., np.argsort(self.stored_axes)]

    def to_stored_slice(self, index: int) -> int:
        """Convert the canonical slice `index` to the stored one. The conversion is its own inverse."""
        return self.shape[0] - 1 - index if self.flipped[0] else index


def get_side_letters(plane: Plane) -> str:
    """Return the anatomical direction letters for the left and right edges of a canonical slice in `plane`."""
    return {"L": "RL", "P": "AP"}[AXIS_CODES[plane][2]]


def get_orientation_code(grid: Grid) -> str:
    """Return the axis codes of `grid`, such as "RAS", or "none" if it has no orientation."""
    return "".join(map(str, orientations.aff2axcodes(grid.voxel_to_ras_mm))) if grid.oriented else "none"


def select_slice_axis(shape: np.ndarray, spacing_mm: np.ndarray) -> int:
    """Return the RAS axis to slice along: a singleton axis of `shape`, a much coarser one in `spacing_mm`, or 2."""
    if shape.min() == 1:
        return int(shape.argmin())
    return int(spacing_mm.argmax()) if spacing_mm.max() > 1.5 * spacing_mm[2] else 2


def select_slice_plane(grid: Grid) -> Plane:
    """Return the plane in which `grid` has the highest resolution, preferring the axial plane."""
    axial = CanonicalOrientation.from_grid(grid, "axial")
    return PLANE_ACROSS_AXIS[select_slice_axis(np.array(axial.shape[::-1]), np.array(axial.spacing_mm[::-1]))]
