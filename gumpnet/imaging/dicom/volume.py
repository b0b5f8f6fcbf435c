"""Stack a DICOM series by the true position of each slice."""

import itertools
from dataclasses import dataclass

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.files import DicomFile
from gumpnet.imaging.dicom.series import DicomSeries
from gumpnet.imaging.dicom.slices import DicomSlice, read_frames
from gumpnet.imaging.dicom.stacks import group_by
from gumpnet.imaging.dicom.uptake import read_suv_factor
from gumpnet.imaging.intensity import rescale_intensities
from gumpnet.imaging.series_reference import SeriesReference
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume

_POSITION_TOLERANCE_MM = 0.1
MAX_CT_GAP_MM = 10.0
# Fewer equal gaps in a row than this are missing slices rather than a change of slice thickness.
_MIN_EQUAL_GAP_COUNT = 3
_NON_CT_MODALITIES = ("MR", "NM", "PT", "US")
# A planned window that ends above this is in Bq/mL, in which normal tissue has several thousands.
_MAX_WINDOW_SUV = 500


@dataclass(frozen=True, eq=False)
class SeriesVolume(Volume):
    """The volume of a DICOM series, with what its tags state about the values."""

    modality: str
    suv_error: str | None = None
    """For a PET series that is not in SUV, the reason that it could not be converted."""


@dataclass(frozen=True)
class SeriesGeometry:
    """The sorted slices of a series, and the regular grid on which the series is read."""

    slices: list[DicomSlice]
    """The slices in ascending order along the normal."""
    heights_mm: np.ndarray
    """The distance of each slice from the first, along the normal."""
    grid: Grid
    is_even: bool

    @property
    def files(self) -> list[DicomFile]:
        """The distinct files that contain the slices, in slice order."""
        return list(dict.fromkeys(s.file for s in self.slices))

    @property
    def is_tilted(self) -> bool:
        """Whether gantry tilt shears the grid."""
        return self.grid.qform_to_ras_mm is not None

    @property
    def plane_indices(self) -> np.ndarray:
        """The index of the nearest grid plane for each slice."""
        return np.rint(self.heights_mm / (self.heights_mm[-1] or 1) * (self.grid.shape[2] - 1)).astype(int)


def read_series(series: DicomSeries) -> SeriesVolume:
    """Decode `series`, interpolating linearly if its slices are unevenly spaced. PET is in SUV if its tags allow."""
    geometry = compute_series_geometry(series)
    factor, suv_error = 1.0, None
    if series.modality == "PT":
        try:
            factor = read_suv_factor(geometry.files)
        except GumpError as error:
            suv_error = str(error)
    stack = _decode_slices(geometry.slices, factor)
    if not geometry.is_even:
        stack = _resample_stack(
            stack, geometry.heights_mm, np.linspace(0, geometry.heights_mm[-1], geometry.grid.shape[2])
        )
    return SeriesVolume(stack.T, geometry.grid, series.modality, suv_error)


def has_non_ct_modality(volume: Volume) -> bool:
    """Return whether `volume` is from a DICOM series whose Modality excludes Hounsfield units."""
    return isinstance(volume, SeriesVolume) and volume.modality in _NON_CT_MODALITIES


def require_ct_modality(volume: Volume) -> None:
    """Raise GumpError if `volume` is from a DICOM series whose Modality excludes Hounsfield units."""
    if isinstance(volume, SeriesVolume) and has_non_ct_modality(volume):
        raise GumpError(
            f"the scan is not in Hounsfield units: its Modality is {volume.modality}, and the channel is named CT. Use "
            "a CT series. In a dataset, give the channel another name, such as noNorm for PET."
        )


def require_standardized_uptake(volume: Volume, window: tuple[float, float]) -> None:
    """Raise GumpError if `volume` is from a PET series, and either it or the fixed `window` is not in SUV."""
    if not isinstance(volume, SeriesVolume) or volume.modality != "PT":
        return
    if volume.suv_error:
        raise GumpError(
            f"the PET series cannot be converted to SUV by body weight, which a noNorm channel requires: "
            f"{volume.suv_error}. Export it in SUV, or with its dose, times and weight."
        )
    if window[1] > _MAX_WINDOW_SUV:
        raise GumpError(
            f"the PET series is read in SUV, but the planned window ends at {window[1]:g}, so other scans of the "
            "dataset have other Units. Convert all of them to SUV, or convert this one to NIfTI in their units."
        )


def compute_series_geometry(series: DicomSeries) -> SeriesGeometry:
    """Sort the slices of `series` and derive its grid. Raise GumpError if they do not form one complete stack."""
    if series.error:
        raise GumpError(series.error)
    first = series.slices[0]
    if not all(s.is_parallel_to(first) and s.has_same_pixel_grid(first) for s in series.slices):
        raise GumpError("its slices differ in size, spacing or direction. Export one stack of slices.")
    normal = first.normal / np.linalg.norm(first.normal)
    slices = sorted(series.slices, key=lambda s: s.position_lps_mm @ normal)
    positions_mm = np.array([s.position_lps_mm for s in slices])
    heights_mm = (positions_mm - positions_mm[0]) @ normal

    plane_count, tolerance_mm = len(slices), min(_POSITION_TOLERANCE_MM, first.pixel_spacing_mm.min() / 2)
    is_even = np.allclose(heights_mm, np.linspace(0, heights_mm[-1], plane_count), rtol=0, atol=tolerance_mm / 2)
    _check_gaps(np.diff(heights_mm), slices, is_even)
    if not is_even:
        gaps_mm = np.diff(heights_mm)
        plane_count = round(heights_mm[-1] / max(gaps_mm.min(), np.median(gaps_mm) / 4)) + 1

    voxel_to_lps_mm = np.eye(4)
    voxel_to_lps_mm[:3, :2] = first.row_and_column_directions.T * first.pixel_spacing_mm[::-1]
    voxel_to_lps_mm[:3, 2] = normal * first.thickness_mm
    voxel_to_lps_mm[:3, 3] = positions_mm[0]
    unsheared = None
    if len(slices) > 1:
        # With gantry tilt the step is not along the normal, and the affine retains that shear.
        span_mm = positions_mm[-1] - positions_mm[0]
        voxel_to_lps_mm[:3, 2] = span_mm / (plane_count - 1)
        on_line_mm = positions_mm[0] + np.outer(heights_mm / heights_mm[-1], span_mm)
        if np.abs(on_line_mm - positions_mm).max() > first.pixel_spacing_mm[0] / 2:
            raise GumpError("its slices do not lie along one line. Export one stack of slices.")
        if np.linalg.norm(span_mm - heights_mm[-1] * normal) > tolerance_mm:
            unsheared = voxel_to_lps_mm.copy()  # The affine that ITK gives the series.
            unsheared[:3, 2] = normal * np.linalg.norm(voxel_to_lps_mm[:3, 2])
            unsheared = LPS_TO_RAS @ unsheared
        else:  # ITK rejects even the slight shear that rounded positions give.
            voxel_to_lps_mm[:3, 2] = normal * heights_mm[-1] / (plane_count - 1)
    slice_heights = None if is_even else heights_mm / heights_mm[-1] * (plane_count - 1)
    reference = SeriesReference(
        series.series_uids,
        frozenset(s.instance_uid for s in slices),
        first.series.frame_uid,
        first.series.patient_hash,
        slice_heights,
    )
    grid = Grid(
        (*first.shape[::-1], plane_count), LPS_TO_RAS @ voxel_to_lps_mm, qform_to_ras_mm=unsheared, series=reference
    )
    return SeriesGeometry(slices, heights_mm, grid, is_even)


def _check_gaps(gaps_mm: np.ndarray, slices: list[DicomSlice], is_even: bool) -> None:
    if not len(gaps_mm):
        return
    if gaps_mm.min() < slices[0].position_tolerance_mm:
        raise GumpError(
            "several slices share one position, and their tags do not divide them into complete volumes. "
            "Copy the complete series, or export a single phase."
        )
    if is_even and len(gaps_mm) > 1:
        return
    max_gap_mm = max(MAX_CT_GAP_MM, *(s.thickness_mm for s in slices))
    if slices[0].series.modality == "CT" and gaps_mm.max() > max_gap_mm + _POSITION_TOLERANCE_MM:
        raise GumpError(f"slices are missing: it has a gap of {gaps_mm.max():.1f} mm. Copy the complete series.")
    median_gap_mm = np.quantile(gaps_mm, 0.5, method="lower")
    ratios = gaps_mm / median_gap_mm
    multiples = np.where(np.abs(ratios - ratios.round()) < 0.1, ratios.round(), 0)
    for multiple, run in itertools.groupby(multiples):
        if multiple >= 2 and len(list(run)) < _MIN_EQUAL_GAP_COUNT:
            raise GumpError(
                f"slices are missing: it has a gap of {multiple * median_gap_mm:.3g} mm among gaps of "
                f"{median_gap_mm:.3g} mm. Copy the complete series."
            )


def _decode_slices(slices: list[DicomSlice], factor: float) -> np.ndarray:
    stack = np.empty((len(slices), *slices[0].shape), np.int16)
    for indices in group_by(range(len(slices)), lambda index: slices[index].file):
        frames = read_frames(slices[indices[0]].file)
        for index in indices:
            dicom_slice = slices[index]
            slope, intercept = factor * dicom_slice.slope, factor * dicom_slice.intercept
            values = rescale_intensities(frames[dicom_slice.frame].copy(), slope, intercept)
            if not np.can_cast(values.dtype, stack.dtype):
                stack = stack.astype(np.float32)
            stack[index] = values
    return stack


def _resample_stack(stack: np.ndarray, heights_mm: np.ndarray, target_heights_mm: np.ndarray) -> np.ndarray:
    result = np.empty((len(target_heights_mm), *stack.shape[1:]), np.float32)
    for index, position in enumerate(np.interp(target_heights_mm, heights_mm, np.arange(len(stack)))):
        below = min(int(position), len(stack) - 2)
        result[index] = stack[below] * (below + 1 - position) + stack[below + 1] * (position - below)
    return result
