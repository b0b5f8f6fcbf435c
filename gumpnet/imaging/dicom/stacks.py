"""Group slices into volumes. A series can contain several stacks, and a stack can span several series."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.imaging.dicom.repetitions import (
    Slices,
    group_by_position,
    split_by_rank,
    split_into_volumes,
)
from gumpnet.imaging.dicom.slices import DIMENSION_NAMES, DicomSlice, read_frames

_PATIENT_DIMENSION = "patient"
_VOLUME_DIMENSION = "volume"
_SUFFIX_ORDER = (_PATIENT_DIMENSION, *DIMENSION_NAMES, _VOLUME_DIMENSION)
_NamedStack = tuple[list[tuple[str, str]], Slices]
"""A stack, after each dimension that distinguishes it and its name in that dimension."""


@dataclass
class Stacks:
    """The stacks of one series, and the skipped slices with their reasons."""

    by_suffix: list[tuple[str, Slices]] = field(default_factory=list)
    """Each stack with the name suffix that distinguishes it, which is empty for a single stack."""
    skipped: list[tuple[DicomSlice, str]] = field(default_factory=list)


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group `items` by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _compute_heights_mm(slices: Slices, reference: DicomSlice) -> np.ndarray:
    return np.sort(np.array([s.position_lps_mm for s in slices]) @ reference.normal)


def _get_layout_key(dicom_slice: DicomSlice) -> Hashable:
    geometry = np.round([*dicom_slice.row_and_column_directions.ravel(), *np.log(dicom_slice.pixel_spacing_mm)], 2)
    return dicom_slice.series.patient_hash, dicom_slice.series.modality, dicom_slice.shape, *geometry.tolist()


def group_into_series(slices: Slices) -> list[Slices]:
    """Group `slices` by series UID, and rejoin those to which an anonymizer gave a separate series or study."""
    groups = group_by(slices, lambda s: (s.series.uid or s.file.parent, s.series.number, s.series.modality))
    series, singletons = [group for group in groups if group[1:]], [group[0] for group in groups if not group[1:]]
    slice_counts = Counter((s.series.study_uid, s.series.number) for s in singletons)

    def get_study_key(dicom_slice: DicomSlice) -> Hashable:
        study, number = dicom_slice.series.study_uid, dicom_slice.series.number
        return (
            _get_layout_key(dicom_slice),
            study or dicom_slice.file.parent,
            number if slice_counts[study, number] > 1 else None,
        )

    groups = group_by(singletons, get_study_key)
    series, singletons = (
        series + [group for group in groups if group[1:]],
        [group[0] for group in groups if not group[1:]],
    )
    for group in group_by(singletons, lambda s: (_get_layout_key(s), s.file.parent)):
        gaps_mm = np.diff(_compute_heights_mm(group, group[0]))
        is_stack = (
            len(group) > 2
            and np.median(np.abs(gaps_mm - np.median(gaps_mm))) < group[0].position_tolerance_mm < gaps_mm.max()
        )
        series += [group] if is_stack else [[s] for s in group]
    return series


def split_into_stacks(series: Slices) -> Stacks:
    """Split `series` into stacks by orientation, patient and other tags, skipping duplicates and outliers."""
    result = Stacks()
    planes = _group_by_direction(series)
    stacks = []
    for number, plane in enumerate(planes, 1):
        prefix = f"_plane{number}" * (sum(len(p) > 1 for p in planes) > 1)
        for names, stack in _split_stack(plane, result):
            names.sort(key=lambda entry: _SUFFIX_ORDER.index(entry[0]))
            stacks.append((prefix + "".join(f"_{dimension}{name}" for dimension, name in names), stack))
    multislice_stacks = [(suffix, stack) for suffix, stack in stacks if stack[1:]]
    if multislice_stacks:
        result.skipped += [
            (stack[0], "it is not part of the stack of its series") for _, stack in stacks if not stack[1:]
        ]
    # Slices that all differ in direction stay together, so that reading rejects them.
    stacks = multislice_stacks or ([("", series)] if planes[1:] else stacks)
    result.by_suffix = stacks if stacks[1:] else [("", stacks[0][1])]
    return result


def _group_by_direction(slices: Slices) -> list[Slices]:
    planes: list[Slices] = []
    for dicom_slice in slices:
        plane = next((plane for plane in planes if dicom_slice.is_parallel_to(plane[0])), None)
        if plane is None:
            planes.append([dicom_slice])
        else:
            plane.append(dicom_slice)
    return planes


@lru_cache(1024)
def _get_natural_sort_key(text: str) -> tuple[tuple[int, str], ...]:
    return tuple((len(word) if word.isdecimal() else 0, word) for word in re.split(r"(\d+)", text))


def _get_dimension_value(dicom_slice: DicomSlice, dimension: str) -> str:
    return dicom_slice.series.patient_hash if dimension == _PATIENT_DIMENSION else dicom_slice.dimensions[dimension]


def _get_dimension_key(dicom_slice: DicomSlice, dimension: str) -> tuple[tuple[int, str], ...]:
    return _get_natural_sort_key(_get_dimension_value(dicom_slice, dimension))


def _split_stack(stack: Slices, result: Stacks) -> list[_NamedStack]:
    """Split the parallel slices of `stack` by the dimensions that appear in case names, and then by any other tag."""
    positions = group_by_position(stack)
    is_repeated = len(positions) < len(stack) and len(set(map(len, positions))) == 1
    slice_count = len(stack)
    for dimension in (_PATIENT_DIMENSION, *DIMENSION_NAMES):
        get_key = partial(_get_dimension_key, dimension=dimension)
        parts = split_by_rank(positions, get_key) if is_repeated else _split_overlapping(stack, get_key, result)
        if parts[1:]:
            values = [_get_dimension_value(min(part, key=get_key), dimension) for part in parts]
            return [
                ([(dimension, name), *names], volume)
                for name, part in zip(_create_distinct_names(values, dimension), parts, strict=True)
                for names, volume in _split_stack(part, result)
            ]
        stack = parts[0] if parts else stack
    stack = _remove_copies(_remove_outliers(stack, result), result)
    if len(stack) < slice_count:
        return _split_stack(stack, result)
    volumes = split_into_volumes(stack)
    if not volumes[1:]:
        return [([], stack)]
    return [
        ([(_VOLUME_DIMENSION, str(number)), *names], part)
        for number, volume in enumerate(volumes, 1)
        for names, part in _split_stack(volume, result)
    ]


def _split_overlapping(stack: Slices, get_key: Callable[[DicomSlice], Any], result: Stacks) -> list[Slices]:
    """Split `stack` by `get_key`. Parts that overlap along the normal are separate; consecutive parts are joined."""
    parts = group_by(stack, get_key)
    if not parts[1:] or _is_one_stack(stack, len(parts)):
        return [stack]
    chains: list[Slices] = []
    for part in sorted(parts, key=lambda part: get_key(part[0])):
        for chain in chains:
            part_mm, chain_mm = _compute_heights_mm(part, stack[0]), _compute_heights_mm(chain, stack[0])
            overlap_mm = min(part_mm[-1] - chain_mm[0], chain_mm[-1] - part_mm[0])
            if overlap_mm < -stack[0].position_tolerance_mm:
                chain += part
                break
            if overlap_mm < stack[0].position_tolerance_mm and part[1:] and chain[1:]:
                duplicate = min(part, key=lambda s: np.abs(chain_mm - s.position_lps_mm @ stack[0].normal).min())
                result.skipped.append((duplicate, "it repeats the slice where two acquisitions meet"))
                chain += [s for s in part if s is not duplicate]
                break
        else:
            chains.append(part)
    return chains


def _create_distinct_names(values: list[str], dimension: str) -> list[str]:
    """Name each of `values` by the words in which it differs from the others, or else by a number."""
    words = [value.split() for value in values]
    distinct_words = [
        "-".join(dict.fromkeys(w for w in group if not all(w in other for other in words))) for group in words
    ]
    names = [re.sub(r"[^A-Za-z0-9.-]", "", text)[:24] for text in distinct_words]
    if dimension != _PATIENT_DIMENSION and all(names) and len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{'' if dimension else 'type'}{number}" for number in range(1, len(names) + 1)]


def _is_one_stack(stack: Slices, part_count: int) -> bool:
    """Detect a tag with a different value for each slice, or an interleaved MR acquisition."""
    min_gap_mm = np.diff(_compute_heights_mm(stack, stack[0])).min()
    is_interleaved = stack[0].series.modality == "MR" and min_gap_mm > 0.9 * stack[0].thickness_mm
    return bool(is_interleaved or (part_count == len(stack) and min_gap_mm > stack[0].position_tolerance_mm))


def _remove_outliers(stack: Slices, result: Stacks) -> Slices:
    """Remove from `stack` each single image of another type and size."""
    type_counts = Counter(s.dimensions[""] for s in stack)
    typical = max(stack, key=lambda s: type_counts[s.dimensions[""]])
    retained = []
    for dicom_slice in stack:
        is_unique_type = type_counts[dicom_slice.dimensions[""]] == 1 < type_counts[typical.dimensions[""]]
        if is_unique_type and not dicom_slice.has_same_pixel_grid(typical):
            result.skipped.append((dicom_slice, "it is not part of the stack of its series"))
        else:
            retained.append(dicom_slice)
    return retained


def _remove_copies(stack: Slices, result: Stacks) -> Slices:
    """Remove from `stack` the copies of an instance, and all repeated positions if their pixels are equal."""
    get_frames, tolerance_mm = lru_cache(2)(read_frames), stack[0].position_tolerance_mm

    def is_copy(first: DicomSlice, second: DicomSlice) -> bool:
        try:
            is_equal = np.array_equal(get_frames(first.file)[first.frame], get_frames(second.file)[second.frame])
        except GumpError, MemoryError:
            return False
        return is_equal and (first.slope, first.intercept) == (second.slope, second.intercept)

    def get_position_key(dicom_slice: DicomSlice) -> Hashable:
        return tuple(np.round(dicom_slice.position_lps_mm / tolerance_mm))

    # Equal pixels at only some positions are no copies: the slices outside the body can be blank in every volume.
    for get_key in (get_position_key, lambda s: (get_position_key(s), s.instance_uid, s.frame)):
        groups = group_by(stack, get_key)
        if all(is_copy(other, first) for first, *others in groups for other in others):
            result.skipped += [(s, f"it is a copy of {first.file.name}") for first, *others in groups for s in others]
            return [group[0] for group in groups]
    return stack
