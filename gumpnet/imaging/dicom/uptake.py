"""Convert PET values to standardized uptake values (SUV) by body weight."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.files import DicomFile
from gumpnet.imaging.dicom.headers import iterate_items, open_dicom

_PHILIPS_SUV_FACTOR_TAG = 0x70531000
# Values outside these ranges are placeholders, or in grams or megabecquerels.
_VALID_RANGES = {"PatientWeight": (1e-3, 1e3), "RadionuclideTotalDose": (1e4, 1e12), "RadionuclideHalfLife": (1, 1e9)}
_MAX_HALF_LIFE_COUNT = 10
_DAY = timedelta(days=1)


def read_suv_factor(files: Sequence[DicomFile]) -> float:
    """Return the factor from the rescaled values of the PET `files` to SUV. Raise GumpError if a tag is unusable."""
    with open_dicom(files[0], stop_before_pixels=True) as header:
        units, suv_type = header.get("Units") or "missing", header.get("SUVType") or "BW"
        if units == "GML" and suv_type == "BW":
            return 1
        try:
            if units == "CNTS" and _PHILIPS_SUV_FACTOR_TAG in header:
                factor = float(header[_PHILIPS_SUV_FACTOR_TAG].value)
                if factor > 0:
                    return factor
            if units == "BQML":
                return 1000 * _get_quantity(header, "PatientWeight") / _compute_decayed_dose_bq(header, files)
        except TypeError, ValueError:
            raise GumpError(f"its Units are {units}, and its dose, weight or times cannot be parsed") from None
        raise GumpError(f"its Units are {units}" + f" with SUVType {suv_type}" * (units == "GML"))


def _create_tag_error(keyword: str) -> GumpError:
    return GumpError(f"its Units are BQML, and {keyword} is missing or unusable")


def _get_quantity(dataset: Any, keyword: str) -> float:
    low, high = _VALID_RANGES[keyword]
    value = float(dataset.get(keyword) or 0)
    if not low <= value <= high:
        raise _create_tag_error(keyword)
    return value


def _parse_time(header: Any, prefix: str) -> datetime | None:
    """Parse the tags `prefix` + Date and Time. An anonymizer may have removed the date."""
    from pydicom.valuerep import DA, TM

    time = TM(header.get(f"{prefix}Time") or "")
    date = DA(header.get(f"{prefix}Date") or header.get("SeriesDate") or header.get("StudyDate") or "19000101")
    return datetime.combine(date, time) if date and time is not None else None


def _read_scan_start(header: Any, files: Sequence[DicomFile]) -> datetime:
    """Return the time of decay correction: SeriesTime, unless postprocessing moved it past the acquisition."""
    times = [_parse_time(header, "Series")]
    for file in files:
        with open_dicom(file, stop_before_pixels=True) as slice_header:
            times.append(_parse_time(slice_header, "Acquisition"))
    if not any(times):
        raise _create_tag_error("SeriesTime")
    return min(filter(None, times))


def _compute_decayed_dose_bq(header: Any, files: Sequence[DicomFile]) -> float:
    from pydicom.valuerep import DT, TM

    drug: Any = next(iterate_items(header, "RadiopharmaceuticalInformationSequence"), {})
    dose_bq, correction = _get_quantity(drug, "RadionuclideTotalDose"), header.get("DecayCorrection")
    if correction == "ADMIN":
        return dose_bq
    if correction != "START":
        raise _create_tag_error("DecayCorrection")
    half_life = timedelta(seconds=_get_quantity(drug, "RadionuclideHalfLife"))
    scan_start, delays = _read_scan_start(header, files), []
    injection = DT(drug.get("RadiopharmaceuticalStartDateTime") or "")
    if injection:
        delays.append(scan_start - datetime.combine(injection.date(), injection.time()))
    time = TM(drug.get("RadiopharmaceuticalStartTime") or "") or (injection.time() if injection else None)
    if time is not None and half_life < _DAY:  # Dates can be shifted, but such a tracer is imaged within a day.
        delays.append((scan_start - datetime.combine(scan_start.date(), time)) % _DAY)
    for delay in delays:
        if 0 <= delay / half_life <= _MAX_HALF_LIFE_COUNT:
            return dose_bq * 0.5 ** (delay / half_life)
    raise _create_tag_error("RadiopharmaceuticalStartTime")
