"""Surface voxels, and distances between sets of points."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

_EXACT_KD_TREE_PARAMETERS: dict[str, bool | int | float | str] = {"algorithm": 4, "checks": -1}


def extract_surface(binary_mask: np.ndarray, axes: Sequence[int] = (0, 1, 2)) -> np.ndarray:
    """Return the voxels of `binary_mask` with a face neighbour along `axes` that is background or out of bounds."""
    interior = binary_mask.copy(order="K")
    for axis in axes:
        destination, source = np.moveaxis(interior, axis, 0), np.moveaxis(binary_mask, axis, 0)
        destination[1:] &= source[:-1]
        destination[:-1] &= source[1:]
        destination[0] = destination[-1] = False
    return np.logical_xor(interior, binary_mask, out=interior)


def find_nonzero_indices(binary_mask: np.ndarray) -> np.ndarray:
    """Return the indices of `binary_mask` in memory order. np.argwhere is several times slower in 3D."""
    order: Literal["C", "F"] = "F" if binary_mask.flags.fnc else "C"
    return np.column_stack(np.unravel_index(np.flatnonzero(binary_mask.ravel(order)), binary_mask.shape, order))


def compute_nearest_distances(points: np.ndarray, targets: np.ndarray, max_distance: float = np.inf) -> np.ndarray:
    """Return the distance from each of `points` to the nearest of `targets`, or infinity from `max_distance` on."""
    if not len(points) or not len(targets):
        return np.full(len(points), np.inf)
    # OpenCV's tree searches twice as fast as scipy's, whose import alone takes a tenth of a prediction.
    tree = cv2.flann.Index(np.ascontiguousarray(targets, np.float32), _EXACT_KD_TREE_PARAMETERS)
    nearest, _ = tree.knnSearch(np.ascontiguousarray(points, np.float32), 1, params=_EXACT_KD_TREE_PARAMETERS)
    distances = np.linalg.norm(points - targets[nearest[:, 0].astype(int)], axis=1)
    return np.where(distances < max_distance, distances, np.inf)
