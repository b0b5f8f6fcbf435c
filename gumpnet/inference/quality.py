"""Estimate the quality of a result from inexpensive uncertainty features and their calibration."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from gumpnet.imaging.logistic import sigmoid
from gumpnet.inference.assembly import LevelSet
from gumpnet.initialization.base import Initialization
from gumpnet.store.calibration import Calibration

UncertaintyFeatures = dict[str, float]
"""The features of one class in one scan, each from 0 (certain) to 1."""
_SUBSAMPLING_THRESHOLD_PX = 4096
_DICE_MARGIN, _VOLUME_FACTOR = 0.1, 3


def _compute_areas_px(phi: np.ndarray, k: float) -> np.ndarray:
    """Return the area inside the contour, and the sums of the probabilities inside it and everywhere."""
    step = 1 + (phi.size > _SUBSAMPLING_THRESHOLD_PX)
    phi = phi[::step, ::step]
    probabilities = sigmoid(-k * phi[phi < 1].astype(np.float32))
    foreground = probabilities[probabilities > 0.5]
    return step**2 * np.array([len(foreground), foreground.sum(), probabilities.sum()])


def measure_slice_areas(
    initialization: Initialization, level_sets: Sequence[LevelSet], class_count: int, k: float
) -> np.ndarray:
    """Return the areas of `initialization` and `level_sets` in native pixels, as (class, initial or final, 3)."""
    areas = np.zeros((class_count, 2, 3))
    for class_index, mask in initialization.masks.items():
        areas[class_index, 0] = _compute_areas_px(mask.phi, k) * mask.pixel_size.prod()
    for level_set in level_sets:
        areas[level_set.class_index, 1] += _compute_areas_px(level_set.phi, k)
    return areas


def compute_uncertainty_features(slice_areas: Sequence[np.ndarray]) -> dict[int, UncertaintyFeatures]:
    """Return the features of each non-empty class, by class index, from the `slice_areas` of all slices."""
    features = {}
    for class_index, areas in enumerate(np.stack(slice_areas, axis=1)):
        final_areas = areas[:, 1, 0]
        if not final_areas.any():
            continue
        thresholded, intersection, expected = areas.sum(axis=0).T
        initial_uncertainty, final_uncertainty = 1 - 2 * intersection / np.maximum(thresholded + expected, 1)
        features[class_index] = {
            "unsure_start": float(initial_uncertainty),
            "unsure_contour": float(final_uncertainty),
            "jumps_between_slices": float(np.abs(np.diff(final_areas, 2)).sum() / (4 * final_areas.sum())),
        }
    return features


class QualityEstimate(NamedTuple):
    """The predicted Dice of one class, and a warning if the class is an outlier."""

    predicted_dice: float | None = None
    warning: str | None = None


def estimate_quality(
    folds: Sequence[Calibration], name: str, features: UncertaintyFeatures | None, volume_ml: float, is_truncated: bool
) -> QualityEstimate:
    """Estimate the quality of the class `name` from `features` and `volume_ml`, by the `folds` validated on it."""
    folds = [fold for fold in folds if name in fold.classes]
    if not (statistics := [fold.classes[name] for fold in folds]):
        return QualityEstimate()
    if features is None or not volume_ml:
        is_missed = not volume_ml and all(validated.is_always_there for validated in statistics)
        warning = f"{name} was not found, although every validation case has it."
        return QualityEstimate(None, warning if is_missed else None)
    dice = round(fmean(fold.predict_dice(name, features) for fold in folds), 3)
    smallest_ml, largest_ml = min(v.volumes_ml[0] for v in statistics), max(v.volumes_ml[1] for v in statistics)
    cause = None
    if dice < (lowest := min(validated.lowest_predicted_dice for validated in statistics)) - _DICE_MARGIN:
        cause = f"its predicted Dice is {dice:.2f}, compared with at least {lowest:.2f}"
    elif volume_ml > _VOLUME_FACTOR * largest_ml or (volume_ml < smallest_ml / _VOLUME_FACTOR and not is_truncated):
        cause = f"its volume is {volume_ml:.3g} mL, compared with {smallest_ml:.3g} to {largest_ml:.3g} mL"
    advice = "Check the mask and the orientation in the image header"
    return QualityEstimate(
        dice, cause and f"{name} is outside the range of the model's validation cases: {cause}. {advice}."
    )
