"""Random sequences of edits, undo, second tabs and approvals, checked against a simple model of the rules."""

import itertools
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from helpers import read_voxels
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from reviewing import ReviewClient, make_square

from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.volume import LPS_TO_RAS, Grid, Volume

SLICE_COUNT, SIZE = 3, 4
CLASS_NAMES = {1: "liver", 2: "spleen"}
TAB_IDS = ("one", "two")
tab_ids, slice_indices, labels = st.sampled_from(TAB_IDS), st.integers(0, SLICE_COUNT - 1), st.sampled_from([1, 2])


@dataclass(eq=False)
class Edit:
    """Painting sets `label` at `where`. Erasing removes the voxels at `where` that had `label` and still have it."""

    order: int
    where: np.ndarray
    label: int
    erase: bool


@dataclass(eq=False)
class Decision:
    index: int | None
    is_approved: bool
    content: bytes


class ReviewModel:
    """The rules: the mask is the draft with the applied edits, and an approval holds for what it was given to."""

    def __init__(self, draft):
        self.draft, self.file_mask, self.edits, self.saved_edits = draft, draft, set(), set()
        self.is_file_approved, self.content_by_approved_slice = False, {}
        self.undo_stacks, self.redo_stacks = ({tab_id: [] for tab_id in TAB_IDS} for _ in range(2))

    @property
    def mask(self):
        mask = self.draft.copy()
        for edit in sorted(self.edits, key=lambda edit: edit.order):
            mask[edit.where & (mask == edit.label) if edit.erase else edit.where] = 0 if edit.erase else edit.label
        return mask

    @property
    def is_approved(self):
        return self.is_file_approved and self.edits == self.saved_edits

    @property
    def approved_slices(self):
        return sorted(n for n, content in self.content_by_approved_slice.items() if content == self.get_content(n))

    def get_content(self, index):
        return (self.mask if index is None else self.mask[index]).tobytes()

    def save_mask(self):
        self.content_by_approved_slice = {index: self.get_content(index) for index in self.approved_slices}
        self.is_file_approved, self.file_mask, self.saved_edits = self.is_approved, self.mask, set(self.edits)

    def set_approval(self, index, is_approved):
        self.save_mask()
        if index is None:
            self.is_file_approved = is_approved
        elif is_approved:
            self.content_by_approved_slice[index] = self.get_content(index)
        else:
            self.content_by_approved_slice.pop(index, None)

    def record_entry(self, tab_id, entry):
        self.undo_stacks[tab_id].append(entry)
        self.redo_stacks[tab_id].clear()


class ReviewMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.counter = Path(tempfile.mkdtemp()), itertools.count()
        self.mask_file = self.root / "out/a.nii.gz"
        draft = np.zeros((SLICE_COUNT, SIZE, SIZE), np.uint8)
        draft[:, 1, :2], draft[1:, 2, 1:] = 1, 2
        # In LPS order, the transposed voxels are the displayed slices.
        grid = Grid(draft.T.shape, LPS_TO_RAS)
        save_nifti(Volume(np.arange(draft.size, dtype=np.int16).reshape(grid.shape), grid), self.root / "in/a.nii.gz")
        self.write_mask_file(draft)
        self.model = ReviewModel(draft)
        self.restart_server()

    def teardown(self):
        shutil.rmtree(self.root)

    def write_mask_file(self, mask):
        image = nibabel.Nifti1Image(mask.T, LPS_TO_RAS)
        image.header["descrip"] = str(next(self.counter))
        self.mask_file.parent.mkdir(exist_ok=True)
        nibabel.save(image, self.mask_file)

    def post_checked_action(self, tab_id, action, *, is_invalid=False, **content):
        """Post `action`, which only a tab that has shown every change may do. Return whether it was accepted."""
        is_rejected = is_invalid or tab_id in self.stale_tabs
        self.tabs[tab_id].post_action(action, 409 if is_rejected else 200, **content)
        return not is_rejected

    def toggle_edit(self, tab_id, edit):
        before = self.model.mask
        self.model.edits ^= {edit}
        if (self.model.mask != before).any():
            self.stale_tabs |= set(TAB_IDS) - {tab_id}

    def add_edit(self, tab_id, edit):
        self.toggle_edit(tab_id, edit)
        self.model.record_entry(tab_id, edit)

    @rule()
    def restart_server(self):
        client = ReviewClient(self.root, labels="liver=1,spleen=2")
        self.tabs, self.stale_tabs = {tab_id: client.open_tab(tab_id=tab_id) for tab_id in TAB_IDS}, set()

    @rule(tab_id=tab_ids)
    def show_changes(self, tab_id):
        self.tabs[tab_id].reload()
        self.stale_tabs.discard(tab_id)

    @rule(tab_id=tab_ids, index=slice_indices, corner=st.integers(0, SIZE - 2), label=labels, erase=st.booleans())
    def draw_square(self, tab_id, index, corner, label, erase):
        points = make_square(corner, corner, corner + 2, corner + 2)
        self.tabs[tab_id].post_edit("lasso", index, label=CLASS_NAMES[label], erase=erase, points=points)
        mask, where = self.model.mask, np.zeros(self.model.draft.shape, bool)
        where[index, corner : corner + 2, corner : corner + 2] = True
        changes_mask = (mask[where] == label).any() if erase else (mask[where] != label).any()
        marks_voxels = not erase or (mask[where] == 0).any()
        if changes_mask or (marks_voxels and not self.model.is_approved):
            self.add_edit(tab_id, Edit(next(self.counter), where & (mask == label) if erase else where, label, erase))

    @rule(tab_id=tab_ids, label=labels)
    def clear_class(self, tab_id, label):
        edit = {"tool": "clear", "plane": "axial", "index": 0, "last": SLICE_COUNT - 1, "label": CLASS_NAMES[label]}
        where = self.model.mask == label
        where[self.model.approved_slices] = False
        if self.post_checked_action(tab_id, "preview", edit=edit):
            np.testing.assert_array_equal(self.tabs[tab_id].get_preview(), 2 * where)
        if self.post_checked_action(tab_id, "edit", edit=edit) and where.any():
            self.add_edit(tab_id, Edit(next(self.counter), where, label, erase=True))

    @rule(tab_id=tab_ids, action=st.sampled_from(["undo", "undo", "redo"]))
    def move_in_history(self, tab_id, action):
        model = self.model
        source, target = [model.undo_stacks[tab_id], model.redo_stacks[tab_id]][:: 1 if action == "undo" else -1]
        if source and isinstance(source[-1], Edit):
            self.tabs[tab_id].post_action(action)
            self.toggle_edit(tab_id, source[-1])
            target.append(source.pop())
        elif self.post_checked_action(tab_id, action) and source:
            decision = source.pop()
            is_superseded = decision.index is not None and model.is_approved
            if decision.content == model.get_content(decision.index) and not is_superseded:
                model.set_approval(decision.index, decision.is_approved == (action == "redo"))
                target.append(decision)

    @rule(tab_id=tab_ids, index=st.none() | slice_indices, is_approved=st.sampled_from([True, True, False]))
    def set_approval(self, tab_id, index, is_approved):
        model = self.model
        is_invalid = index is not None and model.is_approved
        if not self.post_checked_action(tab_id, "approve", is_invalid=is_invalid, index=index, is_approved=is_approved):
            return
        was_approved = model.is_approved if index is None else index in model.approved_slices
        model.set_approval(index, is_approved)
        if was_approved != is_approved:
            for stack in (model.undo_stacks[other] for other in TAB_IDS if other != tab_id):
                stack[:] = [entry for entry in stack if isinstance(entry, Edit) or entry.index != index]
            model.record_entry(tab_id, Decision(index, is_approved, model.get_content(index)))

    @rule(tab_id=tab_ids)
    def save_mask(self, tab_id):
        if self.post_checked_action(tab_id, "save"):
            self.model.save_mask()

    @rule(index=slice_indices, position=st.integers(0, SIZE - 1))
    def change_file_externally(self, index, position):
        previous, mask = self.model, self.model.file_mask.copy()
        mask[index, position, position] = (mask[index, position, position] + 1) % 3
        self.write_mask_file(mask)
        self.model = ReviewModel(mask)
        self.model.edits = previous.edits - previous.saved_edits
        for tab_id, stack in previous.undo_stacks.items():
            self.model.undo_stacks[tab_id] = [entry for entry in stack if entry in self.model.edits]
        if (self.model.mask != previous.mask).any():
            self.stale_tabs = set(TAB_IDS)

    @invariant()
    def check_state(self):
        model = self.model
        for tab_id, tab in self.tabs.items():
            status = tab.poll_status()
            assert (status["state"] == "approved", status["approved"]) == (model.is_approved, model.approved_slices)
            assert status["hasUnsaved"] == (model.edits != model.saved_edits)
            assert status["canUndo"] == bool(model.undo_stacks[tab_id])
            assert status["canRedo"] == bool(model.redo_stacks[tab_id])
            assert bool(status["unseen"]) == (tab_id in self.stale_tabs)
        np.testing.assert_array_equal(self.tabs["one"].get_label_indices(), model.mask)
        np.testing.assert_array_equal(read_voxels(self.mask_file).T, model.file_mask)


TestReview = ReviewMachine.TestCase
TestReview.settings = settings(max_examples=20, stateful_step_count=30, suppress_health_check=list(HealthCheck))
