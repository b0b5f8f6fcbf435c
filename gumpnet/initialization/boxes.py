"""Bounding boxes and their geometry."""

import math
from dataclasses import dataclass, replace

import numpy as np
import shapely

# Two boxes of a class belong to the same object if their intersection covers this fraction of the smaller one.
_NMS_OVERLAP_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Box:
    """A bounding box of one class on one slice."""

    class_index: int
    corners: np.ndarray
    """x0, y0, x1, y1, measured from the corner of the first pixel."""
    confidence: float = 1.0
    bridges_gap: bool = False
    """Whether tracking interpolated the box on a slice where the detector ran and detected nothing."""
    has_mask: bool = False
    """Whether the contour is initialized from the coarse mask in the box instead of from the box's edges."""

    def with_corners(self, corners: np.ndarray) -> Box:
        """Return a copy with other `corners`."""
        return replace(self, corners=corners)


def get_box_slices(corners: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns that the box `corners` touches."""
    x0, y0, x1, y1 = np.maximum(corners, 0).tolist()
    return slice(int(y0), math.ceil(y1)), slice(int(x0), math.ceil(x1))


def _compute_areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(min=0).prod(axis=-1)


def _compute_intersection_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _compute_areas(np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], axis=-1))


def compute_intersection_over_minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection area of the boxes `a` and `b`, divided by the area of the smaller one."""
    return _compute_intersection_area(a, b) / np.minimum(_compute_areas(a), _compute_areas(b)).clip(min=1e-6)


def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union of the boxes `a` and `b`."""
    intersection = _compute_intersection_area(a, b)
    return intersection / (_compute_areas(a) + _compute_areas(b) - intersection).clip(min=1e-6)


def apply_nms(corners: np.ndarray, confidences: np.ndarray, min_confidence: float) -> list[Box]:
    """Apply non-maximum suppression per class to the `corners` whose `confidences` reach `min_confidence`."""
    boxes, is_confident = [], confidences >= max(min_confidence, 1e-6)
    for class_index in np.flatnonzero(is_confident.any(axis=0)).tolist():
        indices = np.flatnonzero(is_confident[:, class_index] & (_compute_areas(corners) > 0))
        indices = indices[np.argsort(-confidences[indices, class_index], kind="stable")]
        candidates, is_active = corners[indices].astype(float), np.ones(len(indices), bool)
        tree = shapely.STRtree(shapely.box(*candidates.T))
        for rank in range(len(indices)):
            if is_active[rank]:
                boxes.append(Box(class_index, candidates[rank], float(confidences[indices[rank], class_index])))
                neighbours = tree.query(tree.geometries[rank])
                overlaps = compute_intersection_over_minimum(candidates[neighbours], candidates[rank])
                is_active[neighbours] &= overlaps < _NMS_OVERLAP_THRESHOLD
    return boxes


def jitter_box(box: Box, shift_px: float, rng: np.random.Generator) -> Box:
    """Apply the paper's bounding box random shift: the centre and the size of `box` change by up to `shift_px`."""
    low, high = box.corners[:2], box.corners[2:]
    centre = (low + high) / 2 + rng.uniform(-shift_px, shift_px, 2)
    size = np.maximum(high - low + rng.uniform(-shift_px, shift_px, 2), 1)
    return box.with_corners(np.concatenate([centre - size / 2, centre + size / 2]))
