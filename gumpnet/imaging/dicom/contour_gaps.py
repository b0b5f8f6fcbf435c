"""Interpolate a structure that is contoured only on every second, third or nth slice."""

from dataclasses import replace
from typing import Any

import numpy as np

from gumpnet.imaging.dicom.sections import Section, SectionStack

# Contours that are further apart belong to separate objects.
_MAX_GAP_MM = 30.0
# Successive steps between contoured slices are one pattern if they differ by at most this factor.
_MAX_STEP_RATIO = 2.5
# A structure on only two slices shows no pattern.
_MAX_SINGLE_STEP = 3


def interpolate_gaps(stack: SectionStack, spacing_mm: np.ndarray) -> tuple[SectionStack, list[int], list[int]]:
    """Fill the slices that the contours of `stack` skip. `spacing_mm` is the unit of its rows, columns and heights.

    Return the new stack, the indices of the interpolated slices, and those of the short gaps that stay empty.
    """
    sections = sorted(stack.sections, key=lambda entry: entry[0])
    indices = np.array([index for index, _ in sections])
    steps, heights_mm = np.diff(indices), stack.slices.to_heights(indices) * spacing_mm[2]
    interpolated: list[tuple[int, Section]] = []
    empty_indices: list[int] = []
    for gap in np.flatnonzero((steps > 1) & (np.diff(heights_mm) <= _MAX_GAP_MM + 0.1)).tolist():
        (_, below), (_, above) = sections[gap : gap + 2]
        gap_indices = np.arange(indices[gap] + 1, indices[gap + 1])
        if _is_periodic_gap(steps, gap) and (below.get_overlap(above) & above.get_overlap(below)).any():
            weights = np.interp(stack.slices.to_heights(gap_indices) * spacing_mm[2], heights_mm[gap : gap + 2], [0, 1])
            interpolated += zip(
                gap_indices.tolist(), _interpolate_sections(below, above, weights, spacing_mm[:2]), strict=True
            )
        else:
            empty_indices += gap_indices.tolist()
    return replace(stack, sections=sections + interpolated), [index for index, _ in interpolated], empty_indices


def _is_periodic_gap(steps: np.ndarray, gap: int) -> bool:
    """Return whether an adjacent step skips about as many slices. Densely contoured parts are separate objects."""
    if len(steps) == 1:
        return bool(steps[gap] <= _MAX_SINGLE_STEP)
    adjacent = np.r_[steps[max(gap - 1, 0) : gap], steps[gap + 1 : gap + 2]]
    ratios = np.maximum(adjacent / steps[gap], steps[gap] / adjacent)
    return bool(((adjacent > 1) & (ratios <= _MAX_STEP_RATIO)).any())


def _interpolate_sections(below: Section, above: Section, weights: np.ndarray, spacing_mm: np.ndarray) -> list[Section]:
    """Interpolate the signed distances of each overlapping group of components, with `weights` for `above`."""
    from scipy import ndimage

    ends = [Section.create_enclosing([below, above]) for _ in range(2)]
    for end, section in zip(ends, (below, above), strict=True):
        end.get_overlap(section)[...] = section.binary_mask
    component_ids, _ = ndimage.label(ends[0].binary_mask | ends[1].binary_mask)
    blends = np.zeros((len(weights), *component_ids.shape), bool)
    for component_id, extent in enumerate(ndimage.find_objects(component_ids), 1):
        component = component_ids[extent] == component_id
        masks = [end.binary_mask[extent] & component for end in ends]
        distances = np.array([_compute_signed_distances(mask, spacing_mm)[component] for mask in masks])
        radii = np.sqrt(list(map(np.count_nonzero, masks)))
        for blend, weight in zip(blends, weights, strict=True):
            # A threshold of 0 would shrink thin and oblique parts, so interpolate the size as that of a cone.
            area = round(np.dot([1 - weight, weight], radii) ** 2)
            ranks = np.argsort(np.dot([1 - weight, weight], distances), kind="stable")
            blend[extent][tuple(np.argwhere(component)[ranks[:area]].T)] = True
    return [Section(ends[0].start, blend) for blend in blends]


def _compute_signed_distances(binary_mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    if not binary_mask.any():
        return np.zeros(binary_mask.shape)
    padded = np.pad(binary_mask, 1)
    outside: Any = ndimage.distance_transform_edt(~padded, spacing_mm)
    inside: Any = ndimage.distance_transform_edt(padded, spacing_mm)
    return (outside - inside)[1:-1, 1:-1]
