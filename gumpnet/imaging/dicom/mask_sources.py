"""Relate a DICOM SEG or structure set to scans, through series, instance and frame of reference UIDs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.mask_references import DicomMaskReference, read_annotated_images
from gumpnet.imaging.dicom.series import DicomSeries
from gumpnet.imaging.volume import Grid


@dataclass(frozen=True)
class ScanRelation:
    """What the UIDs prove about a mask and a scan. Without either proof, their slices must coincide."""

    is_source: bool = False
    """Whether the mask references the scan's series."""
    shares_frame: bool = False
    """Whether both have the same patient coordinates, so that the mask may be resampled."""


def find_source_series(reference: DicomMaskReference | None, candidates: Iterable[DicomSeries]) -> list[DicomSeries]:
    """Return those of `candidates` that the mask with `reference` belongs to. Several results are ambiguous.

    The volumes of the referenced series take precedence over other series in the mask's frame of reference.
    """
    if reference is None:
        return []
    candidates = list(candidates)
    volumes = [series for series in candidates if not reference.series_uids.isdisjoint(series.series_uids)]
    volumes = volumes or [
        series
        for series in candidates
        if reference.frame_uid
        and reference.frame_uid == series.slices[0].series.frame_uid
        and (not reference.series_uids or reference.patient_hash == series.slices[0].series.patient_hash)
    ]
    if not volumes[1:]:
        return volumes
    annotated = set()
    with suppress(Exception):  # Reading the mask reports that it is damaged.
        annotated = read_annotated_images(reference.file)
    for images in (annotated, {(uid, None) for uid in reference.instance_uids}):
        if matches := [
            series
            for series in volumes
            if any((s.instance_uid, frame) in images for s in series.slices for frame in (s.frame, None))
        ]:
            return matches
    return volumes


def get_scan_relation(reference: DicomMaskReference, grid: Grid, subject: str) -> ScanRelation:
    """Relate `reference` to the scan with `grid`. Raise GumpError, naming `subject`, if it is of another scan."""
    series = grid.series
    if not grid.oriented:
        raise GumpError(
            "the scan has no orientation, so a DICOM mask cannot be aligned with it. Use its source series."
        )
    if series is None:
        return ScanRelation()
    is_source = not reference.series_uids.isdisjoint(series.series_uids)
    if not (reference.frame_uid and series.frame_uid):
        return ScanRelation(is_source)
    if reference.frame_uid == series.frame_uid:
        return ScanRelation(is_source, is_source or reference.patient_hash == series.patient_hash)
    # An anonymizer can replace the frame of reference in one file only.
    if is_source and (not reference.instance_uids or not reference.instance_uids.isdisjoint(series.instance_uids)):
        return ScanRelation(is_source=True)
    raise GumpError(
        f"{subject} was drawn on another scan: the frames of reference differ. Use its source series, or select other "
        "structures with --structures."
    )
