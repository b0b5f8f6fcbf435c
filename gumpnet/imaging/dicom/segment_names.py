"""Give each segment of a DICOM SEG or structure set a distinct name."""

from typing import Any

from gumpnet.imaging.dicom.headers import iterate_items
from gumpnet.imaging.dicom.stacks import group_by
from gumpnet.imaging.dicom.structure_sets import list_closed_contours

# The coded properties that can distinguish segments with one label, starting with those that hold the laterality.
_CODE_PATHS = (
    ("SegmentedPropertyTypeCodeSequence", "SegmentedPropertyTypeModifierCodeSequence"),
    ("AnatomicRegionSequence", "AnatomicRegionModifierSequence"),
    ("RTROIIdentificationCodeSequence", "SegmentedPropertyTypeModifierCodeSequence"),
    ("SegmentedPropertyTypeCodeSequence",),
    ("AnatomicRegionSequence",),
    ("RTROIIdentificationCodeSequence",),
)


def get_names_by_number(header: Any) -> dict[int, str]:
    """Map the segment or ROI numbers of `header` to names. A repeated name is extended with a code or a number."""
    if header.Modality == "SEG":
        descriptions = {int(s.SegmentNumber): s for s in header.SegmentSequence if s.SegmentNumber}
        labels = {number: segment.get("SegmentLabel") for number, segment in descriptions.items()}
    else:
        descriptions = {o.get("ReferencedROINumber"): o for o in iterate_items(header, "RTROIObservationsSequence")}
        labels = {int(roi.ROINumber): roi.get("ROIName") for roi in header.StructureSetROISequence}
    names = {number: str(label or f"unnamed {number}") for number, label in labels.items()}
    repeated = [group for group in group_by(names, lambda number: names[number].strip().casefold()) if group[1:]]
    nonempty = list_closed_contours(header) if repeated and header.Modality != "SEG" else names.copy()
    for group in repeated:
        # An unused ROI of a template is no reason to rename the one that was contoured.
        numbers = [number for number in group if number in nonempty] or group[:1]
        for number in set(group) - set(numbers):
            del names[number]
        if numbers[1:]:
            suffixes = _create_distinct_suffixes([descriptions.get(number, {}) for number in numbers])
            for number, suffix in zip(numbers, suffixes, strict=True):
                name = f"{names[number]} {suffix}"
                names[number] = f"{name} #{number}" if name in labels.values() else name
    return names


def _create_distinct_suffixes(descriptions: list[Any]) -> list[str]:
    """Return the first coded property that varies among `descriptions`, numbered where it is repeated or missing."""
    properties = (
        [" ".join(str(code.get("CodeMeaning") or "").lower() for code in iterate_items(d, *path)) for d in descriptions]
        for path in _CODE_PATHS
    )
    suffixes = next((meanings for meanings in properties if len(set(meanings)) > 1), [""] * len(descriptions))
    for group in group_by(range(len(suffixes)), suffixes.__getitem__):
        for ordinal, index in enumerate(group if group[1:] or not suffixes[group[0]] else [], 1):
            suffixes[index] = f"{suffixes[index]} #{ordinal}".strip()
    return suffixes
