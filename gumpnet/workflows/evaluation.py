"""The `evaluate` and `report` workflows."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gumpnet.data.label_maps import LabelMap
from gumpnet.errors import UsageError
from gumpnet.evaluation.details import TOLERANCE_MM
from gumpnet.evaluation.scoring import save_summary
from gumpnet.evaluation.summary import Summary
from gumpnet.paths import DataDirectories
from gumpnet.reporting import Reporter
from gumpnet.workflows.evaluation_result import (
    EvaluationResult,
    evaluate_baseline,
    evaluate_directories,
    evaluate_folds,
    get_configuration_directory,
)

_REPORT_DIRECTORY = "report"


@dataclass(frozen=True)
class ReportOptions:
    """The options of an evaluation report. `baseline` is the value of --against."""

    baseline: str | None = None
    tolerance_mm: float = TOLERANCE_MM
    output: Path | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance_mm < float("inf"):
            raise UsageError(f"The tolerance must be a finite distance of 0 mm or more, not {self.tolerance_mm}.")
        if self.output and self.output.is_file():
            raise UsageError(f"{self.output} is a file. -o takes a directory.")


def _write_report(
    result: EvaluationResult,
    baseline: EvaluationResult | None,
    parent_directory: Path,
    options: ReportOptions,
    reporter: Reporter,
) -> None:
    from gumpnet.workflows.evaluation_report import write_evaluation_report

    page = write_evaluation_report(
        result, baseline, options.output or parent_directory / _REPORT_DIRECTORY, options.overwrite
    )
    reporter.say(f"Wrote {page} and its tables.")


def evaluate_predictions(
    references: Path,
    predictions: Path,
    scans: Path | None,
    label_map: LabelMap | None,
    with_report: bool,
    options: ReportOptions,
    reporter: Reporter,
    on_summary: Callable[[Summary], object] = lambda _: None,
) -> EvaluationResult:
    """Score `predictions` against `references`, and write summary.json and, if requested, a report.

    `on_summary` receives the scores before any file is written, because writing may fail.
    """
    with_report = bool(with_report or options.baseline or options.output)
    paths = [predictions, Path(options.baseline)] if options.baseline else [predictions]
    tolerance_mm = options.tolerance_mm if with_report else None
    result, *baselines = evaluate_directories(references, paths, scans, label_map, tolerance_mm, reporter)
    on_summary(result.summary)
    parent_directory = predictions if predictions.is_dir() else predictions.parent
    if with_report:
        _write_report(result, next(iter(baselines), None), parent_directory, options, reporter)
    save_summary(result.summary, parent_directory, options.overwrite)
    return result


def report_cross_validation(
    directories: DataDirectories, dataset: str, configuration: str, options: ReportOptions, reporter: Reporter
) -> EvaluationResult:
    """Score the validation masks of all finished folds of `configuration`, and write a report."""
    result = evaluate_folds(directories, dataset, configuration, options.tolerance_mm, reporter)
    reporter.say(" ".join(result.notes))
    baseline = evaluate_baseline(directories, dataset, result, options.baseline, reporter) if options.baseline else None
    _write_report(result, baseline, get_configuration_directory(directories, dataset, configuration), options, reporter)
    return result
