"""Codes from a controlled terminology, by which a PACS identifies a class regardless of its name."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from gumpnet.data.labels import Laterality, parse_laterality
from gumpnet.files import Record

Category = Literal["anatomy", "abnormal", "tissue", "substance", "object"]
_DICOM_TEXT = r"^[^\\\x00-\x1f]+$"


class AnatomicalCode(Record):
    """A DICOM coded concept for a class, with the category of its segment."""

    value: Annotated[str, Field(max_length=64, pattern=_DICOM_TEXT, coerce_numbers_to_str=True)]
    meaning: Annotated[str, Field(max_length=64, pattern=_DICOM_TEXT)]
    scheme: Annotated[str, Field(max_length=16, pattern=_DICOM_TEXT)] = "SCT"
    category: Category = "anatomy"


# From DICOM's context group 7151.
_BUNDLED_CODES = {
    "sacrum": AnatomicalCode(value="54735007", meaning="Sacrum"),
    "hip": AnatomicalCode(value="29836001", meaning="Hip"),
    "femur": AnatomicalCode(value="71341001", meaning="Femur"),
    "lumbar spine": AnatomicalCode(value="122496007", meaning="Lumbar spine"),
}


def get_code_and_laterality(
    name: str, codes: Mapping[str, AnatomicalCode]
) -> tuple[AnatomicalCode | None, Laterality | None]:
    """Return the code of the class `name`, from `codes` or the bundled ones, and the laterality in `name`.

    The laterality is None if the code already implies one, as that of the left ventricle does.
    """
    laterality, structure = parse_laterality(name)
    code = codes.get(name) or _BUNDLED_CODES.get(structure)
    return code, laterality if code and not parse_laterality(code.meaning)[0] else None
