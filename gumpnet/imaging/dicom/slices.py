"""Parse one DICOM file. No patient tag is retained."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.files import DicomFile
from gumpnet.imaging.dicom.headers import create_frame_tag_getter, hash_patient_id, open_dicom
from gumpnet.imaging.dicom.mask_references import DicomMaskReference, parse_mask_reference

PREAMBLE_BYTES = 128
_SAME_POSITION_MM = 0.01
_NON_SCAN_MODALITIES = {"RTDOSE", "RTIMAGE", "DOC", "SR", "PR", "KO"}
_GEOMETRY_TAGS = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
}
# The tags whose values appear in case names, with their locations in classic and enhanced files.
_DIMENSION_TAGS = {
    "": (("", "ImageType"), ("MRImageFrameTypeSequence", "FrameType"), ("CTImageFrameTypeSequence", "FrameType")),
    "echo": (("", "EchoNumbers"),),
    "te": (("", "EchoTime"), ("MREchoSequence", "EffectiveEchoTime")),
    "b": (("MRDiffusionSequence", "DiffusionBValue"),),
    "time": (("", "TemporalPositionIdentifier"), ("FrameContentSequence", "TemporalPositionIndex")),
    "stack": (("FrameContentSequence", "StackID"),),
    "acq": (("", "AcquisitionNumber"), ("FrameContentSequence", "FrameAcquisitionNumber")),
}
DIMENSION_NAMES = tuple(_DIMENSION_TAGS)


@dataclass(frozen=True)
class SeriesIdentity:
    """The tags that identify a series, with a hash in place of the patient ID."""

    uid: str
    number: int
    modality: str
    study_uid: str
    patient_hash: str
    frame_uid: str


@dataclass(frozen=True, eq=False)
class DicomSlice:
    """The geometry and intensity scaling of one frame of a DICOM file."""

    file: DicomFile
    frame: int
    instance_uid: str
    series: SeriesIdentity
    position_lps_mm: np.ndarray
    row_and_column_directions: np.ndarray
    pixel_spacing_mm: np.ndarray
    """The spacing between rows, then between columns."""
    shape: tuple[int, int]
    thickness_mm: float
    slope: float
    intercept: float
    dimensions: dict[str, str]
    """Image type, echo, acquisition and so on."""

    @property
    def normal(self) -> np.ndarray:
        """The normal of the slice plane in LPS coordinates."""
        return np.cross(*self.row_and_column_directions)

    @property
    def position_tolerance_mm(self) -> float:
        """The distance below which two positions are equal. It is capped by the pixel size, for micro-CT."""
        return min(_SAME_POSITION_MM, float(self.pixel_spacing_mm.min()) / 20)

    def is_parallel_to(self, other: DicomSlice) -> bool:
        """Return whether `other` has the same row and column directions."""
        return bool(np.abs(self.row_and_column_directions - other.row_and_column_directions).max() < 1e-3)

    def has_same_pixel_grid(self, other: DicomSlice) -> bool:
        """Return whether `other` has the same shape and pixel spacing."""
        return self.shape == other.shape and np.abs(self.pixel_spacing_mm / other.pixel_spacing_mm - 1).max() < 1e-3


@dataclass(frozen=True)
class FileContent:
    """The content of a DICOM file. Only `series` is set for a file that is not a scan, such as a localizer."""

    series: SeriesIdentity
    slices: tuple[DicomSlice, ...] = ()
    error: str | None = None
    is_screenshot: bool = False
    mask: DicomMaskReference | None = None


def _to_text(value: Any) -> str:
    return str(value) if isinstance(value, str | float | int) else " ".join(map(str, value))


def _parse_slice(file: DicomFile, header: Any, frame: int, series: SeriesIdentity) -> DicomSlice:
    get_tag = create_frame_tag_getter(header, frame)
    position, directions, spacing = (
        np.array(get_tag(group, keyword), float) for keyword, group in _GEOMETRY_TAGS.items()
    )
    directions, spacing = directions.reshape(2, 3), spacing.reshape(2)
    if not np.abs(directions @ directions.T - np.eye(2)).max() < 0.01:
        raise GumpError("it has no orientation: ImageOrientationPatient is not a pair of perpendicular unit vectors.")
    slope = float(get_tag("PixelValueTransformationSequence", "RescaleSlope", 1))
    intercept = float(get_tag("PixelValueTransformationSequence", "RescaleIntercept", 0))
    if header.get("ModalityLUTSequence"):  # The LUT replaces slope and intercept.
        slope, intercept = 1, 0
    if not (np.isfinite([*position, *spacing, slope, intercept]).all() and spacing.min() > 0 and slope):
        raise GumpError("its position, PixelSpacing or RescaleSlope is not a valid number.")
    thickness_mm = abs(float(get_tag("PixelMeasuresSequence", "SliceThickness") or 1))
    return DicomSlice(
        file=file,
        frame=frame,
        instance_uid=str(header.get("SOPInstanceUID") or ""),
        series=series,
        position_lps_mm=position.reshape(3),
        row_and_column_directions=directions,
        pixel_spacing_mm=spacing,
        shape=(int(header.Rows), int(header.Columns)),
        thickness_mm=thickness_mm if math.isfinite(thickness_mm) else 1,
        slope=slope,
        intercept=intercept,
        dimensions={
            name: " ".join(
                _to_text(tag_value) for location in locations if (tag_value := get_tag(*location)) is not None
            )
            for name, locations in _DIMENSION_TAGS.items()
        },
    )


def _parse_slices(
    file: DicomFile, header: Any, series: SeriesIdentity, missing_tags: list[str]
) -> tuple[DicomSlice, ...]:
    frame_count = int(header.get("NumberOfFrames") or 1)
    if missing_tags:
        raise GumpError(f"it lacks {', '.join(missing_tags)}, so its position in the patient is unknown.")
    if frame_count != len(header.get("PerFrameFunctionalGroupsSequence") or [None]):
        raise GumpError(f"it has {frame_count} frames, but no ImagePositionPatient for each.")
    if "MOSAIC" in (header.get("ImageType") or ()):
        raise GumpError("it is a mosaic, with many slices in one image.")
    photometric = header.get("PhotometricInterpretation")
    if photometric != "MONOCHROME2" or header.get("SamplesPerPixel", 1) != 1:
        cause = "inverted (MONOCHROME1)" if photometric == "MONOCHROME1" else "not greyscale"
        raise GumpError(f"its pixels are {cause}.")
    return tuple(_parse_slice(file, header, frame, series) for frame in range(frame_count))


def read_file_content(file: DicomFile) -> FileContent:
    """Classify `file` and parse its slice headers. pydicom's errors for a malformed file propagate."""
    with open_dicom(file, defer_size=1024) as header:
        sop_class = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
        series = SeriesIdentity(
            uid=str(header.get("SeriesInstanceUID") or ""),
            number=int(header.get("SeriesNumber") or 0),
            modality=str(header.get("Modality") or ""),
            study_uid=str(header.get("StudyInstanceUID") or ""),
            patient_hash=hash_patient_id(header),
            frame_uid=str(header.get("FrameOfReferenceUID") or ""),
        )
        if series.modality in ("SEG", "RTSTRUCT"):
            return FileContent(series, mask=parse_mask_reference(file, header))
        if not any(keyword in header for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
            if (
                "Image Storage" in sop_class.name
                or not sop_class.is_valid
                or (sop_class.name == sop_class and not sop_class.is_private)
            ):
                raise ValueError("The image has no pixel data.")
            return FileContent(series)
        image_type = header.get("ImageType") or ()
        if series.modality in _NON_SCAN_MODALITIES or "LOCALIZER" in image_type:
            return FileContent(series)
        get_tag = create_frame_tag_getter(header, 0)
        missing_tags = [keyword for keyword, group in _GEOMETRY_TAGS.items() if get_tag(group, keyword) is None]
        is_derived = "Secondary Capture" in sop_class.name or "DERIVED" in image_type
        is_slice = header.get("SliceThickness") or header.get("SpacingBetweenSlices")
        is_2d = missing_tags and not is_slice and int(header.get("NumberOfFrames") or 1) == 1
        if is_derived and (is_2d or not str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")):
            return FileContent(series, is_screenshot=True)
        try:
            return FileContent(series, _parse_slices(file, header, series, missing_tags))
        except GumpError as error:
            return FileContent(series, error=f"{error} Export it again as plain slices, or convert it to NIfTI.")


def read_frames(file: DicomFile) -> np.ndarray:
    """Return the pixels of `file` as (frame, row, column), after a Modality LUT but before slope and intercept."""
    import pydicom.pixels
    import pydicom.uid

    try:
        with open_dicom(file) as dataset:
            if "TransferSyntaxUID" not in dataset.file_meta:
                dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
            pixels = dataset.pixel_array
            if dataset.get("ModalityLUTSequence"):
                pixels = pydicom.pixels.apply_modality_lut(pixels.astype(np.int32), dataset)
            return pixels.reshape(int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
    except MemoryError:
        raise
    except Exception:  # Each decoder has its own error types.
        raise GumpError(f"{file.name} is truncated or cannot be decoded. Copy the series again.") from None
