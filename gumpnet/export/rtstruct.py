"""DICOM RTSTRUCT export. Contours lie on the slices of the source series, whose patient and study tags are copied."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import contourpy
import highdicom
import numpy as np
import pydicom
from pydicom import uid

from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.export.colours import get_class_rgb
from gumpnet.export.dicom_sources import (
    build_series_arguments,
    get_algorithm_type,
    get_category_and_type,
    read_source_headers,
    reject_invalid_tags,
    to_dicom_name,
)
from gumpnet.export.provenance import Provenance
from gumpnet.imaging.dicom.series import DicomSeries
from gumpnet.imaging.dicom.slices import DicomSlice
from gumpnet.imaging.dicom.stacks import group_by
from gumpnet.imaging.dicom.volume import compute_series_geometry
from gumpnet.imaging.volume import Volume, find_nonzero_extent

_SERIES_NUMBER_OFFSET = 2000
_STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"


def trace_keyhole_contours(binary_mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one closed contour of (column, row) points for each connected component of `binary_mask`.

    Holes are joined to the outer contour by channels of zero width. Treatment planning systems disagree on whether a
    nested contour is a hole, but all interpret keyhole contours in the same way.
    """
    if not (extent := find_nonzero_extent(binary_mask)):
        return
    padded = np.pad(binary_mask[extent], 1).astype(float)
    polygons: Any = contourpy.contour_generator(z=padded, fill_type="OuterOffset").filled(0.5, 2)
    for points, offsets in zip(*polygons, strict=True):
        line = _join_holes(points, offsets.astype(int))
        steps = np.roll(line, -1, axis=0) - line
        is_corner = np.abs(steps - np.roll(steps, 1, axis=0)).max(axis=1) > 1e-6
        yield line[is_corner] + (extent[1].start - 1, extent[0].start - 1)


def _join_holes(points: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Join the closed rings in `points`, which start at `offsets`, to the first one, which is the outer contour."""
    points, offsets = np.delete(points, offsets[1:] - 1, axis=0), offsets - np.arange(len(offsets))
    if len(offsets) == 2:
        return points
    # A channel runs from the top of each hole to the nearest point above it, which is on a ring with a higher top.
    x, y = np.rint(2 * points).T
    ring_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    tops = np.lexsort((y, ring_indices))[offsets[1:-1]]
    by_column = np.lexsort((y, x))
    joins = by_column[np.argsort(by_column)[tops] - 1]
    # The path is a linked list, in which both ends of each channel get a second node for the way back.
    successors = np.r_[np.arange(1, len(points) + 1), np.zeros(2 * len(tops), int)]
    successors[offsets[1:] - 1] = offsets[:-1]
    top_copies, join_copies = len(points) + np.arange(2 * len(tops)).reshape(2, -1)
    entries = np.arange(len(successors))
    entries[tops] = top_copies
    successors = entries[successors]
    successors[top_copies], successors[join_copies] = join_copies, successors[joins]
    successors[joins] = tops
    path, next_indices = [0], successors.tolist()
    while index := next_indices[path[-1]]:
        path.append(index)
    return np.concatenate([points, points[tops], points[joins]])[path]


def _create_item(**values: Any) -> pydicom.Dataset:
    item = pydicom.Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def _create_image_reference(dicom_slice: DicomSlice, header: pydicom.Dataset) -> pydicom.Dataset:
    frame = {"ReferencedFrameNumber": dicom_slice.frame + 1} if int(header.get("NumberOfFrames") or 1) > 1 else {}
    return _create_item(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID, **frame
    )


def _create_contour(line: np.ndarray, dicom_slice: DicomSlice, header: pydicom.Dataset) -> pydicom.Dataset:
    points_mm = (
        dicom_slice.position_lps_mm
        + (line * dicom_slice.pixel_spacing_mm[::-1]) @ dicom_slice.row_and_column_directions
    )
    contour = _create_item(
        ContourImageSequence=[_create_image_reference(dicom_slice, header)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(line),
    )
    # Stored as bytes, because pydicom takes seconds to create an object per number. Implicit VR stores no type.
    text = "\\".join(map(repr, points_mm.round(4).ravel().tolist()))
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour


def _create_frame_of_reference(slices: list[tuple[DicomSlice, pydicom.Dataset]]) -> pydicom.Dataset:
    def create_series_item(entries: list[tuple[DicomSlice, pydicom.Dataset]]) -> pydicom.Dataset:
        images = [_create_image_reference(*entry) for entry in entries]
        return _create_item(SeriesInstanceUID=entries[0][1].SeriesInstanceUID, ContourImageSequence=images)

    studies = [
        _create_item(
            ReferencedSOPClassUID=_STUDY_SOP_CLASS_UID,
            ReferencedSOPInstanceUID=study[0][1].StudyInstanceUID,
            RTReferencedSeriesSequence=list(
                map(create_series_item, group_by(study, lambda entry: entry[1].SeriesInstanceUID))
            ),
        )
        for study in group_by(slices, lambda entry: entry[1].StudyInstanceUID)
    ]
    return _create_item(FrameOfReferenceUID=slices[0][1].FrameOfReferenceUID, RTReferencedStudySequence=studies)


def _create_empty_structure_set(source: pydicom.Dataset) -> pydicom.Dataset:
    structure_set = highdicom.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=uid.RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=uid.ImplicitVRLittleEndian,  # With an explicit VR, a contour is limited to 64 KiB.
        **build_series_arguments(source, _SERIES_NUMBER_OFFSET, "structures"),
    )
    structure_set.copy_patient_and_study_information(source)
    now = datetime.now()
    structure_set.update(
        _create_item(
            FrameOfReferenceUID=source.FrameOfReferenceUID,
            PositionReferenceIndicator=None,
            OperatorsName=None,
            StructureSetLabel="gumpnet",
            StructureSetDate=now.strftime("%Y%m%d"),
            StructureSetTime=now.strftime("%H%M%S"),
            ApprovalStatus="UNAPPROVED",  # Only the planning system approves for treatment.
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    return structure_set


def build_structure_set(
    series: DicomSeries, label_indices: Volume, labels: Labels, provenance: Provenance
) -> pydicom.Dataset:
    """Build an RT Structure Set of `label_indices` that references `series`."""
    geometry = compute_series_geometry(series)
    if len(set(map(to_dicom_name, labels.names))) < len(labels.names):
        raise GumpError("two class names are identical when truncated to DICOM's limit of 64 bytes. Shorten them.")
    with reject_invalid_tags("structure set", "--rtstruct"):
        header_by_file = dict(zip(geometry.files, read_source_headers(geometry, labels, provenance), strict=True))
        slices = [(dicom_slice, header_by_file[dicom_slice.file]) for dicom_slice in geometry.slices]
        structure_set = _create_empty_structure_set(slices[0][1])
        structure_set.ReferencedFrameOfReferenceSequence = [_create_frame_of_reference(slices)]
    contours: list[list[pydicom.Dataset]] = [[] for _ in labels.classes]
    for entry, plane_index in zip(slices, geometry.plane_indices, strict=True):
        section = label_indices.voxels[:, :, plane_index].T
        for index in labels.find_present_classes(section):
            lines = trace_keyhole_contours(labels.get_class_mask(section, index))
            contours[index] += [_create_contour(line, *entry) for line in lines]
    for number, (name, class_contours) in enumerate(zip(labels.names, contours, strict=True), 1):
        category, property_type = get_category_and_type(name, provenance)
        structure_set.StructureSetROISequence.append(
            _create_item(
                ROINumber=number,
                ROIName=to_dicom_name(name),
                ReferencedFrameOfReferenceUID=structure_set.FrameOfReferenceUID,
                ROIGenerationAlgorithm=get_algorithm_type(provenance),
            )
        )
        contour_tags = {"ContourSequence": class_contours} if class_contours else {}
        structure_set.ROIContourSequence.append(
            _create_item(ReferencedROINumber=number, ROIDisplayColor=list(get_class_rgb(number - 1)), **contour_tags)
        )
        is_organ = name not in provenance.codes or provenance.codes[name].category == "anatomy"
        structure_set.RTROIObservationsSequence.append(
            _create_item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                SegmentedPropertyCategoryCodeSequence=[category],
                RTROIIdentificationCodeSequence=[property_type],
                RTROIInterpretedType="ORGAN" if is_organ and property_type != category else None,
                ROIInterpreter=None,
            )
        )
    return structure_set
