"""The convex hulls of each class on each slice.

A patch may show only part of a structure, but its box must be that of the whole warped structure. A warped convex hull
has the same bounding box as the warped mask, and is far cheaper to compute.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import shapely

from gumpnet.data.labels import Labels


@dataclass(frozen=True, eq=False)
class ConvexHull:
    """The convex hull of one or more connected components of a class on a slice."""

    class_index: int
    pixel_centres: np.ndarray
    """(n, 2) as x, y in native slice coordinates."""

    @cached_property
    def box(self) -> np.ndarray:
        """The bounding box of the pixels, as x0, y0, x1, y1."""
        return np.concatenate([self.pixel_centres.min(axis=0) - 0.5, self.pixel_centres.max(axis=0) + 0.5])


def compute_component_hulls(
    binary_mask: np.ndarray,
    class_index: int,
    pixel_mm: tuple[float, ...],
    gap_mm: float | None,
    offset: tuple[int, int],
) -> list[ConvexHull]:
    """Return the hulls of the connected components of `binary_mask`, whose top left corner is at `offset`.

    Components share a hull unless they are more than `gap_mm` apart. If `gap_mm` is None, all share one hull.
    """
    contours, _ = cv2.findContours(
        binary_mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=offset
    )
    groups = defaultdict(list)
    for group, contour in zip(_group_contours(list(contours), pixel_mm, gap_mm), contours, strict=True):
        groups[group].append(contour)
    return [
        ConvexHull(class_index, cv2.convexHull(np.concatenate(group))[:, 0] + np.float32(0.5))
        for group in groups.values()
    ]


def compute_slice_hulls(
    label_indices: np.ndarray, labels: Labels, pixel_mm: tuple[float, ...], gap_mm: float | None
) -> list[ConvexHull]:
    """Return the hulls of every class in the slice `label_indices`, merging components up to `gap_mm` apart."""
    label_indices = np.ascontiguousarray(label_indices)
    x, y, width, height = cv2.boundingRect(label_indices)
    label_indices = label_indices[y : y + height, x : x + width]
    return [
        hull
        for index in (labels.find_present_classes(label_indices) if width else ())
        for hull in compute_component_hulls(
            labels.get_class_mask(label_indices, index), index, pixel_mm, gap_mm, (x, y)
        )
    ]


def _group_contours(contours: list[np.ndarray], pixel_mm: tuple[float, ...], gap_mm: float | None) -> list[int]:
    if gap_mm is None or len(contours) <= 1:
        return [0] * len(contours)
    if not gap_mm:
        return list(range(len(contours)))
    corners, sizes = np.hsplit(np.array([cv2.boundingRect(contour) for contour in contours]), 2)
    low, high = corners * pixel_mm[::-1], (corners + sizes - 1) * pixel_mm[::-1]
    padded_boxes = shapely.box(*(low - gap_mm).T, *(high + gap_mm).T)
    first, second = shapely.STRtree(padded_boxes).query(padded_boxes)
    is_near = np.hypot(*np.maximum(low[first] - high[second], low[second] - high[first]).clip(min=0).T) <= gap_mm
    first, second, groups = first[is_near], second[is_near], np.arange(len(contours))
    # Each group joins its lowest neighbour. scipy's connected_components would add its import time to a prediction.
    while (groups[first] != groups[second]).any():
        np.minimum.at(groups, groups[first], groups[second])
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups.tolist()


def pack_hulls(hulls_by_slice: list[list[ConvexHull]]) -> np.ndarray:
    """Convert `hulls_by_slice` to a table with one row per vertex: slice index, hull index, class index, x, y."""
    rows = [
        np.column_stack(
            [np.tile([index, hull_index, hull.class_index], (len(hull.pixel_centres), 1)), hull.pixel_centres]
        )
        for index, hulls in enumerate(hulls_by_slice)
        for hull_index, hull in enumerate(hulls)
    ]
    return np.concatenate([np.empty((0, 5)), *rows]).astype(np.float32)


def unpack_hulls(table: np.ndarray, slice_count: int) -> list[list[ConvexHull]]:
    """Convert a `table` from `pack_hulls` back to a list of hulls for each of `slice_count` slices."""
    hulls_by_slice: list[list[ConvexHull]] = [[] for _ in range(slice_count)]
    if len(table):
        for rows in np.split(table, np.flatnonzero(np.diff(table[:, :2], axis=0).any(axis=1)) + 1):
            hulls_by_slice[int(rows[0, 0])].append(ConvexHull(int(rows[0, 2]), rows[:, 3:]))
    return hulls_by_slice
