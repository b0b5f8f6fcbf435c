"""The additional measures of a report: surface Dice, volumes and lesion detection."""

import numpy as np

from gumpnet.evaluation.metrics import ClassMasks, Metrics, compute_surface_dice
from gumpnet.imaging.components import label_components

TOLERANCE_MM = 2.0
DETAIL_METRICS = (
    "surface_dice",
    "reference_ml",
    "predicted_ml",
    "lesions",
    "lesions_found",
    "predicted_lesions",
    "false_lesions",
)


def _count_components(binary_mask: np.ndarray, other: np.ndarray) -> tuple[int, int]:
    """Return the number of connected components of `binary_mask`, and how many of them overlap `other`."""
    components, count = label_components(binary_mask)
    return count, len(np.unique(components[binary_mask & other]))


def compute_detail_metrics(masks: ClassMasks, voxel_mm3: float, tolerance_mm: float) -> Metrics:
    """Return `DETAIL_METRICS` of `masks`, whose voxels measure `voxel_mm3`. `tolerance_mm` is for surface Dice.

    A lesion is a connected component, and is detected if any of its voxels is.
    """
    volumes_ml = (np.count_nonzero(mask) * voxel_mm3 / 1000 for mask in (masks.reference, masks.predicted))
    predicted_count, matched_count = _count_components(masks.predicted, masks.reference)
    values = (
        compute_surface_dice(masks, tolerance_mm),
        *volumes_ml,
        *_count_components(masks.reference, masks.predicted),
        predicted_count,
        predicted_count - matched_count,
    )
    return dict(zip(DETAIL_METRICS, values, strict=True))
