"""The `convert` workflow: batch export of existing masks from any source."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import gumpnet
from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.label_maps import LabelMap, collect_class_names, infer_label_map
from gumpnet.data.labels import IGNORED
from gumpnet.data.mask_metadata import NO_BOXES_HASH, MaskMetadata, ReviewStatus, read_mask_metadata
from gumpnet.data.masks import load_mask
from gumpnet.data.pairing import infer_channel_count, list_mask_files, list_mask_names, pair_masks
from gumpnet.errors import GumpError
from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.measurements import Measurement
from gumpnet.export.options import Outputs
from gumpnet.export.provenance import Provenance
from gumpnet.files import hash_values
from gumpnet.imaging.io.cases import Case, InputPaths, list_input_paths
from gumpnet.imaging.io.formats import get_volume_stem
from gumpnet.imaging.io.images_2d import is_image_2d
from gumpnet.imaging.io.reader import hash_source, list_source_files, prefix_errors, read_channels
from gumpnet.imaging.volume import Volume
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.workflows.artifacts import build_case_result, validate_outputs
from gumpnet.workflows.batch import BatchMethod, BatchOptions, BatchResult, require_valid_output, run_batch
from gumpnet.workflows.case_results import CaseResult
from gumpnet.workflows.output_directory import OutputDirectory
from gumpnet.workflows.output_records import CacheKey, CaseOutput, CaseRecord, SourceMask, hash_source_path


@dataclass(frozen=True)
class ConversionOptions:
    """The options of `gump convert`."""

    label_map: LabelMap | None = None
    """If None, the masks that name their classes share one numbering, and in the others each value is a class."""
    codes: Mapping[str, AnatomicalCode] = field(default_factory=dict)
    outputs: Outputs = field(default_factory=Outputs)
    batch: BatchOptions = field(default_factory=BatchOptions)


def convert_masks(
    source: InputPaths,
    masks: Path,
    output_directory: Path,
    options: ConversionOptions,
    reporter: Reporter = NULL_REPORTER,
) -> BatchResult:
    """Pair `masks` with the scans in `source`, and write the requested outputs to `output_directory`."""
    require_valid_output(masks, output_directory)
    if options.label_map:
        validate_outputs(options.outputs, options.label_map.source)
    method = _ConversionMethod(source, masks, options, reporter)
    result = run_batch(method, source, output_directory, options.batch, reporter)
    result.errors += method.errors
    return result


def _read_intact_record(mask: Path) -> CaseRecord | None:
    """Return the case record next to `mask`, if it matches the content of `mask`."""
    output = CaseOutput(OutputDirectory(mask.parent), get_volume_stem(mask) or "")
    record = output.read_intact_record()
    return record if record and output.get_file(record.mask_ending) == mask else None


class _ConversionMethod(BatchMethod):
    task = "Converting"

    def __init__(self, source: InputPaths, masks: Path, options: ConversionOptions, reporter: Reporter) -> None:
        self._source, self._masks, self._options, self._reporter = source, masks, options, reporter
        self.excluded_directories, self.mask_names = [masks], list_mask_names(masks, source)
        self.channel_count, self.extras = infer_channel_count(source, self.mask_names), options.outputs.names
        self._masks_path_hash = hash_source_path(masks)
        self._descriptions: dict[str, tuple[str, MaskMetadata]] = {}

    def prepare_cases(self, cases: Sequence[Case]) -> None:
        paths = list_input_paths(self._source)
        root = Path(os.path.commonpath([path.absolute() for path in paths])) if paths[1:] else paths[0]
        self._pairing = pairing = pair_masks(cases, root, self._masks)
        self.errors = pairing.errors + [
            f"{file} is the mask of no scan in {root}. Name it as its scan is named, or add the scan."
            for file in pairing.unmatched_masks
        ]
        if not (pairing.source_by_case or self.errors):
            raise GumpError(f"{self._masks} holds no mask. Check the path.")
        mask_files = set(pairing.mask_by_case.values())
        if unpaired := [c.name for c in cases if not (self.includes_case(c) or c.source_path in mask_files)]:
            self._reporter.say(f"Skipped because they have no mask: {', '.join(unpaired)}.")
        self._label_maps = self._resolve_label_maps()

    def _resolve_label_maps(self) -> dict[str, LabelMap]:
        """Return the label map of each case, except those whose masks have only values and are given no names."""
        sources = dict(sorted(self._pairing.source_by_case.items()))
        if self._options.label_map:
            return dict.fromkeys(sources, self._options.label_map)
        names_by_source = {source: names for source, names in collect_class_names(sources.values()).items() if names}
        if not names_by_source:
            return {}
        with prefix_errors(self._masks):
            label_map = LabelMap.from_names(names_by_source.values())
        return {name: label_map for name, source in sources.items() if source in names_by_source}

    def includes_case(self, case: Case) -> bool:
        return case.name in self._pairing.source_by_case

    def list_input_files(self) -> list[Path]:
        masks = (mask for source in self._pairing.source_by_case.values() for mask in list_mask_files(source))
        return [file for mask in masks for file in list_source_files(mask)]

    def _describe_mask(self, case: Case) -> tuple[str, MaskMetadata]:
        """Return the hash and the metadata of the mask of `case`, which are read once in a run."""
        if case.name not in self._descriptions:
            files = list_mask_files(self._pairing.source_by_case[case.name])
            hashes, metadata = list(map(hash_source, files)), read_mask_metadata(files[0])
            self._descriptions[case.name] = hash_values(hashes, metadata), metadata
        return self._descriptions[case.name]

    def get_source_status(self, case: Case) -> ReviewStatus:
        return self._describe_mask(case)[1].status

    def get_source_mask(self, case: Case) -> SourceMask:
        return SourceMask(path_hash=self._masks_path_hash, content_hash=self._describe_mask(case)[0])

    def has_source_changed(self, case: Case, record: CaseRecord) -> bool:
        if not self.includes_case(case):  # Its mask may have come from another directory.
            return record.source_mask is None or record.source_mask.path_hash == self._masks_path_hash
        with suppress(GumpError):
            return record.source_mask is None or record.source_mask.content_hash != self._describe_mask(case)[0]
        return True

    def compute_cache_key(self, case: Case) -> CacheKey:
        (mask_hash, metadata), label_map = self._describe_mask(case), self._label_maps.get(case.name)
        classes = label_map and (label_map.source, label_map.background_values, label_map.selected_structures)
        return CacheKey(
            input=case.compute_content_hash(),
            model=hash_values(mask_hash, classes, self._options.codes),
            # A copy of anything but an unedited draft counts as corrected, so that `predict` does not replace it.
            boxes=NO_BOXES_HASH if metadata.is_unedited_draft and not metadata.approval else mask_hash,
            options=hash_values(gumpnet.__version__),
        )

    def read_channels(self, case: Case) -> list[Volume]:
        # Without a model the channel count of a 2D image is unknown: it may be grey or in colour.
        return read_channels(case.source_path) if is_image_2d(case.source_path) else case.read_channels()

    def segment(self, case: Case, channels: list[Volume]) -> CaseResult:
        source, scan = self._pairing.source_by_case[case.name], channels[0]
        label_map = self._label_maps.get(case.name) or infer_label_map([source])
        validate_outputs(self._options.outputs, label_map.source)
        mask = load_mask(source, label_map, scan.grid)
        messages, record = list(mask.messages), _read_intact_record(list_mask_files(source)[0])
        if mask.unlabelled_classes:
            messages.append(f"unlabelled in its mask, and so not measured: {', '.join(mask.unlabelled_classes)}.")
        if record and record.recipe.input != case.compute_content_hash():
            messages.append("its mask was made from another file than this scan. Check that they belong together.")
        labels = label_map.source.add_ignore_label() if mask.label_indices.max() == IGNORED else label_map.source
        fragment_values = mask.find_fragments(label_map) if self._options.outputs.pieces else None
        masked = MaskedScan(scan, mask.label_indices, labels, fragment_values=fragment_values)
        if record:
            masked.measurements = _copy_quality_estimates(masked.measurements, record.measurements)
        metadata = mask.metadata.model_copy(update={"unlabelled_classes": mask.unlabelled_classes})
        provenance = Provenance(codes=self._options.codes).inherit_metadata(metadata)
        return build_case_result(case, masked, self._options.outputs, provenance, messages)


def _copy_quality_estimates(measurements: Sequence[Measurement], previous: Sequence[Measurement]) -> list[Measurement]:
    """Copy the model's quality estimates from `previous` to the `measurements` with the same value and volume."""
    keys = {"doubtful_slices", "predicted_dice", "warning"}
    estimates = {(m.value, m.volume_ml): m.model_dump(include=keys) for m in previous}
    return [m.model_copy(update=estimates.get((m.value, m.volume_ml))) for m in measurements]
