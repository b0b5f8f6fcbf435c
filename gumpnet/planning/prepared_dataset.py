"""Planning and preprocessing of a dataset, and validated loading of the result for training."""

import itertools
import os
import shutil
import statistics
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gumpnet.config.plans import Configuration, Plans
from gumpnet.data.dataset import LabelledCase, RawDataset, find_raw_dataset
from gumpnet.data.splits import (
    SPLITS_FILE,
    Split,
    create_default_splits,
    find_user_splits_file,
    keep_classes_in_training,
    read_splits,
)
from gumpnet.errors import GumpError, raise_if_errors
from gumpnet.files import (
    hash_file,
    hash_values,
    lock_directory,
    read_json,
    remove_partial_files,
    use_temporary_path,
    write_json,
)
from gumpnet.imaging.io.cases import Case
from gumpnet.parallel import get_scan_thread_count, map_collecting_errors
from gumpnet.paths import DataDirectories
from gumpnet.planning.fingerprint import CaseFingerprint, Fingerprint, compute_case_fingerprint
from gumpnet.planning.laterality import find_laterality_errors
from gumpnet.planning.planner import copy_network_plans, create_plans
from gumpnet.preprocessing.cache import CachedCase
from gumpnet.reporting import NULL_REPORTER, Reporter

FINGERPRINT_FILE = "dataset_fingerprint.json"
PLANS_FILE = "plans.json"
_READER_LOCKS_DIRECTORY, _UNLABELLED_PREFIX = ".readers", ".unlabelled-"
_MAX_PIXEL_SIZE_RATIO = 100
_REPLAN_REMEDY = "Run plan_and_preprocess with --replan, which keeps a backup."


@dataclass(frozen=True)
class PreparedDataset:
    """A raw dataset with one configuration, its cross-validation splits and its preprocessed cases."""

    raw: RawDataset
    configuration_name: str
    configuration: Configuration
    splits: list[Split]
    hash_by_case: dict[str, str]
    cached: dict[str, CachedCase]
    unlabelled: dict[str, CachedCase]

    def select_unlabelled_cases(self, split: Split) -> list[CachedCase]:
        """Return the unlabelled scans that match no validation case of `split` by name or by pixels.

        Only a detector with coarse masks can be trained on them, so the list is empty for other configurations.
        """
        if not self.configuration.has_coarse_masks:
            return []
        return [
            scan
            for name, scan in self.unlabelled.items()
            if name not in split.val and not any(scan.has_same_pixels(self.cached[case]) for case in split.val)
        ]

    def list_cases_with_caches(self) -> list[tuple[Case, CachedCase]]:
        """Return each labelled and unlabelled case together with its cache."""
        labelled: list[tuple[Case, CachedCase]] = [(case, self.cached[case.name]) for case in self.raw.cases]
        return labelled + [(scan, self.unlabelled[scan.name]) for scan in self.raw.unlabelled]

    @cached_property
    def scan_hashes(self) -> dict[str, str]:
        """The hash of each case's scan without its mask, which identifies the scan even if its labels change."""
        return {case.name: Case.compute_content_hash(case) for case in self.raw.cases}


def plan_and_preprocess(
    directories: DataDirectories,
    dataset: str,
    configuration: str = "auto",
    threads: int | None = None,
    replan: bool = False,
    reporter: Reporter = NULL_REPORTER,
    like: Configuration | None = None,
) -> Path:
    """Fingerprint, plan and preprocess `dataset` for `configuration`, and return the directory of plans.json.

    `replan` replaces edited plans and splits after a backup. With `like`, the networks of that configuration are used.
    """
    raw = find_raw_dataset(directories, dataset)
    directory = directories.preprocessed / raw.directory.name
    threads = threads or get_scan_thread_count()
    for message in raw.messages:
        reporter.say(message)
    previous = _read_stored_fingerprint(directory)
    fingerprint = compute_dataset_fingerprint(raw, threads, reporter, previous)
    hashes = fingerprint.hash_by_case
    with lock_directory(directory):
        remove_partial_files(directory)
        raw_splits_changed = previous is not None and previous.raw_splits_hash != fingerprint.raw_splits_hash
        splits = _resolve_splits(raw, directory, fingerprint, replan, raw_splits_changed, reporter)
        plans = _resolve_plans(raw, directory, fingerprint, replan, reporter)
        if like and configuration in plans.configurations:
            plans, previous_plans = copy_network_plans(plans, configuration, like), plans
            if not (previous_plans.is_edited and plans.has_same_parameters(previous_plans)):
                _replace_with_backup(directory / PLANS_FILE, plans, reporter)
        write_json(directory / FINGERPRINT_FILE, fingerprint)
        prepared = _create_prepared_dataset(raw, directory, plans, configuration, splits, hashes)
        _update_cache(prepared, threads, reporter)
    return directory


def open_prepared_dataset(directories: DataDirectories, dataset: str, configuration: str) -> PreparedDataset:
    """Open `dataset` for `configuration`. Raise GumpError if the raw data or plans changed after preprocessing."""
    raw = find_raw_dataset(directories, dataset)
    directory = directories.preprocessed / raw.directory.name
    remedy = f"Run gump plan_and_preprocess -d {dataset} -c {configuration}"
    fingerprint = _read_stored_fingerprint(directory)
    if fingerprint is None or not all((directory / name).is_file() for name in (PLANS_FILE, SPLITS_FILE)):
        raise GumpError(f"{raw.directory.name} has not been planned by this release. {remedy}")
    errors = list(raw.errors)
    hashes = dict(
        map_collecting_errors(
            lambda case: (case.name, case.compute_content_hash()), raw.cases, get_scan_thread_count(), errors
        )
    )
    raise_if_errors(errors, raw.directory)
    planned_hashes = fingerprint.hash_by_case
    changed = sorted({name for name, _ in planned_hashes.items() ^ hashes.items()})
    if (fingerprint.labels, fingerprint.channel_names) != (raw.labels, raw.channel_names):
        changed.append("dataset.json")
    if fingerprint.raw_splits_hash != _hash_raw_splits(raw):
        changed.append(SPLITS_FILE)
    if changed:
        raise GumpError(f"{raw.directory} changed after preprocessing ({', '.join(changed[:10])}). {remedy}")
    plans = read_json(directory / PLANS_FILE, Plans)
    splits = read_splits(directory / SPLITS_FILE, hashes, _REPLAN_REMEDY)
    prepared = _create_prepared_dataset(raw, directory, plans, configuration, splits, hashes)
    if outdated := [error for _, case in prepared.list_cases_with_caches() if (error := case.find_error())]:
        suffix = f" {len(outdated) - 1} more cases are out of date." if outdated[1:] else ""
        raise GumpError(f"The cache is out of date: {outdated[0]}{suffix} {remedy}")
    return prepared


@contextmanager
def lock_prepared_dataset(directories: DataDirectories, dataset: str, configuration: str) -> Generator[PreparedDataset]:
    """Open `dataset` with a shared lock, which stops `plan_and_preprocess` from changing `configuration`'s cache."""
    prepared = open_prepared_dataset(directories, dataset, configuration)
    directory = directories.preprocessed / prepared.raw.directory.name / configuration / _READER_LOCKS_DIRECTORY
    name = f"{uuid.uuid4().hex}.lock"
    if not os.access(directory.parent, os.W_OK):  # For example, a shared cache that is mounted read-only.
        yield prepared
        return
    try:
        with lock_directory(directory, name):
            yield prepared
    finally:
        (directory / name).unlink(missing_ok=True)


def _require_no_training(cache_directory: Path) -> None:
    for file in (cache_directory / _READER_LOCKS_DIRECTORY).glob("*.lock"):
        try:
            with lock_directory(file.parent, file.name):
                pass
        except GumpError:
            raise GumpError(
                f"{cache_directory} is in use by a gump train that is running. Wait for it or stop it."
            ) from None


def compute_dataset_fingerprint(
    raw: RawDataset, threads: int, reporter: Reporter = NULL_REPORTER, previous: Fingerprint | None = None
) -> Fingerprint:
    """Measure the cases of `raw` that are new or changed since `previous`, and report all errors together."""
    is_compatible = previous and (previous.labels, previous.channel_names) == (raw.labels, raw.channel_names)
    reusable_cases = previous.cases if previous and is_compatible else {}

    def measure_case(case: LabelledCase) -> tuple[LabelledCase, CaseFingerprint]:
        content_hash = case.compute_content_hash()
        if case.name in reusable_cases and reusable_cases[case.name].content_hash == content_hash:
            return case, reusable_cases[case.name]
        return case, compute_case_fingerprint(*raw.load_case(case), raw.labels, content_hash)

    errors, cases = list(raw.errors), {}
    for case, case_fingerprint in map_collecting_errors(measure_case, raw.cases, threads, errors):
        cases[case.name] = case_fingerprint
        errors += [f"{case.label_file}: {error}" for error in find_laterality_errors(case_fingerprint, raw.labels)]
        reporter.advance("Checking", len(cases) / len(raw.cases))
    errors += _find_scale_errors(raw, cases)
    fingerprint = Fingerprint(
        channel_names=raw.channel_names, labels=raw.labels, cases=cases, raw_splits_hash=_hash_raw_splits(raw)
    )
    if cases and len(cases) == len(raw.cases):
        absent_classes = [name for name in raw.labels.names if not fingerprint.get_class_fingerprints(name)]
        errors += [f'no mask contains "{name}". Label it, or remove it from dataset.json.' for name in absent_classes]
    raise_if_errors(errors, raw.directory)
    return fingerprint


def _find_scale_errors(raw: RawDataset, cases: dict[str, CaseFingerprint]) -> list[str]:
    """Return an error for each of `cases` whose pixel size is so far from the median that its unit must differ."""
    if not cases:
        return []
    pixel_mm = {name: min(case.spacing_mm) for name, case in cases.items()}
    median_mm = statistics.median_high(pixel_mm.values())
    return [
        f"{case.channels[0]}: its pixels are {mm:g} mm, but the dataset's median is {median_mm:g} mm. "
        "Correct the spacing or its unit in the header."
        for case in raw.cases
        if (mm := pixel_mm.get(case.name)) and max(mm / median_mm, median_mm / mm) > _MAX_PIXEL_SIZE_RATIO
    ]


def _read_stored_fingerprint(directory: Path) -> Fingerprint | None:
    try:
        return read_json(directory / FINGERPRINT_FILE, Fingerprint)
    except FileNotFoundError, GumpError:
        return None


def _hash_raw_splits(raw: RawDataset) -> str | None:
    file = find_user_splits_file(raw.directory)
    return hash_values(read_json(file, list[Split])) if file else None


def _replace_with_backup(file: Path, content: object, reporter: Reporter) -> None:
    if file.is_file():
        names = (file.with_suffix(f".backup{number}.json") for number in itertools.count(1))
        backup = next(name for name in names if not name.exists() or hash_file(name) == hash_file(file))
        with use_temporary_path(backup) as temporary_path:
            shutil.copyfile(file, temporary_path)
        reporter.say(f"Backed up the previous {file.name} as {backup.name}.")
    write_json(file, content)


def _resolve_splits(
    raw: RawDataset, directory: Path, fingerprint: Fingerprint, replan: bool, raw_changed: bool, reporter: Reporter
) -> list[Split]:
    file, raw_file, hashes = directory / SPLITS_FILE, find_user_splits_file(raw.directory), fingerprint.hash_by_case
    classes_by_case = {name: set(case.classes) for name, case in fingerprint.cases.items()}
    user_splits = read_splits(raw_file, hashes, "Correct the names.") if raw_file else None
    if replan or not file.is_file():
        new_splits = user_splits or keep_classes_in_training(create_default_splits(list(hashes)), classes_by_case)
        _replace_with_backup(file, new_splits, reporter)
    splits = read_splits(file, hashes, _REPLAN_REMEDY)
    if user_splits and raw_changed and user_splits != splits:
        raise GumpError(f"{raw_file} changed, and no longer agrees with {file}. {_REPLAN_REMEDY}")
    if user_splits == splits:
        reporter.say(f"Using the folds in {raw_file}.")
    for fold, split in enumerate(splits):
        if missing_classes := set(raw.labels.names).difference(*(classes_by_case[name] for name in split.train)):
            reporter.say(
                f"Fold {fold} cannot be trained: no training case contains {', '.join(sorted(missing_classes))}."
            )
    if unused_cases := sorted(set(hashes) - {name for split in splits for name in (*split.train, *split.val)}):
        reporter.say(
            f"Cases in no fold, so only -f all uses them: {', '.join(unused_cases)}. --replan creates new folds."
        )
    return splits


def _resolve_plans(
    raw: RawDataset, directory: Path, fingerprint: Fingerprint, replan: bool, reporter: Reporter
) -> Plans:
    file = directory / PLANS_FILE
    new_plans = create_plans(raw.directory.name, fingerprint, raw.is_ct)
    if file.is_file() and not replan:
        stored_plans = read_json(file, Plans)
        if stored_plans.is_edited:
            reporter.say(f"Keeping the edited {file}.")
            return stored_plans
        if stored_plans.has_same_parameters(new_plans):  # The wording of the reasons differs between releases.
            return stored_plans
    _replace_with_backup(file, new_plans, reporter)
    return new_plans


def _create_prepared_dataset(
    raw: RawDataset, directory: Path, plans: Plans, name: str, splits: list[Split], hashes: dict[str, str]
) -> PreparedDataset:
    if name not in plans.configurations:
        raise GumpError(
            f'{directory / PLANS_FILE} has no configuration "{name}". Choose from {", ".join(plans.configurations)}.'
        )
    configuration = plans.configurations[name]
    if plans.labels != raw.labels or [channel.name for channel in configuration.channels] != raw.channel_names:
        raise GumpError(
            f"{directory / PLANS_FILE} differs in its labels or channels from dataset.json. {_REPLAN_REMEDY}"
        )
    cached = {
        case.name: CachedCase(
            directory / name / case.name, configuration, raw.labels, hashes[case.name], case.unlabelled_classes
        )
        for case in raw.cases
    }
    errors: list[str] = []
    unlabelled = {
        scan.name: CachedCase(
            directory / name / f"{_UNLABELLED_PREFIX}{scan.name}", configuration, raw.labels, content_hash
        )
        for scan, content_hash in map_collecting_errors(
            lambda scan: (scan, scan.compute_content_hash()), raw.unlabelled, get_scan_thread_count(), errors
        )
    }
    raise_if_errors(errors, raw.directory)
    return PreparedDataset(raw, name, configuration, splits, hashes, cached, unlabelled)


def _update_cache(prepared: PreparedDataset, threads: int, reporter: Reporter) -> None:
    outdated = []
    for case, cached in prepared.list_cases_with_caches():
        if error := cached.find_error():
            outdated.append((case, cached))
            if cached.directory.exists():
                reporter.say(f"Rebuilding: {error}")
    if outdated:
        _require_no_training(next(iter(prepared.cached.values())).directory.parent)
    errors: list[str] = []
    results = map_collecting_errors(lambda pair: pair[1].build(prepared.raw, pair[0]), outdated, threads, errors)
    for done_count, _ in enumerate(results, 1):
        reporter.advance("Preprocessing", done_count / len(outdated))
    raise_if_errors(errors, prepared.raw.directory)
