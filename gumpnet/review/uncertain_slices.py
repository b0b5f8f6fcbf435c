"""The uncertain slices of a case. A slice is resolved once it is edited, approved or dismissed."""

from collections import defaultdict
from typing import Any

from gumpnet.export.measurements import find_runs
from gumpnet.inference.uncertain_slices import find_gaps
from gumpnet.review.state import CaseReview

_GAP_REASON, _UNCERTAIN_REASON = "gap in the track", "the model is uncertain"


def find_unresolved_slices(review: CaseReview) -> dict[tuple[int, int], str]:
    """Return the reason for each unresolved (class index, slice index) of `review`.

    Gaps are detected in any draft. The other uncertain slices come from the record of the model that predicted it.
    """
    journal, slice_count, reasons = review.journal, review.orientation.shape[0], {}
    edited = {(name, index) for step in journal.steps for name in step.classes for index in step.slices}
    resolved, approved = edited.union(journal.fine), review.approved_slices
    for class_index, name in enumerate(review.labels.names):
        recorded = map(review.orientation.to_stored_slice, journal.draft.doubtful_slices.get(name, ()))
        gaps = find_gaps(review.classes_in_draft, class_index)
        for index, reason in (dict.fromkeys(recorded, _UNCERTAIN_REASON) | dict.fromkeys(gaps, _GAP_REASON)).items():
            if 0 <= index < slice_count and (name, index) not in resolved and index not in approved:
                reasons[class_index, index] = reason
    return reasons


def list_uncertain_ranges(review: CaseReview) -> list[dict[str, Any]]:
    """Group the unresolved slices of `review` into ranges by class and reason: gaps first, then by falling length."""
    indices_by_key = defaultdict(list)
    for (class_index, index), reason in find_unresolved_slices(review).items():
        indices_by_key[review.labels.names[class_index], reason].append(index)
    runs = [(name, reason, *run) for (name, reason), indices in indices_by_key.items() for run in find_runs(indices)]
    runs.sort(key=lambda run: (run[1] != _GAP_REASON, run[2] - run[3], run[2]))
    return [dict(zip(("label", "reason", "first", "last"), run, strict=True)) for run in runs]
