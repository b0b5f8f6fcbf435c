"""Evaluation of a directory of masks, or of all folds of a model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gumpnet.data.dataset import RawDataset, find_raw_dataset
from gumpnet.data.label_maps import LabelMap
from gumpnet.data.metadata import read_unlabelled_classes
from gumpnet.data.pairing import match_masks
from gumpnet.errors import GumpError, UsageError, raise_if_errors
from gumpnet.evaluation.pairs import MaskPair, find_mask_pairs, resolve_label_map
from gumpnet.evaluation.scoring import score_pairs
from gumpnet.evaluation.summary import SUMMARY_FILE, Summary
from gumpnet.imaging.io.cases import find_masks
from gumpnet.paths import DataDirectories, find_dataset
from gumpnet.reporting import NULL_REPORTER, Reporter
from gumpnet.store.registry import find_model_directories, find_models


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of a set of masks, with the mask pairs and settings that produced them."""

    title: str
    location: Path
    """The file or directory of the predictions, or the directory of the configuration."""
    pairs: Sequence[MaskPair]
    summary: Summary
    label_map: LabelMap
    tolerance_mm: float | None
    """The tolerance of surface Dice. None if only the metrics of summary.json were computed."""
    fold_by_case: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def select_cases(self, names: Sequence[str]) -> Summary:
        """Return the summary of the cases `names` only."""
        scores = dict(zip((pair.name for pair in self.pairs), self.summary.cases, strict=True))
        return Summary(self.summary.labels, [scores[name] for name in names])


def format_distinct_titles(result: EvaluationResult, baseline: EvaluationResult) -> tuple[str, str]:
    """Return the titles of `result` and `baseline`, with as many parent directories as it takes to make them differ."""
    if result.title != baseline.title:
        return result.title, baseline.title
    first, second = (each.location.resolve().parts for each in (result, baseline))
    for count in range(1, max(len(first), len(second)) + 1):
        if first[-count:] != second[-count:]:
            return Path(*first[-count:]).as_posix(), Path(*second[-count:]).as_posix()
    return result.title, f"{baseline.title} (baseline)"


def evaluate_directories(
    references: Path,
    prediction_paths: Sequence[Path],
    scans: Path | None,
    label_map: LabelMap | None,
    tolerance_mm: float | None,
    reporter: Reporter = NULL_REPORTER,
) -> list[EvaluationResult]:
    """Score the masks in each of `prediction_paths` against those in `references`.

    All results have the same classes, so a class that only one set of predictions contains can be compared.
    """
    pair_sets = [find_mask_pairs(references, path, scans, reporter, label_map) for path in prediction_paths]
    label_map, results = resolve_label_map([pair for pairs in pair_sets for pair in pairs], label_map), []
    for path, pairs in zip(prediction_paths, pair_sets, strict=True):
        summary = score_pairs(pairs, label_map, tolerance_mm, reporter)
        results.append(EvaluationResult(path.resolve().name, path, pairs, summary, label_map, tolerance_mm))
    return results


def get_configuration_directory(directories: DataDirectories, dataset: str, configuration: str) -> Path:
    """Return the results directory of `configuration` for `dataset`."""
    return find_dataset(directories.results, dataset, "Run gump train, or set GUMP_RESULTS.") / configuration


def evaluate_folds(
    directories: DataDirectories,
    dataset: str,
    configuration: str,
    tolerance_mm: float,
    reporter: Reporter = NULL_REPORTER,
) -> EvaluationResult:
    """Score each case of `dataset` with the mask of the fold of `configuration` that held it out."""
    root, raw = get_configuration_directory(directories, dataset, configuration), find_raw_dataset(directories, dataset)
    validated = {
        fold.name.removeprefix("fold_"): fold / "validation"
        for fold in find_model_directories(root)
        if (fold / "validation" / SUMMARY_FILE).is_file()
    }
    if not validated:
        raise GumpError(f"{root} holds no finished fold with validation. Run gump train -f 0 1 2 3 4 first.")
    # Rejects folds that were trained with different plans.
    models = find_models(directories, dataset, None, configuration, list(validated))
    if models[0].metadata.labels != raw.labels:
        raise GumpError(f"{raw.directory} has other labels than {root} was trained on. Undo that, or train again.")
    mask_by_case, fold_by_case, errors = {}, dict[str, str](), []
    for fold, directory in validated.items():
        for name, mask in _find_validation_masks(directory):
            if fold_by_case.setdefault(name, fold) != fold:
                errors.append(f"folds {fold_by_case[name]} and {fold} both validate {name}. Evaluate each on its own.")
            mask_by_case[name] = mask
    raise_if_errors(errors, root)
    notes = [f"Cross-validation over fold{'s' * (len(validated) > 1)} {', '.join(validated)}."]
    if unscored := sum(case.name not in mask_by_case for case in raw.cases):
        notes.append(f"{unscored} of the dataset's {len(raw.cases)} cases are in no finished fold's validation.")
    if legacy := [m.metadata for m in models if m.metadata.cleaned_classes and not m.metadata.validation_scores]:
        notes.append(
            f"In fold {', '.join(model.fold for model in legacy)}, an earlier release scored post-processing on the "
            "cases that selected it, so the scores may be optimistic."
        )
    pairs, label_map = _pair_with_references(raw, mask_by_case), LabelMap(raw.labels)
    summary = score_pairs(pairs, label_map, tolerance_mm, reporter)
    title = models[0].metadata.name
    return EvaluationResult(title, root, pairs, summary, label_map, tolerance_mm, fold_by_case, notes)


def _find_validation_masks(directory: Path) -> list[tuple[str, Path]]:
    masks = find_masks(directory).list_named_paths()
    try:
        count = len(json.loads((directory / SUMMARY_FILE).read_bytes())["metric_per_case"])
    except ValueError, KeyError, TypeError:
        raise GumpError(f"{directory / SUMMARY_FILE} is damaged. Restore it, or train that fold again.") from None
    if len(masks) != count:
        raise GumpError(f"{directory} holds {len(masks)} masks, and validation made {count}. Restore the directory.")
    return masks


def _pair_with_references(raw: RawDataset, mask_by_case: dict[str, Path]) -> list[MaskPair]:
    cases = {case.name: case for case in raw.cases}
    orphaned = [mask for name, mask in mask_by_case.items() if name not in cases]
    errors = [f"{mask} belongs to a case that the dataset no longer has. Restore the case." for mask in orphaned]
    raise_if_errors(errors, raw.directory)
    unlabelled = read_unlabelled_classes(raw.directory)
    return [
        MaskPair(name, cases[name].label_file, mask, cases[name], unlabelled.get(name, ()))
        for name, mask in sorted(mask_by_case.items())
    ]


def evaluate_baseline(
    directories: DataDirectories,
    dataset: str,
    result: EvaluationResult,
    baseline: str,
    reporter: Reporter = NULL_REPORTER,
) -> EvaluationResult:
    """Score `baseline`, which is another configuration or a directory with a mask for each case of `result`."""
    assert result.tolerance_mm is not None
    if Path(baseline).name == baseline and get_configuration_directory(directories, dataset, baseline).is_dir():
        return evaluate_folds(directories, dataset, baseline, result.tolerance_mm, reporter)
    if not Path(baseline).is_dir():
        raise UsageError(f'--against: "{baseline}" is neither a trained configuration nor a directory of masks.')
    inventory = find_masks(Path(baseline))
    pairing = match_masks([pair.name for pair in result.pairs], inventory.list_named_paths())
    masks = pairing.mask_by_case
    split_masks = {masks[name]: source for name, source in pairing.source_by_case.items()}
    missing = [f"it has no mask of {pair.name}. Predict it." for pair in result.pairs if pair.name not in masks]
    raise_if_errors(inventory.errors + pairing.errors + missing, baseline)
    pairs = [replace(pair, prediction=masks[pair.name], split_masks=split_masks) for pair in result.pairs]
    summary = score_pairs(pairs, result.label_map, result.tolerance_mm, reporter)
    directory = Path(baseline).resolve()
    return EvaluationResult(directory.name, directory, pairs, summary, result.label_map, result.tolerance_mm)
