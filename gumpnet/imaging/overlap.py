"""The Dice coefficient, from counts or from binary masks."""

import numpy as np


def count_overlap(predicted: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the voxel counts of the intersection, of `predicted` and of `reference`. They add up over slices."""
    return np.array([np.count_nonzero(mask) for mask in (predicted & reference, predicted, reference)])


def compute_dice_from_counts(counts: np.ndarray) -> np.ndarray:
    """Return Dice for `counts`, whose last axis is that of `count_overlap`. It is NaN where both masks are empty."""
    total = counts[..., 1] + counts[..., 2]
    return 2 * counts[..., 0] / np.where(total, total, np.nan)


def compute_dice(predicted: np.ndarray, reference: np.ndarray) -> float:
    """Return Dice of the binary masks `predicted` and `reference`, or NaN if both are empty."""
    return float(compute_dice_from_counts(count_overlap(predicted, reference)))
