"""The cases of a review: their states, their order, and a cache of the open ones."""

import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gumpnet.data.label_maps import LabelMap
from gumpnet.data.mask_metadata import ReviewStatus, read_mask_metadata
from gumpnet.data.masks import load_mask
from gumpnet.errors import GumpError
from gumpnet.export.measurements import Measurement, measure_classes
from gumpnet.files import RECORDS_DIRECTORY, hash_values, lock_directory
from gumpnet.imaging.io.cases import Case
from gumpnet.imaging.io.reader import prefix_errors
from gumpnet.imaging.volume import Volume
from gumpnet.review.history import TabRegistry
from gumpnet.review.journal import Journal, JournalDirectory
from gumpnet.review.priority import ReviewPriority, compute_priorities
from gumpnet.review.project import Project, get_file_stamp
from gumpnet.review.revisions import RevisionLog
from gumpnet.review.state import CaseReview
from gumpnet.workflows.approvals import is_unedited_draft, read_approval
from gumpnet.workflows.batch import BatchMethod
from gumpnet.workflows.case_results import collect_case_files
from gumpnet.workflows.output_records import CaseOutput, OutputProvenance, hash_source_path

_MAX_OPEN_CASES = 3


def get_case_state(mask: Path | None, journal: Journal | None) -> ReviewStatus:
    """Return the review status of `mask`, or "edited" if `journal` has unsaved steps."""
    if journal and journal.unsaved_steps:
        return "edited"
    return read_mask_metadata(mask).status if mask else "draft"


@dataclass(frozen=True)
class _CaseSummary:
    stamp: object
    state: ReviewStatus
    has_unsaved: bool
    approved_slice_count: int
    measurements: Sequence[Measurement]


class Worklist:
    """Thread-safe access to the cases of a project."""

    def __init__(self, project: Project, rejections: Sequence[str] = ()) -> None:
        self.project, self.cases, self.tabs = project, project.cases, TabRegistry()
        self.rejections = rejections
        """The errors of the inputs that gave no case. Each begins with the input's path."""
        self.errors: dict[str, str] = {}
        """By case name: why the case has no draft, or why its scan or mask cannot be read."""
        self._locks = {case.name: threading.Lock() for case in self.cases}
        self._open_reviews: dict[str, CaseReview] = {}
        self._summaries: dict[str, _CaseSummary] = {}
        self._external_measurements: dict[str, tuple[object, Sequence[Measurement]]] = {}
        self.revision_logs: dict[str, RevisionLog] = {}
        """By name, for the cases that have been opened."""

    @contextmanager
    def record_errors(self, case: Case) -> Generator[None]:
        """Show an error that the block raises in the row of `case`, and raise it again."""
        try:
            yield
        except (GumpError, OSError) as error:
            self.errors[case.name] = str(error)
            raise

    @contextmanager
    def lock_review(self, case: Case) -> Generator[CaseReview]:
        """Lock `case` and yield its review as it is on disk. With a model, a missing draft is predicted first."""
        with self.record_errors(case):
            if self.project.model and not self.project.find_mask(case) and self.is_unedited(case):
                self.write_draft(case, self.project.model.get_method(), only_if_missing=True)
        with self._lock_case(case):
            review = self._open_reviews.get(case.name)
            if review is None or review.stamp != self.project.get_stamp(case):
                with self.record_errors(case):
                    review = CaseReview(self.project, case)
                self.errors.pop(case.name, None)
                self.tabs.register_authors(review.journal, are_open=case.name in self.revision_logs)
            others = [entry for entry in self._open_reviews.copy().items() if entry[0] != case.name]
            self._open_reviews = dict([*others, (case.name, review)][-_MAX_OPEN_CASES:])
            self.revision_logs.setdefault(case.name, RevisionLog(review)).record_changes(review, None)
            yield review

    def get_review(self, case: Case) -> CaseReview:
        """Return the review of `case` for reading. Another thread may be changing it."""
        if review := self._open_reviews.get(case.name):
            return review
        with self.lock_review(case) as review:
            return review

    def prefetch_case(self, case: Case) -> None:
        """Open `case`, unless its draft has yet to be predicted."""
        if self.project.find_mask(case) or not self.project.model:
            with suppress(GumpError, OSError):  # The error is shown in the case's row.
                self.get_review(case)

    def is_unedited(self, case: Case) -> bool:
        """Return whether a new draft of `case` would replace no edit, approval or external mask."""
        directory, mask = JournalDirectory(self.project.directory.path, case.name), self.project.find_mask(case)
        if (journal := directory.read_journal()) and journal.unsaved_steps:
            return False
        return not mask or (is_unedited_draft(mask) and not read_approval(mask) and not directory.legacy_file.is_file())

    def write_draft(self, case: Case, method: BatchMethod, *, only_if_missing: bool = False) -> bool:
        """Segment `case` with `method`. Return whether the draft was written: the user may have edited it meanwhile."""
        output = CaseOutput(self.project.directory, case.name)
        provenance = OutputProvenance(method.compute_cache_key(case), hash_source_path(case.source_path))
        channels = case.read_channels()
        with prefix_errors(case.channels[0]):
            files, messages = collect_case_files(case, method.segment(case, channels))
        with self._lock_case(case):
            if not self.is_unedited(case) or (only_if_missing and self.project.find_mask(case)):
                return False
            output.require_replaceable(provenance, files.required, self.project.overwrite)
            messages += output.write_files(provenance, files, (), overwrite=False).messages
            self._open_reviews.pop(case.name, None)
        self.errors.pop(case.name, None)
        if missing := [measurement.name for measurement in files.measurements if not measurement.pieces]:
            is_empty = len(missing) == len(files.measurements)
            messages.append(
                "nothing was found, so its draft is empty." if is_empty else f"no {', '.join(missing)} was found."
            )
        for message in messages:
            self.project.reporter.say(f"{case.name}: {message}")
        return True

    def measure_external_mask(self, case: Case) -> None:
        """Measure the mask of `case` for sorting, if gumpnet did not write it and so recorded no measurements."""
        mask, labels = self.project.find_mask(case), self.project.labels
        if mask and not CaseOutput(self.project.directory, case.name).read_intact_record():
            stamp, loaded = get_file_stamp(mask), load_mask(mask, LabelMap(labels), check_sides=False)
            measurements = measure_classes(Volume(loaded.label_indices, loaded.grid), loaded.label_indices, labels, {})
            self._external_measurements[case.name] = stamp, measurements

    def list_rows(self) -> list[dict[str, Any]]:
        """Return a row for each case: lowest estimated quality first, then partly approved, then approved cases."""
        masks = self.project.find_masks()
        summaries = {case.name: self._get_summary(case, masks.get(case.name)) for case in self.cases}
        cached = self._external_measurements.copy().items()
        external = {name: values for name, (stamp, values) in cached if stamp == get_file_stamp(masks.get(name))}
        priorities = compute_priorities(
            {
                name: s.measurements or external.get(name, ())
                for name, s in summaries.items()
                if not s.approved_slice_count
            }
        )
        rows = []
        for case_index, (name, summary) in enumerate(summaries.items()):
            # Cases that still await the model's draft sort after those that can be reviewed now.
            score, note = float(name in masks or bool(self.project.model)), "No mask yet" * (name not in masks)
            priority = priorities.get(name, ReviewPriority(False, score, note))
            row = {
                "number": case_index,
                "name": name,
                "state": summary.state,
                "hasUnsaved": summary.has_unsaved,
                "approvedSliceCount": summary.approved_slice_count,
                "note": self.errors.get(name) or priority.note,
                "hasError": name in self.errors,
            }
            group = summary.state == "approved", summary.approved_slice_count > 0, name in self.errors
            rows.append(((group, not priority.has_warning, priority.score), row))
        return [row for _, row in sorted(rows, key=lambda pair: pair[0])]

    def list_rejected_rows(self) -> list[dict[str, Any]]:
        """Return a row without a number for each input that gave no case."""
        common = {"number": None, "state": "unreadable", "hasUnsaved": False, "approvedSliceCount": 0, "hasError": True}
        return [common | {"name": Path(error.partition(": ")[0]).name, "note": error} for error in self.rejections]

    def _get_summary(self, case: Case, mask: Path | None) -> _CaseSummary:
        directory = JournalDirectory(self.project.directory.path, case.name)
        stamp, summary = (get_file_stamp(mask), get_file_stamp(directory.file)), self._summaries.get(case.name)
        if summary is None or summary.stamp != stamp:
            summary = _CaseSummary(stamp, "draft", False, 0, ())
            with suppress(GumpError, OSError), self.record_errors(case):
                journal, approval = directory.read_journal(), read_approval(mask) if mask else None
                record = CaseOutput(self.project.directory, case.name).read_intact_record()
                summary = _CaseSummary(
                    stamp,
                    get_case_state(mask, journal),
                    bool(journal and journal.unsaved_steps),
                    len(approval.slices or ()) if approval else 0,
                    record.measurements if record else (),
                )
            self._summaries[case.name] = summary
        return summary

    @contextmanager
    def _lock_case(self, case: Case) -> Generator[None]:
        """Lock `case` against other threads and other processes."""
        directory, name = self.project.directory.path / RECORDS_DIRECTORY, f"review-{hash_values(case.name)[:16]}.lock"
        with self._locks[case.name], lock_directory(directory, name, wait=True):
            yield
