"""The `predict` workflow: batch segmentation with a trained model."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import gumpnet
from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.metadata import read_codes
from gumpnet.export.colours import serialize_itk_snap_labels, serialize_slicer_colour_table
from gumpnet.export.options import Outputs
from gumpnet.export.provenance import Provenance, format_model_name
from gumpnet.export.validation_scores import pool_validation_scores
from gumpnet.files import hash_values
from gumpnet.imaging.io.cases import Case, InputPaths
from gumpnet.imaging.volume import Volume
from gumpnet.inference.class_selection import resolve_classes
from gumpnet.initialization.user_boxes import CaseBoxes, read_boxes
from gumpnet.paths import DataDirectories
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.model import Model
from gumpnet.workflows.artifacts import build_case_result, validate_outputs
from gumpnet.workflows.batch import BatchMethod, BatchOptions, BatchResult, run_batch
from gumpnet.workflows.case_results import CaseResult
from gumpnet.workflows.output_records import CacheKey

if TYPE_CHECKING:
    from gumpnet.predictor import Result


@dataclass(frozen=True)
class PredictionOptions:
    """The options of `gump predict`."""

    boxes_file: Path | None = None
    outputs: Outputs = field(default_factory=Outputs)
    probabilities: bool = False
    color_tables: bool = False
    evolution: Literal["learned", "gac", "fi-gac"] = "learned"
    learned_edges: bool = False
    classes: str | Sequence[str] | None = None
    device: str | None = None
    batch: BatchOptions = field(default_factory=BatchOptions)


def describe_model(folds: Sequence[Model], requested_classes: str | Sequence[str] | None = None) -> str:
    """Return a sentence that names the model of `folds`, its channels and the `requested_classes`."""
    metadata = folds[0].metadata
    labels = resolve_classes(metadata.labels, requested_classes)
    classes = ", ".join(f"{label.name} ({label.values[0]})" for label in labels.classes)
    channels = " + ".join(channel.name for channel in metadata.configuration.channels)
    return f"Model {format_model_name(folds)}: segments {classes} in {channels}."


def read_class_codes(folds: Sequence[Model]) -> dict[str, AnatomicalCode]:
    """Return the anatomical codes stored in `folds`, updated with those now in the dataset's dataset.json."""
    metadata = folds[0].metadata
    return (metadata.codes or {}) | read_codes(DataDirectories.from_environment().raw / metadata.dataset)


def build_model_provenance(folds: Sequence[Model], outputs: Outputs) -> Provenance:
    """Return the provenance of a draft by `folds`. Codes are read only if `outputs` includes a DICOM object."""
    codes = read_class_codes(folds) if outputs.dicom_seg or outputs.rtstruct else {}
    scores = pool_validation_scores([fold.metadata for fold in folds])
    return Provenance(f"model {format_model_name(folds)}", "draft", codes, scores)


def to_corrections(boxes: CaseBoxes | None) -> CaseBoxes | None:
    """Return `boxes`, or None if they would not change the prediction."""
    return boxes if boxes and (boxes.boxes or boxes.voxels or boxes.unlisted == "absent") else None


def compute_prediction_cache_key(
    input_hash: str, folds: Sequence[Model], boxes: CaseBoxes | None, options: PredictionOptions
) -> CacheKey:
    """Return the cache key of a prediction by `folds` with `boxes` and `options` on the scan with `input_hash`."""
    labels = folds[0].metadata.labels
    selected = resolve_classes(labels, options.classes)
    subset = [] if selected.classes == labels.classes else selected.names
    return CacheKey(
        input=input_hash,
        model=hash_values([fold.metadata.compute_content_hash() for fold in folds]),
        boxes=hash_values(to_corrections(boxes)),
        options=hash_values(gumpnet.__version__, options.evolution, options.learned_edges, *subset),
    )


def describe_postprocessing(result: Result) -> list[str]:
    """Return one message for each class from which post-processing removed components in `result`."""
    messages = []
    for name, group in itertools.groupby(
        result.segmentation.removed_components, lambda component: component.class_name
    ):
        *others, largest = sorted(group, key=lambda component: component.volume_ml)
        remainder = f", and {sum(c.volume_ml for c in others):.2g} mL in {len(others)} more" if others else ""
        removed = f"{largest.volume_ml:.2g} mL of {name} at voxel {largest.centre_voxel}"
        messages.append(f"post-processing removed {removed}{remainder}.")
    return messages


def predict_scans(
    folds: Sequence[Model],
    source: InputPaths,
    output_directory: Path,
    options: PredictionOptions,
    reporter: Reporter = NULL_REPORTER,
) -> BatchResult:
    """Segment the scans in `source` with the ensemble of `folds`, and write the results to `output_directory`."""
    reporter.say(describe_model(folds, options.classes))
    return run_batch(PredictionMethod(folds, options, reporter), source, output_directory, options.batch, reporter)


class PredictionMethod(BatchMethod):
    """Batch segmentation with the ensemble of `folds`."""

    def __init__(self, folds: Sequence[Model], options: PredictionOptions, reporter: Reporter) -> None:
        self._reporter = reporter
        self._folds, self._options = folds, options
        self._labels = resolve_classes(folds[0].metadata.labels, options.classes)
        self.channel_count = len(folds[0].metadata.configuration.channels)
        self.extras = options.outputs.names + ["probabilities"] * options.probabilities
        validate_outputs(options.outputs, self._labels)
        self._provenance = build_model_provenance(folds, options.outputs)

    def prepare_cases(self, cases: Sequence[Case]) -> None:
        """Read the user's boxes for `cases`."""
        self._boxes = read_boxes(self._options.boxes_file, [case.name for case in cases])

    def list_input_files(self) -> list[Path]:
        """Return the model locations and the boxes file."""
        return [Path(fold.location) for fold in self._folds] + list(filter(None, [self._options.boxes_file]))

    def get_corrections(self, case: Case) -> CaseBoxes | None:
        """Return the user's boxes for `case` if they change the prediction."""
        return to_corrections(self._boxes.get(case.name))

    def compute_cache_key(self, case: Case) -> CacheKey:
        """Hash `case`, the model, the user's boxes and the options."""
        return compute_prediction_cache_key(
            case.compute_content_hash(), self._folds, self._boxes.get(case.name), self._options
        )

    def load_model(self) -> None:
        """Create the predictor."""
        from gumpnet.predictor import Predictor

        self.predictor = Predictor(self._folds, self._options.device, self._reporter)

    def segment(self, case: Case, channels: list[Volume]) -> CaseResult:
        """Segment the `channels` of `case`."""
        options = self._options
        result = self.predictor.segment(
            channels,
            boxes=self._boxes.get(case.name),
            level_sets=options.probabilities or options.outputs.has_meshes or options.outputs.pieces,
            evolution=options.evolution,
            learned_edges=options.learned_edges,
            classes=options.classes,
        )
        provenance = replace(self._provenance, status="edited" if self.get_corrections(case) else "draft")
        extra_writers = {".npz": result.save_probabilities} if options.probabilities else {}
        messages = describe_postprocessing(result)
        return build_case_result(case, result.to_masked_scan(), options.outputs, provenance, messages, extra_writers)

    def build_batch_files(self) -> dict[str, bytes]:
        """Return the colour tables, if requested."""
        if not self._options.color_tables:
            return {}
        return {
            "labels.ctbl": serialize_slicer_colour_table(self._labels),
            "labels.label": serialize_itk_snap_labels(self._labels),
        }
