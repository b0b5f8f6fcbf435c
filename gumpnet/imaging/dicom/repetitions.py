"""Split a stack that repeats its slice positions into volumes.

One rule applies to every tag: it splits the stack if it ranks the slices in the same way at each position.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gumpnet.imaging.dicom.headers import open_dicom
from gumpnet.imaging.dicom.slices import DicomSlice

# Tags that increase with time. Unlike other tags, they may have different values at each position.
_ORDERING_KEYWORDS = (
    ("TriggerTime",),
    ("NominalCardiacTriggerDelayTime",),
    ("FrameReferenceTime",),
    ("FrameAcquisitionDateTime",),
    ("AcquisitionDate", "AcquisitionTime"),
    ("AcquisitionDateTime",),
    ("InstanceNumber", "frame"),
    ("ContentDate", "ContentTime"),
)
_PER_FRAME_GROUPS_TAG = 0x52009230
Slices = list[DicomSlice]
_Tags = dict[str, str]


def group_by_position(stack: Slices) -> list[Slices]:
    """Group the parallel slices of `stack` by their height along the normal."""
    heights_mm = np.array([s.position_lps_mm for s in stack]) @ stack[0].normal
    order = np.argsort(heights_mm, kind="stable")
    boundaries = np.flatnonzero(np.diff(heights_mm[order]) >= stack[0].position_tolerance_mm) + 1
    return [[stack[index] for index in indices] for indices in np.split(order, boundaries)]


def split_by_rank(positions: Sequence[Slices], get_key: Callable[[DicomSlice], Any]) -> list[Slices]:
    """Return the slices of `positions` by the rank of their key, or [] unless each position has the same ranks."""
    parts: list[Slices] = []
    for slices in positions:
        keys = list(map(get_key, slices))
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        if len(ranks) == 1 or (parts and len(ranks) != len(parts)):
            return []
        parts = parts or [[] for _ in ranks]
        for dicom_slice, key in zip(slices, keys, strict=True):
            parts[ranks[key]].append(dicom_slice)
    return parts if all(len(part) % len(positions) == 0 for part in parts) else []


def split_into_volumes(stack: Slices) -> list[Slices]:
    """Split `stack` by all tags of its headers, private ones included. Return the volumes in order of acquisition."""
    if len(group_by_position(stack)) == len(stack):
        return [stack]
    tags = _read_tags(stack)
    volumes = list(_split_recursively(stack, tags))
    return sorted(
        volumes, key=lambda volume: [min(_get_numbers(tags[s], k) for s in volume) for k in _ORDERING_KEYWORDS]
    )


def _split_recursively(stack: Slices, tags: dict[DicomSlice, _Tags]) -> Iterator[Slices]:
    positions = group_by_position(stack)
    parts = next(filter(None, _iterate_splits(positions, tags)), None) if len(positions) < len(stack) else None
    if parts is None:
        yield stack
    for part in parts or ():
        yield from _split_recursively(part, tags)


def _iterate_splits(positions: list[Slices], tags: dict[DicomSlice, _Tags]) -> Iterator[list[Slices]]:
    """Yield the result of each candidate tag: first those with one value for each volume, then the ordering tags."""
    repeated = [slices for slices in positions if slices[1:]]
    fullest = max(positions, key=len)
    # At a single position, any tag that differs between files, such as a UID, would seem to define volumes.
    for name in dict.fromkeys(name for s in fullest for name in tags[s]) if repeated[1:] else ():
        counts = Counter(tags[s].get(name) for s in fullest)
        # A position may lack some values, as in an aborted acquisition, but may not have others.
        if len(counts) > 1 and all(Counter(tags[s].get(name) for s in slices) <= counts for slices in positions):
            yield [[s for slices in positions for s in slices if tags[s].get(name) == value] for value in counts]
    if all(len(slices) == len(fullest) for slices in positions):
        for keywords in _ORDERING_KEYWORDS:
            keys = {s: _get_numbers(tags[s], keywords) for slices in positions for s in slices}
            parts = split_by_rank(positions, keys.__getitem__)
            yield parts if len(parts) == len(fullest) else []


def _get_numbers(tags: _Tags, keywords: Sequence[str]) -> tuple[float, ...]:
    """Return the values of `keywords`, with 0 for a missing one, or () if one is not a number."""
    try:
        return tuple(float(tags.get(keyword) or 0) for keyword in keywords)
    except ValueError:
        return ()


def _read_tags(stack: Slices) -> dict[DicomSlice, _Tags]:
    slices_by_file: dict[Any, Slices] = {}
    for dicom_slice in stack:
        slices_by_file.setdefault(dicom_slice.file, []).append(dicom_slice)
    tags = {}
    for file, slices in slices_by_file.items():
        with open_dicom(file, stop_before_pixels=True) as header:
            shared, per_frame = _collect_values(header), header.get("PerFrameFunctionalGroupsSequence")
            for s in slices:
                tags[s] = shared | (_collect_values(per_frame[s.frame]) if per_frame else {}) | {"frame": str(s.frame)}
    return tags


def _collect_values(dataset: Any) -> _Tags:
    """Return the values in `dataset` and in the first item of each sequence, by keyword or private tag."""
    tags = {}
    for tag in dataset.keys() - {_PER_FRAME_GROUPS_TAG}:
        with suppress(Exception):  # pydicom has no single error type for a malformed value.
            element = dataset[tag]
            if element.VR != "SQ":
                tags[element.keyword or str(tag)] = str(element.value)
            elif element.value:
                tags |= _collect_values(element.value[0])
    return dict(sorted(tags.items()))
