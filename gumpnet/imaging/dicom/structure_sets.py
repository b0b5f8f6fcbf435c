"""Convert the contours of an RT Structure Set to sections."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.alignment import TOLERANCE_VOXELS
from gumpnet.imaging.dicom.headers import iterate_items
from gumpnet.imaging.dicom.polygons import rasterize_contours
from gumpnet.imaging.dicom.sections import (
    SectionStack,
    SliceAxis,
    create_axis_permutation,
    find_distinct_heights,
    get_slice_axis,
)
from gumpnet.imaging.dicom.stacks import group_by
from gumpnet.imaging.volume import LPS_TO_RAS, Grid

_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_MAX_PLANARITY_ERROR_MM = 0.1
_UNDEFINED_LENGTH = 0xFFFFFFFF


class Contour(NamedTuple):
    """A closed contour, and whether its type is CLOSEDPLANAR_XOR."""

    points_lps_mm: np.ndarray
    is_xor: bool


def require_complete_file(header: Any) -> None:
    """Raise GumpError if the structure set `header` ends early, which pydicom tolerates. Call this before parsing."""
    last = header.get_item(max(header.keys()))
    is_short = last.is_raw and last.length != _UNDEFINED_LENGTH and len(last.value or b"") < last.length
    if is_short or "ROIContourSequence" not in header:
        raise GumpError("the file is truncated. Copy or export it again.")


def list_closed_contours(header: Any) -> dict[int, list[Any]]:
    """Map ROI numbers to their closed contours' items. Points, such as an isocentre, and open lines are omitted."""
    items: dict[int, list[Any]] = {}
    for roi in iterate_items(header, "ROIContourSequence"):
        for item in iterate_items(roi, "ContourSequence"):
            if item.ContourGeometricType in _CLOSED_CONTOUR_TYPES and item.NumberOfContourPoints >= 3:
                items.setdefault(int(roi.ReferencedROINumber), []).append(item)
    return items


def _parse_contour(item: Any) -> Contour:
    # Parse the raw bytes: pydicom takes seconds to create an object for each number.
    coordinates = np.array(item.get_item("ContourData").value.strip(b"\0 ").split(b"\\"), float)
    if not np.isfinite(coordinates).all():
        raise ValueError("ContourData is not finite")
    points_lps_mm = coordinates.reshape(int(item.NumberOfContourPoints), 3)
    return Contour(points_lps_mm, item.ContourGeometricType == "CLOSEDPLANAR_XOR")


def has_explicit_gaps(header: Any, number: int) -> bool:
    """Return whether ROI `number` was traced from voxels, so that a slice without a contour is empty (C.8.8.6.4)."""
    return header.get("Manufacturer") == "gumpnet" or any(
        roi.ReferencedROINumber == number and "SourcePixelPlanesCharacteristicsSequence" in roi
        for roi in header.ROIContourSequence
    )


def _transform_contours(contours: list[Contour], from_lps_mm: np.ndarray) -> list[np.ndarray]:
    return [contour.points_lps_mm @ from_lps_mm[:3, :3].T + from_lps_mm[:3, 3] for contour in contours]


def _compute_normal(contours: list[Contour]) -> np.ndarray:
    """Return the unit normal of the largest of `contours`, which rounding affects the least."""
    points = max((contour.points_lps_mm for contour in contours), key=lambda points: np.ptp(points, axis=0).sum())
    return np.linalg.svd(points - points.mean(axis=0), full_matrices=False).Vh[2]


def _compute_heights_mm(contours: list[Contour], normal: np.ndarray) -> np.ndarray | None:
    """Return the height of each of `contours` along `normal`, or None if one is not in such a plane."""
    heights_mm = [contour.points_lps_mm @ normal for contour in contours]
    return None if max(map(np.ptp, heights_mm)) > _MAX_PLANARITY_ERROR_MM else np.array(list(map(np.mean, heights_mm)))


@dataclass(frozen=True)
class ContourRasterizer:
    """Rasterizes the structures of one file for `grid`."""

    items_by_number: dict[int, list[Any]]
    """The result of `list_closed_contours`, for the ROIs in one frame of reference."""
    grid: Grid

    def _parse_contours(self, number: int) -> list[Contour]:
        return list(map(_parse_contour, self.items_by_number[number]))

    @cached_property
    def _voxel_to_lps_mm(self) -> np.ndarray:
        return LPS_TO_RAS @ self.grid.voxel_to_ras_mm

    def _find_slice_planes(
        self, contours: list[Contour], is_strict: bool
    ) -> list[tuple[int, list[int], np.ndarray]] | None:
        """Return each axis with the indices and heights of the contours across it, or None if one is off the slices."""
        voxel_points = _transform_contours(contours, np.linalg.inv(self._voxel_to_lps_mm))
        extents = np.array([np.ptp(points, axis=0) for points in voxel_points])
        if extents.min(axis=1).max() >= TOLERANCE_VOXELS:
            return None
        # A contour smaller than a voxel is flat along several axes, so prefer the axis that suits all contours.
        common_axis = 2 - int(extents.max(axis=0)[::-1].round(2).argmin())
        axes = np.where(extents[:, common_axis] < TOLERANCE_VOXELS, common_axis, extents.argmin(axis=1))
        planes = []
        for axis in np.unique(axes).tolist():
            indices = np.flatnonzero(axes == axis).tolist()
            heights = np.array([voxel_points[index][:, axis].mean() for index in indices])
            if not get_slice_axis(self.grid, axis).has_slices_at(heights, is_strict):
                return None
            planes.append((axis, indices, heights))
        return planes

    @cached_property
    def is_on_slices(self) -> bool:
        """Whether all contours of the file are on the grid's slices, up to rounding."""
        return all(self._find_slice_planes(self._parse_contours(number), True) for number in self.items_by_number)

    def rasterize_on_slices(self, number: int) -> list[SectionStack] | None:
        """Return the sections of ROI `number` on the grid's slices, or None if a contour is not on one."""
        contours = self._parse_contours(number)
        if (planes := self._find_slice_planes(contours, False)) is None:
            return None
        return [
            self._rasterize(
                [contours[index] for index in indices],
                heights,
                create_axis_permutation(axis),
                get_slice_axis(self.grid, axis),
            )
            for axis, indices, heights in planes
        ]

    def rasterize_on_own_planes(self, number: int) -> list[SectionStack] | None:
        """Return the sections of ROI `number` in its own planes, or None if its contours are not parallel."""
        contours, axes_mm = self._parse_contours(number), self._voxel_to_lps_mm[:3, :3]
        normal = _compute_normal(contours)
        to_lps_mm = self._voxel_to_lps_mm.copy()
        # The grid's pixels, projected to the contour planes. In parallel planes they are the voxel centres.
        pixel_steps_mm = np.delete(axes_mm, np.abs(normal @ axes_mm / self.grid.spacing_mm).argmax(), axis=1)
        pixel_steps_mm -= np.outer(normal, normal @ pixel_steps_mm)
        to_lps_mm[:3, :3] = np.column_stack([pixel_steps_mm, normal])
        to_lps_mm[:3, 3] -= normal * (normal @ to_lps_mm[:3, 3])
        if (heights_mm := _compute_heights_mm(contours, normal)) is None:
            return None
        slices = SliceAxis.from_sections(heights_mm, self._estimate_step_mm(normal), self.grid)
        return [self._rasterize(contours, heights_mm, np.linalg.solve(self._voxel_to_lps_mm, to_lps_mm), slices)]

    @cached_property
    def _gaps_by_normal(self) -> list[tuple[np.ndarray, np.ndarray]]:
        normals = [
            (contours, _compute_normal(contours)) for contours in map(self._parse_contours, self.items_by_number)
        ]
        heights = [(normal, _compute_heights_mm(contours, normal)) for contours, normal in normals]
        return [(normal, np.diff(find_distinct_heights(mm, self.grid))) for normal, mm in heights if mm is not None]

    def _estimate_step_mm(self, normal: np.ndarray) -> float:
        """Estimate the spacing of the source slices from the gaps within all structures that have `normal`."""
        gaps_mm = [gap for other, gaps in self._gaps_by_normal if abs(other @ normal) > 0.999 for gap in gaps]
        if len(gaps_mm) < 2:
            return float(np.abs(normal @ self._voxel_to_lps_mm[:3, :3]).max())
        return float(np.quantile(gaps_mm, 0.25, method="lower"))

    def _rasterize(
        self, contours: list[Contour], heights: np.ndarray, to_voxels: np.ndarray, slices: SliceAxis
    ) -> SectionStack:
        from_voxels = np.linalg.inv(to_voxels)
        polygons = [p[:, :2] for p in _transform_contours(contours, from_voxels @ np.linalg.inv(self._voxel_to_lps_mm))]
        corners = (
            np.array(list(itertools.product(*((0, size - 1) for size in self.grid.shape), [1]))) @ from_voxels[:2].T
        )
        limits = np.rint([corners.min(axis=0), corners.max(axis=0) + 1])
        slice_indices = np.rint(slices.to_indices(heights)).astype(int).tolist()
        sections = [
            (
                slice_indices[group[0]],
                rasterize_contours([polygons[n] for n in group], [contours[n].is_xor for n in group], limits),
            )
            for group in group_by(range(len(contours)), slice_indices.__getitem__)
        ]
        vertices = np.concatenate(polygons)
        is_clipped = bool((vertices < limits[0] - 1).any() or (vertices > limits[1]).any())
        return SectionStack(to_voxels, slices, sections, is_clipped)
