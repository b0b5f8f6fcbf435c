"""Derive boxes from a user's edits. Slice indices are canonical, and corners are integer native pixels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from gumpnet.data.labels import Labels
from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.initialization.boxes import Box
from gumpnet.initialization.user_boxes import BoxEntry, CaseBoxes
from gumpnet.review.edits import BoxEdit, Edit, RevertEdit

# Edits farther apart than this are unrelated, so they must not replace the detected boxes between them.
MAX_REPLACEMENT_SPAN_MM = 30.0


@dataclass(frozen=True)
class UserBoxes:
    """The drawn or interpolated boxes of one class on one slice."""

    corners: np.ndarray
    """One row for each box."""
    is_interpolated: bool


UserBoxesByKey = dict[tuple[int, int], UserBoxes]
"""The key is (slice index, class index)."""


def _match_boxes(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Match `first` and `last` by minimum total distance, then match each remaining box with its nearest box."""
    distances = np.abs(first[:, None] - last[None]).sum(axis=-1)
    pairs = list(zip(*linear_sum_assignment(distances), strict=True))
    pairs += [(a, distances[a].argmin()) for a in range(len(first)) if a not in {pair[0] for pair in pairs}]
    pairs += [(distances[:, b].argmin(), b) for b in range(len(last)) if b not in {pair[1] for pair in pairs}]
    first_indices, last_indices = np.array(pairs).T
    return first[first_indices], last[last_indices]


def interpolate_boxes(
    edits: Sequence[BoxEdit], class_names: list[str], detected: Sequence[Sequence[Box]], slice_mm: float
) -> UserBoxesByKey:
    """Return the latest of `edits` for each slice and class, and boxes interpolated between non-empty edits."""
    drawn = {(edit.index, class_names.index(edit.label)): np.reshape(edit.boxes, (-1, 4)) for edit in edits}
    user_boxes = {key: UserBoxes(corners, is_interpolated=False) for key, corners in drawn.items()}
    for class_index in {key[1] for key in drawn}:
        for low, high in itertools.pairwise(sorted(index for index, n in drawn if n == class_index)):
            if not (len(drawn[low, class_index]) and len(drawn[high, class_index])):
                continue
            first, last = _match_boxes(drawn[low, class_index], drawn[high, class_index])
            replaces_detected = (high - low) * slice_mm <= MAX_REPLACEMENT_SPAN_MM
            for index in range(low + 1, high):
                if replaces_detected or not any(box.class_index == class_index for box in detected[index]):
                    corners = first + (last - first) * (index - low) / (high - low)
                    user_boxes[index, class_index] = UserBoxes(np.floor(corners + 0.5), is_interpolated=True)
    return user_boxes


def merge_user_boxes(
    inherited: CaseBoxes | None,
    edits: Sequence[Edit],
    orientation: CanonicalOrientation,
    labels: Labels,
    detected: Sequence[Sequence[Box]],
) -> UserBoxesByKey:
    """Apply `edits` to the boxes `inherited` from the draft, omitting the slices that were reverted."""
    box_edits: list[BoxEdit] = []
    reverted: set[tuple[int, int]] = set()
    for edit in edits:
        if isinstance(edit, RevertEdit):
            class_indices = [n for n, name in enumerate(labels.names) if edit.visible_label in (None, name)]
            keys = set(itertools.product(range(edit.index, edit.last + 1), class_indices))
            box_edits = [other for other in box_edits if (other.index, labels.names.index(other.label)) not in keys]
            reverted |= keys
        elif isinstance(edit, BoxEdit) and edit.label in labels.names:
            box_edits.append(edit)
    merged = edited = interpolate_boxes(box_edits, labels.names, detected, orientation.spacing_mm[0])
    if inherited and inherited.boxes:
        by_key = inherited.model_copy(update={"unlisted": "detect"}).group_by_slice(orientation, labels)
        merged = merged | {
            key: UserBoxes(np.reshape([box.corners for box in boxes], (-1, 4)), False) for key, boxes in by_key.items()
        }
    retained = {key: boxes for key, boxes in merged.items() if key not in reverted}
    return retained | {key: boxes for key, boxes in edited.items() if not boxes.is_interpolated}


def to_box_entries(user_boxes: UserBoxesByKey, orientation: CanonicalOrientation, labels: Labels) -> list[BoxEntry]:
    """Convert `user_boxes` to the entries of a boxes file."""
    return [
        BoxEntry.from_corners(labels.names[class_index], index, corners, orientation)
        for (index, class_index), boxes in sorted(user_boxes.items())
        for corners in (list(boxes.corners) or [None])
    ]
