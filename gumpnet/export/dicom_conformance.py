"""Make the tags of a source image conform to the standard, before they are copied to a new DICOM object."""

import math
import re
from collections.abc import Iterable
from typing import Any

import pydicom
from pydicom import charset, config, datadict, valuerep
from pydicom.multival import MultiValue

from gumpnet.imaging.dicom.headers import iterate_items

_UTF_8 = "ISO_IR 192"
_MAX_TEXT_BYTES = {"SH": 16, "LO": 64, "PN": 64, "ST": 1024, "LT": 10240, "UC": 2**32, "UT": 2**32}
_MULTILINE_VRS = ("ST", "LT", "UT")
_YES_NO = ("YES", "NO")
_ENUMERATED_VALUES: dict[str, tuple[str | int, ...]] = {
    "PatientSex": ("M", "F", "O"),
    "PatientSexNeutered": ("ALTERED", "UNALTERED"),
    "PatientIdentityRemoved": _YES_NO,
    "QualityControlSubject": _YES_NO,
    "SmokingStatus": (*_YES_NO, "UNKNOWN"),
    "PregnancyStatus": (1, 2, 3, 4),
    "LossyImageCompression": ("00", "01"),
}
# The standard requires these tags but allows empty values. Anonymizers often delete them.
_TYPE_2_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
# Groups of tags that are present together, matched by keyword. Each has alternatives of tags that need a value,
# without which the group is omitted, and tags that may be empty.
_CONDITIONAL_GROUPS: tuple[tuple[str, tuple[tuple[str, ...], ...], tuple[str, ...]], ...] = (
    (
        r"(IssuerOf|Other)?ClinicalTrial(Sponsor|Protocol|Site|Subject).*",
        tuple(
            ("ClinicalTrialSponsorName", "ClinicalTrialProtocolID", subject)
            for subject in ("ClinicalTrialSubjectID", "ClinicalTrialSubjectReadingID")
        ),
        ("ClinicalTrialProtocolName", "ClinicalTrialSiteID", "ClinicalTrialSiteName"),
    ),
    (
        r"ClinicalTrialProtocolEthicsCommittee.*",
        (("ClinicalTrialProtocolEthicsCommitteeName", "ClinicalTrialProtocolEthicsCommitteeApprovalNumber"),),
        (),
    ),
    (
        r"LongitudinalTemporal(Offset|Event).*",
        (("LongitudinalTemporalOffsetFromEvent", "LongitudinalTemporalEventType"),),
        (),
    ),
    (
        r"(IssuerOf|ConsentFor)?ClinicalTrial(TimePoint|Use).*|LongitudinalTemporalOffset.*",
        ((),),
        ("ClinicalTrialTimePointID",),
    ),
    (
        r"Patient.*AlternativeCalendar",
        tuple(
            ("PatientAlternativeCalendar", f"Patient{event}DateInAlternativeCalendar") for event in ("Birth", "Death")
        ),
        (),
    ),
    (r"Container.*|Specimen.*|(IssuerOfThe|Alternate)ContainerIdentifierSequence", (), ()),
    (r"ResponsiblePerson(Role)?", (("ResponsiblePerson", "ResponsiblePersonRole"),), ()),
    (
        r"Patient(Species|Breed).*|BreedRegistrationSequence|Strain.*",
        (("PatientSpeciesDescription",), ("PatientSpeciesCodeSequence",)),
        (
            *("PatientBreedDescription", "PatientBreedCodeSequence", "BreedRegistrationSequence"),
            *("ResponsiblePerson", "ResponsibleOrganization", "PatientSexNeutered"),
        ),
    ),
)
# The alternatives of tags that need a value in the items of a sequence, matched by its keyword. Other sequences
# cannot be validated, and are omitted.
_REQUIRED_ITEM_KEYWORDS = {
    r".*CodeSequence": (
        ("CodeValue", "CodingSchemeDesignator", "CodeMeaning"),
        ("LongCodeValue", "CodingSchemeDesignator", "CodeMeaning"),
        ("URNCodeValue", "CodeMeaning"),
    ),
    r"Referenced(Study|Patient|SOP)Sequence": (("ReferencedSOPClassUID", "ReferencedSOPInstanceUID"),),
    r"IssuerOfPatientIDQualifiersSequence": (("UniversalEntityID", "UniversalEntityIDType"), ("IdentifierTypeCode",)),
    r"BreedRegistrationSequence": (("BreedRegistrationNumber", "BreedRegistryCodeSequence"),),
    r"StrainStockSequence": (("StrainStockNumber", "StrainSource", "StrainSourceRegistryCodeSequence"),),
    r"GeneticModificationsSequence": (("GeneticModificationsDescription", "GeneticModificationsNomenclature"),),
    r"OtherPatientIDsSequence": (("PatientID", "TypeOfPatientID"),),
    r"(SourcePatientGroup|GroupOfPatients)IdentificationSequence": (("PatientID",),),
    r".*Physician.*IdentificationSequence": (
        ("PersonIdentificationCodeSequence", "InstitutionName"),
        ("PersonIdentificationCodeSequence", "InstitutionCodeSequence"),
    ),
    r"IssuerOf(Accession|Admission|ServiceEpisode).*": (
        ("LocalNamespaceEntityID",),
        ("UniversalEntityID", "UniversalEntityIDType"),
    ),
}
_SINGLE_ITEM_PATTERN = (
    r"IssuerOf.*|(RequestingService|PatientSpecies|Institution)CodeSequence|ReferencedPatientSequence|"
    r"(ReferringPhysician|SourcePatientGroup)IdentificationSequence|(StrainStock|GeneticModifications)Sequence"
)
_GEOMETRY_KEYWORDS = {
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
}
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
# References must match the source, even if its UIDs are invalid. highdicom reads the other tags but copies none.
_UNCHANGED_KEYWORDS = (
    *("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID", "SOPInstanceUID", "SOPClassUID"),
    *("SpecificCharacterSet", "DimensionOrganizationSequence", "DimensionIndexSequence", *_FUNCTIONAL_GROUPS),
)


def truncate_text(text: str, max_bytes: int, encoding: str = "utf-8") -> str:
    """Truncate `text` after the last whole character within `max_bytes` in `encoding`."""
    return text.encode(encoding, errors="replace")[:max_bytes].decode(encoding, errors="ignore")


def repair_geometry_tags(header: pydicom.Dataset) -> None:
    """Round the positions, directions and spacings in `header` to the 16 characters of a decimal string."""
    for group, keywords in _GEOMETRY_KEYWORDS.items():
        for dataset in (header, *(item for name in _FUNCTIONAL_GROUPS for item in iterate_items(header, name, group))):
            for keyword in filter(dataset.__contains__, keywords):
                _repair_element(dataset, keyword, "ascii")


def repair_copied_tags(header: pydicom.Dataset, new_texts: Iterable[str]) -> None:
    """Repair or remove each invalid tag of `header`, and set the character set of an object that adds `new_texts`."""
    character_set = _choose_character_set(header, new_texts)
    for tag in list(header.keys()):
        if datadict.keyword_for_tag(tag) not in _UNCHANGED_KEYWORDS:
            _repair_element(header, tag, charset.python_encoding[character_set])
    header.SpecificCharacterSet = character_set
    empty_keywords = list(_TYPE_2_KEYWORDS)
    for pattern, alternatives, type_2_keywords in _CONDITIONAL_GROUPS:
        if keywords := [keyword for keyword in header.dir() if re.fullmatch(pattern, keyword)]:
            if _has_required_values(header, alternatives):
                empty_keywords += type_2_keywords
            else:
                for keyword in keywords:
                    delattr(header, keyword)
    for keyword in (keyword for keyword in empty_keywords if keyword not in header):
        header.add_new(keyword, datadict.dictionary_VR(keyword), None)
    methods = (("DeidentificationMethod",), ("DeidentificationMethodCodeSequence",))
    if header.get("PatientIdentityRemoved") == "YES" and not _has_required_values(header, methods):
        header.DeidentificationMethod = "Not stated in the source"


def _has_required_values(dataset: pydicom.Dataset, alternatives: Iterable[Iterable[str]]) -> bool:
    return any(all(k in dataset and not dataset[k].is_empty for k in keywords) for keywords in alternatives)


def _decode_element(dataset: pydicom.Dataset, tag: Any) -> Any:
    """Return the element `tag` of `dataset`, or None if it is private, unknown or cannot be parsed."""
    try:
        return dataset[tag] if datadict.dictionary_has_tag(tag) else None
    except Exception:  # pydicom has no single error type for a malformed value.
        return None


def _list_values(element: Any) -> list[Any]:
    return (
        []
        if element.is_empty
        else list(element.value)
        if isinstance(element.value, MultiValue | list)
        else [element.value]
    )


def _choose_character_set(header: pydicom.Dataset, new_texts: Iterable[str]) -> str:
    """Return UTF-8, unless only the source's single-byte character set keeps its texts, such as a name, complete."""
    source = str(header.get("SpecificCharacterSet"))
    encoding = charset.python_encoding.get(source, "")
    if not (source.startswith("ISO_IR") and encoding.startswith(("latin", "iso8859", "iso_ir"))):
        return _UTF_8
    elements = filter(None, (_decode_element(header, tag) for tag in list(header.keys())))
    texts = [(str(v), _MAX_TEXT_BYTES[e.VR]) for e in elements if e.VR in _MAX_TEXT_BYTES for v in _list_values(e)]
    is_too_long = any(len(text) <= max_bytes < len(text.encode()) for text, max_bytes in texts)
    is_encodable = all(text.encode(encoding, errors="replace").decode(encoding) == text for text in new_texts)
    return source if is_too_long and is_encodable else _UTF_8


def _repair_element(dataset: pydicom.Dataset, tag: Any, encoding: str) -> None:
    """Replace the element `tag` of `dataset` with a valid one, or remove it if it has no valid value."""
    element = _decode_element(dataset, tag)
    del dataset[tag]
    if element is None or element.VR not in datadict.dictionary_VR(tag).split(" or "):
        return
    if element.VR == "SQ":
        if items := [item for item in element.value if _repair_item(item, element.keyword, encoding)]:
            dataset.add_new(tag, "SQ", items[:1] if re.fullmatch(_SINGLE_ITEM_PATTERN, element.keyword) else items)
        return
    values = _list_values(element)
    if values[1:] and datadict.dictionary_VM(tag) == "1":  # A backslash in a text separates values.
        values = [" ".join(map(str, values))] if element.VR in _MAX_TEXT_BYTES else []
    try:
        values = [_repair_value(value, element.VR, element.keyword, encoding) for value in values]
    except TypeError, ValueError, OverflowError:
        return
    if any(value != "" for value in values):
        dataset.add_new(tag, element.VR, values if values[1:] else values[0])


def _repair_item(item: pydicom.Dataset, sequence_keyword: str, encoding: str) -> bool:
    """Repair the elements of `item`, and return whether it is known to be complete."""
    for tag in list(item.keys()):
        _repair_element(item, tag, encoding)
    return any(
        re.fullmatch(pattern, sequence_keyword) and _has_required_values(item, alternatives)
        for pattern, alternatives in _REQUIRED_ITEM_KEYWORDS.items()
    )


def _repair_value(value: Any, vr: str, keyword: str, encoding: str) -> Any:
    """Return `value` in a form that is valid for `vr`. Raise ValueError if that would change its meaning."""
    if vr in _MAX_TEXT_BYTES:
        control_pattern = r"[\x00-\x09\x0b\x0e-\x1f\x7f-\x9f]" if vr in _MULTILINE_VRS else r"[\x00-\x1f\x7f-\x9f]"
        text = re.sub(control_pattern, " ", str(value)).rstrip()
        if vr == "PN":
            text = "=".join("^".join(group.split("^")[:5]) for group in text.split("=")[:3])
        value = truncate_text(text, _MAX_TEXT_BYTES[vr], encoding)
        if value != text and keyword.endswith(("ID", "Number", "CodeValue")):
            raise ValueError(f"A truncated {keyword} could identify something else.")
        return value
    if vr == "DS":
        if not math.isfinite(float(value)):
            raise ValueError(f"{keyword} is not finite.")
        return str(value) if valuerep.is_valid_ds(str(value)) else valuerep.format_number_as_ds(float(value))
    if vr in ("DA", "TM", "DT"):
        value = re.sub({"DA": "[-./]", "TM": ":", "DT": " "}[vr], "", str(value))  # Legacy separators.
        getattr(valuerep, vr)(value)
    elif vr in ("CS", "IS"):
        value = str(value).upper()
    valuerep.validate_value(vr, value, config.RAISE)
    if value not in _ENUMERATED_VALUES.get(keyword, (value,)):
        raise ValueError(f"{keyword} is not one of its enumerated values.")
    return value
