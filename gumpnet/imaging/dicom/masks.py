"""Read a DICOM SEG or RT Structure Set as named masks on a scan's grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.contour_gaps import interpolate_gaps
from gumpnet.imaging.dicom.headers import open_dicom
from gumpnet.imaging.dicom.mask_references import DicomMaskReference, list_frame_uids, parse_mask_reference
from gumpnet.imaging.dicom.mask_sources import ScanRelation, get_scan_relation
from gumpnet.imaging.dicom.sections import SectionStack
from gumpnet.imaging.dicom.segment_names import get_names_by_number
from gumpnet.imaging.dicom.segmentations import FrameRasterizer
from gumpnet.imaging.dicom.structure_sets import (
    ContourRasterizer,
    has_explicit_gaps,
    list_closed_contours,
    require_complete_file,
)
from gumpnet.imaging.volume import Grid
from gumpnet.reporting import NULL_REPORTER

_OFF_GRID_MESSAGE = "is not aligned with the scan's slices. Use the series that it was drawn on."
_MAX_LISTED_SLICE_COUNT = 12


@dataclass(frozen=True)
class _Segment:
    number: int
    name: str
    rasterizer: ContourRasterizer | FrameRasterizer
    relation: ScanRelation
    has_fewer_slices: bool
    """Whether its source series has fewer or thicker slices than the grid."""
    may_skip_slices: bool = False


def read_segment_names(file: Path) -> list[str]:
    """Return the names of the segments or ROIs in `file`, which are distinct."""
    with open_dicom(file, stop_before_pixels=True) as header:
        if header.Modality != "SEG":
            require_complete_file(header)
        return list(get_names_by_number(header).values())


def read_segments(
    file: Path, grid: Grid, is_requested: Callable[[str], bool], log: Callable[[str], object] = NULL_REPORTER.say
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the binary mask on `grid` of each segment of `file` whose name passes `is_requested`.

    `log` receives a message for each interpolation, resampling and cropping. No message contains the file's name.
    """
    with open_dicom(file, stop_before_pixels=True) as header:
        if header.Modality != "SEG":
            require_complete_file(header)
        names = {number: name for number, name in get_names_by_number(header).items() if is_requested(name)}
        segments = (_list_segments if header.Modality == "SEG" else _list_rois)(file, header, names, grid)
    if any(segment.relation.is_source and not segment.relation.shares_frame for segment in segments.values()):
        log("the mask does not have the scan's FrameOfReferenceUID, but references its series and lies on its slices.")
    has_voxels = is_any_cropped = False
    for number, name in names.items():
        binary_mask = np.zeros(grid.shape, bool, order="F")
        if number in segments:
            is_any_cropped |= _paint_segment(segments[number], binary_mask, grid, log)
            has_voxels = has_voxels or bool(binary_mask.any())
        yield name, binary_mask
    if is_any_cropped and not has_voxels:
        raise GumpError("its structures are outside the scan. Use the series that they were drawn on.")


def _list_segments(file: Path, header: Any, names: dict[int, str], grid: Grid) -> dict[int, _Segment]:
    relation = get_scan_relation(parse_mask_reference(file, header), grid, "it")
    rasterizer = FrameRasterizer(file, header, grid)
    has_fewer_slices = rasterizer.has_larger_step
    return {number: _Segment(number, name, rasterizer, relation, has_fewer_slices) for number, name in names.items()}


def _list_rois(file: Path, header: Any, names: dict[int, str], grid: Grid) -> dict[int, _Segment]:
    """Return those ROIs in `names` that have closed contours. Each has its own frame of reference."""
    default = parse_mask_reference(file, header)
    frame_uids = {
        int(roi.ROINumber): str(roi.get("ReferencedFrameOfReferenceUID") or default.frame_uid)
        for roi in header.StructureSetROISequence
    }
    items = list_closed_contours(header)
    requested = [number for number in names if number in items]
    if not requested:
        get_scan_relation(default, grid, "it")
    sources: dict[str, tuple[DicomMaskReference, ScanRelation, ContourRasterizer]] = {}
    rois = {}
    for number in requested:
        frame_uid, name = frame_uids[number], names[number]
        if frame_uid not in sources:
            reference = parse_mask_reference(file, header, frame_uid)
            relation = get_scan_relation(reference, grid, f'"{name}"')
            is_declared = frame_uid in (list_frame_uids(header) or [frame_uid])
            if relation == ScanRelation() and (sources or not is_declared):
                raise GumpError(
                    f'"{name}" was drawn on another scan than the rest of the file: the frames of reference differ. '
                    "Use its source series, or select other structures with --structures."
                )
            contours = {n: items[n] for n in items if frame_uids.get(n) == frame_uid}
            sources[frame_uid] = reference, relation, ContourRasterizer(contours, grid)
        reference, relation, rasterizer = sources[frame_uid]
        has_fewer_slices = 0 < reference.slice_count < grid.shape[2]
        rois[number] = _Segment(
            number, name, rasterizer, relation, has_fewer_slices, not has_explicit_gaps(header, number)
        )
    return rois


def _rasterize_segment(segment: _Segment, log: Callable[[str], object]) -> list[SectionStack]:
    """Use the scan's slices if `segment` was drawn on them, or else its own planes if the coordinates are shared."""
    rasterizer, relation = segment.rasterizer, segment.relation
    if relation == ScanRelation() and segment.has_fewer_slices:
        raise GumpError("it was drawn on fewer slices than the paired scan or mask has. Use its source series.")
    is_other_series = relation.shares_frame and not relation.is_source
    has_other_slices = is_other_series and (segment.has_fewer_slices or not rasterizer.is_on_slices)
    stacks = None if has_other_slices else rasterizer.rasterize_on_slices(segment.number)
    if stacks is None and relation.shares_frame:
        stacks = rasterizer.rasterize_on_own_planes(segment.number)
        log(f'"{segment.name}" was drawn on another grid, and is resampled to that of the scan.')
    if stacks is None:
        raise GumpError(f'"{segment.name}" {_OFF_GRID_MESSAGE}')
    return stacks


def _paint_segment(segment: _Segment, binary_mask: np.ndarray, grid: Grid, log: Callable[[str], object]) -> bool:
    """Set the voxels of `segment` in `binary_mask`, and return whether it extends beyond `grid`."""
    is_cropped = False
    for stack in _rasterize_segment(segment, log):
        if segment.may_skip_slices:
            stack = _interpolate_skipped_slices(segment.name, stack, grid, log)
        is_outside = stack.paint_voxels(binary_mask)
        if is_outside and segment.relation == ScanRelation():
            raise GumpError(f'"{segment.name}" {_OFF_GRID_MESSAGE}')
        is_cropped |= is_outside or stack.is_clipped
    if is_cropped:
        log(f'"{segment.name}" extends beyond the scan, and is cropped to it.')
    return is_cropped


def _interpolate_skipped_slices(
    name: str, stack: SectionStack, grid: Grid, log: Callable[[str], object]
) -> SectionStack:
    spacing_mm = np.linalg.norm(grid.voxel_to_ras_mm[:3, :3] @ stack.to_voxels[:3, :3], axis=0)
    stack, interpolated, empty = interpolate_gaps(stack, spacing_mm)
    for indices, outcome in ((interpolated, "is interpolated there"), (empty, "is left empty there")):
        if indices:
            listed = ", ".join(map(str, indices[:_MAX_LISTED_SLICE_COUNT])) + ", ..." * (
                len(indices) > _MAX_LISTED_SLICE_COUNT
            )
            location = f" (index {listed})" if stack.aligned_axis is not None else ""
            count = "1 slice" if len(indices) == 1 else f"{len(indices)} slices"
            log(f'"{name}" has a gap without contours on {count}{location}, and {outcome}.')
    return stack
