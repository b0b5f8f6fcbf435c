"""Interpolate a class between the slices on which the user drew it. Only background voxels change."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from gumpnet.errors import GumpError
from gumpnet.imaging.components import label_components
from gumpnet.review.edits import ClassRangeEdit
from gumpnet.review.layers import Patch, SliceStack
from gumpnet.review.shapes import interpolate_shapes, select_components

_NEIGHBOURHOOD = np.ones((3, 3), bool)


class _ShapePair(NamedTuple):
    low: int
    high: int
    first: np.ndarray
    last: np.ndarray


def interpolate_slices(
    stack: SliceStack, edit: ClassRangeEdit, label_index: int, drawn_slices: Sequence[int], is_drawn: np.ndarray
) -> Patch:
    """Interpolate the components of `label_index` that touch `is_drawn` on the chronological `drawn_slices`.

    If `edit` spans the whole scan, only pairs of shapes with an empty gap between them are interpolated, or else the
    pair that was drawn last. Any other pair is a correction of a structure that is already continuous.
    """
    mask, pixel_mm = stack.label_indices, stack.orientation.spacing_mm[1:]
    class_masks = {n: mask[n] == label_index for n in sorted(set(drawn_slices)) if edit.index <= n <= edit.last}
    # An eraser is adjacent to the component that it corrected.
    shapes = {
        n: select_components(m, ndimage.binary_dilation(is_drawn[n], _NEIGHBOURHOOD)) for n, m in class_masks.items()
    }
    shapes = {n: shape for n, shape in shapes.items() if shape.any()}
    if len(shapes) < 2:
        raise GumpError(f"Draw {edit.label} on at least two {edit.plane} slices of this range first.")
    pairs = [pair for pair in _pair_shapes(shapes, class_masks) if pair.high > pair.low + 1]
    fills = [
        (slice(p.low + 1, p.high), interpolate_shapes(p.first, p.last, p.high - p.low - 1, pixel_mm)) for p in pairs
    ]
    if fills and (edit.index, edit.last) == (0, len(mask) - 1):
        drawing_order = {index: order for order, index in enumerate(drawn_slices)}
        recency = [sorted((drawing_order[pair.low], drawing_order[pair.high])) for pair in pairs]
        gaps = [
            (span, fill) for span, fill in fills if not (fill & (mask[span] == label_index) & ~is_drawn[span]).any()
        ]
        fills = gaps or [fill for fill, key in zip(fills, recency, strict=True) if key == max(recency)]
    roi = stack.get_slice_roi(min(shapes), max(shapes))
    is_filled = np.zeros(mask.shape, bool)
    for span, fill in fills:
        is_filled[span] |= fill
    return stack.create_patch(roi, is_filled[roi] & (mask[roi] == 0) & ~stack.is_approved[roi], label_index, 0)


def _pair_shapes(shapes: Mapping[int, np.ndarray], class_masks: Mapping[int, np.ndarray]) -> Iterator[_ShapePair]:
    """Pair each component of `shapes` with those that it overlaps on the nearest slice, or else with the closest."""
    indices = list(shapes)
    without_next, without_previous = dict(shapes), dict(shapes)
    for distance in range(1, len(indices)):
        for low, high in zip(indices, indices[distance:], strict=False):
            first, last = without_next[low], without_previous[high]
            if (first & last).any():
                for group in _split_components(select_components(first | last, first & last)):
                    yield _ShapePair(low, high, first & group, last & group)
                    without_next[low], without_previous[high] = (
                        without_next[low] & ~group,
                        without_previous[high] & ~group,
                    )
    for low, high in itertools.pairwise(indices):
        # A component that continues on the other slice has not moved to a different one.
        firsts = [shape for shape in _split_components(without_next[low]) if not class_masks[high][shape].any()]
        lasts = [shape for shape in _split_components(without_previous[high]) if not class_masks[low][shape].any()]
        if firsts and lasts:
            starts, ends = (np.array([np.argwhere(shape).mean(axis=0) for shape in side]) for side in (firsts, lasts))
            for a, b in zip(*linear_sum_assignment(np.linalg.norm(starts[:, None] - ends, axis=-1)), strict=True):
                yield _ShapePair(low, high, firsts[a], lasts[b])


def _split_components(binary_mask: np.ndarray) -> list[np.ndarray]:
    component_ids, component_count = label_components(binary_mask)
    return [component_ids == component_id for component_id in range(1, component_count + 1)]
