"""Batch processing of a directory of scans by any method: case selection, prefetching and safe writing."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gumpnet.data.mask_metadata import ReviewStatus
from gumpnet.data.records import hash_file_stamps
from gumpnet.errors import GumpError, UsageError
from gumpnet.export.measurements import Measurement
from gumpnet.files import hash_values, lock_directory
from gumpnet.imaging.io.cases import Case, InputPaths, discover_cases, list_input_paths
from gumpnet.imaging.io.formats import NIFTI_SUFFIXES, get_volume_stem
from gumpnet.imaging.io.reader import list_source_files, prefix_errors
from gumpnet.imaging.volume import Volume
from gumpnet.initialization.user_boxes import CaseBoxes
from gumpnet.parallel import map_collecting_errors
from gumpnet.reporting import Reporter
from gumpnet.workflows.case_results import CaseResult, collect_case_files
from gumpnet.workflows.output_directory import OutputDirectory
from gumpnet.workflows.output_records import (
    CacheKey,
    CaseOutput,
    CaseRecord,
    OutputProvenance,
    SourceMask,
    hash_source_path,
    list_recorded_cases,
    write_batch_files,
)


@dataclass(frozen=True)
class BatchOptions:
    """Partitioning and overwrite options of a batch."""

    num_parts: int = 1
    part_id: int = 0
    overwrite: bool = False


@dataclass
class BatchResult:
    """The names of the written and skipped cases of a batch, and its error messages."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class BatchMethod(ABC):
    """A method that produces a mask for each case of a batch."""

    task = "Segmenting"
    excluded_directories: Sequence[Path] = ()
    """Directories that are not searched for scans, even if they are inside the input directory."""
    mask_names: Collection[str] = ()
    """The cases that have an input mask, which tells whether the digits in CASE_0001 number cases or channels."""
    channel_count: int
    extras: Sequence[str]
    """The names of the requested optional outputs. A case that lacks one is processed again."""

    def prepare_cases(self, cases: Sequence[Case]) -> None:  # noqa: B027
        """Inspect all `cases` before any file is written."""

    def includes_case(self, case: Case) -> bool:
        """Return whether `case` should be processed."""
        return True

    def list_input_files(self) -> Iterable[Path]:
        """Return the input files other than the scans. Outputs never replace them."""
        return ()

    def get_corrections(self, case: Case) -> CaseBoxes | None:
        """Return the user's corrections for `case`, if any."""
        return None

    def get_source_status(self, case: Case) -> ReviewStatus | None:
        """Return the review status of the input mask of `case`, or None if the method generates the mask."""
        return None

    def get_source_mask(self, case: Case) -> SourceMask | None:
        """Return the hashes of the input mask of `case`, or None if the method generates the mask."""
        return None

    def has_source_changed(self, case: Case, record: CaseRecord) -> bool:
        """Return whether the input mask of `case` has changed or vanished since the copy of `record` was made."""
        return False

    def read_channels(self, case: Case) -> list[Volume]:
        """Read the channels of `case` that `segment` needs."""
        return case.read_channels()

    @abstractmethod
    def compute_cache_key(self, case: Case) -> CacheKey:
        """Hash everything that determines the mask of `case`."""

    def load_model(self) -> None:  # noqa: B027
        """Load the model. This is called once, and only if a case needs processing. An error aborts the batch."""

    @abstractmethod
    def segment(self, case: Case, channels: list[Volume]) -> CaseResult:
        """Produce the result for `case` from its `channels`."""

    def build_batch_files(self) -> dict[str, bytes]:
        """Return the contents of the files that belong to the whole batch, by name."""
        return {}


def is_mask_path(output: Path) -> bool:
    """Return whether the value `output` of -o names a mask file, and not a directory."""
    return bool(get_volume_stem(output)) and not output.is_dir()


def require_separate_output(source: InputPaths, output_directory: Path) -> None:
    """Raise UsageError if `output_directory` is a file or is the directory of `source`."""
    if output_directory.is_file():
        raise UsageError(f"{output_directory} is a file. -o takes a directory.")
    for path in list_input_paths(source):
        if (
            path.exists()
            and output_directory.exists()
            and output_directory.samefile(path if path.is_dir() else path.parent)
        ):
            raise UsageError(
                f"{output_directory} holds the input, which masks could replace. Give -o another directory."
            )


def require_valid_output(source: InputPaths, output: Path) -> None:
    """Raise UsageError unless the directory or mask file `output` can take results and is not part of `source`."""
    if is_mask_path(output):
        require_separate_output([path for path in list_input_paths(source) if path.is_dir()], output.parent)
    else:
        require_separate_output(source, output)


@dataclass(frozen=True)
class _RenamedCase(Case):
    """A case whose mask gets the file name that the user gave."""

    requested_suffix: str

    @property
    def mask_suffix(self) -> str:
        return self.requested_suffix


@dataclass(frozen=True)
class _HashedCase(Case):
    """A case whose content hash is known, so that its files need not be read."""

    content_hash: str

    def compute_content_hash(self) -> str:
        return self.content_hash


def _rename_case(cases: Sequence[Case], mask_file: Path) -> dict[str, Case]:
    """Return, by its name, the only one of `cases` under the name of `mask_file`."""
    if cases[1:]:
        raise UsageError(f"{mask_file} names one mask, but there are {len(cases):,} scans. Give -o a directory.")
    stem = get_volume_stem(mask_file) or ""
    suffix = mask_file.name.removeprefix(stem)
    for case in cases:
        if suffix.lower() not in (suffixes := dict.fromkeys((case.mask_suffix, *NIFTI_SUFFIXES))):
            raise UsageError(f"{mask_file}: the name of this scan's mask must end in {' or '.join(suffixes)}.")
    return {case.name: _RenamedCase(stem, case.channels, suffix, colour_count=case.colour_count) for case in cases}


def get_part_id(case_name: str, num_parts: int) -> int:
    """Assign `case_name` to one of `num_parts` by name alone, so that jobs agree even if their inputs differ."""
    return int(hash_values(case_name), 16) % num_parts


def run_batch(
    method: BatchMethod, source: InputPaths, output: Path, options: BatchOptions, reporter: Reporter
) -> BatchResult:
    """Apply `method` to the scans in `source`, and write the results to the directory `output`.

    For one scan, `output` may be the mask file. A rejected scan does not stop the batch. Its error is in the result.
    """
    if not 0 <= options.part_id < options.num_parts:
        raise UsageError(f"-part_id must be from 0 to {options.num_parts - 1}, not {options.part_id}.")
    require_valid_output(source, output)
    excluded_directories = [output, *method.excluded_directories]
    cases, inventory = discover_cases(source, method.channel_count, excluded_directories, method.mask_names)
    for message in inventory.messages:
        reporter.say(message)
    method.prepare_cases(cases)
    single_name = get_volume_stem(output) if is_mask_path(output) else None
    selected = [case for case in cases if method.includes_case(case)]
    output_cases = _rename_case(selected, output) if single_name else {case.name: case for case in cases}
    names = {case.name for case in output_cases.values()}

    def is_in_part(case_name: str) -> bool:
        return get_part_id(case_name, options.num_parts) == options.part_id

    def is_file_in_part(name: str) -> bool:
        while name and name not in names:
            name = name.rpartition(".")[0]
        return is_in_part(name) if name else options.num_parts == 1

    scan_files = (file for case in cases for source in case.channels for file in list_source_files(source))
    inputs = [*inventory.files, *scan_files, *method.list_input_files()]
    directory = OutputDirectory(output.parent if single_name else output, inputs, single_name)
    batch = _Batch(method, directory, output_cases, options.overwrite, reporter, BatchResult(errors=inventory.errors))
    with lock_directory(directory.records_path, f"part-{options.part_id}-of-{options.num_parts}.lock"):
        directory.remove_partial_files(is_file_in_part)
        batch.run_cases([case for case in selected if is_in_part(output_cases[case.name].name)])
        recorded = list_recorded_cases(directory)
        rejected_path_hashes = {hash_source_path(path) for file in inventory.rejected for path in (file, file.parent)}
        batch.archive_stale_files([o for o in recorded if is_in_part(o.name)], cases, rejected_path_hashes)
    if recorded:
        try:
            write_batch_files(directory, method.build_batch_files(), options.overwrite)
        except GumpError as error:
            batch.result.errors.append(str(error))
    return batch.result


def _format_measurement(measurement: Measurement) -> str:
    estimate = "" if measurement.predicted_dice is None else f" (predicted Dice {measurement.predicted_dice:.2f})"
    return f"{measurement.name} {measurement.volume_ml:{'.1f' if measurement.volume_ml >= 1 else '.3g'}} mL{estimate}"


@dataclass
class _Job:
    case: Case
    provenance: OutputProvenance
    channels: Future[list[Volume]] | None
    """None if the output is up to date."""


@dataclass
class _Batch:
    method: BatchMethod
    directory: OutputDirectory
    output_cases: dict[str, Case]
    """By case name, the case with the name and the suffix that its files get."""
    overwrite: bool
    reporter: Reporter
    result: BatchResult
    is_loaded: bool = False
    input_hashes: dict[str, str] = field(default_factory=dict)

    def run_cases(self, cases: list[Case]) -> None:
        position_by_name = {case.name: position for position, case in enumerate(cases, 1)}
        # Each scan is prefetched while the model loads or the previous scan is segmented.
        with ThreadPoolExecutor(1) as reader:
            for job in map_collecting_errors(lambda case: self._start_job(case, reader), cases, 1, self.result.errors):
                self._finish_job(job)
                self.reporter.advance(self.method.task, position_by_name[job.case.name] / len(cases))

    def archive_stale_files(self, outputs: list[CaseOutput], cases: list[Case], rejected_path_hashes: set[str]) -> None:
        """Archive the stale files of those `outputs` that this run did not bring up to date."""
        case_by_name = {self.output_cases[case.name].name: case for case in cases if case.name in self.output_cases}
        up_to_date = {*self.result.written, *self.result.skipped}
        for output in outputs:
            if output.name in up_to_date or not (record := output.read_record()):
                continue
            case, input_change = case_by_name.get(output.name), None
            if case and record.place == hash_source_path(case.source_path):
                input_change = self._describe_input_change(case, output, record)
            elif not case and record.place in rejected_path_hashes:
                input_change = "its scan has changed"
            for message in output.archive_stale_files(input_change):
                self.reporter.say(f"{output.name}: {message}")

    def _describe_input_change(self, case: Case, output: CaseOutput, record: CaseRecord) -> str | None:
        input_hash = self.input_hashes.get(case.name)
        with suppress(GumpError):  # An unreadable scan has changed.
            input_hash = input_hash or case.compute_content_hash()
        if input_hash != record.recipe.input:
            return "its scan has changed"
        if output.is_plain_copy(record) and self.method.has_source_changed(case, record):
            return "the mask that it was converted from has changed"
        return None

    def _start_job(self, case: Case, reader: ThreadPoolExecutor) -> _Job:
        method, output_case = self.method, self.output_cases[case.name]
        output = CaseOutput(self.directory, output_case.name)
        with prefix_errors(case.channels[0]):
            record = output.read_record()
        stamp = hash_file_stamps(file for source in case.channels for file in list_source_files(source))
        is_unchanged = record and stamp and record.input_stamp == stamp
        input_hash = record.recipe.input if record and is_unchanged else case.compute_content_hash()
        self.input_hashes[case.name] = input_hash
        case = _HashedCase(case.name, case.channels, input_hash, colour_count=case.colour_count)
        provenance = OutputProvenance(
            method.compute_cache_key(case),
            hash_source_path(case.source_path),
            method.get_corrections(case),
            method.get_source_status(case),
            method.get_source_mask(case),
            stamp,
        )
        with prefix_errors(case.channels[0]):
            if record and not self.overwrite and output.is_current(record, provenance.cache_key, method.extras):
                output.refresh_record(record, provenance)
                return _Job(case, provenance, None)
            output.require_replaceable(provenance, [output_case.mask_suffix], self.overwrite)
        return _Job(case, provenance, reader.submit(method.read_channels, case))

    def _finish_job(self, job: _Job) -> None:
        name = self.output_cases[job.case.name].name
        if job.channels is None:
            self.result.skipped.append(name)
            self.reporter.say(f"{name}: up to date.")
            return
        if not self.is_loaded:
            self.method.load_model()
            self.is_loaded = True
        try:
            channels = job.channels.result()
            with prefix_errors(job.case.channels[0]):
                self._segment_and_write(job, channels)
            self.result.written.append(name)
        except GumpError as error:
            self.result.errors.append(str(error))
        job.channels = None  # Releases this scan before another one is prefetched.

    def _segment_and_write(self, job: _Job, channels: list[Volume]) -> None:
        output_case = self.output_cases[job.case.name]
        name, output = output_case.name, CaseOutput(self.directory, output_case.name)
        files, messages = collect_case_files(output_case, self.method.segment(job.case, channels))
        # Checked again, because the user may have saved an edit during segmentation.
        output.require_replaceable(job.provenance, files.required, self.overwrite)
        write_result = output.write_files(job.provenance, files, self.method.extras, self.overwrite)
        self.result.errors += [f"{job.case.channels[0]}: its mask was written, but {e}" for e in write_result.errors]
        volumes = [_format_measurement(m) for m in files.measurements if m.pieces]
        self.reporter.say(f"{name}: {', '.join(volumes) or 'nothing was found, so the mask is empty'}.")
        for measurement in files.measurements:
            if measurement.warning:
                self.reporter.say(f"Warning: {name}: {measurement.warning}")
        for message in (*messages, *write_result.messages):
            self.reporter.say(f"{name}: {message}")
