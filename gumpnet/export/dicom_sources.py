"""Code shared by DICOM SEG and RTSTRUCT export: source headers, series identifiers and anatomical codes."""

import re
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import highdicom
import pydicom
from pydicom.sr.coding import Code

import gumpnet
from gumpnet.data.codes import get_code_and_laterality
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.export.dicom_conformance import repair_copied_tags, repair_geometry_tags, truncate_text
from gumpnet.export.provenance import Provenance
from gumpnet.imaging.dicom.headers import open_dicom
from gumpnet.imaging.dicom.volume import SeriesGeometry

_REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SOPInstanceUID")
_MAX_NAME_BYTES = 64
_CATEGORIES = {
    "anatomy": Code("91723000", "SCT", "Anatomical Structure"),
    "abnormal": Code("49755003", "SCT", "Morphologically Abnormal Structure"),
    "tissue": Code("85756007", "SCT", "Tissue"),
    "substance": Code("91720002", "SCT", "Body Substance"),
    "object": Code("260787004", "SCT", "Physical object"),
}
_LATERALITY_CODES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}


def read_source_headers(geometry: SeriesGeometry, labels: Labels, provenance: Provenance) -> list[pydicom.Dataset]:
    """Read one header per file of `geometry`, and make the tags that highdicom copies or compares valid and equal.

    The first header gets a character set that can also encode `labels` and the codes in `provenance`.
    """
    headers: list[pydicom.Dataset] = []
    for file in geometry.files:
        with open_dicom(file, stop_before_pixels=True) as header:
            if missing := [keyword for keyword in _REQUIRED_UIDS if not header.get(keyword)]:
                raise GumpError(f"it has no {missing[0]}, which references require. Export it again with its UIDs.")
            repair_geometry_tags(header)
        for keyword in ("ImageOrientationPatient", "PixelSpacing"):
            if headers and keyword in header and keyword in headers[0]:
                header[keyword] = headers[0][keyword]
        headers.append(header)
    code_texts = [text for code in provenance.codes.values() for text in (code.value, code.scheme, code.meaning)]
    repair_copied_tags(headers[0], [*labels.names, *code_texts])
    return headers


@contextmanager
def reject_invalid_tags(object_type: str, option: str) -> Generator[None]:
    """Convert errors from invalid tags into a GumpError that names `object_type` and the CLI `option`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Warnings can contain tag values.
        try:
            yield
        except (AttributeError, KeyError, ValueError, TypeError) as error:
            raise GumpError(
                f"its tags violate the DICOM standard, so no {object_type} can reference it ({type(error).__name__}). "
                f"Export it again, or omit {option}."
            ) from None


def build_series_arguments(source: pydicom.Dataset, number_offset: int, description: str) -> dict[str, Any]:
    """Return highdicom's arguments for a new series, numbered `number_offset` above that of `source`."""
    return {
        "series_instance_uid": highdicom.UID(),
        "series_number": number_offset + abs(int(source.get("SeriesNumber") or 0)) % 10**9,
        "sop_instance_uid": highdicom.UID(),
        "instance_number": 1,
        "manufacturer": "gumpnet",
        "manufacturer_model_name": "gumpnet",
        "software_versions": gumpnet.__version__,
        "device_serial_number": "0",
        "series_description": f"gumpnet {description}, for research only",
        "specific_character_set": source.SpecificCharacterSet,
    }


def to_dicom_name(name: str) -> str:
    """Truncate `name` to 64 bytes and replace control characters and backslashes, which separate DICOM values."""
    return truncate_text(re.sub(r"[\\\x00-\x1f\x7f]", " ", name), _MAX_NAME_BYTES)


def get_category_and_type(
    name: str, provenance: Provenance
) -> tuple[highdicom.sr.CodedConcept, highdicom.sr.CodedConcept]:
    """Return the coded category and type of the class `name`. Without a code, both are "Anatomical Structure"."""
    code, laterality = get_code_and_laterality(name, provenance.codes)
    category = _CATEGORIES[code.category if code else "anatomy"]
    property_type = highdicom.seg.SegmentedPropertyType(
        Code(code.value, code.scheme, to_dicom_name(code.meaning)) if code else category,
        modifiers=[_LATERALITY_CODES[laterality]] if laterality else None,
    )
    return highdicom.sr.CodedConcept.from_code(category), property_type


def get_algorithm_type(provenance: Provenance) -> str:
    """Return the DICOM algorithm type that corresponds to `provenance`."""
    if provenance.made_by is None:
        return "MANUAL"
    return "AUTOMATIC" if provenance.status == "draft" else "SEMIAUTOMATIC"
