"""The `evaluate` and `report` commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gumpnet.cli import options
from gumpnet.cli.terminal import open_reporter, print_summary
from gumpnet.paths import DataDirectories

_OUTPUT_HELP = "Directory for the report. Default: report/ beside the predictions or folds that are scored."
_Tolerance = Annotated[float, Option("--tolerance", min=0, help="Tolerance of surface Dice, in mm or pixels.")]
_Output = Annotated[Path | None, Option("-o", "--output", help=_OUTPUT_HELP)]
_Overwrite = Annotated[bool, Option("--overwrite", help="Replace edited files, and files written by another tool.")]


def run_evaluate(
    references: Annotated[Path, Option("-r", "--references", help="A ground-truth mask, or a directory of them.")],
    predictions: Annotated[Path, Option("-p", "--predictions", help="A predicted mask, or a directory of them.")],
    dataset: options.OptionalDataset = None,
    model: options.ModelName = None,
    labels: options.LabelValues = None,
    structures: options.Structures = None,
    scans: Annotated[Path | None, Option("-i", "--input", help="The scans, for DICOM masks and overlays.")] = None,
    report: Annotated[bool, Option("--report", help="Also write an evaluation report, as HTML and CSV.")] = False,
    baseline: Annotated[str | None, Option("--against", help="Baseline predictions to compare with.")] = None,
    per_slice: Annotated[bool, Option("--per-slice", help="Also print the mean of the slices' 2D scores.")] = False,
    tolerance_mm: _Tolerance = 2,
    output_directory: _Output = None,
    overwrite: _Overwrite = False,
) -> None:
    """Score predicted masks against reference masks.

    Prints Dice, Jaccard, HD, HD95 and ASSD, and writes summary.json in nnU-Net's format beside the predictions. -d, -m
    or --labels supplies the class names, regions and ignore label; no model is run.
    """
    from gumpnet.evaluation.summary import Summary
    from gumpnet.workflows.classes import resolve_classes
    from gumpnet.workflows.evaluation import ReportOptions, evaluate_predictions

    def print_scores(summary: Summary) -> None:
        print_summary(summary)
        if per_slice:
            print_summary(summary, per_slice=True)

    report_options = ReportOptions(baseline, tolerance_mm, output_directory, overwrite)
    label_map = resolve_classes(DataDirectories.from_environment(), dataset, model, labels, structures)[0]
    with open_reporter() as reporter:
        evaluate_predictions(references, predictions, scans, label_map, report, report_options, reporter, print_scores)


def run_report(
    dataset: options.Dataset,
    configuration: options.Configuration = "auto",
    baseline: Annotated[
        str | None, Option("--against", help="Baseline to compare with: a configuration, or a directory of masks.")
    ] = None,
    tolerance_mm: _Tolerance = 2,
    output_directory: _Output = None,
    overwrite: _Overwrite = False,
) -> None:
    """Report the cross-validation results of all finished folds.

    Pools the folds' validation masks, scores them against the raw dataset, and writes a report with confidence
    intervals as HTML and CSV.
    """
    from gumpnet.workflows.evaluation import ReportOptions, report_cross_validation

    directories = DataDirectories.from_environment()
    report_options = ReportOptions(baseline, tolerance_mm, output_directory, overwrite)
    with open_reporter() as reporter:
        result = report_cross_validation(directories, dataset, configuration, report_options, reporter)
    print_summary(result.summary)
