"""Convert the frames of a DICOM SEG to sections."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gumpnet.imaging.alignment import TOLERANCE_VOXELS
from gumpnet.imaging.dicom.headers import create_frame_tag_getter
from gumpnet.imaging.dicom.sections import (
    Section,
    SectionStack,
    SliceAxis,
    create_axis_permutation,
    find_distinct_heights,
    get_slice_axis,
)
from gumpnet.imaging.dicom.slices import read_frames
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, find_nonzero_extent


class FrameRasterizer:
    """Converts the segments of the SEG `file`, which has `header`, for `grid`."""

    def __init__(self, file: Path, header: Any, grid: Grid) -> None:
        self._frames = read_frames(file)
        self._is_label_map = header.SegmentationType == "LABELMAP"
        self._threshold = header.MaximumFractionalValue / 2 if header.SegmentationType == "FRACTIONAL" else 0
        self._grid, self._to_voxels = grid, np.linalg.inv(LPS_TO_RAS @ grid.voxel_to_ras_mm)
        self._has_interpolated_planes = header.get("Manufacturer") == "gumpnet"
        getters = [create_frame_tag_getter(header, index) for index in range(len(self._frames))]
        self._positions_lps_mm = np.array([g("PlanePositionSequence", "ImagePositionPatient") for g in getters], float)
        directions = np.array([g("PlaneOrientationSequence", "ImageOrientationPatient") for g in getters], float)
        spacings_mm = np.array([g("PixelMeasuresSequence", "PixelSpacing") for g in getters], float)
        self._pixel_steps_mm = directions.reshape(-1, 2, 3)[:, ::-1] * spacings_mm[:, :, None]
        self._step_mm = abs(float(getters[0]("PixelMeasuresSequence", "SpacingBetweenSlices") or 0))
        self._thickness_mm = abs(float(getters[0]("PixelMeasuresSequence", "SliceThickness") or 0))
        self._indices_by_number = defaultdict(list)
        for index, get_tag in enumerate([] if self._is_label_map else getters):
            self._indices_by_number[get_tag("SegmentIdentificationSequence", "ReferencedSegmentNumber")].append(index)

    def _iterate_frames(self, number: int) -> Iterator[tuple[int, Section]]:
        """Yield the index and the cropped mask of each frame that contains segment `number`."""
        for index in range(len(self._frames)) if self._is_label_map else self._indices_by_number[number]:
            binary_mask = self._frames[index] == number if self._is_label_map else self._frames[index] > self._threshold
            if extent := find_nonzero_extent(binary_mask):
                yield index, Section(np.array([bounds.start for bounds in extent]), binary_mask[extent].copy())

    @cached_property
    def _corners(self) -> np.ndarray:
        return self._positions_lps_mm @ self._to_voxels[:3, :3].T + self._to_voxels[:3, 3]

    def _find_slice_planes(self, is_strict: bool) -> tuple[np.ndarray, int, SliceAxis] | None:
        """Return the voxel steps of the pixels, the axis across the frames, and its slices; or None if misaligned."""
        exact_steps = self._pixel_steps_mm @ self._to_voxels[:3, :3].T
        steps = np.rint(exact_steps[0]).astype(int)
        max_error = (self._frames.shape[1:] @ np.abs(exact_steps - steps)).max()
        if max_error > TOLERANCE_VOXELS or (steps @ steps.T != np.eye(2)).any():
            return None
        axis = int(np.abs(steps).sum(axis=0).argmin())
        candidates = [SliceAxis()] if self._has_interpolated_planes else [get_slice_axis(self._grid, axis), SliceAxis()]
        return next(((steps, axis, s) for s in candidates if s.has_slices_at(self._corners[:, axis], is_strict)), None)

    @property
    def has_larger_step(self) -> bool:
        """Whether the stated spacing of the frames exceeds that of the grid's planes."""
        normal = np.cross(*self._pixel_steps_mm[0])
        return bool(self._step_mm * np.abs(self._to_voxels[:3, :3] @ normal).max() > 1.25 * np.linalg.norm(normal))

    @property
    def is_on_slices(self) -> bool:
        """Whether all frames are on the grid's slices, up to rounding."""
        return self._find_slice_planes(True) is not None

    def rasterize_on_slices(self, number: int) -> list[SectionStack] | None:
        """Return the sections of segment `number` on the grid's slices, or None if the frames are not on them.

        The in-plane offset is rounded, because unsheared frames on a tilted series have a subpixel offset.
        """
        if (planes := self._find_slice_planes(False)) is None:
            return None
        steps, axis, slices = planes
        slice_indices = np.rint(slices.to_indices(self._corners[:, axis])).astype(int).tolist()
        sections = []
        for index, frame in self._iterate_frames(number):
            ends = np.array([frame.start, frame.start + frame.binary_mask.shape - 1]) @ steps + self._corners[index]
            binary_mask = frame.binary_mask[tuple(slice(None, None, sign) for sign in steps.sum(axis=1))]
            is_transposed = np.abs(steps[0]).argmax() > np.abs(steps[1]).argmax()
            start = np.delete(np.rint(ends.min(axis=0)), axis)
            sections.append((slice_indices[index], Section(start, binary_mask.T if is_transposed else binary_mask)))
        return [SectionStack(create_axis_permutation(axis), slices, sections)]

    def rasterize_on_own_planes(self, number: int) -> list[SectionStack] | None:
        """Return the sections of segment `number` in the planes of the frames, or None if they are not parallel."""
        if not np.allclose(self._pixel_steps_mm, self._pixel_steps_mm[0], rtol=0, atol=1e-3):
            return None
        normal = np.cross(*self._pixel_steps_mm[0])
        to_lps_mm = np.eye(4)
        to_lps_mm[:3, :3] = np.column_stack([*self._pixel_steps_mm[0], normal / np.linalg.norm(normal)])
        origins = np.linalg.solve(to_lps_mm[:3, :3], self._positions_lps_mm.T).T
        gaps_mm = np.diff(find_distinct_heights(origins[:, 2], self._grid))
        # Empty frames may be omitted, so a single gap need not be the spacing.
        step_mm = self._step_mm or (
            gaps_mm.min() if len(gaps_mm) > 1 else self._thickness_mm or self._grid.spacing_mm[2]
        )
        slices = SliceAxis.from_sections(origins[:, 2], step_mm, self._grid)
        slice_indices = np.rint(slices.to_indices(origins[:, 2])).astype(int).tolist()
        sections = [
            (slice_indices[index], Section(origins[index, :2] + frame.start, frame.binary_mask))
            for index, frame in self._iterate_frames(number)
        ]
        return [SectionStack(self._to_voxels @ to_lps_mm, slices, sections)]
