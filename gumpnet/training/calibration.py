"""Fit the predicted Dice to the true Dice, on the validation cases and corrupted copies of them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.optimize import lsq_linear

from gumpnet.data.labels import IGNORED, Labels
from gumpnet.errors import GumpError
from gumpnet.imaging.overlap import compute_dice
from gumpnet.imaging.volume import Volume
from gumpnet.inference.quality import UncertaintyFeatures
from gumpnet.inference.segmenter import Segmentation, Segmenter
from gumpnet.store.calibration import MIN_ERROR, Calibration, ValidatedClass, predict_dice_from_features
from gumpnet.training.augmentation.corruptions import CORRUPTION_TYPES, corrupt_case

_COPY_COUNT, _MAX_COPIES_PER_CASE = 30, 4
# For few cases, the prior makes the error proportional to the uncertainty, and equal for all classes.
_PRIOR_STRENGTH = 1.0


@dataclass(frozen=True)
class CalibrationSample:
    """The uncertainty features and the true Dice of one class in a validation case or a corrupted copy."""

    class_name: str
    features: UncertaintyFeatures | None
    dice: float
    volume_ml: float
    is_present: bool
    is_corrupted: bool


def collect_samples(
    prediction: Segmentation, reference: np.ndarray, labels: Labels, is_corrupted: bool = False
) -> list[CalibrationSample]:
    """Score `prediction` against the label indices `reference`, and return one sample for each class."""
    samples, valid_mask, mask = [], reference != IGNORED, prediction.label_indices
    for index, name in enumerate(labels.names):
        predicted, expected = labels.get_class_mask(mask.voxels, index), labels.get_class_mask(reference, index)
        volume_ml = float(np.count_nonzero(predicted) * mask.grid.voxel_mm3 / 1000)
        dice = compute_dice(predicted & valid_mask, expected)
        features = None if np.isnan(dice) else prediction.uncertainty_features.get(index)
        samples.append(CalibrationSample(name, features, dice, volume_ml, bool(expected.any()), is_corrupted))
    return samples


def collect_corrupted_samples(
    segmenter: Segmenter, channels: Sequence[Volume], reference: np.ndarray, case_index: int, case_count: int
) -> Iterator[CalibrationSample]:
    """Segment and score the corrupted copies that are assigned to case `case_index` of `case_count`.

    In a small dataset each case has several copies; in a large one only some cases have one.
    """
    copy_count = min(_COPY_COUNT, _MAX_COPIES_PER_CASE * case_count)
    for copy_index in range(case_index * copy_count // case_count, (case_index + 1) * copy_count // case_count):
        corruption_type, rng = CORRUPTION_TYPES[copy_index % len(CORRUPTION_TYPES)], np.random.default_rng(copy_index)
        corrupted_channels, corrupted_reference = corrupt_case(
            channels, reference, segmenter.configuration.plane, corruption_type, rng
        )
        with suppress(GumpError):  # Prediction would reject such a scan too, so it needs no predicted Dice.
            yield from collect_samples(
                segmenter.segment(corrupted_channels), corrupted_reference, segmenter.labels, is_corrupted=True
            )


def fit_calibration(samples: Sequence[CalibrationSample]) -> Calibration | None:
    """Fit the log error of `samples` as an offset per class plus a non-negative weighted sum of the log features."""
    scored = [(sample, sample.features) for sample in samples if sample.features]
    if not (names := sorted({sample.class_name for sample, _ in scored if not sample.is_corrupted})):
        return None
    feature_names = list(scored[0][1])
    feature_count = len(feature_names)
    rows = [[*np.log(np.add(list(f.values()), MIN_ERROR)), *(s.class_name == n for n in names), 1] for s, f in scored]
    errors = np.log([1 - sample.dice + MIN_ERROR for sample, _ in scored])
    prior = _PRIOR_STRENGTH * np.eye(feature_count + len(names), feature_count + len(names) + 1)
    prior_mean = _PRIOR_STRENGTH * np.r_[np.full(feature_count, 1 / feature_count), np.zeros(len(names))]
    lower_bounds = np.r_[np.zeros(feature_count), np.full(len(names) + 1, -np.inf)]
    solution = lsq_linear(np.r_[rows, prior], np.r_[errors, prior_mean], (lower_bounds, np.inf)).x
    weights, classes = dict(zip(feature_names, solution[:feature_count].round(4).tolist(), strict=True)), {}
    for name, offset in zip(names, (solution[feature_count:-1] + solution[-1]).round(4).tolist(), strict=True):
        uncorrupted = [sample for sample in samples if sample.class_name == name and not sample.is_corrupted]
        volumes_ml = [sample.volume_ml for sample in uncorrupted if sample.features]
        predicted_dice = [predict_dice_from_features(offset, weights, s.features) for s in uncorrupted if s.features]
        classes[name] = ValidatedClass(
            offset=offset,
            lowest_predicted_dice=round(min(predicted_dice), 3),
            volumes_ml=(min(volumes_ml), max(volumes_ml)),
            is_always_there=all(sample.is_present for sample in uncorrupted),
        )
    return Calibration(weights=weights, classes=classes)
