"""The regions of a slice on which the level-set network runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gumpnet.config.plans import LevelSetPlan
from gumpnet.imaging.slice_transform import SIZE_STEP_PX, PixelRoi
from gumpnet.initialization.boxes import Box

# More boxes cover most of a slice, and comparing all pairs would take longer than running the network on all of it.
_MAX_SEPARATE_BOXES = 32


@dataclass(frozen=True)
class Crop:
    """A region of a preprocessed slice."""

    roi: PixelRoi
    class_indices: tuple[int, ...]
    """The classes whose result is taken from this crop. It may contain others only partially."""


def _compute_roi_corners(corners: np.ndarray, slice_shape: tuple[int, int], step_px: int) -> np.ndarray:
    """Enlarge `corners` to multiples of `step_px`, as the networks require, within `slice_shape`."""
    limit = np.array(slice_shape[::-1])
    low, high = np.clip(corners[..., :2], 0, limit), np.clip(corners[..., 2:], 0, limit)
    size = np.minimum(np.maximum(np.ceil((high - low) / step_px) * step_px, SIZE_STEP_PX + step_px), limit)
    origin = np.rint((low + high - size) / 2).clip(0, limit - size)
    return np.concatenate([origin, origin + size], axis=-1).astype(int)


def plan_crops(
    boxes: Sequence[Box], slice_shape: tuple[int, int], plan: LevelSetPlan, step_px: int = SIZE_STEP_PX
) -> list[Crop]:
    """Return one crop for each of `boxes`, merged wherever that adds no pixels. Several crops need a narrow band."""
    if not boxes:
        return []
    margin_px = max(slice_shape) if plan.crop_margin_px is None else plan.crop_margin_px
    corners = np.array([box.corners for box in boxes]) + margin_px * np.array([-1, -1, 1, 1])
    class_indices = [{box.class_index} for box in boxes]
    if len(boxes) > _MAX_SEPARATE_BOXES:
        corners, class_indices = (
            np.r_[corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)][None],
            [set().union(*class_indices)],
        )
    while class_indices[1:]:
        unions = np.where([True, True, False, False], *(f(corners[:, None], corners) for f in (np.minimum, np.maximum)))
        roi_corners = _compute_roi_corners(unions, slice_shape, step_px)
        pixel_counts = (roi_corners[..., 2:] - roi_corners[..., :2]).prod(axis=-1)
        savings = pixel_counts.diagonal()[:, None] + pixel_counts.diagonal() - pixel_counts
        pairs = np.transpose(np.triu_indices(len(class_indices), 1))[::-1]
        first, second = pairs[savings[tuple(pairs.T)].argmax()]
        if savings[first, second] < 0 and plan.narrow_band:
            break
        corners[first] = unions[first, second]
        corners = np.delete(corners, second, axis=0)
        class_indices[first] |= class_indices.pop(second)
    roi_corners = _compute_roi_corners(corners, slice_shape, step_px).tolist()
    return [
        Crop(PixelRoi(*roi), tuple(sorted(indices))) for roi, indices in zip(roi_corners, class_indices, strict=True)
    ]


def expand_crop(crop: Crop, phis: Sequence[np.ndarray], slice_shape: tuple[int, int], step_px: int) -> Crop:
    """Enlarge `crop` at each edge that a contour in `phis` touches, within `slice_shape`."""
    roi, edges = crop.roi, (np.s_[:, 0], np.s_[0], np.s_[:, -1], np.s_[-1])
    left, top, right, bottom = (SIZE_STEP_PX * any(phi[edge].min() < 0 for phi in phis) for edge in edges)
    corners = np.array([roi.left - left, roi.top - top, roi.right + right, roi.bottom + bottom])
    return Crop(PixelRoi(*_compute_roi_corners(corners, slice_shape, step_px).tolist()), crop.class_indices)
