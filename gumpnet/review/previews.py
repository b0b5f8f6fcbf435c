"""What a bulk edit would change, for display before it is applied."""

import numpy as np

from gumpnet.imaging.orientation import CanonicalOrientation
from gumpnet.review.edits import Edit
from gumpnet.review.state import CaseReview

ADDED, REMOVED = 1, 2


class Preview:
    """The voxels of `review` that `edit` would change."""

    def __init__(self, review: CaseReview, edit: Edit) -> None:
        changes = review.preview_edit(edit)
        self._coordinates = np.unravel_index(changes.flat_indices, review.grid.shape, order="F")
        self._kinds = np.where(changes.label_indices > 0, np.uint8(ADDED), np.uint8(REMOVED))
        self.slices = review.find_slices(changes.flat_indices, edit.plane)
        """The indices of the changed slices, in the plane of `edit`."""
        counts = np.bincount(self._kinds, minlength=REMOVED + 1)
        effects = [
            f"{verb} {counts[kind]:,} voxels" for verb, kind in (("adds", ADDED), ("erases", REMOVED)) if counts[kind]
        ]
        self.message = (
            f"This {' and '.join(effects)}: {review.describe_changes(changes, edit.plane)}." if effects else ""
        )
        if approved := review.approved_slices.intersection(
            review.find_slices(changes.flat_indices, review.journal.plane)
        ):
            self.message += f" It ends the approval of {review.describe_slices(approved)}."

    def render_slice(self, orientation: CanonicalOrientation, index: int) -> np.ndarray:
        """Return the canonical slice `index` of `orientation`, with `ADDED` or `REMOVED` at each changed pixel."""
        is_on_slice = self._coordinates[orientation.stored_axes[0]] == orientation.to_stored_slice(index)
        _, rows, columns = orientation.from_stored(np.column_stack([axis[is_on_slice] for axis in self._coordinates])).T
        pixels = np.zeros(orientation.shape[1:], np.uint8)
        pixels[rows, columns] = self._kinds[is_on_slice]
        return pixels
