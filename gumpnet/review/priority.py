"""Estimate the quality of each draft in a worklist, so that the worst is reviewed first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from gumpnet.export.measurements import Measurement

# This many surplus connected components, or uncertain slices, halve the score of a class.
_HALVING_COMPONENT_COUNT, _HALVING_SLICE_COUNT = 10, 40


@dataclass(frozen=True)
class ReviewPriority:
    """The sort key and the note of a case in the worklist."""

    has_warning: bool
    score: float
    """The estimated quality, from 0 to 1. Lower scores are reviewed first."""
    note: str


def compute_priorities(measurements_by_case: Mapping[str, Sequence[Measurement]]) -> dict[str, ReviewPriority]:
    """Score each case of `measurements_by_case` by its predicted Dice, or else by its similarity to the other cases."""
    by_class: dict[str, list[Measurement]] = {}
    for measurement in (m for measurements in measurements_by_case.values() for m in measurements if m.pieces):
        by_class.setdefault(measurement.name, []).append(measurement)
    medians = {
        name: (median(m.volume_ml for m in measurements), median(m.pieces for m in measurements))
        for name, measurements in by_class.items()
    }

    def compute_score(measurement: Measurement) -> float:
        if measurement.predicted_dice is not None:
            return measurement.predicted_dice
        if not measurement.pieces:
            return 0.0
        median_ml, median_component_count = medians[measurement.name]
        penalty = max(measurement.pieces / median_component_count - 1, 0) / _HALVING_COMPONENT_COUNT
        penalty += len(measurement.doubtful_slices) / _HALVING_SLICE_COUNT
        return 2 * min(measurement.volume_ml, median_ml) / (measurement.volume_ml + median_ml) / (1 + penalty)

    return {
        name: ReviewPriority(any(m.warning for m in case), fmean(map(compute_score, case)), _format_note(case))
        for name, case in measurements_by_case.items()
        if case
    }


def _format_note(measurements: Sequence[Measurement]) -> str:
    missing = [m.name for m in measurements if not m.pieces]
    if len(missing) == len(measurements):
        return "Nothing was found"
    predicted = [m.predicted_dice for m in measurements if m.predicted_dice is not None]
    notes = [f"No {', '.join(missing)}"] * bool(missing) + [m.warning for m in measurements if m.warning][:1]
    return "; ".join(notes + ([f"Predicted Dice {fmean(predicted):.2f}"] if predicted else []))
