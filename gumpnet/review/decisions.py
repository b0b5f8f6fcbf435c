"""Approvals, withdrawals and dismissals. Each is a journal entry, so it can be undone like an edit."""

import zlib

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.review.case_writer import write_approval
from gumpnet.review.journal import Decision, Entry
from gumpnet.review.state import CaseReview
from gumpnet.review.uncertain_slices import find_unresolved_slices


def set_approval(review: CaseReview, index: int | None, is_approved: bool, tab_id: str) -> list[str]:
    """Save `review`, and set the approval of slice `index`, or of the whole scan if it is None. Return messages."""
    if index is not None and review.is_approved:
        raise GumpError(f"The whole scan {review.case.name} is approved. Withdraw that approval first.")
    was_approved = _is_approved(review, index)
    messages = _store_approval(review, index, is_approved)
    if was_approved != is_approved:
        decision = Decision(
            action="approve" if is_approved else "withdraw",
            tab=tab_id,
            sequence=review.journal.next_sequence,
            index=index,
            checksum=_get_checksum(review, index),
        )
        # This decision supersedes those of other tabs about the same slice or scan.
        retained = [d for d in review.journal.decisions if d.tab == tab_id or d.dismissed or d.index != index]
        review.update_journal(decisions=(*retained, decision))
    return messages


def dismiss_slices(review: CaseReview, label: str, first: int, last: int, tab_id: str) -> list[str]:
    """Dismiss the uncertain slices of the class `label` from `first` to `last`, inclusive. Return messages."""
    unresolved = [(review.labels.names[class_index], index) for class_index, index in find_unresolved_slices(review)]
    if not (dismissed := tuple((name, n) for name, n in unresolved if name == label and first <= n <= last)):
        return []
    journal = review.journal
    decision = Decision(action="dismiss", tab=tab_id, sequence=journal.next_sequence, dismissed=dismissed)
    review.update_journal(fine=(*journal.fine, *dismissed), decisions=(*journal.decisions, decision))
    return [f"Dismissed {label} on {review.describe_slices([index for _, index in dismissed])}."]


def toggle_decision(review: CaseReview, decision: Decision) -> list[str]:
    """Undo `decision` if it is applied, and redo it otherwise. Return messages.

    An approval or withdrawal is discarded instead if the voxels that it covered have changed.
    """
    is_undo = decision in review.journal.decisions
    decisions = tuple(other for other in review.journal.decisions if other != decision)
    undone: tuple[Entry, ...] = tuple(other for other in review.journal.undone if other != decision)
    fine, index = review.journal.fine, decision.index
    if decision.action == "dismiss":
        fine = tuple(key for key in fine if key not in decision.dismissed) + (() if is_undo else decision.dismissed)
        slices = review.describe_slices([index for _, index in decision.dismissed])
        messages = [f"{'Restored' if is_undo else 'Dismissed'} uncertain {slices}."]
    elif decision.checksum != _get_checksum(review, index) or (index is not None and review.is_approved):
        review.update_journal(decisions=decisions, undone=undone)
        return [f"The approval of {_describe_scope(review, index)} is unchanged, because a later change supersedes it."]
    else:
        messages = _store_approval(review, index, (decision.action == "approve") != is_undo)
    if is_undo:
        review.update_journal(fine=fine, decisions=decisions, undone=(*undone, decision))
    else:
        review.update_journal(fine=fine, decisions=(*decisions, decision), undone=undone)
    return messages


def _is_approved(review: CaseReview, index: int | None) -> bool:
    return review.is_approved if index is None else index in review.approved_slices


def _get_checksum(review: CaseReview, index: int | None) -> int:
    return zlib.crc32(np.array(review.checksums, "<u4").tobytes()) if index is None else review.checksums[index]


def _describe_scope(review: CaseReview, index: int | None) -> str:
    return f"the whole scan {review.case.name}" if index is None else review.describe_slices([index])


def _store_approval(review: CaseReview, index: int | None, is_approved: bool) -> list[str]:
    slices, scope = review.approved_slices, _describe_scope(review, index)
    if index is not None:
        slices = slices | {index} if is_approved else slices - {index}
    elif is_approved:
        review.update_journal(checksum_by_approved_slice={n: review.checksums[n] for n in sorted(slices)})
    messages = write_approval(review, None if index is None and is_approved else slices)
    return [f"Approved {scope}." if is_approved else f"Withdrew the approval of {scope}.", *messages]
