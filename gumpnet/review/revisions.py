"""The changes of a case since the server started, from which follows what a tab has not shown yet."""

from itertools import zip_longest

from gumpnet.review.edits import BoxEdit
from gumpnet.review.state import CaseReview


def _list_box_edits(review: CaseReview) -> set[tuple[str, int]]:
    """Return the name and slice index of each box edit, which can change the boxes without changing a voxel."""
    steps = (step for step in review.journal.steps if step.edit.plane == review.journal.plane)
    return {(step.name, step.edit.index) for step in steps if isinstance(step.edit, BoxEdit)}


class RevisionLog:
    """The author and the changed slices of each revision of one case."""

    def __init__(self, review: CaseReview) -> None:
        self._changes: list[tuple[str | None, set[int]]] = []
        self._stamp, self._checksums, self._box_edits = review.stamp, list(review.checksums), _list_box_edits(review)

    @property
    def latest(self) -> int:
        """The number of the current revision."""
        return len(self._changes)

    def record_changes(self, review: CaseReview, tab_id: str | None) -> None:
        """Add a revision by `tab_id`, or by another program if it is None, if `review` has changed."""
        if (review.stamp, review.checksums) != (self._stamp, self._checksums):
            pairs, box_edits = enumerate(zip_longest(review.checksums, self._checksums)), _list_box_edits(review)
            slices = {index for index, (new, old) in pairs if new != old}
            self._changes.append((tab_id, slices | {index for _, index in box_edits ^ self._box_edits}))
            self._stamp, self._checksums, self._box_edits = review.stamp, list(review.checksums), box_edits

    def find_unseen_slices(self, tab_id: str, revision: int) -> list[int]:
        """Return the slices that anything but the tab `tab_id` has changed after `revision`."""
        changed = {
            index for author, slices in self._changes[max(revision, 0) :] if author != tab_id for index in slices
        }
        return sorted(index for index in changed if index < len(self._checksums))
