"""Reconcile a case's scan, mask and journal, any of which may have changed since the last review."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from gumpnet.data.class_names import match_names
from gumpnet.data.label_maps import LabelMap, is_named
from gumpnet.data.labels import Labels
from gumpnet.data.mask_metadata import NO_BOXES_HASH, Approval, read_mask_metadata, read_previous_labels
from gumpnet.data.masks import load_mask
from gumpnet.errors import GumpError
from gumpnet.files import RECORDS_DIRECTORY, hash_file
from gumpnet.imaging.io.cases import list_volume_files
from gumpnet.imaging.io.formats import DETACHED_SUFFIXES, get_volume_stem
from gumpnet.imaging.orientation import PLANE_ACROSS_AXIS, CanonicalOrientation, Plane, select_slice_plane
from gumpnet.imaging.volume import Grid
from gumpnet.review.journal import Draft, Journal, JournalDirectory
from gumpnet.review.project import Project, ReviewSettings
from gumpnet.workflows.output_records import CaseOutput, write_batch_files


def read_label_indices(file: Path | None, labels: Labels, grid: Grid) -> np.ndarray:
    """Read the mask `file` as label indices on `grid`. Return an empty mask if `file` is None."""
    if file is None:
        return np.zeros(grid.shape, np.uint8, order="F")
    # Sides are not checked here, because a draft on the wrong side must open to be corrected.
    return np.asfortranarray(load_mask(file, LabelMap(labels), grid, check_sides=False).label_indices)


def _describe_label_conflict(stored: Labels, labels: Labels) -> str | None:
    matches, values_by_name = match_names(stored.names, labels.names), {c.name: {*c.values} for c in labels.classes}
    for label in stored.classes:
        match = matches.get(label.name)
        if match and not values_by_name[match].issuperset(label.values):
            return f"{label.name} has the value {label.values[0]}, not {labels.value_by_name[match]}"
        if not match and (others := [name for name, values in values_by_name.items() if values & {*label.values}]):
            return f"the value {label.values[0]} is {label.name}, not {others[0]}"
    return None


def check_stored_labels(output_directory: Path, labels: Labels) -> None:
    """Raise GumpError if `labels` gives the values of the masks or edits in `output_directory` another meaning."""
    remedy = "Use the classes that it was made with, or copy the masks to another directory with gump convert --labels."
    named_cases = set()
    for stem, file in list_volume_files(output_directory) if output_directory.is_dir() else ():
        if (stored := read_previous_labels(file)) and is_named(stored):
            named_cases.add(stem)
            # Without valid metadata, another program may have renumbered the mask.
            if (conflict := _describe_label_conflict(stored, labels)) and read_mask_metadata(file).labels:
                raise GumpError(f"{file}: in this mask {conflict}. {remedy}")
    # The settings may predate a review with a model, so they describe only the edits of cases without a named mask.
    previous = ReviewSettings.from_directory(output_directory).labels
    patches = (output_directory / RECORDS_DIRECTORY).glob("reviews/*/*.npz")
    has_edits = any(patch.parent.name not in named_cases for patch in patches)
    if previous and has_edits and (conflict := _describe_label_conflict(previous, labels)):
        raise GumpError(f"{output_directory}: in its edits {conflict}. {remedy}")


def _select_main_plane(project: Project, grid: Grid, approval: Approval | None) -> Plane:
    if approval and approval.slices:  # Approved slices stay visible.
        return next(
            p
            for p in PLANE_ACROSS_AXIS
            if CanonicalOrientation.from_grid(grid, p).stored_axes[0] == approval.slice_axis
        )
    if project.model:
        return project.model.metadata.configuration.plane
    return select_slice_plane(grid)


def check_same_scan(input_hash: str, stored_hash: str, file: Path, relation: str, overwrite: bool) -> bool:
    """Return whether `input_hash` equals `stored_hash`. A mismatch raises GumpError unless `overwrite` is set."""
    if input_hash != stored_hash and not overwrite:
        raise GumpError(
            f"{file} {relation} another scan with this name. Rename the scan, choose another directory with -o, or "
            "add --overwrite to use it for this scan."
        )
    return input_hash == stored_hash


def _describe_draft(mask: Path, mask_hash: str, output: CaseOutput, input_hash: str, overwrite: bool) -> Draft:
    if mask.suffix.lower() in DETACHED_SUFFIXES:
        raise GumpError(f"{mask}: a mask must be one file to be reviewed. Save it as .nii.gz, .nrrd or .mha.")
    copy_name = f"draft-{mask_hash[:16]}{mask.name.removeprefix(get_volume_stem(mask) or '')}"
    draft = Draft(copy_name=copy_name, metadata=read_mask_metadata(mask))
    if (record := output.read_record()) is None or record.hash_by_file.get(mask.name) != mask_hash:
        return draft
    is_same_scan = check_same_scan(input_hash, record.recipe.input, mask, "was made from", overwrite)
    if not is_same_scan or (record.recipe.boxes != NO_BOXES_HASH and record.corrections is None):
        return draft
    return Draft(
        copy_name=copy_name,
        metadata=draft.metadata,
        recipe=record.recipe,
        made_by=record.made_by,
        corrections=record.corrections,
        doubtful_slices={measurement.name: measurement.doubtful_slices for measurement in record.measurements},
    )


def load_current_journal(
    project: Project, directory: JournalDirectory, output: CaseOutput, mask: Path | None, input_hash: str, grid: Grid
) -> Journal:
    """Load the journal in `directory`. If `mask` changed externally, rebase the unsaved edits on it as the draft."""
    stored, mask_hash = directory.read_journal(), hash_file(mask) if mask else None
    if stored and stored.input_hash != input_hash:
        if stored.steps:
            check_same_scan(input_hash, stored.input_hash, directory.file, "holds edits of", project.overwrite)
        stored = None
    if stored and stored.mask_hash == mask_hash:
        return stored
    for message in output.archive_stale_files():
        project.reporter.say(f"{output.name}: {message}")
    if output.read_record() and not output.read_intact_record():
        with suppress(GumpError):  # Saving reports an edited table.
            write_batch_files(project.directory, {}, project.overwrite)
    draft = _describe_draft(mask, mask_hash, output, input_hash, project.overwrite) if mask and mask_hash else Draft()
    steps = tuple(step for step in stored.steps if step not in stored.saved) if stored else ()
    if mask and not stored and not read_previous_labels(mask):  # Only the given classes say what its values mean.
        load_mask(mask, LabelMap(project.labels), grid)
    approval = draft.metadata.approval if draft.metadata else None
    plane = stored.plane if stored and steps else _select_main_plane(project, grid, approval)
    return Journal(input_hash=input_hash, plane=plane, mask_hash=mask_hash, draft=draft, steps=steps)
