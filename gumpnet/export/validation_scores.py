"""A model's validation Dice, pooled over its folds for the case report."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from gumpnet.store.model import ModelMetadata


class ValidationScore(NamedTuple):
    """The mean Dice of one class on the cases that were held out from training."""

    dice: float
    case_count: int | None
    """None if a fold was trained by a release that did not store it."""


def pool_validation_scores(folds: Sequence[ModelMetadata]) -> dict[str, ValidationScore]:
    """Return the score of each class over the validation cases of all `folds`, by class name."""
    pooled = {}
    for name in folds[0].labels.names:
        dice = [fold.validation_dice[name] for fold in folds if fold.validation_dice and name in fold.validation_dice]
        counts = [scores.cases for fold in folds if (scores := (fold.validation_scores or {}).get(name))]
        if dice and len(counts) == len(dice):
            pooled[name] = ValidationScore(fmean(dice, counts), sum(counts))
        elif dice:
            pooled[name] = ValidationScore(fmean(dice), None)
    return pooled
