"""Level sets from boxes and from masks (sections 3.1 and 3.4.1). phi is negative inside."""

from collections.abc import Sequence

import cv2
import numpy as np

from gumpnet.config.plans import LevelSetPlan
from gumpnet.imaging.slice_transform import PixelRoi
from gumpnet.initialization.boxes import Box


def get_outer_phi(plan: LevelSetPlan) -> float:
    """Return the phi beyond which a class has a probability under 0.1% with `plan`, and is not stored."""
    return 7 / plan.loss.k


def _get_pixel_centres(roi: PixelRoi) -> tuple[np.ndarray, np.ndarray]:
    x = np.arange(roi.left + 0.5, roi.right, dtype=np.float32)
    y = np.arange(roi.top + 0.5, roi.bottom, dtype=np.float32)
    return x[None, :], y[:, None]


def compute_box_distance_px(corners: np.ndarray, roi: PixelRoi) -> np.ndarray:
    """Return SDF(x; B), the exact signed distance to the box `corners`, on `roi`."""
    x, y = _get_pixel_centres(roi)
    x0, y0, x1, y1 = corners.tolist()
    distance_x, distance_y = np.maximum(x0 - x, x - x1), np.maximum(y0 - y, y - y1)
    outer_distance = np.sqrt(np.maximum(distance_x, 0) ** 2 + np.maximum(distance_y, 0) ** 2)
    return outer_distance + np.maximum(np.minimum(distance_x, 0), np.minimum(distance_y, 0))


def compute_mask_distance_px(binary_mask: np.ndarray) -> np.ndarray:
    """Return the signed distance to the border of `binary_mask`, which lies midway between pixel centres."""
    to_foreground, to_background = (
        cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        for mask in (~binary_mask, binary_mask)
    )
    distance = to_foreground - to_background + (binary_mask - np.float32(0.5))
    return np.maximum(distance, -sum(binary_mask.shape))  # A full mask has no border.


def _compute_absent_distance_px(roi: PixelRoi, centre: np.ndarray, plan: LevelSetPlan) -> np.ndarray | float:
    """Return the distance for an absent class: the paper's d(x, O), or the limit of the narrow band."""
    if plan.narrow_band:
        return plan.unit_px
    x, y = _get_pixel_centres(roi)
    return np.hypot(x - float(centre[0]), y - float(centre[1]))


def _normalize_distances(distances_px: np.ndarray, plan: LevelSetPlan) -> np.ndarray:
    distances_px *= 1 / plan.unit_px
    return distances_px.clip(-1, 1, out=distances_px) if plan.narrow_band else distances_px


def compute_box_level_sets(
    boxes: Sequence[Box], level_set_indices: Sequence[int], roi: PixelRoi, centre: np.ndarray, plan: LevelSetPlan
) -> np.ndarray:
    """Return phi_0 on `roi` as (level set, row, column): the minimum distance to the `boxes` of each level set."""
    phi = np.full((1 + max(level_set_indices), *roi.shape), np.inf, np.float32)
    for index in set(range(len(phi))) - {level_set_indices[box.class_index] for box in boxes}:
        phi[index] = _compute_absent_distance_px(roi, centre, plan)
    margins_px = (plan.unit_px if plan.narrow_band else np.inf) * np.array([-1, -1, 1, 1])
    for box in boxes:
        corners = (box.corners + margins_px).reshape(2, 2).clip(roi.corners[:2], roi.corners[2:])
        band_roi = PixelRoi(*np.r_[np.floor(corners[0]), np.ceil(corners[1])].astype(int).tolist())
        band_phi = phi[level_set_indices[box.class_index]][band_roi.translate_by(-roi.origin).index]
        np.minimum(band_phi, compute_box_distance_px(box.corners, band_roi), out=band_phi)
    return _normalize_distances(phi, plan)


def compute_target_level_sets(binary_masks: np.ndarray, centre: np.ndarray, plan: LevelSetPlan) -> np.ndarray:
    """Return phi_gt for `binary_masks` of shape (class, row, column)."""
    roi = PixelRoi(0, 0, binary_masks.shape[2], binary_masks.shape[1])
    phi = np.empty(binary_masks.shape, np.float32)
    for index, mask in enumerate(binary_masks):
        phi[index] = compute_mask_distance_px(mask) if mask.any() else _compute_absent_distance_px(roi, centre, plan)
    return _normalize_distances(phi, plan)
