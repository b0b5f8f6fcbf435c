"""DICOM SEG export. The object references the source series and must carry its patient and study tags."""

from typing import Any, cast

import highdicom
import numpy as np
import pydicom
from pydicom import valuerep
from pydicom.sr.coding import Code

import gumpnet
from gumpnet.data.labels import Labels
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
from gumpnet.imaging.dicom.volume import SeriesGeometry, compute_series_geometry
from gumpnet.imaging.regular_grids import remove_shear
from gumpnet.imaging.volume import LPS_TO_RAS, Volume

_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_SERIES_NUMBER_OFFSET = 1000


def _describe_segments(labels: Labels, provenance: Provenance) -> list[highdicom.seg.SegmentDescription]:
    algorithm = highdicom.AlgorithmIdentificationSequence("gumpnet", _ARTIFICIAL_INTELLIGENCE, gumpnet.__version__)
    return [
        highdicom.seg.SegmentDescription(
            index + 1,
            to_dicom_name(name),
            *get_category_and_type(name, provenance),
            algorithm_type=get_algorithm_type(provenance),
            algorithm_identification=algorithm if provenance.made_by else None,
            display_color=highdicom.color.CIELabColor.from_rgb(*get_class_rgb(index)),
        )
        for index, name in enumerate(labels.names)
    ]


def _to_decimal_string(value: float) -> valuerep.DSfloat:
    return cast(valuerep.DSfloat, valuerep.DSfloat(float(value), auto_format=True))


def _build_frame_arguments(
    geometry: SeriesGeometry, headers: list[pydicom.Dataset], label_indices: Volume
) -> dict[str, Any]:
    """Return highdicom's arguments for the pixel data and geometry of `label_indices`.

    Frames match the source slices one to one if the series is regular. Otherwise they are resampled, because readers
    assume evenly spaced frames without shear.
    """
    first_slice = geometry.slices[0]
    is_regular = geometry.is_even and not geometry.is_tilted
    volume = label_indices if is_regular else remove_shear(label_indices)
    step_mm = _to_decimal_string(volume.grid.spacing_mm[2])
    measures = highdicom.PixelMeasuresSequence(
        list(map(_to_decimal_string, first_slice.pixel_spacing_mm)), step_mm, step_mm
    )
    frame_counts = [int(header.get("NumberOfFrames") or 1) for header in headers]
    if is_regular and sum(frame_counts) == len(geometry.slices):
        order = np.argsort([dicom_slice.frame for dicom_slice in geometry.slices], kind="stable")
        return {"pixel_array": volume.voxels.T[order], "pixel_measures": measures}
    positions_lps_mm = volume.grid.to_ras_mm(np.outer(range(volume.grid.shape[2]), [0, 0, 1])) @ LPS_TO_RAS[:3, :3]
    directions = list(map(_to_decimal_string, first_slice.row_and_column_directions.ravel()))
    return {
        "pixel_array": volume.voxels.T,
        "pixel_measures": measures,
        "plane_orientation": highdicom.PlaneOrientationSequence("PATIENT", directions),
        "plane_positions": [
            highdicom.PlanePositionSequence("PATIENT", list(map(_to_decimal_string, p))) for p in positions_lps_mm
        ],
    }


def build_dicom_seg(
    series: DicomSeries, label_indices: Volume, labels: Labels, provenance: Provenance
) -> pydicom.Dataset:
    """Build a DICOM SEG of `label_indices` that references `series`.

    The geometry is derived from the slice positions, regardless of the spacing tags.
    """
    geometry = compute_series_geometry(series)
    with reject_invalid_tags("DICOM SEG", "--dicom-seg"):
        headers = read_source_headers(geometry, labels, provenance)
        # highdicom takes one series, or one multi-frame file, as the source. Other files can only be referenced.
        is_one_source = len({h.SeriesInstanceUID for h in headers}) == 1 and len(headers) in (1, len(geometry.slices))
        sources, other_headers = (headers, []) if is_one_source else (headers[:1], headers[1:])
        frames = _build_frame_arguments(geometry, sources, label_indices)
        if labels.has_overlap:  # One layer for each segment.
            layers = [labels.get_class_mask(frames["pixel_array"], index) for index in range(len(labels.classes))]
            frames["pixel_array"] = np.stack(layers, axis=-1).view(np.uint8)
        seg = highdicom.seg.Segmentation(
            source_images=sources,
            further_source_images=[h for h in other_headers if h.StudyInstanceUID == sources[0].StudyInstanceUID]
            or None,
            **frames,
            segmentation_type="BINARY",
            segment_descriptions=_describe_segments(labels, provenance),
            omit_empty_frames=bool(label_indices.voxels.any()),
            **build_series_arguments(headers[0], _SERIES_NUMBER_OFFSET, "segmentation"),
        )
    # If frames match slices, highdicom ignores pixel_measures and copies those of the source.
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence = frames["pixel_measures"]
    return seg
