"""Score predicted masks against reference masks."""

import json
from collections.abc import Sequence
from pathlib import Path

from gumpnet.data.label_maps import LabelMap
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.evaluation.pairs import MaskPair, find_mask_pairs
from gumpnet.evaluation.summary import SUMMARY_FILE, CaseScores, Summary, score_case
from gumpnet.parallel import get_scan_thread_count, map_collecting_errors
from gumpnet.reporting import NULL_REPORTER, Reporter


def score_pairs(
    pairs: Sequence[MaskPair], label_map: LabelMap, tolerance_mm: float | None, reporter: Reporter = NULL_REPORTER
) -> Summary:
    """Score all `pairs` for the classes of `label_map`, or raise if any fails.

    If `tolerance_mm` is given, the detailed metrics are computed too.
    """

    def score_pair(pair: MaskPair) -> CaseScores:
        reference, predicted, labels, unlabelled = pair.load(label_map, reporter.say)
        return score_case(reference, predicted, labels, pair.reference, pair.prediction, tolerance_mm, unlabelled)

    cases, errors = [], list[str]()
    for scores in map_collecting_errors(score_pair, pairs, get_scan_thread_count(), errors):
        cases.append(scores)
        reporter.advance("Evaluating", len(cases) / len(pairs))
    raise_if_errors(errors, pairs[0].prediction.parent)
    return Summary(label_map.source, cases)


def save_summary(summary: Summary, directory: Path, overwrite: bool = False) -> None:
    """Write `summary` to `directory`. Replace another program's summary.json only if `overwrite` is true."""
    file = directory / SUMMARY_FILE
    if file.exists() and not overwrite and not _is_gump_summary(file):
        raise GumpError(f"{file} was not written by gump, so it was not replaced. Move it, or add --overwrite.")
    summary.write(directory)


def _is_gump_summary(file: Path) -> bool:
    try:
        content = json.loads(file.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and {"format_version", "names", "slice_mean"} <= content.keys()


def evaluate_predictions(
    references: Path, predictions: Path, labels: Labels, reporter: Reporter = NULL_REPORTER
) -> Summary:
    """Score `predictions` against `references` for `labels`, and write summary.json to `predictions`."""
    pairs = find_mask_pairs(references, predictions, None, reporter)
    summary = score_pairs(pairs, LabelMap(labels), None, reporter)
    save_summary(summary, predictions)
    return summary
