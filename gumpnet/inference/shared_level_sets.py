"""Split a level set that several classes share into one for each class."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np


def _extend_beyond_band(phi_0: np.ndarray, unit_px: float) -> np.ndarray:
    """Extend `phi_0`, which saturates at 1, so that every pixel has a nearest initialization."""
    is_flat = (phi_0 >= 1).view(np.uint8)
    return phi_0 + cv2.distanceTransform(is_flat, cv2.DIST_L2, cv2.DIST_MASK_3) / np.float32(unit_px)


def split_shared_level_set(
    steps: Sequence[np.ndarray], phi_0_by_class: Mapping[int, np.ndarray], unit_px: float
) -> dict[int, list[np.ndarray]]:
    """Assign each pixel of `steps` to the class with the nearest initialization in `phi_0_by_class`."""
    distances = {class_index: _extend_beyond_band(phi_0, unit_px) for class_index, phi_0 in phi_0_by_class.items()}
    nearest, second = np.full((2, *steps[0].shape), np.inf, np.float32)
    for distance in distances.values():
        np.minimum(second, np.maximum(nearest, distance), out=second)
        np.minimum(nearest, distance, out=nearest)
    margins = {index: value - np.where(value == nearest, second, nearest) for index, value in distances.items()}
    return {class_index: [np.maximum(phi, margin) for phi in steps] for class_index, margin in margins.items()}
