"""The `atlas` workflow: batch segmentation from labelled scans."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

import gumpnet
from gumpnet.data.dataset import LabelledCase, RawDataset
from gumpnet.data.metadata import read_codes
from gumpnet.errors import UsageError, raise_if_errors
from gumpnet.export.masked_scan import MaskedScan
from gumpnet.export.options import Outputs
from gumpnet.export.provenance import Provenance
from gumpnet.files import hash_values
from gumpnet.imaging.io.cases import Case, InputPaths, check_scan
from gumpnet.imaging.io.nifti import save_nifti
from gumpnet.imaging.io.reader import list_source_files, prefix_errors
from gumpnet.imaging.volume import Volume
from gumpnet.parallel import get_scan_thread_count, map_collecting_errors
from gumpnet.planning.fingerprint import CaseFingerprint, Fingerprint, compute_case_fingerprint
from gumpnet.planning.laterality import find_laterality_errors, plan_mirroring
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.workflows.artifacts import build_case_result, validate_outputs
from gumpnet.workflows.atlas_cases import select_fully_labelled_cases
from gumpnet.workflows.batch import BatchMethod, BatchOptions, BatchResult, require_valid_output, run_batch
from gumpnet.workflows.case_results import CaseResult
from gumpnet.workflows.output_directory import Writer
from gumpnet.workflows.output_records import CacheKey

if TYPE_CHECKING:
    from gumpnet.atlas.scans import Atlas
    from gumpnet.atlas.solver import EnergyWeights, Solution


@dataclass(frozen=True)
class AtlasOptions:
    """The options of `gump atlas`."""

    method: Literal["joint", "registration", "segmentation"] = "joint"
    fused_count: int = 5
    save_bias: bool = False
    save_transform: bool = False
    save_energy: bool = False
    device: str | None = None
    batch: BatchOptions = field(default_factory=BatchOptions)
    outputs: Outputs = field(default_factory=Outputs)


def _hash_case(case: LabelledCase) -> tuple[str, str]:
    return case.name, case.compute_content_hash()


def _describe_atlases(atlases: RawDataset, options: AtlasOptions) -> str:
    return f"method {options.method}, from {len(atlases.cases)} atlas{'es' * (len(atlases.cases) != 1)}"


def segment_from_atlases(
    atlases: RawDataset,
    source: InputPaths,
    output_directory: Path,
    options: AtlasOptions,
    reporter: Reporter = NULL_REPORTER,
) -> BatchResult:
    """Segment the scans in `source` from `atlases`, and write the results to `output_directory`."""
    if options.method == "registration" and (options.save_bias or options.save_energy):
        raise UsageError("--method registration has no bias field and no joint energy to save.")
    for file in (file for case in atlases.cases for file in (case.label_file, *case.channels)):
        require_valid_output(Path(str(file)), output_directory)
    for message in atlases.messages:
        reporter.say(message)
    method = AtlasMethod(atlases, options, reporter)
    reporter.say(f"{method.description.capitalize()}: segments {', '.join(atlases.labels.names)}.")
    return run_batch(method, source, output_directory, options.batch, reporter)


class AtlasMethod(BatchMethod):
    """Batch segmentation that uses the fully labelled cases of `raw` as atlases."""

    def __init__(self, raw: RawDataset, options: AtlasOptions, reporter: Reporter) -> None:
        validate_outputs(options.outputs, raw.labels)
        self._all_cases = raw.cases
        raw, messages = select_fully_labelled_cases(raw)
        for message in messages:
            reporter.say(message)
        self._raw, self._options, self._reporter = raw, options, reporter
        self.description = _describe_atlases(raw, options)
        self.channel_count = len(raw.channel_names)
        extra_names = [name for name in ("save_bias", "save_transform", "save_energy") if getattr(options, name)]
        self.extras = extra_names + options.outputs.names
        self.provenance = Provenance(self.description, codes=read_codes(raw.directory))
        errors: list[str] = []
        hashes = list(map_collecting_errors(_hash_case, raw.cases, get_scan_thread_count(), errors))
        raise_if_errors(errors, raw.directory)
        self._hash = hash_values(hashes, raw.labels, raw.is_ct)
        self._weights_by_excluded: dict[tuple[str, ...], EnergyWeights] = {}

    def list_input_files(self) -> list[Path]:
        """Return the image and mask files of all atlases."""
        return [
            file
            for case in self._all_cases
            for source in (case.label_file, *case.channels)
            for file in list_source_files(source)
        ]

    def compute_cache_key(self, case: Case) -> CacheKey:
        """Hash `case`, the atlases and the options."""
        options = hash_values(gumpnet.__version__, self._options.method, self._options.fused_count)
        return CacheKey(input=case.compute_content_hash(), model=self._hash, boxes=hash_values(None), options=options)

    def load_model(self) -> None:
        """Load and validate the atlases, and add their mirror images if the classes allow it."""
        from gumpnet.atlas.scans import create_atlas
        from gumpnet.networks.device import Device

        raw = self._raw
        errors: list[str] = []
        self._device = Device.choose(self._options.device, self._reporter).torch_device

        def load_atlas(case: LabelledCase) -> tuple[Atlas, CaseFingerprint]:
            channels, label_indices = raw.load_case(case)
            case_fingerprint = compute_case_fingerprint(channels, label_indices, raw.labels, "")
            errors.extend(
                f"{case.label_file}: {error}" for error in find_laterality_errors(case_fingerprint, raw.labels)
            )
            with prefix_errors(case.channels[0]):
                atlas = create_atlas(case.name, channels, label_indices, raw.is_ct, len(raw.labels.label_combinations))
            return atlas, case_fingerprint

        loaded = list(map_collecting_errors(load_atlas, raw.cases, get_scan_thread_count(), errors))
        cases = {atlas.name: case_fingerprint for atlas, case_fingerprint in loaded}
        fingerprint = Fingerprint(channel_names=raw.channel_names, labels=raw.labels, cases=cases, raw_splits_hash=None)
        if not errors:
            errors += [
                f'no mask holds "{name}".' for name in raw.labels.names if not fingerprint.get_class_fingerprints(name)
            ]
        raise_if_errors(errors, raw.directory)
        self._atlases = [atlas for atlas, _ in loaded]
        if plan_mirroring(fingerprint)[0]:
            self._atlases += [atlas.create_mirror_image(raw.labels) for atlas in self._atlases]

    def segment(self, case: Case, channels: list[Volume]) -> CaseResult:
        """Segment `channels`. An atlas of the same scan is excluded unless it is the only one."""
        from gumpnet.atlas import artifacts
        from gumpnet.atlas.hyperparameter_search import select_energy_weights
        from gumpnet.atlas.scans import create_working_scan
        from gumpnet.atlas.solver import solve_joint_model
        from gumpnet.networks.errors import translate_runtime_errors

        raw, options = self._raw, self._options
        # A lateral class may be identified only by its value, so an oriented atlas requires an oriented scan.
        check_scan(channels, raw.is_ct, raw.labels.has_laterality or self._atlases[0].is_oriented)
        scan, has_bias = create_working_scan(channels, raw.is_ct), [not is_ct for is_ct in raw.is_ct]
        excluded = tuple(atlas.name for atlas in self._atlases if not atlas.is_mirrored and atlas.is_same_scan(scan))
        remaining = [atlas for atlas in self._atlases if atlas.name not in excluded]
        if excluded and remaining:  # Not among the case's messages, since a report names no other input.
            self._reporter.say(f"{case.name}: it is the atlas {excluded[0]}, which was left out.")
        atlases, settings = remaining or self._atlases, (options.fused_count, options.method)
        with translate_runtime_errors("Lower --fuse."):
            if excluded not in self._weights_by_excluded:
                self._weights_by_excluded[excluded] = select_energy_weights(atlases, *settings, has_bias, self._device)
                self._reporter.say(f"Weights: {self._weights_by_excluded[excluded]}.")
            weights = self._weights_by_excluded[excluded]
            solution = solve_joint_model(
                scan.to(self._device), atlases, *settings, weights, has_bias, options.save_energy
            )
            label_indices = artifacts.compute_label_indices(solution.model, channels[0].grid)
        masked = MaskedScan(channels[0], label_indices, raw.labels)
        extra_writers = self._create_extra_writers(solution, channels)
        return build_case_result(case, masked, options.outputs, self.provenance, [], extra_writers)

    def _create_extra_writers(self, solution: Solution, channels: list[Volume]) -> dict[str, Writer]:
        from gumpnet.atlas import artifacts

        writers: dict[str, Writer] = {}
        for channel_index, scan in enumerate(channels if self._options.save_bias else ()):
            bias = artifacts.compute_bias_field(solution.model, channel_index, scan.grid)
            corrected = Volume(np.divide(scan.voxels, bias.voxels, dtype=np.float32), scan.grid)
            # In a subdirectory, so that `evaluate` and a dataset's labelsTr do not treat them as masks.
            writers[f".fields/bias_{channel_index:04d}.nii.gz"] = partial(save_nifti, bias)
            writers[f".fields/corrected_{channel_index:04d}.nii.gz"] = partial(save_nifti, corrected)
        for atlas_index, atlas in enumerate(
            solution.model.registration.atlases if self._options.save_transform else ()
        ):
            name = f".fields/to_{atlas.name}{'.mirrored' * atlas.is_mirrored}.h5"
            writers[name] = partial(artifacts.write_transform, solution.model, atlas_index)
        if self._options.save_energy:
            writers[".energy.png"] = partial(artifacts.plot_energy, solution.energies)
        return writers
