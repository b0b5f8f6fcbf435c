"""What a mask means: its classes, its origin and its approval. They are stored in the mask file, and so survive a copy.

Editors keep headers, so the metadata is valid only while the voxels and their position match those stored with it.
"""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from gumpnet.data.labels import Labels
from gumpnet.data.records import hash_file_cached, read_record
from gumpnet.errors import GumpError
from gumpnet.files import RECORDS_DIRECTORY, Document, Record, hash_values, parse_json
from gumpnet.imaging.alignment import matches_qform
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.reader import prefix_errors, read_labels
from gumpnet.imaging.io.writer import read_annotation, save_mask
from gumpnet.imaging.volume import Grid, Volume, find_nonzero_extent

ReviewStatus = Literal["draft", "edited", "approved"]
NO_BOXES_HASH = hash_values(None)
"""The hash of the corrections in the record of an unedited draft."""


class Approval(Record):
    """The approval of a whole mask, or of some of its slices."""

    slice_axis: Annotated[int, Field(ge=0, le=2)]
    slices: tuple[NonNegativeInt, ...] | None
    """Slice indices, from 0 in the mask's storage order. None means the whole mask."""

    def to_grid(self, source: Grid, target: Grid) -> Approval:
        """Convert the slices from the grid `source` to `target`, whose voxels coincide with it."""
        if self.slices is None or not target.oriented or matches_qform(source, target):
            return self
        transform = np.rint(np.linalg.solve(target.voxel_to_ras_mm, source.voxel_to_ras_mm)).astype(int)
        axis = int(np.abs(transform[:3, self.slice_axis]).argmax())
        indices = [int(transform[axis, self.slice_axis] * index + transform[axis, 3]) for index in self.slices]
        return Approval(slice_axis=axis, slices=tuple(sorted(n for n in indices if 0 <= n < target.shape[axis])))


class Origin(Record):
    """How a mask was made."""

    source: Literal["automatic", "manual", "external"] = "external"
    """From a model or atlases, drawn in the review page without a draft, or from another program."""
    made_by: str | None = None
    """A description of the model or the atlases."""
    is_edited: bool = False

    @property
    def description(self) -> str:
        """The phrase that follows "Made by" in a report."""
        if self.source == "manual":
            return "a person, who drew it in gump review"
        author = self.made_by or (
            "gumpnet" if self.source == "automatic" else "another program (the mask was given as a file)"
        )
        return f"{author}, then corrected by a person or another program" if self.is_edited else author


class MaskMetadata(Record):
    """The classes, origin and approval of a mask."""

    labels: Labels | None = None
    """None if the mask's values have no names."""
    unlabelled_classes: tuple[str, ...] = ()
    """The classes of `labels` that nobody has annotated in this mask."""
    origin: Origin = Field(default_factory=Origin)
    approval: Approval | None = None

    @property
    def status(self) -> ReviewStatus:
        """The review status. Approving slices does not approve the mask, and an external mask starts as a draft."""
        if self.approval and self.approval.slices is None:
            return "approved"
        return "edited" if self.origin.is_edited else "draft"

    @property
    def is_unedited_draft(self) -> bool:
        """Whether the mask is the uncorrected output of a model or of atlases. It may have been approved since."""
        return self.origin.source == "automatic" and not self.origin.is_edited


class _Annotation(Document):
    """The JSON in a mask file."""

    metadata: MaskMetadata
    voxel_hash: str
    voxel_to_ras_mm: list[list[float]] | None

    def is_valid_for(self, mask: Volume) -> bool:
        if self.voxel_to_ras_mm and not np.allclose(self.voxel_to_ras_mm, mask.grid.voxel_to_ras_mm[:3], 1e-4, 1e-3):
            return False
        return self.voxel_hash == _hash_voxels(mask.voxels)


class _CaseRecord(BaseModel):
    """The fields of an output directory's case record that describe its mask."""

    hash_by_file: dict[str, str]
    replaced: dict[str, str] = {}
    recipe: dict[str, str]
    made_by: str | None = None
    labels: Labels | None = None
    copy_of: ReviewStatus | None = None

    def get_origin(self, is_intact: bool) -> Origin:
        is_draft, model = self.recipe["boxes"] == NO_BOXES_HASH, self.recipe["model"]
        source: Literal["automatic", "manual", "external"] = "automatic"
        if not (self.made_by or is_draft):  # A review records the name of an external draft's copy as the model.
            source = "manual" if not model else "external" if self.copy_of or model.startswith("draft-") else source
        is_edited = self.copy_of == "edited" if self.copy_of else not is_draft
        return Origin(source=source, made_by=self.made_by, is_edited=is_edited or not is_intact)


class _SeparateApproval(Approval, Document):
    """The approval file of release 0.2.0."""

    mask_hash: str


def _hash_voxels(values: np.ndarray) -> str:
    """Hash the label `values`, whatever their integer type and memory order."""
    extent = find_nonzero_extent(values) or (slice(0, 0),) * 3
    digest = hashlib.sha256(json.dumps([values.shape, [(s.start, s.stop) for s in extent]]).encode())
    for plane in values[extent].T:
        digest.update(np.ascontiguousarray(plane, "<u2" if plane.max() > 255 else np.uint8).data)
    return digest.hexdigest()


def save_labelled_mask(mask: Volume, path: Path, metadata: MaskMetadata) -> None:
    """Write the label values in `mask` to `path`, together with `metadata`."""
    affine = mask.grid.voxel_to_ras_mm[:3].round(6).tolist() if mask.grid.oriented else None
    annotation = _Annotation(metadata=metadata, voxel_hash=_hash_voxels(mask.voxels), voxel_to_ras_mm=affine)
    save_mask(mask, path, json.dumps(annotation.model_dump(mode="json"), separators=(",", ":")))


def _get_record_file(mask_file: Path, subdirectory: str) -> Path:
    return mask_file.parent / RECORDS_DIRECTORY / subdirectory / f"{get_volume_stem(mask_file)}.json"


def _read_annotation(file: Path) -> _Annotation | None:
    with prefix_errors(file):
        text = read_annotation(file)
    return parse_json(text, _Annotation, f"the metadata in {file}") if text else None


def read_previous_labels(file: Path) -> Labels | None:
    """Return the classes of the mask `file`. In an output directory they also survive an edit by another program."""
    if not (get_volume_stem(file) and file.is_file()):
        return None
    if record := read_record(_get_record_file(file, "cases"), _CaseRecord):
        annotation = _read_annotation(file)
        return annotation.metadata.labels if annotation else record.labels
    return read_mask_metadata(file).labels


@functools.lru_cache(maxsize=1 << 16)
def _is_annotation_valid(file: Path, file_hash: str) -> bool:
    """Decode `file` to verify its annotation, once for each `file_hash`."""
    with suppress(GumpError):  # An unreadable mask is reported when it is loaded.
        return (annotation := _read_annotation(file)) is not None and annotation.is_valid_for(read_labels(file))
    return False


def has_separate_approval(file: Path) -> bool:
    """Return whether release 0.2.0 approved the present content of the mask `file`, wholly or in part."""
    return file.is_file() and _read_separate_approval(file, hash_file_cached(file)) is not None


def _read_separate_approval(file: Path, file_hash: str) -> Approval | None:
    stored = read_record(_get_record_file(file, "approvals"), _SeparateApproval)
    if stored is None or stored.slices == () or stored.mask_hash != file_hash:
        return None
    return Approval(slice_axis=stored.slice_axis, slices=stored.slices)


def read_mask_metadata(file: Path, mask: Volume | None = None) -> MaskMetadata:
    """Return the valid metadata of the mask `file`. Pass its label values as `mask` if they have been read.

    A mask that another program has changed keeps only its origin, and counts as edited. For a mask without metadata,
    the records of its output directory apply.
    """
    if not (get_volume_stem(file) and file.is_file()):
        return MaskMetadata()
    annotation, record = _read_annotation(file), read_record(_get_record_file(file, "cases"), _CaseRecord)
    with prefix_errors(file):
        file_hash = hash_file_cached(file)
    is_intact = record is not None and file_hash in (record.hash_by_file.get(file.name), record.replaced.get(file.name))
    if annotation:
        if is_intact or (annotation.is_valid_for(mask) if mask else _is_annotation_valid(file, file_hash)):
            return annotation.metadata
        return MaskMetadata(origin=annotation.metadata.origin.model_copy(update={"is_edited": True}))
    approval = _read_separate_approval(file, file_hash)
    if record is None:
        return MaskMetadata(approval=approval)
    if is_intact and record.copy_of == "approved":
        approval = Approval(slice_axis=2, slices=None)
    return MaskMetadata(
        labels=record.labels if is_intact else None, origin=record.get_origin(is_intact), approval=approval
    )
