"""Write DICOM SEG files and structure sets for the tests, as programs other than gumpnet do."""

import highdicom
import numpy as np
import pydicom
from dicom_files import create_dataset
from pydicom import uid
from pydicom.sr.coding import Code

from gumpnet.imaging.dicom.masks import read_segments
from gumpnet.imaging.io.reader import read_volume

_TISSUE = Code("85756007", "SCT", "Tissue")


def create_item(**values):
    item = pydicom.Dataset()
    item.update(values)
    return item


def create_rectangle(x0, y0, x1, y1, z):
    """Return the contour of the pixels x0 to x1 - 1 and y0 to y1 - 1 of a series with 1 mm pixels."""
    return np.array([[x0, y0, z], [x1, y0, z], [x1, y1, z], [x0, y1, z]]) - [0.5, 0.5, 0]


def create_circle(x, y, radius, z):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    return np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles), np.full(len(angles), z)])


def create_structure_set(slice_files, structures, contour_type="CLOSED_PLANAR"):
    """Return a structure set for `slice_files` with `structures`, pairs of a name and a list of contours."""
    slices = list(map(pydicom.dcmread, slice_files))
    dataset, frame_uid = create_dataset(uid.RTStructureSetStorage, modality="RTSTRUCT"), slices[0].FrameOfReferenceUID
    del dataset.FrameOfReferenceUID
    images = [create_item(ReferencedSOPInstanceUID=s.SOPInstanceUID) for s in slices]
    series = create_item(SeriesInstanceUID=slices[0].SeriesInstanceUID, ContourImageSequence=images)
    study = create_item(RTReferencedSeriesSequence=[series])
    dataset.ReferencedFrameOfReferenceSequence = [
        create_item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])
    ]
    dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
    for number, (name, contours) in enumerate(structures, 1):
        items = [
            create_item(
                ContourGeometricType=contour_type,
                NumberOfContourPoints=len(points),
                ContourData=[f"{value:.2f}" for value in points.ravel()],
            )
            for points in contours
        ]
        dataset.StructureSetROISequence.append(
            create_item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame_uid)
        )
        dataset.ROIContourSequence.append(create_item(ReferencedROINumber=number, ContourSequence=items))
        dataset.RTROIObservationsSequence.append(create_item(ObservationNumber=number, ReferencedROINumber=number))
    return dataset


def create_segmentation(slice_files, segments):
    """Return a SEG for `slice_files` with `segments`, pairs of a name and a mask indexed (slice, row, column)."""
    slices = list(map(pydicom.dcmread, slice_files))
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, _TISSUE, _TISSUE, "MANUAL")
        for number, (name, _) in enumerate(segments, 1)
    ]
    pixels = np.stack([binary_mask for _, binary_mask in segments], axis=-1)
    identifiers = (highdicom.UID(), 1, highdicom.UID(), 1, *["other"] * 4)
    return highdicom.seg.Segmentation(slices, pixels, "BINARY", descriptions, *identifiers)


def save_dataset(dataset, file):
    dataset.save_as(file, enforce_file_format=True)
    return file


def read_masks(dataset, scan_directory, is_requested=lambda _: True):
    """Return the masks of `dataset` on the scan by name, indexed (slice, row, column), and the messages."""
    file, messages = save_dataset(dataset, scan_directory.with_name("mask.dcm")), []
    segments = read_segments(file, read_volume(scan_directory).grid, is_requested, messages.append)
    return {name: binary_mask.T for name, binary_mask in segments}, " ".join(messages)
