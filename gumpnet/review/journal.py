"""A case's edits on disk: the draft that they apply to, the list of steps, and the voxels that each step set."""

import shutil
import uuid
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from gumpnet.data.labels import Labels
from gumpnet.data.mask_metadata import MaskMetadata
from gumpnet.errors import GumpError
from gumpnet.files import (
    RECORDS_DIRECTORY,
    Document,
    Record,
    read_json,
    use_temporary_path,
    write_atomically,
    write_json,
)
from gumpnet.imaging.io.reader import prefix_errors
from gumpnet.imaging.orientation import Plane
from gumpnet.initialization.user_boxes import CaseBoxes
from gumpnet.review.edits import BoxEdit, Corners, Edit
from gumpnet.review.layers import Patch
from gumpnet.workflows.output_records import CacheKey

_FORMAT_VERSION = 3


class _Entry(Record):
    tab: str | None = None
    """The id of the browser tab that created the entry. None before format version 3."""
    sequence: int = 0
    """The position in the history, to which Redo returns the entry."""


class Step(_Entry):
    """One applied edit. Its patch is stored in `name`.npz."""

    name: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    edit: Edit = Field(discriminator="tool")
    """A DrawEdit keeps only its first point, because the patch holds its result."""
    slices: tuple[int, ...]
    """The indices of the changed slices, in the journal's plane."""
    classes: tuple[str, ...]


class Decision(_Entry):
    """An approval or a withdrawal of slice `index` or of the whole scan, or a dismissal of uncertain slices."""

    action: Literal["approve", "withdraw", "dismiss"]
    index: NonNegativeInt | None = None
    checksum: int | None = None
    """The checksum of the labels that the approval or withdrawal covered."""
    dismissed: tuple[tuple[str, int], ...] = ()


Entry = Step | Decision


class Draft(Record):
    """The mask that the edits apply to."""

    copy_name: Annotated[str, Field(pattern=r"^draft-[^/\\]+$")] | None = None
    """None if the case had no mask."""
    recipe: CacheKey | None = None
    """None unless the mask was an unmodified output of gumpnet."""
    made_by: str | None = None
    corrections: CaseBoxes | None = None
    doubtful_slices: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    metadata: MaskMetadata | None = None
    """None without a mask, and in journals of release 0.2.0."""


class Journal(Document):
    """The edit history of one case."""

    format_version: int = _FORMAT_VERSION
    input_hash: str
    plane: Plane
    mask_hash: str | None
    """The hash of the mask in the output directory when it was last opened or saved."""
    draft: Draft
    steps: tuple[Step, ...] = ()
    decisions: tuple[Decision, ...] = ()
    undone: tuple[Entry, ...] = ()
    saved: tuple[Step, ...] = ()
    """The steps that the mask in the output directory contains."""
    fine: tuple[tuple[str, int], ...] = ()
    """The class name and slice index of each dismissed uncertain slice."""
    checksum_by_approved_slice: dict[int, int] = {}  # noqa: RUF012
    """The slices that were approved before the whole scan was. They stay approved if that approval ends."""

    @property
    def entries(self) -> tuple[Entry, ...]:
        """The applied steps and decisions."""
        return *self.steps, *self.decisions

    @property
    def next_sequence(self) -> int:
        """The sequence number of a new entry."""
        return 1 + max((entry.sequence for entry in (*self.entries, *self.undone)), default=0)

    @property
    def unsaved_steps(self) -> list[Step]:
        """The steps that were applied or undone since the last save."""
        common_names = {step.name for step in self.steps} & {step.name for step in self.saved}
        return [step for step in (*self.saved, *self.steps) if step.name not in common_names]


class _LegacyEdit(Record):
    index: NonNegativeInt
    label: str
    boxes: tuple[Corners, ...]


class LegacyJournal(Document):
    """Format version 1, which held only box edits."""

    input_hash: str
    plane: Plane
    edits: list[_LegacyEdit]
    undone: list[_LegacyEdit]
    inherited: CaseBoxes | None = None

    def to_box_edits(self) -> list[BoxEdit]:
        """Return all edits in chronological order, with the undone edits last."""
        return [BoxEdit(plane=self.plane, **edit.model_dump()) for edit in (*self.edits, *self.undone[::-1])]


class JournalDirectory:
    """The directory that holds one case's journal, patches and copy of the draft."""

    def __init__(self, output_directory: Path, case_name: str) -> None:
        self.path = output_directory / RECORDS_DIRECTORY / "reviews" / case_name
        self.file, self.legacy_file = self.path / "journal.json", self.path.with_name(f"{case_name}.json")

    def read_journal(self) -> Journal | None:
        """Return the journal, or None if there is none."""
        return read_json(self.file, Journal) if self.file.is_file() else None

    def read_legacy_journal(self) -> LegacyJournal | None:
        """Return the journal of format version 1, or None if there is none."""
        return read_json(self.legacy_file, LegacyJournal) if self.legacy_file.is_file() else None

    def find_draft_file(self, draft: Draft, mask: Path | None) -> Path | None:
        """Return the copy of `draft`, or `mask` itself if the journal has not been written yet."""
        if draft.copy_name is None:
            return None
        return self.path / draft.copy_name if (self.path / draft.copy_name).is_file() else mask

    def write_journal(self, journal: Journal, mask: Path | None) -> None:
        """Copy `mask` as the draft if no copy exists, write `journal`, and delete unreferenced patches."""
        if mask and journal.draft.copy_name and not (copy := self.path / journal.draft.copy_name).is_file():
            with use_temporary_path(copy) as temporary_path:
                shutil.copyfile(mask, temporary_path)
        write_json(self.file, journal.model_copy(update={"format_version": _FORMAT_VERSION}))
        referenced_names = {step.name for step in (*journal.steps, *journal.undone) if isinstance(step, Step)}
        for file in self.path.glob("[!.]*.npz"):
            if file.stem not in referenced_names:
                file.unlink()

    def write_patch(self, patch: Patch, labels: Labels) -> str:
        """Store `patch` as values of `labels`, which stay valid if a class is added. Return the step's name."""
        name = uuid.uuid4().hex
        rows = [row for row in (patch.label_indices, patch.user_labels, patch.base_labels) if row is not None]
        label_indices = np.append(np.uint8(0), rows).astype(np.uint8)
        values = labels.to_values(label_indices.reshape(1, 1, -1))
        with write_atomically(self.path / f"{name}.npz") as stream:
            np.savez_compressed(stream, strides=np.diff(patch.flat_indices, prepend=0), values=values)
        return name

    def read_patch(self, step: Step, labels: Labels) -> Patch:
        """Read the patch of `step`, as indices of `labels`."""
        file = self.path / f"{step.name}.npz"
        with prefix_errors(file):
            try:
                with np.load(file) as stored:
                    strides, values = stored["strides"], stored["values"]
            except Exception:  # zipfile, zlib and NumPy each have their own error types.
                raise GumpError(f"this edit is missing or damaged. Restore it, or remove {self.path}.") from None
            # A patch has no base labels before format version 3.
            row_count = (values.size - 1) // len(strides) if len(strides) else 2
            return Patch(strides.cumsum(), *labels.to_label_indices(values).ravel()[1:].reshape(row_count, -1))
