"""An evaluation result as an HTML report and as CSV tables."""

from dataclasses import astuple
from pathlib import Path

import numpy as np

from gumpnet.data.labels import IGNORED, apply_lookup_table
from gumpnet.errors import GumpError
from gumpnet.evaluation import statistics
from gumpnet.evaluation.details import DETAIL_METRICS
from gumpnet.evaluation.metrics import SCORES
from gumpnet.evaluation.pairs import MaskPair
from gumpnet.evaluation.summary import Summary
from gumpnet.export.pages import render_page
from gumpnet.export.plots import AgreementPlot, build_agreement_plot, build_dice_plot
from gumpnet.export.report_panels import PanelRow, render_disagreement_panels
from gumpnet.export.tables import serialize_csv
from gumpnet.imaging.alignment import align_to_grid
from gumpnet.imaging.io.reader import prefix_errors
from gumpnet.imaging.volume import Volume
from gumpnet.workflows.evaluation_result import EvaluationResult, format_distinct_titles
from gumpnet.workflows.output_directory import OutputDirectory

REPORT_FILE, _COMPARISON_FILE = "report.html", "comparison.csv"
_WORST_CASE_COUNT = 3
_INTERVAL_COLUMNS = ("ci95_low", "ci95_high", "sd", "median")


def _render_overlay(result: EvaluationResult, pair: MaskPair) -> PanelRow:
    reference, predicted, labels, unlabelled_classes = pair.load(result.label_map)
    if unlabelled := {label.name for label in unlabelled_classes}:
        merged = labels.merge_unlabelled([index for index, name in enumerate(labels.names) if name in unlabelled])
        table = np.r_[merged, len(merged) : IGNORED + 1].astype(np.uint8)
        reference, predicted = (
            Volume(apply_lookup_table(reference.voxels, table), reference.grid),
            apply_lookup_table(predicted, table),
        )
    scan = pair.read_scan()
    if scan:
        with prefix_errors(pair.reference):
            masks = (Volume(voxels, reference.grid) for voxels in (reference.voxels, predicted))
            aligned, predicted = (align_to_grid(mask, scan.grid, allow_cropped=True) for mask in masks)
        reference = Volume(aligned, scan.grid)
    return render_disagreement_panels(scan, reference, predicted, labels)


def _build_agreement_plots(
    summary: Summary, estimates: dict[str, dict[str, statistics.Estimate]]
) -> dict[int, AgreementPlot]:
    plots, scale = {}, summary.units.size_per_ml
    for index, label in enumerate(summary.labels.classes):
        if len(pairs_ml := statistics.get_volume_pairs_ml(summary, label)):
            lines_ml = [
                estimates[label.name][f"{key}_ml"].value for key in ("volume_bias", "lower_limit", "upper_limit")
            ]
            plots[index] = build_agreement_plot(pairs_ml * scale, np.array(lines_ml) * scale)
    return plots


def _serialize_case_table(result: EvaluationResult) -> bytes:
    keys = (*SCORES, *DETAIL_METRICS)
    rows = [
        (pair.name, result.fold_by_case.get(pair.name), label.name, *map(scores.get_all_metrics(label).get, keys))
        for pair, scores in zip(result.pairs, result.summary.cases, strict=True)
        for label in result.summary.labels.classes
    ]
    return serialize_csv(("case", "fold", "class", *keys), rows)


def _compare_with_baseline(
    result: EvaluationResult, baseline: EvaluationResult
) -> tuple[int, dict[str, dict[str, statistics.Difference]]]:
    common_names = sorted({pair.name for pair in result.pairs} & {pair.name for pair in baseline.pairs})
    if not common_names:
        raise GumpError(f"{result.title} and {baseline.title} have no validation case in common. Train the same folds.")
    return len(common_names), statistics.compute_differences(
        result.select_cases(common_names), baseline.select_cases(common_names)
    )


def write_evaluation_report(
    result: EvaluationResult, baseline: EvaluationResult | None, output_directory: Path, overwrite: bool = False
) -> Path:
    """Write the report of `result`, compared with `baseline` if given, and return the path of the HTML page.

    Existing files that were edited or were not written by gump are replaced only if `overwrite` is set.
    """
    summary, classes = result.summary, result.summary.labels.classes
    estimates, dice = statistics.compute_estimates(summary), statistics.compute_case_means(summary, "Dice")
    shared_count, differences = _compare_with_baseline(result, baseline) if baseline else (0, {})
    order = np.argsort(dice, kind="stable")  # Cases without a score come last.
    by_class = statistics.get_metric_values(summary, "Dice", classes)
    worst = [(result.pairs[n], dice[n]) for n in order[:_WORST_CASE_COUNT] if dice[n] < 1]
    title, baseline_title = format_distinct_titles(result, baseline) if baseline else (result.title, None)
    page = render_page(
        "study.html",
        result=result,
        title=title,
        baseline_title=baseline_title,
        units=summary.units,
        names=summary.labels.names,
        resample_count=statistics.RESAMPLE_COUNT,
        estimates=estimates,
        lesions=np.nansum(statistics.get_metric_values(summary, "lesions", classes), axis=0),
        differences=differences,
        shared_count=shared_count,
        dice_plot=build_dice_plot(by_class),
        agreement_plots=_build_agreement_plots(summary, estimates),
        worst=[(pair, score, _render_overlay(result, pair)) for pair, score in worst],
        cases=[(result.pairs[n].name, dice[n], by_class[n]) for n in order],
    )
    rows = [(name, key, *astuple(value)) for name, by_key in estimates.items() for key, value in by_key.items()]
    files = {
        REPORT_FILE: page,
        "cases.csv": _serialize_case_table(result),
        "summary.csv": serialize_csv(("class", "measure", "cases", "value", *_INTERVAL_COLUMNS), rows),
    }
    output = OutputDirectory(output_directory)
    if baseline:
        columns = (
            "class",
            "measure",
            "first",
            "second",
            "cases",
            "difference",
            *_INTERVAL_COLUMNS,
            "higher",
            "lower",
            "p",
        )
        rows = [
            (name, key, d.first, d.second, *astuple(d.gain), d.higher, d.lower, d.p)
            for name, by_key in differences.items()
            for key, d in by_key.items()
        ]
        files[_COMPARISON_FILE] = serialize_csv(columns, rows)
    output.write_shared_files(lambda: files, overwrite)
    if not baseline and _COMPARISON_FILE in output.find_shared_files():  # Left by a previous report.
        (output_directory / _COMPARISON_FILE).unlink()
    return output_directory / REPORT_FILE
