"""Rasterize and interpolate drawn shapes. Points are (x, y) on a slice, from the corner of its first pixel."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import distance_transform_edt, shift
from skimage.draw import polygon2mask

from gumpnet.imaging.components import label_components
from gumpnet.imaging.volume import find_nonzero_extent
from gumpnet.review.edits import Point


def rasterize_brush(
    points: Sequence[Point], radius_mm: float, shape: Sequence[int], pixel_mm: Sequence[float]
) -> np.ndarray:
    """Return the pixels whose centre is within `radius_mm` of the path `points`, and those that the path crosses."""
    binary_mask, path = np.zeros(shape, bool), np.array(points)[:, ::-1]
    margin = radius_mm / np.array(pixel_mm) + 1
    for first, last in zip(path, path[1:] if len(path) > 1 else path, strict=False):
        low, high = (np.minimum(first, last) - margin).clip(0, shape), (np.maximum(first, last) + margin).clip(0, shape)
        roi = tuple(map(slice, low.astype(int), np.ceil(high).astype(int), strict=True))
        offsets_mm = (np.moveaxis(np.mgrid[roi], 0, -1) + 0.5 - first) * pixel_mm
        segment_mm = (last - first) * pixel_mm
        fraction = (offsets_mm @ segment_mm / max(segment_mm @ segment_mm, 1e-12)).clip(0, 1)
        residuals_mm = offsets_mm - fraction[..., None] * segment_mm
        is_crossed = (np.abs(residuals_mm / pixel_mm) <= 0.5).all(-1)
        binary_mask[roi] |= (np.linalg.norm(residuals_mm, axis=-1) <= radius_mm) | is_crossed
    return binary_mask


def rasterize_lasso(points: Sequence[Point], shape: Sequence[int]) -> np.ndarray:
    """Return a mask of `shape` with the pixels whose centre is inside the polygon `points`."""
    return polygon2mask(shape, np.array(points)[:, ::-1] - 0.5)


def select_components(binary_mask: np.ndarray, seed_mask: np.ndarray) -> np.ndarray:
    """Return the connected components of `binary_mask` that overlap `seed_mask`."""
    component_ids, _ = label_components(binary_mask)
    return np.isin(component_ids, np.unique(component_ids[seed_mask & binary_mask]))


def interpolate_shapes(first: np.ndarray, last: np.ndarray, count: int, pixel_mm: Sequence[float]) -> np.ndarray:
    """Return `count` masks between `first` and `last`. They follow the centroid, so the two need not overlap."""
    masks = np.zeros((count, *first.shape), bool)
    if not (first.any() and last.any()):
        return masks
    roi = find_nonzero_extent(first | last) or ()
    ends = [np.pad(mask[roi], 1) for mask in (first, last)]
    distances = [np.asarray(distance_transform_edt(~m, pixel_mm)) - distance_transform_edt(m, pixel_mm) for m in ends]
    displacement = np.argwhere(ends[1]).mean(axis=0) - np.argwhere(ends[0]).mean(axis=0)
    for mask, fraction in zip(masks, np.linspace(0, 1, count + 2)[1:-1], strict=True):
        from_first = shift(distances[0], displacement * fraction, order=1, mode="nearest")
        from_last = shift(distances[1], displacement * (fraction - 1), order=1, mode="nearest")
        mask[roi] = ((1 - fraction) * from_first + fraction * from_last < 0)[1:-1, 1:-1]
    return masks
