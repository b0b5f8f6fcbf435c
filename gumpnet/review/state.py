"""One case under review. Each edit is on disk before the response is sent, so it survives a closed tab or a crash."""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gumpnet.errors import GumpError
from gumpnet.export.measurements import find_runs
from gumpnet.imaging.io.cases import Case
from gumpnet.imaging.orientation import CanonicalOrientation, Plane
from gumpnet.review import tools
from gumpnet.review.case_loader import check_same_scan, load_current_journal, read_label_indices
from gumpnet.review.edits import (
    BoxEdit,
    ClassRangeEdit,
    DrawEdit,
    Edit,
    RemoveComponentEdit,
    RevertEdit,
    SliceRangeEdit,
)
from gumpnet.review.interpolation import interpolate_slices
from gumpnet.review.journal import JournalDirectory, Step
from gumpnet.review.layers import MaskLayers, Patch, SliceStack
from gumpnet.review.model_assistant import ModelAssistant
from gumpnet.review.project import Project
from gumpnet.workflows.approvals import read_approval
from gumpnet.workflows.output_records import CaseOutput

_INVALID_EDIT_MESSAGE = "The edit does not fit this scan. Reload the page."
_MAX_LISTED_RANGES = 6


def _compute_checksum(pixels: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data)


class CaseReview:
    """The scan, mask and edit history of one open case."""

    def __init__(self, project: Project, case: Case) -> None:
        self.project, self.case, self.labels = project, case, project.labels
        self.output = CaseOutput(project.directory, case.name)
        self._directory = directory = JournalDirectory(project.directory.path, case.name)
        self.stamp = project.get_stamp(case)
        """The stamps of the mask and the journal when this object last read or wrote them."""
        self.channels = case.read_channels()
        self.grid, mask = self.channels[0].grid, self.mask_file
        self.journal = load_current_journal(
            project, directory, self.output, mask, case.compute_content_hash(), self.grid
        )
        self.orientation, draft = CanonicalOrientation.from_grid(self.grid, self.journal.plane), self.journal.draft
        self.layers = MaskLayers(read_label_indices(directory.find_draft_file(draft, mask), self.labels, self.grid))
        if draft.corrections and draft.corrections.voxels:
            draft.corrections.voxels.apply_to(self.layers.user_labels, self.labels)
        draft_slices = self.orientation.get_view(self.layers.draft)
        self.classes_in_draft = [set(self.labels.find_present_classes(pixels)) for pixels in draft_slices]
        self.classes_by_slice = list(self.classes_in_draft)
        self.approval = read_approval(mask) if mask else None
        self._assistant: ModelAssistant | None = None
        self._inverses = [self.layers.apply_patch(directory.read_patch(s, self.labels)) for s in self.journal.steps]
        self.checksums = [_compute_checksum(pixels) for pixels in self.orientation.get_view(self.layers.label_indices)]
        """The checksum of the labels of each slice."""
        self._refresh_slices(Patch.concatenate(self._inverses).flat_indices)
        self._saved_checksums: list[int] = []
        """Those of the mask file. They are only valid, and only needed, for an approved mask with unsaved steps."""
        if self.approval and self.journal.unsaved_steps:
            saved = self.orientation.get_view(read_label_indices(mask, self.labels, self.grid))
            self._saved_checksums = [_compute_checksum(pixels) for pixels in saved]
        self._migrate_legacy_journal()

    @property
    def mask_file(self) -> Path | None:
        """The case's mask in the output directory, if any."""
        return self.project.find_mask(self.case)

    @property
    def edits(self) -> list[Edit]:
        """The applied edits, in chronological order."""
        return [step.edit for step in self.journal.steps]

    @property
    def assistant(self) -> ModelAssistant:
        """The assistant for the project's current model. Raises GumpError if there is no model."""
        if not (model := self.project.model):
            raise GumpError("Boxes need a model. Use a scribble, the lasso or the brush.")
        if self._assistant is None or self._assistant.model is not model:
            self._assistant = ModelAssistant(model, self.channels, self.journal.draft.corrections)
        return self._assistant

    @property
    def is_approved(self) -> bool:
        """Whether the whole scan is approved and has no unsaved edits."""
        return self.approval is not None and self.approval.slices is None and not self.journal.unsaved_steps

    @property
    def approved_slices(self) -> set[int]:
        """The indices of the individually approved slices, except those edited since."""
        if self.approval is None:
            return set()
        if self.approval.slices is None:
            return {
                n for n, checksum in self.journal.checksum_by_approved_slice.items() if checksum == self.checksums[n]
            }
        if self.approval.slice_axis != self.orientation.stored_axes[0]:
            return set()
        saved = self._saved_checksums if self.journal.unsaved_steps else self.checksums
        return {n for n in map(self.orientation.to_stored_slice, self.approval.slices) if saved[n] == self.checksums[n]}

    def get_stack(self, plane: Plane, edited_index: int | None) -> SliceStack:
        """Return the layers as slices of `plane`. Approved slices are protected, except slice `edited_index`."""
        orientation = CanonicalOrientation.from_grid(self.grid, plane)
        is_approved = np.zeros(np.where(np.arange(3) == self.orientation.stored_axes[0], self.grid.shape, 1), bool)
        protected = self.approved_slices - {edited_index if plane == self.journal.plane else None}
        self.orientation.get_view(is_approved)[list(protected)] = True
        layers = self.layers.label_indices, self.layers.user_labels, np.broadcast_to(is_approved, self.grid.shape)
        return SliceStack(orientation, *map(orientation.get_view, layers))

    def preview_edit(self, edit: Edit) -> Patch:
        """Return the voxels whose label `edit` would change, without applying it."""
        patch, _ = self._create_patch(edit)
        return self._select_changes(patch)

    def apply_edit(self, edit: Edit, tab_id: str) -> str:
        """Record and apply `edit` of the tab `tab_id`. Return a message that describes the change."""
        patch, warning = self._create_patch(edit)
        changes = self._select_changes(patch)
        message = f"Changed {self.describe_changes(changes, edit.plane)}. " if len(changes.flat_indices) else ""
        # An edit that changes no label can still protect voxels or set boxes, which must not end an approval.
        if message or (not self.is_approved and (len(patch.flat_indices) or isinstance(edit, BoxEdit | RevertEdit))):
            self._append_step(edit, patch, tab_id)
        return (message + warning).strip() or "Nothing changed."

    def toggle_step(self, step: Step) -> None:
        """Undo `step` if it is applied, and otherwise redo it at its original position. Later steps stay applied."""
        steps, undone = self.journal.steps, self.journal.undone
        if step in steps:
            self._set_steps([other for other in steps if other != step], undone=(*undone, step))
        else:
            ordered = sorted((*steps, step), key=lambda other: other.sequence)
            self._set_steps(ordered, undone=tuple(other for other in undone if other != step))

    def find_slices(self, flat_indices: np.ndarray, plane: Plane) -> list[int]:
        """Return the canonical indices of the slices in `plane` that contain `flat_indices`."""
        orientation = CanonicalOrientation.from_grid(self.grid, plane)
        positions = np.unravel_index(flat_indices, self.grid.shape, order="F")[orientation.stored_axes[0]]
        return sorted(map(orientation.to_stored_slice, np.flatnonzero(np.bincount(positions)).tolist()))

    def describe_changes(self, changes: Patch, plane: Plane) -> str:
        """Name the classes, and the slices in `plane`, that the unapplied patch `changes` affects."""
        slices = self.describe_slices(self.find_slices(changes.flat_indices, plane), plane)
        return f"{', '.join(self._find_classes(changes)) or 'unlabelled voxels'} on {slices}"

    def update_journal(self, **changes: Any) -> None:
        """Apply `changes` to the journal's fields, on disk first and then in memory."""
        journal = self.journal.model_copy(update=changes)
        self._directory.write_journal(journal, self.mask_file)
        mask_stamp, journal_stamp = self.project.get_stamp(self.case)
        self.journal, self.stamp = journal, (mask_stamp if "mask_hash" in changes else self.stamp[0], journal_stamp)

    def describe_slices(self, indices: Collection[int], plane: Plane | None = None) -> str:
        """Format the canonical `indices` of `plane` as stored indices, such as "axial slices 3 to 5, 9 of CASE"."""
        orientation = CanonicalOrientation.from_grid(self.grid, plane := plane or self.journal.plane)
        if orientation.shape[0] == 1:
            return self.case.name
        runs = find_runs(map(orientation.to_stored_slice, indices))
        ranges = [f"{first} to {last}" if last > first else str(first) for first, last in runs]
        if len(ranges) > _MAX_LISTED_RANGES:
            ranges[_MAX_LISTED_RANGES - 2 : -1] = ["…"]
        return f"{plane} slice{'s' * (len(indices) > 1)} {', '.join(ranges)} of {self.case.name}"

    def _select_changes(self, patch: Patch) -> Patch:
        return patch.select_voxels(self.layers.get_labels(patch.flat_indices) != patch.label_indices)

    def _find_classes(self, changes: Patch) -> tuple[str, ...]:
        changed = set(np.union1d(self.layers.get_labels(changes.flat_indices), changes.label_indices).tolist())
        classes = zip(self.labels.names, self.labels.label_indices_by_class, strict=True)
        return tuple(name for name, label_indices in classes if changed.intersection(label_indices))

    def _append_step(self, edit: Edit, patch: Patch, tab_id: str | None) -> None:
        changes, base_labels = self._select_changes(patch), self.layers.get_labels(patch.flat_indices)
        step = Step(
            tab=tab_id,
            sequence=self.journal.next_sequence,
            name=self._directory.write_patch(replace(patch, base_labels=base_labels), self.labels),
            edit=edit.model_copy(update={"points": edit.points[:1]}) if isinstance(edit, DrawEdit) else edit,
            slices=tuple(self.find_slices(changes.flat_indices, self.journal.plane)),
            classes=self._find_classes(changes),
        )
        self._set_steps([*self.journal.steps, step])

    def _set_steps(self, steps: Sequence[Step], **changes: Any) -> None:
        """Store `steps` and `changes` in the journal, and replay the mask from the first step that differs."""
        pairs = enumerate(zip(self.journal.steps, steps, strict=False))
        start = next((n for n, (old, new) in pairs if old.name != new.name), min(len(steps), len(self.journal.steps)))
        patches = [self._directory.read_patch(step, self.labels) for step in steps[start:]]
        if not self.journal.unsaved_steps:
            self._saved_checksums = list(self.checksums)
        self.update_journal(steps=tuple(steps), **changes)
        inverses = self._inverses[start:]
        for inverse in reversed(inverses):
            self.layers.apply_patch(inverse)
        self._inverses[start:] = [self.layers.apply_patch(patch) for patch in patches]
        self._refresh_slices(Patch.concatenate([*inverses, *patches]).flat_indices)

    def _refresh_slices(self, flat_indices: np.ndarray) -> None:
        slices = self.orientation.get_view(self.layers.label_indices)
        for index in self.find_slices(flat_indices, self.journal.plane):
            pixels = np.ascontiguousarray(slices[index])
            self.classes_by_slice[index] = set(self.labels.find_present_classes(pixels))
            self.checksums[index] = _compute_checksum(pixels)

    def _get_label_index(self, label: str) -> int:
        if label not in self.project.label_names:
            raise GumpError(_INVALID_EDIT_MESSAGE)
        return self.project.label_names.index(label) + 1

    def _create_patch(self, edit: Edit) -> tuple[Patch, str]:
        """Return the patch of `edit`, and a warning or an empty string."""
        last = edit.last if isinstance(edit, SliceRangeEdit) else edit.index
        stack = self.get_stack(edit.plane, edit.index if last == edit.index else None)
        if not edit.index <= last < stack.orientation.shape[0]:
            raise GumpError(_INVALID_EDIT_MESSAGE)
        patch, warning = (
            self._create_box_patch(stack, edit) if isinstance(edit, BoxEdit) else (self._run_tool(stack, edit), "")
        )
        # Where regions overlap, a box sets a class, which consists of several labels.
        if edit.visible_label is None or (isinstance(edit, BoxEdit) and self.labels.has_overlap):
            return patch, warning
        current = self.layers.get_labels(patch.flat_indices)
        visible = tools.restrict_patch(patch, current, self._get_label_index(edit.visible_label))
        if len(visible.flat_indices) < len(patch.flat_indices):
            warning = f"{warning} Hidden classes are unchanged.".strip()
        return visible, warning

    def _run_tool(self, stack: SliceStack, edit: DrawEdit | RemoveComponentEdit | ClassRangeEdit | RevertEdit) -> Patch:
        if isinstance(edit, RevertEdit):
            return tools.revert_slices(stack, edit, self._get_unedited_mask())
        if isinstance(edit, RemoveComponentEdit):
            return tools.remove_component(stack, edit)
        label_index = self._get_label_index(edit.label)
        if isinstance(edit, DrawEdit):
            channels = [stack.orientation.get_view(channel.voxels) for channel in self.channels]
            return tools.draw_shape(stack, edit, label_index, channels)
        if edit.tool == "clear":
            return tools.clear_slices(stack, edit, label_index)
        drawn_slices, is_drawn = [], np.zeros(self.grid.shape, bool, order="F")
        for other, inverse in zip(self.edits, self._inverses, strict=True):
            if isinstance(other, DrawEdit | BoxEdit) and (other.plane, other.label) == (edit.plane, edit.label):
                drawn_slices.append(other.index)
                is_drawn.T.reshape(-1)[inverse.flat_indices] = True
        return interpolate_slices(stack, edit, label_index, drawn_slices, stack.orientation.get_view(is_drawn))

    def _create_box_patch(
        self, stack: SliceStack, edit: BoxEdit, *, replaces_slices: bool = False
    ) -> tuple[Patch, str]:
        _, height, width = stack.orientation.shape
        is_in_bounds = all(0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height for x0, y0, x1, y1 in edit.boxes)
        if not is_in_bounds or edit.label not in self.labels.names or edit.plane != self.assistant.plane:
            raise GumpError(_INVALID_EDIT_MESSAGE)
        patch, empty_slices = self.assistant.create_box_patch(stack, self.edits, edit, replaces_slices=replaces_slices)
        slices = self.describe_slices(empty_slices, edit.plane)
        warning = f"The box gave no contour of {edit.label} on {slices}: use a scribble or the lasso."
        return patch, warning if empty_slices else ""

    def _get_unedited_mask(self) -> np.ndarray:
        model = self.project.model
        if model and model.compute_cache_key(self.journal.input_hash) != self.journal.draft.recipe:
            return self.assistant.prediction.label_indices.voxels
        return self.layers.draft

    def _migrate_legacy_journal(self) -> None:
        """Replay the edits of a version 1 journal. Its file is deleted only once all are in the new journal."""
        if not (legacy := self._directory.read_legacy_journal()):
            return
        file, edits, project = self._directory.legacy_file, legacy.to_box_edits(), self.project
        input_hash, unknown_labels = self.journal.input_hash, {edit.label for edit in edits} - {*self.labels.names}
        if edits and check_same_scan(input_hash, legacy.input_hash, file, "holds edits of", project.overwrite):
            if not project.model or legacy.plane != self.assistant.plane or unknown_labels:
                raise GumpError(f"{file} holds boxes for another model. Use that model, or another directory for -o.")
            for edit in edits:
                patch, _ = self._create_box_patch(self.get_stack(edit.plane, edit.index), edit, replaces_slices=True)
                self._append_step(edit, patch, None)
            for _ in legacy.undone:
                self.toggle_step(self.journal.steps[-1])
        file.unlink()
