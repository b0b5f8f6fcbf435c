"""Open a DICOM file, and look up the tags of its frames."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from gumpnet.files import hash_values
from gumpnet.imaging.dicom.files import DicomFile


@contextmanager
def open_dicom(file: DicomFile, **options: Any) -> Generator[Any]:
    """Yield the dataset of `file`, with warnings suppressed. `options` are passed to `pydicom.dcmread`."""
    import pydicom

    with file.open("rb") as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pydicom's warnings quote tag values, which can name the patient.
        yield pydicom.dcmread(stream, force=True, **options)


def create_frame_tag_getter(header: Any, frame: int) -> Callable[..., Any]:
    """Return a function that looks up a tag for `frame` of `header`: per frame, then shared, then at the top level."""
    per_frame, shared = header.get("PerFrameFunctionalGroupsSequence"), header.get("SharedFunctionalGroupsSequence")
    functional_groups = [sequence[index] for sequence, index in ((per_frame, frame), (shared, 0)) if sequence]

    def get_tag(group: str, keyword: str, default: Any = None) -> Any:
        datasets = [items[0] for groups in functional_groups if group and (items := groups.get(group))]
        values = (dataset.get(keyword) for dataset in (*datasets, header))
        return next((tag_value for tag_value in values if tag_value is not None), default)

    return get_tag


def iterate_items(dataset: Any, *sequence_keywords: str) -> Iterator[Any]:
    """Yield the items at the end of the path `sequence_keywords` in `dataset`. A missing sequence has none."""
    if not sequence_keywords:
        yield dataset
        return
    for item in dataset.get(sequence_keywords[0]) or ():
        yield from iterate_items(item, *sequence_keywords[1:])


def hash_patient_id(header: Any) -> str:
    """Return a hash of the PatientID in `header`."""
    return hash_values(str(header.get("PatientID") or ""))
