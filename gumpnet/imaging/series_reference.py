"""The identity of the DICOM series that a grid was read from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class SeriesReference:
    """The properties of a grid's DICOM series that are needed to read a SEG or a structure set."""

    series_uids: frozenset[str]
    """One UID, unless an anonymizer gave each slice its own."""
    instance_uids: frozenset[str]
    frame_uid: str
    patient_hash: str
    slice_heights: np.ndarray | None
    """The fractional plane index of each slice, or None if the slices are evenly spaced."""
