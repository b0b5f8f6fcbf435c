"""Planar sections of a structure, and their transfer to the voxels of a scan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gumpnet.imaging.volume import Grid

# A section belongs to a slice if it is within this fraction of the slice spacing.
_TOLERANCE_SLICES = 0.25
# Without a reference to the series, a looser match could be a coincidence between two slice spacings.
_STRICT_TOLERANCE_SLICES = 0.02
_SAME_HEIGHT_MM = 0.05
_EXTRAPOLATED_SLICE_COUNT = 1e6
# Resolves a voxel centre on the boundary of two slabs or pixels in the same way, regardless of rounding.
_TIE_OFFSET = 1e-6


@dataclass(frozen=True)
class Section:
    """A binary mask in a plane, whose first pixel has the coordinates `start`."""

    start: np.ndarray
    binary_mask: np.ndarray

    @staticmethod
    def create_enclosing(sections: Sequence[Section]) -> Section:
        """Create an empty section that covers all `sections`."""
        start = np.min([section.start for section in sections], axis=0)
        end = np.max([section.start + section.binary_mask.shape for section in sections], axis=0)
        return Section(start, np.zeros(np.rint(end - start).astype(int), bool))

    def get_overlap(self, other: Section) -> np.ndarray:
        """Return a view of the pixels that `other` also covers."""
        start = np.rint(other.start - self.start).astype(int)
        return self.binary_mask[
            tuple(map(slice, start.clip(0), (start + other.binary_mask.shape).clip(0), strict=True))
        ]


@dataclass(frozen=True)
class SliceAxis:
    """The heights of a stack's slices, which continue beyond both ends with the first and the last spacing."""

    heights: np.ndarray = field(default_factory=lambda: np.arange(2.0))

    @staticmethod
    def from_sections(heights: np.ndarray, step: float, grid: Grid) -> SliceAxis:
        """Create slices at `heights`, at about every `step` between them, and one `step` beyond each end."""
        distinct = find_distinct_heights(heights, grid)
        bounds = np.r_[distinct[0] - step, distinct, distinct[-1] + step]
        indices = np.cumsum([0, *np.rint(np.diff(bounds) / step).clip(1, _EXTRAPOLATED_SLICE_COUNT)])
        return SliceAxis(np.interp(np.arange(indices[-1] + 1), indices, bounds))

    def _get_extended_points(self) -> tuple[np.ndarray, np.ndarray]:
        count, heights = _EXTRAPOLATED_SLICE_COUNT, self.heights
        ends = heights[[0, -1]] + count * (heights[[0, -1]] - heights[[1, -2]])
        return np.r_[-count, : len(heights), len(heights) - 1 + count], np.r_[ends[0], heights, ends[1]]

    def to_heights(self, indices: np.ndarray) -> np.ndarray:
        """Convert fractional slice `indices` to heights."""
        return np.interp(indices, *self._get_extended_points())

    def to_indices(self, heights: np.ndarray) -> np.ndarray:
        """Convert `heights` to fractional slice indices."""
        return np.interp(heights, *self._get_extended_points()[::-1])

    def has_slices_at(self, heights: np.ndarray, is_strict: bool) -> bool:
        """Return whether each of `heights` is on a slice. `is_strict` allows only rounding errors."""
        indices = self.to_indices(heights)
        tolerance = _STRICT_TOLERANCE_SLICES if is_strict else _TOLERANCE_SLICES
        return bool((np.abs(indices - np.rint(indices)) <= tolerance).all())


def find_distinct_heights(heights_mm: np.ndarray, grid: Grid) -> np.ndarray:
    """Sort `heights_mm`, and omit those that differ from the previous one only by rounding, at the scale of `grid`."""
    heights_mm = np.sort(heights_mm)
    return heights_mm[np.diff(heights_mm, prepend=-np.inf) > min(_SAME_HEIGHT_MM, grid.spacing_mm.min() / 10)]


def get_slice_axis(grid: Grid, axis: int) -> SliceAxis:
    """Return the slices of `grid` along `axis`, with heights in voxels. An uneven series has planes between them."""
    heights = grid.series.slice_heights if grid.series and axis == 2 else None
    return SliceAxis() if heights is None else SliceAxis(heights)


def create_axis_permutation(axis: int) -> np.ndarray:
    """Return the affine from (row, column, height) in the planes across `axis` to voxel indices."""
    return np.eye(4)[:, [*np.delete(range(3), axis), axis, 3]]


@dataclass(frozen=True)
class SectionStack:
    """Parallel sections of one structure. Each fills the slab that extends halfway to the adjacent slices."""

    to_voxels: np.ndarray
    """The affine from (row, column, height) to the voxel indices of the scan."""
    slices: SliceAxis
    sections: list[tuple[int, Section]]
    """Each section with its slice index."""
    is_clipped: bool = False
    """Whether parts that are beside the scan have been removed from the sections."""

    @property
    def aligned_axis(self) -> int | None:
        """The scan's axis across the sections if their pixels are its voxels, or None if they must be resampled."""
        return next((axis for axis in range(3) if np.array_equal(self.to_voxels, create_axis_permutation(axis))), None)

    def paint_voxels(self, binary_mask: np.ndarray) -> bool:
        """Set the voxels of `binary_mask` that are inside a section. Return whether any others are outside it."""
        axis, is_cropped = self.aligned_axis, False
        indices = np.array([index for index, _ in self.sections])
        slabs = self.slices.to_heights(np.add.outer(indices, [-0.5, 0.5])) + _TIE_OFFSET
        for (_, section), slab in zip(self.sections, slabs, strict=True):
            if section.binary_mask.any():
                is_cropped |= (
                    _resample_section(section, slab, self.to_voxels, binary_mask)
                    if axis is None
                    else _copy_section(section, slab, np.moveaxis(binary_mask, axis, 0))
                )
        return is_cropped


def _copy_section(section: Section, slab: np.ndarray, planes: np.ndarray) -> bool:
    first, end = np.ceil(slab).clip(0, len(planes)).astype(int)
    for plane in planes[first:end]:
        target = Section(np.zeros(2), plane)
        target.get_overlap(section)[...] |= section.get_overlap(target)
    retained = section.get_overlap(Section(np.zeros(2), planes[0]))
    is_beyond_ends = slab[1] <= 0 or slab[0] > len(planes) - 1
    return bool(is_beyond_ends or np.count_nonzero(retained) < np.count_nonzero(section.binary_mask))


def _resample_section(section: Section, slab: np.ndarray, to_voxels: np.ndarray, binary_mask: np.ndarray) -> bool:
    """Sample `section` at the voxel centres within `slab`, in a time proportional to their number."""
    shape, size = np.array(binary_mask.shape), section.binary_mask.shape
    limits = zip([*section.start - 0.5, slab[0]], [*section.start + size - 0.5, slab[1]], strict=True)
    corners = np.array(list(itertools.product(*limits))) @ to_voxels[:3, :3].T + to_voxels[:3, 3]
    start, end = (np.ceil(bound).clip(0, shape).astype(int) for bound in (corners.min(axis=0), corners.max(axis=0)))
    to_plane = np.linalg.inv(to_voxels)[:3]
    # Each line of voxels along the axis that crosses the slab most steeply has one short run inside it.
    axis = int(np.abs(to_plane[2, :3]).argmax())
    start[axis], end[axis] = 0, 1
    voxels = np.indices(end - start).reshape(3, -1) + start[:, None]
    run_start, run_end = (
        np.ceil(
            np.sort(slab / to_plane[2, axis])[:, None]
            - ((to_plane[2, :3] @ voxels + to_plane[2, 3]) / to_plane[2, axis])
        )
        .clip(0, shape[axis])
        .astype(int)
    )
    for offset in range((run_end - run_start).max(initial=0)):
        voxels[axis] = run_start + offset
        pixels = np.rint(to_plane[:2, :3] @ voxels + (to_plane[:2, 3] - section.start + _TIE_OFFSET)[:, None])
        is_inside = (voxels[axis] < run_end) & ((pixels >= 0) & (pixels < np.array(size)[:, None])).all(axis=0)
        binary_mask[tuple(voxels[:, is_inside])] |= section.binary_mask[tuple(pixels[:, is_inside].astype(int))]
    centres = (np.argwhere(section.binary_mask) + section.start) @ to_voxels[:3, :2].T
    centres += to_voxels[:3, 2] * slab.mean() + to_voxels[:3, 3]
    return bool((centres < -0.5).any() or (centres > shape - 0.5).any())
