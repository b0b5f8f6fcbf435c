"""The table of mean scores that commands print."""

import math

from gumpnet.evaluation.metrics import DISTANCES, SCORES
from gumpnet.evaluation.summary import Summary
from gumpnet.imaging.units import format_measure


def format_score_table(summary: Summary, per_slice: bool = False) -> tuple[str, list[str], list[list[str]]]:
    """Return the title, headings and rows for `summary`, with means over slices if `per_slice` is set."""
    rows, empty_counts = [], []
    for label in summary.labels.classes:
        mean, scored = summary.compute_mean(label, per_slice=per_slice), summary.list_scored_metrics(label)
        rows.append([label.name, str(len(scored)), *(_format_score(key, mean[key]) for key in SCORES)])
        empty_counts.append([sum(not metrics[key] for metrics in scored) for key in ("n_pred", "n_ref")])
    headings = ["Class", "Cases", "Dice", "Jaccard", *(f"{key} {summary.units.length}" for key in DISTANCES)]
    cases = f"{len(summary.cases)} case{'s' * (len(summary.cases) != 1)}"
    if per_slice:
        return f"Per slice, mean of {cases}; a slice with one empty mask scores its diagonal", headings, rows
    if any(map(any, empty_counts)):  # These cases dominate the mean distances.
        headings += ["Missed", "Spurious"]
        rows = [[*row, *map(str, counts)] for row, counts in zip(rows, empty_counts, strict=True)]
    return f"Mean of {cases}", headings, rows


def _format_score(key: str, value: float) -> str:
    return "-" if math.isnan(value) else format_measure(value, 2) if key in DISTANCES else f"{value:.4f}"
