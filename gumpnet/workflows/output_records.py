"""The files of a case in an output directory, and the record that distinguishes gump's output from user edits.

An output replaces only an unmodified previous result of the same scan, and never an input of the run.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gumpnet.data.labels import Labels
from gumpnet.data.mask_metadata import (
    NO_BOXES_HASH,
    MaskMetadata,
    ReviewStatus,
    has_separate_approval,
    read_mask_metadata,
)
from gumpnet.data.records import hash_file_cached, read_record
from gumpnet.errors import GumpError
from gumpnet.export.measurements import ConnectedComponent, Measurement, serialize_components, serialize_measurements
from gumpnet.export.options import Outputs
from gumpnet.files import Record, hash_values, write_json
from gumpnet.imaging.io.reader import read_labels
from gumpnet.imaging.io.writer import VOLUME_MASK_SUFFIX
from gumpnet.initialization.user_boxes import CaseBoxes
from gumpnet.workflows.output_directory import OutputDirectory, Writer, WrittenFiles

BOXES_SUFFIX = ".boxes.json"
MEASUREMENTS_FILE, COMPONENTS_FILE = "measurements.csv", "pieces.csv"
STATUS_SUFFIX_BY_OUTPUT = {"report": ".html", "dicom_seg": ".seg.dcm", "rtstruct": ".rtstruct.dcm"}
"""The outputs that state the review status."""


class CacheKey(Record):
    """The hashes of everything that determines the mask of a case."""

    input: str
    model: str
    boxes: str
    options: str


class SourceMask(Record):
    """The mask that a case was converted from."""

    path_hash: str
    """The hash of the path that was given as --masks."""
    content_hash: str
    """The hash of its files and its metadata."""


class CaseRecord(WrittenFiles):
    """The stored record of the outputs of a case."""

    recipe: CacheKey
    extras: tuple[str, ...]
    reviewed: bool
    measurements: tuple[Measurement, ...]
    mask_ending: str = VOLUME_MASK_SUFFIX
    place: str | None = None
    """The source path, hashed because a path can identify the patient. None in records of the first release."""
    corrections: CaseBoxes | None = None
    is_set_aside: bool = False
    pieces: tuple[ConnectedComponent, ...] | None = None
    made_by: str | None = None
    labels: Labels | None = None
    copy_of: ReviewStatus | None = None
    source_mask: SourceMask | None = None
    input_stamp: str | None = None
    """A hash of the scan files' sizes and timestamps. While it is unchanged, `recipe.input` is not computed again."""
    requested_extras: tuple[str, ...] = ()
    """All outputs that were requested for this mask. Unlike `extras`, it survives the failure of one."""


@dataclass(frozen=True)
class OutputProvenance:
    """The inputs from which the files of a case are generated."""

    cache_key: CacheKey
    source_path_hash: str
    corrections: CaseBoxes | None = None
    copy_of: ReviewStatus | None = None
    """The review status of the source mask, if the mask was converted rather than generated."""
    source_mask: SourceMask | None = None
    input_stamp: str | None = None


@dataclass(frozen=True)
class CaseFiles:
    """The writers of the files of a case, and the metadata for its record."""

    mask_suffix: str
    required: Mapping[str, Writer]
    """The writers of the mask and the files that must accompany it, by suffix."""
    optional: Mapping[str, Writer]
    metadata: MaskMetadata
    labels: Labels
    measurements: Sequence[Measurement]
    components: Sequence[ConnectedComponent] | None = None


@dataclass
class WriteResult:
    """The messages and non-fatal errors from writing the files of a case."""

    messages: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def hash_source_path(path: Path) -> str:
    """Return a hash of the resolved `path`."""
    return hash_values(os.path.realpath(path))


class CaseOutput:
    """The files and the record of the case `name` in `directory`."""

    def __init__(self, directory: OutputDirectory, name: str) -> None:
        self.directory, self.name = directory, name
        self._record_file = directory.records_path / "cases" / f"{name}.json"

    def read_record(self) -> CaseRecord | None:
        """Return the case record, or None if it is missing or invalid."""
        return read_record(self._record_file, CaseRecord)

    def get_file(self, suffix: str) -> Path:
        """Return the path of the case's file with `suffix`."""
        return self.directory.path / f"{self.name}{suffix}"

    def is_current(self, record: CaseRecord, cache_key: CacheKey, extras: Collection[str]) -> bool:
        """Return whether the outputs in `record` match `cache_key`, include all `extras` and are unmodified."""
        if record.recipe != cache_key or not set(extras) <= set(record.extras):
            return False
        return record.hash_by_file.items() <= self.directory.find_unmodified_files(record).items()

    def refresh_record(self, record: CaseRecord, provenance: OutputProvenance) -> None:
        """Update `record` from `provenance`, for inputs that have moved or a record of an earlier release."""
        updates = {
            "place": provenance.source_path_hash,
            "corrections": provenance.corrections,
            "is_set_aside": False,
            "source_mask": provenance.source_mask,
            "input_stamp": provenance.input_stamp,
        }
        if (updated := record.model_copy(update=updates)) != record:
            write_json(self._record_file, updated)

    def read_intact_record(self) -> CaseRecord | None:
        """Return the case record if the mask is unchanged since it was measured, or None."""
        record = self.read_record()
        if record is None or not (mask := self.get_file(record.mask_ending)).is_file():
            return None
        return record if record.hash_by_file.get(mask.name) == hash_file_cached(mask) else None

    def get_recorded_outputs(self) -> Outputs:
        """Return the outputs that the case had when it was last written, with their options."""
        if not (record := self.read_record()):
            return Outputs()
        names = [n for n in record.requested_extras or record.extras if n not in STATUS_SUFFIX_BY_OUTPUT]
        names += [n for n, suffix in STATUS_SUFFIX_BY_OUTPUT.items() if self.name + suffix in record.hash_by_file]
        return Outputs.from_names(names)

    def read_component_values(self, record: CaseRecord) -> np.ndarray | None:
        """Return the component mask of `record` if it is unmodified. It alone keeps supplied fragments apart."""
        file = self.get_file(f".pieces/mask{record.mask_ending}")
        is_unmodified = f"{file.parent.name}/{file.name}" in self.directory.find_unmodified_files(record)
        return read_labels(file).voxels if is_unmodified else None

    def is_plain_copy(self, record: CaseRecord) -> bool:
        """Return whether the mask of `record` was converted, and has not been reviewed in this directory since."""
        return bool(record.copy_of) and not (
            record.reviewed or has_separate_approval(self.get_file(record.mask_ending))
        )

    def require_replaceable(
        self, provenance: OutputProvenance, suffixes: Collection[str], overwrite: bool, *, by_review: bool = False
    ) -> None:
        """Raise GumpError if writing the files with `suffixes` would destroy an input or the user's work.

        `overwrite` permits replacing anything but an input. `by_review` permits replacing approved and corrected masks,
        because a review has already loaded their corrections.
        """
        record = self.read_record()
        unmodified = self.directory.find_unmodified_files(record)
        for suffix in suffixes:
            self.directory.require_writable(self.name + suffix, unmodified, overwrite)
        if overwrite or record is None:
            return
        mask = self.get_file(record.mask_ending)
        if (
            mask.exists()
            and record.recipe.input != provenance.cache_key.input
            and record.place != provenance.source_path_hash
        ):
            raise GumpError(
                f"{mask} was made from another scan with this name, and is left as it is. Rename the scan, give -o "
                "another directory, or add --overwrite to replace it."
            )
        if provenance.copy_of and self.is_plain_copy(record):  # Its source has the corrections and the approval.
            return
        if not by_review and read_mask_metadata(mask).approval:
            raise GumpError(
                f"{mask} was approved in gump review, and is left as it is. Make its other outputs with gump convert, "
                "give -o another directory, or add --overwrite to replace it."
            )
        previous_boxes, new_boxes = record.recipe.boxes, provenance.cache_key.boxes
        drops_corrections = previous_boxes not in (new_boxes, NO_BOXES_HASH) and (
            record.reviewed or new_boxes == NO_BOXES_HASH or provenance.copy_of
        )
        if drops_corrections and not by_review and (mask.exists() or record.is_set_aside):
            source = (
                "gump review" if record.reviewed else "the mask that was converted" if record.copy_of else "--boxes"
            )
            remedy = (
                "Give -o another directory"
                if record.copy_of or provenance.copy_of
                else "Give its boxes file with --boxes"
            )
            raise GumpError(
                f"{mask} holds corrections from {source}, and is left as it is. {remedy}, or add --overwrite to "
                "replace it."
            )

    def write_files(
        self,
        provenance: OutputProvenance,
        files: CaseFiles,
        extras: Collection[str],
        overwrite: bool,
        *,
        reviewed: bool = False,
    ) -> WriteResult:
        """Write `files` and the case record. A failed optional file is reported in the result and affects no other."""
        previous, result = self.read_record(), WriteResult()
        unmodified, components = self.directory.find_unmodified_files(previous), files.components
        requested_extras = extras
        with ExitStack() as exit_stack:
            required = {self.name + suffix: write for suffix, write in files.required.items()}
            hashes = {name: self.directory.stage_file(name, write, exit_stack) for name, write in required.items()}
            for name, write in ((self.name + suffix, write) for suffix, write in files.optional.items()):
                try:
                    self.directory.require_writable(name, unmodified, overwrite)
                    hashes[name] = self.directory.stage_file(name, write, exit_stack)
                except Exception as error:  # Exporters have their own error types.
                    cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                    result.errors.append(f"{name} was not written: {error if isinstance(error, GumpError) else cause}")
                    extras = ()
            if previous and previous.recipe == provenance.cache_key:  # Previous outputs of this mask stay valid.
                is_same_status = read_mask_metadata(self.get_file(previous.mask_ending)).status == files.metadata.status
                stale = [] if is_same_status else [self.name + suffix for suffix in STATUS_SUFFIX_BY_OUTPUT.values()]
                hashes = {name: value for name, value in unmodified.items() if name not in stale} | hashes
                components = previous.pieces if components is None else components
                requested_extras = _merge_extras(previous.requested_extras or previous.extras, requested_extras)
                if previous.hash_by_file.keys() <= hashes.keys() and not result.errors:
                    extras = _merge_extras(previous.extras, extras)
            # Derived files become outdated with the mask, but the boxes of a review are the user's work.
            hashes = {name: unmodified[name] for name in unmodified if name.endswith(BOXES_SUFFIX)} | hashes
            if outdated := sorted(
                name for name in unmodified.keys() - hashes.keys() if not self.directory.find_input(name)
            ):
                for name in outdated:
                    (self.directory.path / name).unlink()
                result.messages.append(f"removed {', '.join(outdated)}, made from the earlier mask.")
            if previous and previous.recipe != provenance.cache_key:
                edited = [n for n in previous.hash_by_file if n not in hashes and (self.directory.path / n).exists()]
                result.messages += [
                    f"{name} was edited and is kept, but belongs to the earlier mask." for name in edited
                ]
            was_reviewed = previous and previous.reviewed and previous.recipe.boxes == provenance.cache_key.boxes
            record = CaseRecord(
                hash_by_file=hashes,
                replaced=unmodified,
                recipe=provenance.cache_key,
                extras=tuple(sorted(extras)),
                reviewed=reviewed or bool(was_reviewed and not provenance.copy_of),
                measurements=tuple(files.measurements),
                mask_ending=files.mask_suffix,
                place=provenance.source_path_hash,
                corrections=provenance.corrections,
                pieces=None if components is None else tuple(components),
                made_by=files.metadata.origin.made_by,
                labels=files.labels,
                copy_of=provenance.copy_of,
                source_mask=provenance.source_mask,
                input_stamp=provenance.input_stamp,
                requested_extras=tuple(sorted(requested_extras)),
            )
            write_json(self._record_file, record)
        return result

    def archive_stale_files(self, input_change: str | None = None) -> list[str]:
        """Archive the generated files if the mask was edited or removed, or for the clause `input_change`.

        Return messages for the user.
        """
        record = self.read_record()
        if record is None:
            return []
        mask = self.get_file(record.mask_ending)
        if not input_change and (len(record.hash_by_file) < 2 or (mask.is_file() and _is_unmodified(mask, record))):
            return []
        names = sorted(
            n
            for n in self.directory.find_unmodified_files(record)
            if not n.endswith(BOXES_SUFFIX) and not self.directory.find_input(n)
        )
        if not names:
            return []
        if input_change:
            write_json(self._record_file, record.model_copy(update={"is_set_aside": True}))
        archive_directory = self.directory.records_path / "outdated"
        for name in names:
            target = archive_directory / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.directory.path / name).replace(target)
        cause = input_change or f"its mask was {'edited' if mask.is_file() else 'removed'}"
        return [f"{cause}, so {', '.join(names)} moved to {archive_directory}."]


def _merge_extras(previous: Collection[str], extras: Collection[str]) -> Collection[str]:
    """Return the union of both, with the settings of `extras` where an output is in both."""
    return {extra.partition("=")[0]: extra for extra in (*previous, *extras)}.values()


def _is_unmodified(file: Path, record: WrittenFiles) -> bool:
    return hash_file_cached(file) in (record.hash_by_file.get(file.name), record.replaced.get(file.name))


def list_recorded_cases(directory: OutputDirectory) -> list[CaseOutput]:
    """Return the cases that have a record in `directory`."""
    return [CaseOutput(directory, file.stem) for file in sorted((directory.records_path / "cases").glob("[!.]*.json"))]


def write_batch_files(directory: OutputDirectory, extra_files: Mapping[str, bytes], overwrite: bool) -> None:
    """Write `extra_files` and the tables of all cases in `directory`, including those of other runs."""

    def build_contents() -> dict[str, bytes]:
        cases = [(case, record) for case in list_recorded_cases(directory) if (record := case.read_intact_record())]
        status = {case.name: read_mask_metadata(case.get_file(record.mask_ending)).status for case, record in cases}
        measurements = {case.name: record.measurements for case, record in cases}
        tables = {MEASUREMENTS_FILE: serialize_measurements(measurements, status)}
        components = {case.name: record.pieces for case, record in cases if record.pieces is not None}
        if components or directory.shared_prefix + COMPONENTS_FILE in directory.find_shared_files():
            tables[COMPONENTS_FILE] = serialize_components(components)
        return {directory.shared_prefix + name: content for name, content in {**tables, **extra_files}.items()}

    directory.write_shared_files(build_contents, overwrite)
