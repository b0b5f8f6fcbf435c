"""The public Python API. It prints nothing, and raises `GumpError` for invalid input. See docs/python.md."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

from gumpnet.arguments import (
    ClassNames,
    FilePath,
    Folds,
    LabelValues,
    Name,
    Structures,
    create_type_error,
    to_class_names,
    to_device_name,
    to_float,
    to_folds,
    to_integer,
    to_label_values,
    to_name,
    to_path,
    to_paths,
    to_structures,
)
from gumpnet.data.codes import AnatomicalCode
from gumpnet.data.label_maps import LabelMap
from gumpnet.errors import GumpError, UsageError, raise_if_errors
from gumpnet.evaluation.details import TOLERANCE_MM
from gumpnet.evaluation.metrics import SCORES
from gumpnet.evaluation.statistics import Estimate, compute_estimates
from gumpnet.export.measurements import Measurement
from gumpnet.export.options import Outputs
from gumpnet.parallel import limit_library_threads
from gumpnet.paths import DataDirectories, list_dataset_directories
from gumpnet.predictor import DeviceName, FoundBox, Predictor, Result, load_model
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.registry import find_models
from gumpnet.workflows.atlas import AtlasOptions, segment_from_atlases
from gumpnet.workflows.atlas_cases import resolve_atlases
from gumpnet.workflows.batch import BatchOptions, BatchResult
from gumpnet.workflows.classes import resolve_classes
from gumpnet.workflows.conversion import ConversionOptions, convert_masks
from gumpnet.workflows.evaluation import ReportOptions, evaluate_predictions, report_cross_validation
from gumpnet.workflows.evaluation_result import EvaluationResult
from gumpnet.workflows.prediction import PredictionOptions, predict_scans

__all__ = [
    "Estimate",
    "FoundBox",
    "GumpError",
    "Measurement",
    "Outputs",
    "Predictor",
    "Reporter",
    "Result",
    "Scores",
    "atlas",
    "convert",
    "evaluate",
    "load_model",
    "plan",
    "predict",
    "report",
    "train",
]

type Scans = FilePath | Iterable[FilePath | Iterable[FilePath]]
AtlasMethod = Literal["joint", "registration", "segmentation"]


@dataclass(frozen=True)
class Scores:
    """The metrics that `evaluate` and `report` return."""

    summary: dict[str, dict[str, Estimate]]
    """Estimates over all cases, indexed by class name and metric."""
    cases: dict[str, dict[str, dict[str, float]]]
    """Values indexed by case name, class name and metric."""


def _to_scores(result: EvaluationResult) -> Scores:
    classes = result.summary.labels.classes
    cases = {
        pair.name: {label.name: scores.get_all_metrics(label) for label in classes}
        for pair, scores in zip(result.pairs, result.summary.cases, strict=True)
    }
    summary = compute_estimates(result.summary)
    if result.tolerance_mm is None:  # Without a report, only the metrics in SCORES are computed.
        summary = {name: {key: estimates[key] for key in SCORES} for name, estimates in summary.items()}
    return Scores(summary, cases)


def _to_dataset(dataset: Name) -> str:
    """Return the id or name `dataset`. The path of a dataset in one of the three data directories gives its name."""
    if (name := to_name("dataset", dataset)) is None:
        raise create_type_error("dataset", "an id, a name or a path", dataset)
    path = os.path.realpath(os.path.expanduser(name))
    candidates = (entry for _, root in DataDirectories.from_environment() for entry in list_dataset_directories(root))
    return next((entry.name for entry in candidates if os.path.realpath(entry) == path), name)


def _to_scan_source(scans: Scans) -> Path | list[Path]:
    if not (paths := to_paths("scans", scans)):
        raise UsageError("scans is empty. Pass a file, a directory, or a list of them.")
    return paths if paths[1:] else paths[0]


def _to_outputs(outputs: Outputs | Mapping[str, Any] | None) -> Outputs:
    if isinstance(outputs, Mapping):
        names = [field.name for field in fields(Outputs)]
        if unknown := [key for key in outputs if key not in names]:
            raise UsageError(f"outputs has the unknown key {unknown[0]!r}. Use {', '.join(names)}.")
        outputs = Outputs(**outputs)
    if outputs is None:
        return Outputs()
    if not isinstance(outputs, Outputs):
        raise create_type_error("outputs", "an Outputs, such as Outputs(mesh=True)", outputs)
    if outputs.max_triangles is None:
        return outputs
    return replace(outputs, max_triangles=to_integer("max_triangles", outputs.max_triangles))


def _to_reporter(reporter: Reporter | None) -> Reporter:
    if reporter is not None and not all(hasattr(reporter, name) for name in ("say", "advance")):
        raise create_type_error("reporter", "an instance of a subclass of Reporter", reporter)
    return NULL_REPORTER if reporter is None else reporter


def _to_report_options(
    against: Name | None, tolerance_mm: float, output: FilePath | None, overwrite: bool
) -> ReportOptions:
    baseline, directory = to_name("against", against), None if output is None else to_path("output", output)
    tolerance_mm = to_float("tolerance_mm", tolerance_mm)
    return ReportOptions(baseline and os.path.expanduser(baseline), tolerance_mm, directory, overwrite)


def _resolve_class_arguments(
    dataset: Name | None, model: Name | None, labels: LabelValues | None, structures: Structures | None
) -> tuple[LabelMap | None, dict[str, AnatomicalCode]]:
    return resolve_classes(
        DataDirectories.from_environment(),
        None if dataset is None else _to_dataset(dataset),
        to_name("model", model),
        to_label_values(labels),
        to_structures(structures),
    )


def _collect_case_names(result: BatchResult, output: Path) -> list[str]:
    raise_if_errors(result.errors, output)
    return sorted(result.written + result.skipped)


def plan(
    dataset: Name,
    *,
    configuration: str = "auto",
    replan: bool = False,
    like: Name | None = None,
    reporter: Reporter | None = None,
) -> Path:
    """Plan and preprocess `dataset` like `gump plan_and_preprocess`, and return the path of plans.json."""
    from gumpnet.planning.prepared_dataset import PLANS_FILE, plan_and_preprocess

    directories, name, model_name = DataDirectories.from_environment(), _to_dataset(dataset), to_name("like", like)
    template = find_models(directories, model=model_name)[0].metadata.configuration if model_name else None
    with limit_library_threads():
        directory = plan_and_preprocess(
            directories, name, configuration or "auto", None, replan, _to_reporter(reporter), template
        )
    return directory / PLANS_FILE


def train(
    dataset: Name,
    folds: Folds | None = 0,
    *,
    configuration: str = "auto",
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    device: DeviceName | None = None,
    pretrained: Name | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> list[Path]:
    """Train `folds` of `dataset` like `gump train`, and return the model directory of each fold."""
    from gumpnet.training.run import train_folds
    from gumpnet.training.run_config import TrainingOptions

    if not (requested_folds := to_folds(0 if folds is None else folds)):
        raise UsageError('folds is empty. A fold is a number or "all".')
    epochs = None if epochs is None else to_integer("epochs", epochs)
    minutes = None if minutes is None else to_float("minutes", minutes)
    seed = None if seed is None else to_integer("seed", seed)
    durations = [duration for duration in (epochs, minutes) if duration is not None]
    if durations[1:] or not 0 < min(durations, default=1) < float("inf"):
        raise UsageError(f"Pass a positive value for epochs or minutes, not both; got {epochs=} and {minutes=}.")
    if not 0 <= (seed or 0) < 2**32:
        raise UsageError(f"seed must be from 0 to 2**32 - 1, not {seed}.")
    directories, model_name = DataDirectories.from_environment(), to_name("pretrained", pretrained)
    options = TrainingOptions(
        epochs=epochs,
        minutes=minutes,
        seed=seed,
        device=to_device_name(device),
        pretrained=find_models(directories, model=model_name)[0] if model_name else None,
        overwrite=overwrite,
    )
    with limit_library_threads():
        results = train_folds(
            directories, _to_dataset(dataset), configuration or "auto", options, requested_folds, _to_reporter(reporter)
        )
        return [result.output_directory for result in results]


def predict(
    scans: Scans,
    output: FilePath,
    model: Name | None = None,
    *,
    configuration: str | None = None,
    folds: Folds | None = (),
    classes: ClassNames | None = None,
    outputs: Outputs | Mapping[str, Any] | None = None,
    device: DeviceName | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> list[str]:
    """Segment `scans` with `model` into `output` like `gump predict`, and return the case names.

    As in `atlas` and `convert`, every case is attempted before one `GumpError` is raised for all that failed.
    """
    source, output_path = _to_scan_source(scans), to_path("output", output)
    options = PredictionOptions(
        outputs=_to_outputs(outputs),
        classes=to_class_names(classes),
        device=to_device_name(device),
        batch=BatchOptions(overwrite=overwrite),
    )
    directories = DataDirectories.from_environment()
    models = find_models(directories, None, to_name("model", model), configuration, to_folds(folds))
    with limit_library_threads():
        result = predict_scans(models, source, output_path, options, _to_reporter(reporter))
    return _collect_case_names(result, output_path)


def atlas(
    scans: Scans,
    output: FilePath,
    dataset: Name | None = None,
    *,
    atlas: FilePath | Iterable[FilePath] | None = (),
    atlas_labels: FilePath | None = None,
    method: AtlasMethod = "joint",
    fuse: int = 5,
    outputs: Outputs | Mapping[str, Any] | None = None,
    device: DeviceName | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> list[str]:
    """Segment `scans` from `dataset` or `atlas` into `output` like `gump atlas`, and return the case names."""
    import torch  # noqa: F401  # Loaded here, so that limit_library_threads covers it.

    source, output_path, fuse = _to_scan_source(scans), to_path("output", output), to_integer("fuse", fuse)
    if method not in get_args(AtlasMethod) or fuse < 1:
        raise UsageError(f"method must be in {get_args(AtlasMethod)} and fuse at least 1; got {method=} and {fuse=}.")
    batch = BatchOptions(overwrite=overwrite)
    options = AtlasOptions(method, fuse, device=to_device_name(device), batch=batch, outputs=_to_outputs(outputs))
    atlases = resolve_atlases(
        DataDirectories.from_environment(),
        None if dataset is None else _to_dataset(dataset),
        [] if atlas is None else to_paths("atlas", atlas),
        None if atlas_labels is None else to_path("atlas_labels", atlas_labels),
    )
    with limit_library_threads():
        result = segment_from_atlases(atlases, source, output_path, options, _to_reporter(reporter))
    return _collect_case_names(result, output_path)


def convert(
    scans: Scans,
    masks: FilePath,
    output: FilePath,
    *,
    dataset: Name | None = None,
    model: Name | None = None,
    labels: LabelValues | None = None,
    structures: Structures | None = None,
    outputs: Outputs | Mapping[str, Any] | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> list[str]:
    """Write `outputs` for the `masks` of `scans` into `output` like `gump convert`, and return the case names."""
    source, mask_path, output_path = _to_scan_source(scans), to_path("masks", masks), to_path("output", output)
    label_map, codes = _resolve_class_arguments(dataset, model, labels, structures)
    options = ConversionOptions(label_map, codes, _to_outputs(outputs), BatchOptions(overwrite=overwrite))
    with limit_library_threads():
        result = convert_masks(source, mask_path, output_path, options, _to_reporter(reporter))
    return _collect_case_names(result, output_path)


def evaluate(
    references: FilePath,
    predictions: FilePath,
    *,
    dataset: Name | None = None,
    model: Name | None = None,
    labels: LabelValues | None = None,
    structures: Structures | None = None,
    scans: FilePath | None = None,
    report: bool = False,
    against: FilePath | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    output: FilePath | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> Scores:
    """Score `predictions` against `references` like `gump evaluate`."""
    masks = to_path("references", references), to_path("predictions", predictions)
    scan_path = None if scans is None else to_path("scans", scans)
    label_map = _resolve_class_arguments(dataset, model, labels, structures)[0]
    options = _to_report_options(against, tolerance_mm, output, overwrite)
    with limit_library_threads():
        return _to_scores(evaluate_predictions(*masks, scan_path, label_map, report, options, _to_reporter(reporter)))


def report(
    dataset: Name,
    *,
    configuration: str = "auto",
    against: FilePath | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    output: FilePath | None = None,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> Scores:
    """Pool and score the cross-validation folds of `dataset` like `gump report`."""
    directories, name = DataDirectories.from_environment(), _to_dataset(dataset)
    options = _to_report_options(against, tolerance_mm, output, overwrite)
    with limit_library_threads():
        result = report_cross_validation(directories, name, configuration or "auto", options, _to_reporter(reporter))
    return _to_scores(result)
