"""Parse the references of a DICOM SEG or structure set to its source images."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gumpnet.imaging.dicom.files import DicomFile
from gumpnet.imaging.dicom.headers import hash_patient_id, iterate_items, open_dicom

ImageReference = tuple[str, int | None]
"""A SOP instance UID with a frame index, or with None for all frames."""


@dataclass(frozen=True)
class DicomMaskReference:
    """The source images that a SEG or a structure set references in one frame of reference."""

    file: DicomFile
    patient_hash: str
    frame_uid: str
    series_uids: frozenset[str]
    instance_uids: frozenset[str]
    slice_count: int
    """The number of source slices if the file lists them all, as a structure set does; otherwise 0."""


def _collect_uids(items: Iterable[Any], keyword: str) -> frozenset[str]:
    return frozenset(str(uid) for item in items if (uid := item.get(keyword)))


def list_frame_uids(header: Any) -> list[str]:
    """Return the frames of reference that the SEG or structure set `header` declares."""
    items = (*iterate_items(header, "ReferencedFrameOfReferenceSequence"), header)
    return [str(uid) for item in items if (uid := item.get("FrameOfReferenceUID"))]


def parse_mask_reference(file: DicomFile, header: Any, frame_uid: str | None = None) -> DicomMaskReference:
    """Return the references of `header` in `frame_uid`, which defaults to the frame of most of its structures."""
    if not frame_uid:
        rois = iterate_items(header, "StructureSetROISequence")
        roi_counts = Counter(str(uid) for roi in rois if (uid := roi.get("ReferencedFrameOfReferenceUID")))
        frame_uid = max([*list_frame_uids(header), *roi_counts], key=roi_counts.__getitem__, default="")
    rt_series = [
        series
        for frame in iterate_items(header, "ReferencedFrameOfReferenceSequence")
        if (frame.get("FrameOfReferenceUID") or frame_uid) == frame_uid
        for series in iterate_items(frame, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    ]
    images = [image for series in rt_series for image in iterate_items(series, "ContourImageSequence")]
    # This sequence does not state a frame of reference, so it applies only if the file has a single one.
    is_only_frame = set(list_frame_uids(header)) <= {frame_uid}
    other_series = list(iterate_items(header, "ReferencedSeriesSequence")) if is_only_frame else []
    instances = [item for series in other_series for item in iterate_items(series, "ReferencedInstanceSequence")]
    return DicomMaskReference(
        file=file,
        patient_hash=hash_patient_id(header),
        frame_uid=frame_uid,
        series_uids=_collect_uids(rt_series or other_series, "SeriesInstanceUID"),
        instance_uids=_collect_uids(images or instances, "ReferencedSOPInstanceUID"),
        slice_count=len(images),
    )


def read_annotated_images(file: DicomFile) -> set[ImageReference]:
    """Return the images that the individual frames or contours of the mask `file` reference."""
    paths = (
        ("PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"),
        ("ROIContourSequence", "ContourSequence", "ContourImageSequence"),
    )
    images: set[ImageReference] = set()
    with open_dicom(file, stop_before_pixels=True) as header:
        for item in (item for path in paths for item in iterate_items(header, *path)):
            numbers = item.get("ReferencedFrameNumber") or ()
            frames: list[int | None] = [int(n) - 1 for n in ([numbers] if isinstance(numbers, int) else numbers)]
            images.update((str(item.get("ReferencedSOPInstanceUID")), frame) for frame in frames or [None])
    return images
