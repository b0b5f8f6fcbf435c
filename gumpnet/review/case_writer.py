"""Write a reviewed mask exactly as displayed, with the corrections that reproduce it, its outputs and its approval."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gumpnet.data.class_names import match_names
from gumpnet.data.labels import IGNORED
from gumpnet.data.laterality import find_mask_side_errors
from gumpnet.data.mask_metadata import Approval, MaskMetadata, Origin, read_mask_metadata
from gumpnet.errors import GumpError
from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.measurements import Measurement, measure_classes
from gumpnet.export.options import Outputs
from gumpnet.export.provenance import Provenance
from gumpnet.files import hash_file, hash_values, read_json, serialize_json
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.user_boxes import BoxesFile, CaseBoxes
from gumpnet.initialization.user_voxels import UserVoxels
from gumpnet.review.edits import BoxEdit, RevertEdit
from gumpnet.review.project import Project
from gumpnet.review.state import CaseReview
from gumpnet.review.uncertain_slices import find_unresolved_slices
from gumpnet.workflows.artifacts import build_case_result
from gumpnet.workflows.case_results import collect_case_files
from gumpnet.workflows.output_directory import create_bytes_writer
from gumpnet.workflows.output_records import (
    BOXES_SUFFIX,
    STATUS_SUFFIX_BY_OUTPUT,
    CacheKey,
    CaseFiles,
    CaseRecord,
    OutputProvenance,
    hash_source_path,
    list_recorded_cases,
    write_batch_files,
)
from gumpnet.workflows.prediction import build_model_provenance, to_corrections

ApprovedSlices = set[int] | None
"""Slice indices, or None for the whole scan."""


def save_case(review: CaseReview) -> list[str]:
    """Save `review` and return messages for the user. Approved slices that no edit has changed stay approved."""
    if review.mask_file and not review.journal.unsaved_steps and not review.project.outputs.names:
        return ["There is nothing new to save."]
    approved = None if review.is_approved else review.approved_slices
    outputs = review.project.outputs.keep_options(review.output.get_recorded_outputs())
    return _write_case(review, approved, outputs) + update_summary_table(review.project)


def write_approval(review: CaseReview, approved: ApprovedSlices) -> list[str]:
    """Save `review` with exactly the approval `approved`, and return messages. Its outputs are kept up to date."""
    recorded = review.output.get_recorded_outputs()
    outputs = Outputs.from_names([*recorded.names, *review.project.outputs.keep_options(recorded).names])
    return _write_case(review, approved, outputs) + update_summary_table(review.project)


def archive_stale_outputs(project: Project) -> list[str]:
    """Archive the outputs and table rows of the masks that another program has changed, and return messages."""
    changed = [output for output in list_recorded_cases(project.directory) if not output.read_intact_record()]
    messages = [f"{output.name}: {message}" for output in changed for message in output.archive_stale_files()]
    return messages + (update_summary_table(project) if changed else [])


def update_summary_table(project: Project) -> list[str]:
    """Rewrite the measurement tables of `project`. Return the error message, if any."""
    try:
        write_batch_files(project.directory, {}, project.overwrite)
    except GumpError as error:
        return [str(error)]
    return []


def _read_current_record(review: CaseReview) -> CaseRecord | None:
    """Return the case record if it describes the displayed mask, so that only its approval or outputs can change."""
    record = review.output.read_intact_record()
    if record is None or review.journal.unsaved_steps or record.mask_ending != review.case.mask_suffix:
        return None
    has_same_classes = record.labels is not None and record.labels.classes == review.labels.classes
    return record if has_same_classes and record.recipe.input == review.journal.input_hash else None


def _write_case(review: CaseReview, approved: ApprovedSlices, outputs: Outputs) -> list[str]:
    case, output, directory, overwrite = review.case, review.output, review.output.directory, review.project.overwrite
    previous_mask, mask, record = review.mask_file, output.get_file(case.mask_suffix), _read_current_record(review)
    if record:
        provenance = OutputProvenance(record.recipe, hash_source_path(case.source_path), record.corrections)
        files, messages = _collect_unchanged_files(review, record, approved, outputs)
    else:
        provenance = _build_provenance(review)
        metadata = _set_approval(review, _describe_edited_mask(review, provenance), approved)
        files, messages = _collect_files(review, metadata, _measure_mask(review), outputs)
        boxes_json = serialize_json(_build_boxes_file(review, provenance.corrections))
        files = replace(files, required={**files.required, BOXES_SUFFIX: create_bytes_writer(boxes_json)})
        if not _is_boxes_file_inherited(review):
            unmodified = directory.find_unmodified_files(output.read_record())
            directory.require_writable(case.name + BOXES_SUFFIX, unmodified, overwrite)
    # Any mask may be replaced, because the journal keeps a copy of it, but an input file may not.
    directory.require_writable(mask.name, (), overwrite=True)
    if review.project.get_stamp(case) != review.stamp:
        raise GumpError(f"Another program has just written {mask}, so nothing was saved. Check it, and save again.")
    review.update_journal()
    is_reviewed = bool(record.reviewed or record.copy_of) if record else provenance.corrections is not None
    result = output.write_files(provenance, files, outputs.names, overwrite, reviewed=is_reviewed)
    if previous_mask and previous_mask != mask and not directory.find_input(previous_mask.name):
        previous_mask.unlink()
        messages.append(f"it replaces {previous_mask.name}, of which .gump/reviews keeps a copy.")
    review.update_journal(mask_hash=hash_file(mask), saved=review.journal.steps)
    review.approval = files.metadata.approval
    if approved is None:
        side_errors = find_mask_side_errors(Volume(review.layers.label_indices, review.grid), review.labels)
        messages += [f"warning: {error}" for error in side_errors]
    if missing := [measurement.name for measurement in files.measurements if not measurement.pieces]:
        messages.append(f"it contains no {', '.join(missing)}.")
    extras = f", with {len(files.optional) - len(result.errors)} more files" if files.optional and outputs.names else ""
    sentences = [message[0].upper() + message[1:] for message in messages + result.messages]
    return [f"Saved {mask.name}{extras}.", *sentences, *result.errors]


def _set_approval(review: CaseReview, metadata: MaskMetadata, approved: ApprovedSlices) -> MaskMetadata:
    """Return `metadata` with the approval `approved`, which confirms that the empty classes are absent."""
    if approved is not None and not approved:
        return metadata.model_copy(update={"approval": None})
    orientation = review.orientation
    slices = None if approved is None else tuple(sorted(map(orientation.to_stored_slice, approved)))
    approval = Approval(slice_axis=orientation.stored_axes[0], slices=slices)
    return metadata.model_copy(update={"approval": approval, "unlabelled_classes": ()})


def _describe_edited_mask(review: CaseReview, provenance: OutputProvenance) -> MaskMetadata:
    """Return the origin and the unlabelled classes of the displayed mask."""
    draft, layers, model = review.journal.draft, review.layers, review.project.model
    if model and provenance.cache_key == model.compute_cache_key(review.journal.input_hash):
        return MaskMetadata(origin=build_model_provenance(model.folds, Outputs()).origin)
    if draft.copy_name is None:
        return MaskMetadata(origin=Origin(source="manual", is_edited=True))
    metadata = draft.metadata or MaskMetadata(
        origin=Origin(source="automatic" if draft.recipe else "external", made_by=draft.made_by)
    )
    is_changed = provenance.corrections is not None if draft.recipe else (layers.label_indices != layers.draft).any()
    labelled_names = set((metadata.labels or review.labels).names).difference(metadata.unlabelled_classes)
    labelled_indices = set[int]().union(*review.classes_by_slice)
    labelled_indices.update(map(review.labels.names.index, match_names(review.labels.names, labelled_names)))
    return MaskMetadata(
        origin=metadata.origin.model_copy(update={"is_edited": bool(metadata.origin.is_edited or is_changed)}),
        unlabelled_classes=tuple(name for n, name in enumerate(review.labels.names) if n not in labelled_indices),
    )


def _measure_mask(review: CaseReview) -> list[Measurement]:
    uncertain_slices = defaultdict(list)
    for class_index, index in find_unresolved_slices(review):
        uncertain_slices[class_index].append(review.orientation.to_stored_slice(index))
    return measure_classes(review.channels[0], review.layers.label_indices, review.labels, uncertain_slices)


def _collect_files(
    review: CaseReview,
    metadata: MaskMetadata,
    measurements: Sequence[Measurement],
    outputs: Outputs,
    fragment_values: np.ndarray | None = None,
) -> tuple[CaseFiles, list[str]]:
    model, label_indices = review.project.model, review.layers.label_indices
    provenance = (build_model_provenance(model.folds, outputs) if model else Provenance()).inherit_metadata(metadata)
    labels = review.labels.add_ignore_label() if label_indices.max() == IGNORED else review.labels
    masked_scan = MaskedScan(review.channels[0], label_indices, labels, measurements, fragment_values=fragment_values)
    return collect_case_files(review.case, build_case_result(review.case, masked_scan, outputs, provenance))


def _collect_unchanged_files(
    review: CaseReview, record: CaseRecord, approved: ApprovedSlices, outputs: Outputs
) -> tuple[CaseFiles, list[str]]:
    """Collect the files of the mask that `record` describes, except the outputs that exist and stay valid."""
    output, previous = review.output, read_mask_metadata(review.output.get_file(record.mask_ending))
    metadata, existing = _set_approval(review, previous, approved), output.directory.find_unmodified_files(record)
    is_complete = set(outputs.names) <= set(record.extras) and record.hash_by_file.items() <= existing.items()
    if is_complete and metadata.status == previous.status:
        outputs = Outputs()
    fragment_values = output.read_component_values(record) if outputs.pieces else None
    files, messages = _collect_files(review, metadata, record.measurements, outputs, fragment_values)
    recorded = output.get_recorded_outputs()
    if (outputs.printable, outputs.triangle_limit) == (recorded.printable, recorded.triangle_limit):
        # A model's meshes come from its level sets, and so are finer than those that the mask gives.
        valid = existing.keys() - {output.name + suffix for suffix in STATUS_SUFFIX_BY_OUTPUT.values()}
        files = replace(
            files, optional={s: write for s, write in files.optional.items() if output.name + s not in valid}
        )
    return files, messages


def _build_boxes_file(review: CaseReview, corrections: CaseBoxes | None) -> BoxesFile:
    return BoxesFile(coordinates="voxel", cases={review.case.name: corrections or _create_empty_boxes(review)})


def _create_empty_boxes(review: CaseReview) -> CaseBoxes:
    return CaseBoxes(slice_axis=review.orientation.stored_axes[0], boxes=[])


def _is_boxes_file_inherited(review: CaseReview) -> bool:
    """Return whether the existing boxes file holds only the draft's corrections, so that replacing it loses nothing."""
    try:
        existing = read_json(review.output.get_file(BOXES_SUFFIX), BoxesFile)
    except GumpError, OSError:
        return False
    return existing == _build_boxes_file(review, review.journal.draft.corrections)


def _build_provenance(review: CaseReview) -> OutputProvenance:
    """Build provenance whose corrections list every voxel in which the mask differs from the result of the boxes."""
    draft, layers, model = review.journal.draft, review.layers, review.project.model
    boxes, key, reference = draft.corrections or _create_empty_boxes(review), draft.recipe, layers.draft
    if model and any(isinstance(edit, BoxEdit | RevertEdit) for edit in review.edits):
        boxes = review.assistant.build_case_boxes(review.edits)
        key, reference = model.compute_cache_key(review.journal.input_hash), review.assistant.predict_with_boxes(boxes)
    indices = np.flatnonzero(((layers.label_indices != reference) | (layers.user_labels > 0)).T)
    if boxes.voxels:
        indices = np.unique(np.concatenate([indices, *map(boxes.voxels.get_flat_indices, boxes.voxels.runs_by_value)]))
    if len(indices):
        values = review.labels.to_values(layers.label_indices.T.reshape(1, 1, -1)[..., indices]).ravel()
        boxes = boxes.model_copy(update={"voxels": UserVoxels.from_flat_indices(review.grid.shape, indices, values)})
    # No command can reproduce an external mask, so it must never be recorded as an unedited draft.
    corrections = to_corrections(boxes) if key else boxes
    key = key or CacheKey(input=review.journal.input_hash, model=draft.copy_name or "", boxes="", options="")
    key = key.model_copy(update={"boxes": hash_values(corrections)})
    return OutputProvenance(key, hash_source_path(review.case.source_path), corrections)
